"""The inputs that a model is given, and how long an example it is traced on."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from math import gcd

from portamento.errors import PortamentoError, some
from portamento.exporting.lengths import Range
from portamento.model import Arrays, CannotRun, Case, LoadedModel, Runner
from portamento.tensors import Shape
from portamento.verification.pairing import kind_of
from portamento.verification.probe import Probe
from portamento.verification.recording import is_output, listen

_FRAMES = 23  # at the model's lowest rate, beyond what its least length gives
_FEWEST_FRAMES = 4
_MOST_RECURRENT_STEPS = 40  # an exporter may unroll them
_FEWEST_SAMPLES = 1000
_SMALL_PRIMES = 2 * 3 * 5 * 7


def given_cases(reference: LoadedModel, probe: Probe) -> list[Case]:
    """The user's inputs, or else each recording as the model is fed it."""
    if probe.inputs is not None:
        cases = [Case("inputs", probe.inputs)]
    else:
        plain = replace(probe, vary=())
        cases = [case for case in plain.cases(reference) if not case.derived]
        probe.assumptions = plain.assumptions
    try:
        reference.runner.run(cases[0].inputs)
    except CannotRun as error:
        shapes = some((f"{name} {values.shape}" for name, values in cases[0].inputs.items()), 8)
        raise PortamentoError(
            f"the model can't be run on its inputs ({shapes}): {error}", "Give inputs that its `forward` takes."
        ) from error
    return cases


def brief_length(reference: Runner, resized: Callable[[int], Arrays], lengths: Range, near: int, unit: str) -> int:
    """A few dozen frames inside the model. `near` is a length that is cheap to run."""
    short = lengths.down(near)
    long = lengths.up(2 * short)
    if long == short:
        short = lengths.down(short // 2)
    strides = _strides(reference, resized(short), resized(long), long - short)
    # A layer that pools a long way, such as over segments, isn't the rate at which the model works.
    widest = max((stride for stride in strides.values() if stride * _FEWEST_FRAMES <= long), default=1.0)
    wanted = max(_FRAMES * widest, _FEWEST_SAMPLES if unit == "samples" else 0)
    for name, stride in strides.items():
        if not is_output(name) and kind_of(reference.layer(name).kind) == "recurrent":
            wanted = min(wanted, _MOST_RECURRENT_STEPS * stride)
    return lengths.least + round(max(wanted, _FEWEST_FRAMES * widest, _FEWEST_FRAMES * lengths.step))


def _strides(reference: Runner, short: Arrays, long: Arrays, added: int) -> dict[str, float]:
    """For each layer that runs along time: how many steps of the input make one of its frames."""
    before, after = _layer_shapes(reference, short), _layer_shapes(reference, long)
    grown = {
        name: max((new - old for old, new in zip(before[name], shape, strict=False)), default=0)
        for name, shape in after.items()
        if name in before
    }
    return {name: added / frames for name, frames in grown.items() if frames > 0}


def _layer_shapes(reference: Runner, inputs: Arrays) -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    with suppress(CannotRun):
        listen(reference, inputs, lambda name, values: shapes.update({name: values.shape}))
    return shapes


def generic_length(lengths: Range, wanted: int, taken: Collection[int], takes: Callable[[int], bool]) -> int | None:
    """One near `wanted` that is no round number of steps, and that no other axis has."""
    start = lengths.up(wanted)
    nearby = [start + direction * count * lengths.step for direction in (1, -1) for count in range(30)]
    usable = [length for length in nearby if length in lengths and length > 1 and length not in taken]
    usable.sort(key=lambda length: (length == lengths.most, gcd(length // lengths.step, _SMALL_PRIMES) > 1))
    return next(filter(takes, usable), None)
