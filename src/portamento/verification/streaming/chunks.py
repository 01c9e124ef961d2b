"""How a stream is cut into chunks, and how the values of its chunks are joined again."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from portamento.model import Arrays, CannotRun
from portamento.tensors import Array, Shape


def along(axis: int, start: int, stop: int | None) -> tuple[slice, ...]:
    """The index of these steps of one axis."""
    return (*[slice(None)] * axis, slice(start, stop))


def padded(values: Array, axis: int, before: int) -> Array:
    return np.pad(values, [(before if other == axis else 0, 0) for other in range(values.ndim)])


@dataclass(frozen=True)
class Cutting:
    """Lengths are in steps of the input along time."""

    axes: Mapping[str, int]
    """The inputs that run along time, the main one first, and on what axis."""
    window: int
    hop: int
    context: int = 0
    """Zeros before the first step, where windows overlap."""
    skipped: int = 0
    """Steps at the start that the model doesn't get."""
    squeezed: bool = False
    """A chunk is one step, with no time axis."""

    @property
    def main(self) -> str:
        return next(iter(self.axes))

    @property
    def axis(self) -> int:
        return self.axes[self.main]

    def steps(self, inputs: Arrays) -> int:
        return int(inputs[self.main].shape[self.axis])

    def batch(self, inputs: Arrays) -> int:
        shape = inputs[self.main].shape
        if self.axis == 0:
            return int(shape[1]) if len(shape) > 2 else 1
        return int(shape[0])

    def chunks(self, steps: int) -> int:
        """Whole ones."""
        return max((steps + self.context - self.skipped - self.window) // self.hop + 1, 0)

    def length(self, chunks: int) -> int:
        """The steps that make up so many chunks, if none is skipped."""
        return (chunks - 1) * self.hop + self.window - self.context

    def cut(self, inputs: Arrays) -> Iterator[Arrays]:
        whole = {name: padded(inputs[name], axis, self.context) for name, axis in self.axes.items()}
        for index in range(self.chunks(self.steps(inputs))):
            start = self.skipped + index * self.hop
            chunk = dict(inputs)
            for name, axis in self.axes.items():
                window = whole[name][along(axis, start, start + self.window)]
                chunk[name] = np.array(window.squeeze(axis) if self.squeezed else window, order="C")
            yield chunk


@dataclass(frozen=True)
class Trim:
    """Frames that are left out at the start and at the end of a value."""

    axis: int
    head: int = 0
    tail: int = 0

    def __bool__(self) -> bool:
        return bool(self.head or self.tail)

    def apply(self, values: Array) -> Array:
        return values[along(self.axis, self.head, -self.tail or None)] if self else values

    def put(self, values: Array, trimmed: Array) -> Array:
        """A copy of the values, with others in place of the frames that are kept."""
        if trimmed.shape != self.apply(values).shape:
            raise CannotRun("a value of another shape can't be put into a stream")
        changed = np.array(values)
        self.apply(changed)[...] = trimmed
        return changed


@dataclass(frozen=True)
class Seam:
    """Where one value's chunks meet."""

    axis: int = 0
    stacked: bool = True
    """A chunk is one frame, and the axis is a new one."""
    last: bool = False
    """The value sums up the stream so far, so only the last chunk's counts."""

    def frames(self, shape: Shape) -> int:
        return 1 if self.stacked else shape[self.axis]

    def join(self, parts: Sequence[Array]) -> Array:
        """A value that grows from chunk to chunk, as a cache or its attention does, is filled out with zeros."""
        if self.last:
            return parts[-1]
        if len({part.ndim for part in parts}) > 1:
            raise CannotRun("a value has another number of axes in each chunk")
        parts = [np.expand_dims(part, self.axis) for part in parts] if self.stacked else parts
        shapes = np.array([part.shape for part in parts])
        lacking = shapes.max(axis=0) - shapes
        lacking[:, self.axis] = 0
        if lacking.any():
            parts = [np.pad(part, [(0, n) for n in more]) for part, more in zip(parts, lacking, strict=True)]
        return np.concatenate(parts, self.axis)

    def split(self, joined: Array, shapes: Sequence[Shape]) -> list[Array]:
        """Back into chunks of these shapes."""
        parts = []
        for shape, stop in zip(shapes, accumulate(map(self.frames, shapes)), strict=True):
            part = joined[along(self.axis, stop - self.frames(shape), stop)]
            part = part.squeeze(self.axis) if self.stacked else part
            parts.append(part[tuple(map(slice, shape))])
        return parts
