"""--gradients: compare the losses, and every parameter's gradient in the reference's layout."""

from collections.abc import Iterator

import numpy as np

from portamento.errors import PortamentoError
from portamento.model import CannotRun
from portamento.verification.layers import Comparison, judge
from portamento.verification.layout import aligned
from portamento.verification.matching.links import Link, Mapped
from portamento.verification.matching.names import part_of
from portamento.verification.pairing import Pair
from portamento.verification.recording import GRADIENT, LOSS, OUTPUT, outputs_of
from portamento.verification.runs import Run, add_gradients
from portamento.tensors.size import Size, size_of
from portamento.model import Divergence
from portamento.verification.verdict import Compared, Verdict
from portamento.verification.weights import layer_twins
from portamento.backends.modules import is_loss
from portamento.tensors import Array, Held, Tensors


def gradient_case(takes: list[Run]) -> Run:
    """A model's own loss knows about padding. The loss that we make up for it doesn't, so it gets none."""
    takes = [take for take in takes if not take.error]
    own_loss = any(
        is_loss(name.removeprefix(OUTPUT), takes[0].values[name].shape) for name in outputs_of(takes[0].values)
    )
    return min(takes, key=lambda take: (bool(take.case.items) != own_loss, take.case.derived))


def _under(prefix: str, values: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in values.items() if name.startswith(prefix)}


def _paired(
    comparison: Comparison, ours: Tensors, theirs: Tensors, mapped: Mapped
) -> Iterator[tuple[str, str, Array, Array]]:
    """By the layout that their weights were found in; failing that, by layer and by job."""
    used: set[str] = set()
    for link in mapped.links:
        if "weight_norm" in link.operations or link.operations.get("repeat"):
            used.update(link.sources)  # such parameters are not the same function of the model
        elif set(link.sources) <= set(ours) and set(link.targets) <= set(theirs):
            used.update(link.sources)
            yield from _through(link, ours, theirs)
    twins, filled = layer_twins(comparison), mapped.targets
    by_job = {(name.rpartition(".")[0], part_of(name)): name for name in theirs if name not in filled}
    for name in (name for name in ours if name not in used):
        layer = name.rpartition(".")[0]
        other = by_job.get((twins.get(layer, layer), part_of(name)))
        if other and (found := aligned(theirs[other].read(), ours[name].read())) is not None:
            yield name, other, ours[name].read(), found


def _through(link: Link, ours: Tensors, theirs: Tensors) -> Iterator[tuple[str, str, Array, Array]]:
    """Send each element's own number through the link, and so bring the port's values back."""
    ends = np.cumsum([ours[name].size for name in link.sources])
    places = {
        n: Held(np.arange(end - ours[n].size, end).reshape(ours[n].shape))
        for n, end in zip(link.sources, ends, strict=True)
    }
    back = np.empty(ends[-1], np.result_type(np.float32, *(ours[name].dtype for name in link.sources)))
    for name, moved in link.apply(places).items():
        back[moved.read()] = theirs[name].read()
    for name, part in zip(link.sources, np.split(back, ends[:-1]), strict=True):
        yield name, " + ".join(link.targets), ours[name].read(), part.reshape(ours[name].shape)


def check_gradients(verdict: Verdict, comparison: Comparison, mapped: Mapped) -> None:
    ours = gradient_case([comparison.ours[name] for name in comparison.theirs])
    theirs, case = comparison.theirs[ours.case.name], ours.case.name
    for side, runner, take in (("reference", comparison.reference, ours), ("port", comparison.port, theirs)):
        try:
            add_gradients(runner, take, comparison.spool, with_noise=take is ours)
        except CannotRun as error:
            raise PortamentoError(f"the {side} gives no gradients: {error}", "Leave --gradients out.") from error
    losses = _under(LOSS, ours.gradients), _under(LOSS, theirs.gradients)
    for name, other in zip(losses[0], losses[0] if set(losses[0]) <= set(losses[1]) else losses[1], strict=False):
        pair = Pair(LOSS + name, LOSS + other, "name" if name == other else "order", True)
        arrays = losses[0][name].read(), losses[1][other].read()
        # A mean of values that cancel is only as exact as the values are.
        noise = ours.noise.get(LOSS + name, Size()) | (Size() if OUTPUT + name in ours.values else Size(2e-7, 2e-7))
        verdict.gradients.append(judge(pair, case, *arrays, noise))
    gradients = _under(GRADIENT, ours.gradients), _under(GRADIENT, theirs.gradients)
    # In the order of the backward pass, so that the first wrong gradient is the one nearest its cause.
    order = {name: -place for place, name in enumerate(ours.values)}
    rows: list[tuple[Compared, float]] = []
    for name, other, a, b in _paired(comparison, *gradients, mapped):
        pair = Pair(GRADIENT + name, GRADIENT + other, "value", True)
        gain = float(np.vdot(a, b) / np.vdot(a, a)) if a.any() else np.nan
        row = judge(pair, case, a, b, ours.noise.get(GRADIENT + name, Size()))
        rows.append((row, gain if size_of(b - gain * a).rms <= 0.02 * size_of(b - a).rms else np.nan))
    if not rows:
        raise PortamentoError(
            "no parameter of the reference could be paired with one of the port", "Leave --gradients out."
        )
    rows.sort(key=lambda item: order.get(_layer(item[0].name), 1))
    verdict.gradients += [row for row, _ in rows]
    compared = {row.name for row, _ in rows}
    verdict.unpaired.reference += [GRADIENT + name for name in gradients[0] if GRADIENT + name not in compared]
    if wrong := next((row for row in verdict.gradients if not row.passed), None):
        verdict.fail("outputs", _explain(wrong, dict(rows).get(wrong, np.nan)))


def _layer(name: str) -> str:
    return name.removeprefix(GRADIENT).rpartition(".")[0] or name


def _explain(row: Compared, gain: float) -> Divergence:
    evidence = [f"{row.name}: {row.problem or f'off by {row.relative:.2g} of its size'}, although the layers agree."]
    cause, fix = "unknown", ""
    if gain == 0:
        cause, fix = "no gradient", "Look for a frozen parameter, or a detach or stop_gradient after this layer."
    elif np.isfinite(gain):
        cause, fix = "constant scale of the gradient", "Check the loss's reduction, and any gradient multiplier."
        evidence.append(f"The port's gradient is the reference's times {gain:.6g}.")
    return Divergence(_layer(row.name), cause, fix, tuple(evidence), _layer(row.port_name), row.case)
