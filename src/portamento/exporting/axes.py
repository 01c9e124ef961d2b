"""Find which axes of its inputs a model leaves free, by running it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from portamento.backends.export import BATCH, FreeAxis
from portamento.exporting.batches import find_batch, items_are_apart, rebatched
from portamento.exporting.example import brief_length, generic_length
from portamento.exporting.lengths import Range, find_range
from portamento.model import Arrays, Case, Runner
from portamento.tensors.dtypes import is_inexact
from portamento.verification.probe.trying import accepts
from portamento.verification.timing import Timing, is_mask, is_waveform, main_input, shorter, timings

_CHEAP = {"samples": 4000, "frames": 32, "tokens": 16}
_USUAL_WIDTHS = (40, 64, 80, 128, 161, 201, 257, 513)  # of features, which a model that pools them leaves free too


@dataclass(frozen=True)
class FreeLength:
    """An axis along time that takes other lengths than the given one."""

    name: str
    unit: str
    timing: Timing
    lengths: Range
    brief: int
    """What a free export is traced on."""

    @property
    def axis(self) -> FreeAxis:
        least, step = self.lengths.least, self.lengths.step
        return FreeAxis(self.name, self.timing.axes, least, self.lengths.most, 1 if least % step else step)

    def of(self, inputs: Arrays) -> int:
        name, at = next(iter(self.timing.axes.items()))
        return inputs[name].shape[at]

    def resized(self, inputs: Arrays, length: int) -> Arrays:
        """With no padding."""
        timing = replace(self.timing, length=self.of(inputs))
        return timing.resize(inputs, length, min(timing.lengths(inputs)))

    def padded(self, inputs: Arrays, real: int | None = None) -> Arrays:
        """With the end of its last item made padding, if an input can say so."""
        if not self.timing.marker:
            return inputs
        return self.timing.with_padding(inputs, real or self.lengths.up(shorter(self.of(inputs))))


@dataclass(frozen=True)
class Shapes:
    """Inputs go by the names that the reference's runner knows them by."""

    reference: Runner
    given: Sequence[Case]
    main: str
    along: FreeLength | None = None
    """Time, in the main input."""
    others: tuple[FreeLength, ...] = ()
    """Lengths of their own, such as those of tokens or of an enrolment clip."""
    batch: FreeAxis | None = None

    @property
    def timing(self) -> Timing | None:
        return self.along.timing if self.along else None

    @property
    def time(self) -> FreeAxis | None:
        return self.along.axis if self.along else None

    @property
    def lengths(self) -> tuple[FreeLength, ...]:
        return (self.along, *self.others) if self.along else self.others

    def unpadded(self, free: Sequence[FreeLength], batch: int | None) -> Arrays:
        """The given inputs, brief along the `free` lengths."""
        inputs = self.given[0].inputs
        for length in free:
            inputs = length.resized(_from_the_signal(inputs, length), length.brief)
        return rebatched(inputs, self.batch.places, batch) if self.batch and batch else inputs

    def with_padding(self, inputs: Arrays, free: Sequence[FreeLength]) -> Arrays:
        """Traced with none, a model's shortcut for that would be all that is exported."""
        for length in free:
            if length.timing.marker and accepts(self.reference, padded := length.padded(inputs)):
                inputs = padded
        return inputs


