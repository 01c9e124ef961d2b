"""Where time runs in a network's own inputs, and which of them says how long each item is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from portamento.model import Arrays
from portamento.tensors import Array, Shape
from portamento.tensors.dtypes import is_float
from portamento.tensors.size import masked, numeric

_MASK = re.compile(r"mask|pad|bias|len", re.IGNORECASE)
_STATE = re.compile(r"state|cache|past|mem|hidden$|^[hc](_?\d*|x|_in)$", re.IGNORECASE)


def shorter(length: int) -> int:
    """About 0.6 of it, and odd, so that strides leave a remainder."""
    return int(length * 0.6) | 1


def is_constant(values: Array) -> bool:
    return not values.size or bool((values == values.flat[0]).all())


def is_mask(name: str, values: Array) -> bool:
    if _MASK.search(name) or values.dtype.kind == "b" or masked(values) is not None:
        return True
    return not is_constant(values) and bool(np.isin(numeric(values), (0, 1)).all())


def main_input(inputs: Arrays, names: Mapping[str, str]) -> str:
    """The audio, features or tokens. `names` are what the model itself calls its inputs."""

    def unlikeliness(name: str) -> tuple[bool, ...]:
        values, own_name = inputs[name], names.get(name, name)
        return (
            values.size <= 1,
            is_mask(own_name, values),
            bool(_STATE.search(own_name)),
            values.ndim < 2 and values.size < 16,
        )

    return min(inputs, key=unlikeliness)


@dataclass(frozen=True)
class Timing:
    """One reading of the inputs."""

    axes: dict[str, int]
    """The inputs that run along time, the main one first, and on what axis."""
    length: int
    marker: str | None
    """The input that says how long each item is: lengths, or a mask."""

    def lengths(self, inputs: Arrays) -> list[int]:
        if self.marker is None:
            return [self.length]
        marker = inputs[self.marker]
        if marker.ndim == 1:
            return list(map(int, marker))
        rows = marker.reshape(len(marker), -1)
        return list(map(int, (rows == rows[:, :1]).sum(axis=1)))

    def resize(self, inputs: Arrays, length: int, real: int | None = None) -> Arrays:
        """To `length`, from the first `real` steps."""
        real = real or self.length
        # Running back and forth through the signal gives a longer one with no jump in it.
        turn = np.arange(length) % (2 * real)
        index = np.minimum(turn, 2 * real - 1 - turn)
        resized = {name: a.take(index, self.axes[name]) if name in self.axes else a for name, a in inputs.items()}
        for name, axis in list(self.axes.items())[1:]:
            if _counts_up(inputs[name], axis):  # positions go on counting
                steps = np.arange(length).reshape([-1 if n == axis else 1 for n in range(inputs[name].ndim)])
                resized[name] = (inputs[name].take([0], axis) + steps).astype(inputs[name].dtype)
        if self.marker and self.marker not in self.axes:
            resized[self.marker] = np.full_like(inputs[self.marker], length)
        return resized

    def unpadded(self, inputs: Arrays) -> Arrays:
        """In the same shapes, with every item filled out from the part that is real in all of them."""
        shortest = min(self.lengths(inputs))
        return inputs if shortest == self.length else self.resize(inputs, self.length, shortest)

    def pad(self, first: Arrays, second: Arrays, length: int) -> Arrays:
        """A batch of two items of the full length, the second cut to `length`."""
        batch = {name: np.concatenate([a, second[name]]) if a.shape[:1] == (1,) else a for name, a in first.items()}
        return self.with_padding(batch, length)

    def with_padding(self, inputs: Arrays, length: int) -> Arrays:
        """In the same shapes, with the last item cut to `length`."""
        batch = {name: a.copy() for name, a in inputs.items()}
        for name, axis in self.axes.items():
            tail = np.moveaxis(batch[name][-1], axis - 1, 0)[length:]
            tail[...] = (tail == 0) if name == self.marker else 0
        if self.marker not in self.axes:
            batch[str(self.marker)][-1] = length
        return batch


def _counts_up(values: Array, axis: int) -> bool:
    return values.dtype.kind in "iu" and bool((np.diff(values, axis=axis) == 1).all())


def _marks_padding(values: Array, shape: Shape) -> bool:
    """`shape` is (batch, time). A mask may have axes of length 1 besides."""
    fits = (
        values.ndim > 1
        and len(values) == shape[0]
        and values.size == shape[0] * shape[1]
        and shape[1] in values.shape[1:]
    )
    if not fits or not np.isin(values, (0, 1)).all():
        return False
    values = values.reshape(shape)
    changes = np.abs(np.diff(values.astype(int))).sum(axis=1)
    return bool((changes <= 1).all() and (values[:, 0] == values[0, 0]).all())


def timings(inputs: Arrays, main: str) -> list[Timing]:
    """The readings of the inputs, likeliest first: an axis that lengths or a mask vouch for, then long axes."""
    shape, found = inputs[main].shape, []
    for axis, length in enumerate(shape):
        others = {name: a for name, a in inputs.items() if name != main and axis}
        counts = [
            name
            for name, a in others.items()
            if a.dtype.kind in "iu" and a.shape == shape[:1] and a.min() > 0 and length // 2 < a.max() <= length
        ]
        markers = counts + [name for name, a in others.items() if _marks_padding(a, (shape[0], length))]
        along = {name: a.shape.index(length, 1) for name, a in others.items() if length in a.shape[1:]}
        marker = markers[0] if markers else None
        found.append(Timing({main: axis} | along, length, marker))
        if set(along) - {marker}:  # another input may have that length by chance
            found.append(Timing({main: axis} | {n: at for n, at in along.items() if n == marker}, length, marker))

    def unlikeliness(timing: Timing) -> tuple[bool, bool, int]:
        # A first axis that is shorter than the second is a batch.
        may_be_batch = timing.axes[main] == 0 and len(shape) > 1 and timing.length <= shape[1]
        return timing.marker is None, may_be_batch, -timing.length

    return sorted((timing for timing in found if timing.length > 3), key=unlikeliness)


def item_of(inputs: Arrays, index: int, batch: int) -> Arrays:
    return {name: a[index : index + 1] if a.shape[:1] == (batch,) else a for name, a in inputs.items()}


def is_waveform(values: Array, axis: int) -> bool:
    """Long, and with at most two channels beside the batch."""
    channels = values.size // values.shape[axis] // (len(values) if axis else 1)
    return is_float(values.dtype) and values.shape[axis] >= 256 and channels <= 2


def valid_part(padded: Shape, alone: Shape, index: int, batch: int) -> tuple[slice, ...] | None:
    """Where item `index` lies in a layer's padded output, going by that layer's shape when it ran alone."""
    if len(padded) != len(alone) or any(short > long for long, short in zip(padded, alone, strict=True)):
        return None
    axis = next((n for n, lengths in enumerate(zip(padded, alone, strict=True)) if lengths == (batch, 1)), None)
    if axis is None:
        return None
    return tuple(slice(index, index + 1) if n == axis else slice(length) for n, length in enumerate(alone))
