"""Find the example that a model is exported on, and which of its axes the model leaves free."""

from dataclasses import dataclass

from portamento.backends.export import FreeAxis
from portamento.model import Arrays, Runner
from portamento.tensors.dtypes import is_float
from portamento.verification.probe.trying import accepts
from portamento.verification.timing import Timing, is_waveform, main_input, shorter, timings


@dataclass(frozen=True)
class Shapes:
    """Inputs go by the names that the reference's runner knows them by."""

    example: Arrays
    timing: Timing | None
    """Where time runs, if the model takes other lengths than the example's."""
    time: FreeAxis | None = None
    batch: FreeAxis | None = None


def find_shapes(reference: Runner, example: Arrays) -> Shapes:
    main = main_input(example, reference.input_names(example))
    for timing in timings(example, main):
        base = timing.unpadded(example)
        if any(accepts(reference, timing.resize(base, n)) for n in (shorter(timing.length), timing.length // 2)):
            return Shapes(base, timing, FreeAxis(_unit(example, main, timing), timing.axes))
    return Shapes(example, None)


def _unit(example: Arrays, main: str, timing: Timing) -> str:
    if is_waveform(example[main], timing.axes[main]):
        return "samples"
    return "frames" if is_float(example[main].dtype) else "tokens"
