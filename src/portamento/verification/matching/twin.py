"""Match a trained model to its untrained twin."""

from functools import partial

from portamento.errors import PortamentoError
from portamento.model import Arrays, CannotRun, Overrides, Runner
from portamento.model.altered import Altered
from portamento.tensors.dtypes import is_float
from portamento.verification.levelling import channels_moved
from portamento.verification.matching.by_order import match_order
from portamento.verification.matching.links import Link, Mapped
from portamento.verification.probe import accepts


def _evaluated(runner: Runner) -> Runner:
    return Altered(runner, Overrides(evaluate=True)) if runner.training else runner


def _with_its_channels(twin: Runner, inputs: Arrays) -> Runner:
    """Frameworks put channels first or last, so a twin that refuses the inputs gets them the other way."""
    moved = (Altered(twin, inputs=partial(channels_moved, *axes)) for axes in ((1, -1), (-1, 1)))
    return next((runner for runner in (twin, *moved) if accepts(runner, inputs)), twin)


def match_twin(a: Runner, b: Runner, inputs: Arrays | None, by_value: Mapped) -> Mapped:
    """`by_value` are the links between tensors that the two already share."""
    if inputs is None:
        raise PortamentoError(
            "the two models have different values, so their layers have to be matched by running them",
            "Give --inputs FILE, or inputs=(x, ...) in Python.",
        )
    try:
        mapped = match_order(_evaluated(a), _with_its_channels(_evaluated(b), inputs), inputs)
    except CannotRun as error:
        raise PortamentoError(
            f"both models must run on the inputs, and one raised {error}", "Check the inputs."
        ) from error
    used, filled, in_a, in_b = mapped.sources, mapped.targets, a.weights(), b.weights()
    # What is left is not learned: tables that both sides compute, and counters.
    mapped.links += [
        link
        for link in by_value.links
        if link.sources and used.isdisjoint(link.sources) and filled.isdisjoint(link.targets)
    ]
    used, filled = mapped.sources, mapped.targets
    counters = [
        [n for n, t in side.items() if n not in done and not is_float(t.dtype)]
        for side, done in ((in_a, used), (in_b, filled))
    ]
    if [in_a[name].shape for name in counters[0]] == [in_b[name].shape for name in counters[1]]:
        mapped.links += [Link((source,), (target,)) for source, target in zip(*counters, strict=True)]
    return mapped
