"""The sizes that a caller of an exported file can choose, each as a number to turn."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from portamento.backends.export import BATCH, FreeAxis
from portamento.exporting.axes import FreeLength, Shapes
from portamento.exporting.batches import rebatched
from portamento.exporting.lengths import Range
from portamento.model import Arrays
from portamento.verification.timing import Timing

_AN_HOUR = {"samples": 3600 * 16_000, "frames": 3600 * 100, "tokens": 3600 * 20}
_LARGEST_BATCH = 1024
_MOST_MADE_VALUES = 2**21


@dataclass(frozen=True)
class Dial:
    axis: str
    """Empty for how much of an input is real, which no file can bound."""
    unit: str
    sizes: Range
    start: int
    farthest: int
    """How far it is swept."""
    turned: Callable[[int], Arrays]
    outline: Callable[[int], Arrays]
    """The same shapes, with no values in those that are large."""

    def words(self, size: int) -> str:
        if self.axis == BATCH:
            return f"a batch of {size:,}"
        return f"1 {self.unit.removesuffix('s')}" if size == 1 else f"{size:,} {self.unit}"


def free_lengths(shapes: Shapes, axes: Sequence[FreeAxis], example: Arrays) -> list[FreeLength]:
    """An axis that wasn't found by running, such as that of a growing cache, is taken as it is declared."""
    known = {length.name: length for length in shapes.lengths}
    found = []
    for axis in (axis for axis in axes if axis.name != BATCH):
        name, at = next(iter(axis.places.items()))
        size = example[name].shape[at]
        lengths = Range(max(axis.least, axis.multiple), axis.multiple, axis.most)
        declared = FreeLength(axis.name, "frames", Timing(dict(axis.places), size, None), lengths, size)
        found.append(known.get(axis.name, declared))
    return found


def dials_of(shapes: Shapes, axes: Sequence[FreeAxis], inputs: Arrays) -> Iterator[Dial]:
    for length in free_lengths(shapes, axes, inputs):
        turned = partial(length.resized, inputs)
        outline = partial(_outline, length, inputs)
        yield Dial(length.name, length.unit, length.lengths, length.of(inputs), _AN_HOUR[length.unit], turned, outline)
    for axis in (axis for axis in axes if axis.name == BATCH):
        name, at = next(iter(axis.places.items()))
        turned = partial(rebatched, inputs, axis.places)
        yield Dial(BATCH, "items", Range(1), inputs[name].shape[at], _LARGEST_BATCH, turned, turned)


def padding_dials(shapes: Shapes, inputs: Arrays) -> Iterator[Dial]:
    """For the last item, and for all of them: some models need one item to fill its batch."""
    for length in (length for length in shapes.lengths if length.timing.marker):
        full = length.of(inputs)
        sizes = replace(length.lengths, most=full)
        for items in sorted({1, len(inputs[str(length.timing.marker)])}):
            turned = partial(_padded, length, length.resized(inputs, full), items)
            unit = f"real {length.unit} of {full:,}" + (" in every item" if items > 1 else "")
            yield Dial("", unit, sizes, full, full, turned, turned)


def _padded(length: FreeLength, inputs: Arrays, items: int, real: int) -> Arrays:
    if real == length.of(inputs):
        return inputs
    names = {*length.timing.axes, length.timing.marker}
    for _ in range(items):
        rolled = {name: np.roll(values, 1, 0) if name in names else values for name, values in inputs.items()}
        inputs = length.padded(rolled if items > 1 else inputs, real)
    return inputs


def _outline(length: FreeLength, inputs: Arrays, size: int) -> Arrays:
    current, marker = length.of(inputs), length.timing.marker
    if all(inputs[name].size // current * size <= _MOST_MADE_VALUES for name in length.timing.axes):
        return length.resized(inputs, size)
    outline = dict(inputs)
    if marker and marker not in length.timing.axes:
        outline[marker] = np.full_like(inputs[marker], size)
    for name, at in length.timing.axes.items():
        values = inputs[name]
        outline[name] = np.broadcast_to(values.take([0], at), (*values.shape[:at], size, *values.shape[at + 1 :]))
    return outline
