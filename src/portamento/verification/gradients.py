"""--gradients: compare the losses, and every parameter's gradient in the reference's layout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from portamento.backends.modules import is_loss
from portamento.errors import PortamentoError
from portamento.model import CannotRun, Divergence, Outcome
from portamento.model.findings import NOT_RUN, PASSED, failed
from portamento.tensors import Array, Held, Tensors
from portamento.tensors.size import Size, size_of
from portamento.verification.judging import judge
from portamento.verification.layers import Comparison
from portamento.verification.layout import aligned
from portamento.verification.matching.links import Link, Mapped
from portamento.verification.matching.names import part_of
from portamento.verification.pairing import Pair
from portamento.verification.recording import GRADIENT, LOSS, OUTPUT, outputs_of
from portamento.verification.runs import Run, add_gradients
from portamento.verification.verdict import Compared
from portamento.verification.weights import layer_twins


@dataclass(frozen=True)
class Gradients:
    outcome: Outcome = NOT_RUN
    rows: Sequence[Compared] = ()
    unpaired: Sequence[str] = ()


def gradient_case(runs: list[Run]) -> Run:
    """A model's own loss knows about padding. The loss that we make up for it doesn't, so it gets none."""
    runs = [run for run in runs if not run.error and not run.case.extreme]
    own_loss = any(
        is_loss(name.removeprefix(OUTPUT), runs[0].values[name].shape) for name in outputs_of(runs[0].values)
    )
    return min(runs, key=lambda run: (bool(run.case.items) != own_loss, run.case.derived))


def _under(prefix: str, values: Tensors) -> Tensors:
    return {name.removeprefix(prefix): tensor for name, tensor in values.items() if name.startswith(prefix)}


def _paired(
    comparison: Comparison, reference: Tensors, port: Tensors, mapped: Mapped
) -> Iterator[tuple[str, str, Array, Array]]:
    """By the layout that their weights were found in; failing that, by layer and by job."""
    used: set[str] = set()
    for link in mapped.links:
        if "weight_norm" in link.operations or link.operations.get("repeat"):
            used.update(link.sources)  # such parameters are not the same function of the model
        elif set(link.sources) <= set(reference) and set(link.targets) <= set(port):
            used.update(link.sources)
            yield from _through(link, reference, port)
    twins, filled = layer_twins(comparison), mapped.targets
    by_job = {(name.rpartition(".")[0], part_of(name)): name for name in port if name not in filled}
    for name in (name for name in reference if name not in used):
        layer = name.rpartition(".")[0]
        other = by_job.get((twins.get(layer, layer), part_of(name)))
        if other and (found := aligned(port[other].read(), reference[name].read())) is not None:
            yield name, other, reference[name].read(), found


def _through(link: Link, reference: Tensors, port: Tensors) -> Iterator[tuple[str, str, Array, Array]]:
    """Send each element's own number through the link, and so bring the port's values back."""
    ends = np.cumsum([reference[name].size for name in link.sources])
    places = {
        n: Held(np.arange(end - reference[n].size, end).reshape(reference[n].shape))
        for n, end in zip(link.sources, ends, strict=True)
    }
    back = np.empty(ends[-1], np.result_type(np.float32, *(reference[name].dtype for name in link.sources)))
    for name, moved in link.apply(places).items():
        back[moved.read()] = port[name].read()
    for name, part in zip(link.sources, np.split(back, ends[:-1]), strict=True):
        yield name, " + ".join(link.targets), reference[name].read(), part.reshape(reference[name].shape)


def check_gradients(comparison: Comparison, mapped: Mapped) -> Gradients:
    reference = gradient_case([comparison.reference_runs[name] for name in comparison.port_runs])
    port, case = comparison.port_runs[reference.case.name], reference.case.name
    for side, runner, run in (("reference", comparison.reference, reference), ("port", comparison.port, port)):
        try:
            add_gradients(runner, run, comparison.spool, with_noise=run is reference)
        except CannotRun as error:
            raise PortamentoError(f"the {side} gives no gradients: {error}", "Leave --gradients out.") from error
    compared_losses = []
    losses = _under(LOSS, reference.gradients), _under(LOSS, port.gradients)
    for name, other in zip(losses[0], losses[0] if set(losses[0]) <= set(losses[1]) else losses[1], strict=False):
        pair = Pair(LOSS + name, LOSS + other, "name" if name == other else "order", True)
        arrays = losses[0][name].read(), losses[1][other].read()
        # A mean of values that cancel is only as exact as the values are.
        noise = reference.noise.get(LOSS + name, Size()) | (
            Size() if OUTPUT + name in reference.values else Size(2e-7, 2e-7)
        )
        compared_losses.append(judge(pair, case, *arrays, noise))
    gradients = _under(GRADIENT, reference.gradients), _under(GRADIENT, port.gradients)
    # In the order of the backward pass, so that the first wrong gradient is the one nearest its cause.
    order = {name: -place for place, name in enumerate(reference.values)}
    rows: list[tuple[Compared, float]] = []
    for name, other, a, b in _paired(comparison, *gradients, mapped):
        pair = Pair(GRADIENT + name, GRADIENT + other, "value", True)
        gain = float(np.vdot(a, b) / np.vdot(a, a)) if a.any() else np.nan
        row = judge(pair, case, a, b, reference.noise.get(GRADIENT + name, Size()))
        rows.append((row, gain if size_of(b - gain * a).rms <= 0.02 * size_of(b - a).rms else np.nan))
    if not rows:
        raise PortamentoError(
            "no parameter of the reference could be paired with one of the port", "Leave --gradients out."
        )
    rows.sort(key=lambda item: order.get(_layer(item[0].name), 1))
    compared = [*compared_losses, *(row for row, _ in rows)]
    names = {row.name for row in compared}
    unpaired = [GRADIENT + name for name in gradients[0] if GRADIENT + name not in names]
    wrong = next((row for row in compared if not row.passed), None)
    return Gradients(failed(_explain(wrong, dict(rows).get(wrong, np.nan))) if wrong else PASSED, compared, unpaired)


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