def _from_the_signal(inputs: Arrays, length: FreeLength) -> Arrays:
    """A recording may start with more silence than a brief example is long."""
    timing = length.timing
    inputs = length.resized(inputs, timing.length)
    main, axis = next(iter(timing.axes.items()))
    peak = np.unravel_index(np.abs(inputs[main]).argmax(), inputs[main].shape)[axis]
    start = int(np.clip(peak - length.brief // 2, 0, max(timing.length - length.brief, 0)))
    signals = {name: at for name, at in timing.axes.items() if is_inexact(inputs[name].dtype)}
    return inputs | {name: np.roll(inputs[name], -start, at) for name, at in signals.items()}


def find_shapes(reference: Runner, given: Sequence[Case]) -> Shapes:
    inputs = given[0].inputs
    names = reference.input_names(inputs)
    shapes = Shapes(reference, given, main_input(inputs, names))
    shapes = replace(shapes, along=_free_length(shapes, inputs, shapes.main))
    for name, values in inputs.items():
        timed = {one for length in shapes.lengths for one in (*length.timing.axes, length.timing.marker)}
        if name == shapes.main or name in timed or is_mask(names[name], values) or values.ndim < 2:
            continue
        rest = {one: a for one, a in inputs.items() if one not in timed and one != shapes.main}
        if other := _free_length(shapes, rest, name):
            taken = any(length.name == other.name for length in shapes.lengths)
            label = f"{names[name].replace('.', '_')}_{other.unit}" if taken else other.name
            shapes = replace(shapes, others=(*shapes.others, replace(other, name=label)))
    in_time = [place for length in shapes.lengths for place in length.timing.axes.items()]
    places = find_batch(reference, shapes.unpadded(shapes.lengths, None), shapes.main, in_time)
    return replace(shapes, batch=FreeAxis(BATCH, places) if places else None)


def _free_length(shapes: Shapes, among: Arrays, name: str) -> FreeLength | None:
    """That of the input `name`, with those of `among` that have to be as long."""
    inputs = shapes.unpadded(shapes.lengths, None)
    for timing in _readings(shapes, among, name):
        if found := _measured(shapes.reference, inputs, timing):
            return found
    return None


def _readings(shapes: Shapes, among: Arrays, name: str) -> Iterator[Timing]:
    values = among[name]

    def unlikeliness(timing: Timing) -> tuple[bool, bool]:
        first = timing.axes[name] == 0 and values.ndim > 1
        return timing.marker is None and first and timing.length <= values.shape[1], _is_width(timing)

    for timing in sorted(timings(among, name), key=unlikeliness):
        first = timing.axes[name] == 0 and values.ndim > 1
        if not first or (name == shapes.main and not items_are_apart(shapes.reference, among, name)):
            yield _untied(shapes, timing)


def _is_width(timing: Timing) -> bool:
    return timing.marker is None and timing.length in _USUAL_WIDTHS


def _untied(shapes: Shapes, timing: Timing) -> Timing:
    """Without the inputs that are as long by chance, as an enrolment clip may be."""
    inputs = timing.unpadded(shapes.given[0].inputs)
    names = shapes.reference.input_names(inputs)
    for name, at in list(timing.axes.items())[1:]:
        alone = Timing({name: at}, timing.length, None)
        tried = (alone.resize(inputs, length) for length in (timing.length // 2, 2 * timing.length))
        if not is_mask(names[name], inputs[name]) and all(accepts(shapes.reference, one) for one in tried):
            timing = replace(timing, axes={one: axis for one, axis in timing.axes.items() if one != name})
    return timing


def _measured(reference: Runner, inputs: Arrays, timing: Timing) -> FreeLength | None:
    name, axis = next(iter(timing.axes.items()))
    unit = "frames" if is_inexact(inputs[name].dtype) else "tokens"
    if is_waveform(inputs[name], axis):
        unit = "samples"
    resized = partial(timing.resize, timing.unpadded(inputs))

    @cache
    def takes(length: int) -> bool:
        return length == timing.length or accepts(reference, resized(length))

    lengths = find_range(takes, timing.length, _CHEAP[unit], 4 * _CHEAP[unit])
    if lengths is None:
        return None
    wanted = brief_length(reference, resized, lengths, max(_CHEAP[unit], lengths.least), unit)
    sizes = {size for values in inputs.values() for size in values.shape} - {timing.length}
    return FreeLength(unit, unit, timing, lengths, generic_length(lengths, wanted, sizes, takes) or timing.length)
