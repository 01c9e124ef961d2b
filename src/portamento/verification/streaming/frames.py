"""Find time in two models' values, and which frame of one is which of the other, whatever their layouts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from portamento.tensors import Array, Shape
from portamento.tensors.size import numeric
from portamento.verification.streaming.chunks import Seam
from portamento.verification.tolerance import signal_of

ALIKE = 1e-3
"""Of a value's size. This only lines frames up: they are then compared at the usual tolerance."""

_QUANTILES = 8
_SAMPLED_FRAMES = 48
_AS_GOOD = 3  # times the least error: a longer delay has to be plainly better than a shorter one
_ROUNDING = 1e-6
_SAME_FRAME = 1e-5


def fingerprints(values: Array, axis: int) -> Array:
    """(frames, quantiles): of each frame's values, which no order of the other axes changes."""
    frames = np.moveaxis(numeric(signal_of(values)), axis, 0).reshape(values.shape[axis], -1)
    picked = np.unique(np.linspace(0, frames.shape[1] - 1, _QUANTILES).round().astype(int))
    return np.asarray(np.nan_to_num(np.sort(frames, axis=1)[:, picked].astype(np.float64), posinf=0, neginf=0))


@dataclass(frozen=True, eq=False)
class StreamValue:
    """A value over a whole stream, with one of its axes taken as time."""

    name: str
    parts: Sequence[Array]
    seam: Seam

    @cached_property
    def shape(self) -> Shape:
        shapes = np.array([part.shape for part in self.parts], int)
        shape = list(map(int, shapes.max(axis=0)))
        if self.seam.stacked:
            shape.insert(self.seam.axis, len(self.parts))
        else:
            shape[self.seam.axis] = int(shapes[:, self.seam.axis].sum())
        return tuple(shape)

    @property
    def frames(self) -> int:
        return self.shape[self.seam.axis]

    @property
    def frame(self) -> Shape:
        return self.shape[: self.seam.axis] + self.shape[self.seam.axis + 1 :]

    @property
    def frame_size(self) -> int:
        return int(np.prod(self.frame))

    @cached_property
    def prints(self) -> Array:
        return fingerprints(self.seam.join(self.parts), self.seam.axis)

    @cached_property
    def scale(self) -> float:
        return float(np.sqrt(np.square(self.prints).mean())) or 1.0


def whole_tracks(name: str, values: Array) -> list[StreamValue]:
    return [
        StreamValue(name, [values], Seam(axis, stacked=False)) for axis, length in enumerate(values.shape) if length > 1
    ]


def chunked_tracks(name: str, parts: Sequence[Array]) -> Iterator[StreamValue]:
    """One for each way of joining that gives another order of values."""
    if len({part.ndim for part in parts}) > 1 or not parts[-1].size:
        return
    yield StreamValue(name, parts, Seam())
    for axis, length in enumerate(parts[-1].shape):
        if length > 1 or parts[0].shape[axis] != length:
            yield StreamValue(name, parts, Seam(axis, stacked=False))


def laid_like(port: StreamValue, reference: StreamValue) -> StreamValue:
    """Where a chunk is one frame, time may go anywhere. It is put where the reference has it."""
    if not port.seam.stacked:
        return port
    axis, shape = reference.seam.axis, port.parts[-1].shape
    if len(shape) == len(reference.shape) and shape[axis] == 1:
        return StreamValue(port.name, port.parts, Seam(axis, stacked=False))
    return StreamValue(port.name, port.parts, Seam(min(axis, len(shape))))


def delay_between(reference: StreamValue, port: StreamValue) -> int | None:
    """By how many frames the port is late, judged well into the stream. None if it is not the same value."""
    frames = min(reference.frames, port.frames)
    first, last = frames // 4, max(frames // 2, 1)
    sampled = np.unique(np.linspace(first, last, _SAMPLED_FRAMES).astype(int))
    delays = np.arange(port.frames - last)
    if not delays.size or last >= reference.frames:
        return None
    errors = np.abs(port.prints[delays[:, None] + sampled] - reference.prints[sampled]).mean(axis=(1, 2))
    errors /= reference.scale
    if errors.min() > ALIKE:
        return None
    return int(np.argmax(errors <= _AS_GOOD * errors.min() + _ROUNDING))


def agrees_throughout(reference: StreamValue, port: StreamValue, delay: int, within: float) -> bool:
    frames = min(reference.frames, port.frames - delay)
    errors = np.abs(port.prints[delay : delay + frames] - reference.prints[:frames])
    return bool(errors.max() <= within * np.abs(reference.prints).max())


def starts_alike(reference: StreamValue, port: StreamValue, delay: int = 0) -> bool:
    error = np.abs(port.prints[delay] - reference.prints[0]).max()
    return bool(error <= _SAME_FRAME * np.abs(reference.prints).max())


def first_change(before: StreamValue, after: Sequence[Array]) -> int | None:
    """The first frame that is otherwise in another run."""
    changed = changed_frames(before, after, _ROUNDING)
    return int(changed[0]) if changed.size else None


def changed_frames(before: StreamValue, after: Sequence[Array], beyond: float = 0.0) -> Array:
    """`beyond` is a share of the value's size."""
    one, other = (numeric(signal_of(before.seam.join(parts))).astype(float) for parts in (before.parts, after))
    if one.shape != other.shape:
        return np.zeros(0, int)
    moved = np.abs(one - other) > beyond * np.abs(one).max()
    return np.flatnonzero(np.moveaxis(moved, before.seam.axis, 0).reshape(before.frames, -1).any(axis=1))
