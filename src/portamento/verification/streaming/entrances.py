"""A layer's input over a whole stream. A conv gets its cache too, so the inputs of its chunks overlap."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from portamento.model import CannotRun
from portamento.tensors import Array, Shape
from portamento.verification.streaming.chunks import Seam, along, padded


@dataclass(frozen=True)
class Entrance:
    seam: Seam
    shape: Shape
    """In one chunk."""
    overlap: int = 0
    """Frames that the chunk before had too."""

    def join(self, parts: Sequence[Array]) -> Array:
        """It starts with the first cache, as the input of an offline conv starts with its padding."""
        new = [part[along(self.seam.axis, self.overlap, None)] if self.overlap else part for part in parts[1:]]
        return self.seam.join([parts[0], *new])

    def split(self, joined: Array, chunks: int) -> list[Array]:
        axis, frames = self.seam.axis, self.seam.frames(self.shape)
        hop = frames - self.overlap
        wanted = self.join([np.zeros(self.shape, bool)] * chunks).shape
        if joined.ndim == len(wanted) and joined.shape[axis] == chunks * hop:  # the offline conv pads for itself
            joined = padded(joined, axis, self.overlap)
        if joined.shape != wanted:
            raise CannotRun("an input of another shape can't be cut into chunks")
        return [joined[along(axis, n * hop, n * hop + frames)].reshape(self.shape) for n in range(chunks)]


def entrance_of(parts: Sequence[Array], output: Shape, seam: Seam) -> Entrance | None:
    """From a layer's inputs, and the shape and seam of its output in one chunk. None if time can't be found in them."""
    shape = parts[0].shape
    if any(part.shape != shape for part in parts):
        return None
    frames = seam.frames(output)
    axes = [seam.axis] if len(shape) == len(output) and not seam.stacked else range(len(shape))
    for axis in axes:
        for overlap in range(shape[axis] - frames, 0, -frames):
            if _overlaps(parts, axis, overlap):
                return Entrance(Seam(axis, stacked=False), shape, overlap)
    if seam.stacked:
        alike = len(shape) == len(output) and sum(a != b for a, b in zip(shape, output, strict=True)) <= 1
        return Entrance(seam, shape) if alike else None
    fitting = [axis for axis in axes if shape[axis] == frames]
    return Entrance(Seam(fitting[0], stacked=False), shape) if len(fitting) == 1 else None


def _overlaps(parts: Sequence[Array], axis: int, frames: int) -> bool:
    ends = [(a[along(axis, -frames, None)], b[along(axis, 0, frames)]) for a, b in pairwise(parts)]
    return any(end.any() for end, _ in ends) and all(np.array_equal(end, start) for end, start in ends)
