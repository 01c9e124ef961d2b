"""Lay the port's array out as the reference's: channels last, time first, heads split or merged."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from portamento.tensors import Array, Shape
from portamento.tensors.size import numeric

_MOST_AXES = 5
_SAMPLE = 2048


@dataclass(frozen=True)
class Rearrangement:
    """Drop axes of length 1, transpose, reshape to `middle`, transpose again."""

    first: tuple[int, ...]
    middle: Shape
    second: tuple[int, ...]
    shape: Shape

    @property
    def reorders(self) -> bool:
        return any(list(axes) != sorted(axes) for axes in (self.first, self.second))

    def apply(self, values: Array) -> Array:
        return values.squeeze().transpose(self.first).reshape(self.middle).transpose(self.second).reshape(self.shape)

    def undo(self, values: Array, shape: Shape) -> Array:
        """Back to the port's `shape`."""
        turned = tuple(_squeezed(shape)[axis] for axis in self.first)
        middle = values.squeeze().transpose(np.argsort(self.second))
        return middle.reshape(turned).transpose(np.argsort(self.first)).reshape(shape)


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)


def _orders(rank: int) -> Iterator[tuple[int, ...]]:
    return permutations(range(rank)) if rank <= _MOST_AXES else iter([tuple(range(rank))])


def layouts(port: Shape, reference: Shape) -> list[Rearrangement]:
    """Every way that one shape can be the other, the plainest first."""
    have, want = _squeezed(port), _squeezed(reference)
    if np.prod(have) != np.prod(want):
        return []
    stay, straight = tuple(range(len(have))), tuple(range(len(want)))
    if sorted(have) == sorted(want):
        turns = (axes for axes in _orders(len(have)) if tuple(have[axis] for axis in axes) == want)
        return [Rearrangement(axes, want, straight, reference) for axes in turns]
    found = [Rearrangement(axes, want, straight, reference) for axes in _orders(len(have))]
    for axes in list(_orders(len(want)))[1:]:
        found.append(Rearrangement(stay, tuple(want[axis] for axis in np.argsort(axes)), axes, reference))
    return found


def best_layout(port: Array, reference: Array) -> Rearrangement | None:
    options = layouts(port.shape, reference.shape)
    if len(options) < 2 or not reference.size:
        return options[0] if options else None
    sample = np.unravel_index(np.random.default_rng(0).integers(reference.size, size=_SAMPLE), reference.shape)
    wanted = numeric(reference[sample])
    with np.errstate(all="ignore"):
        misses = [float(np.nan_to_num(np.abs(numeric(o.apply(port)[sample]) - wanted)).mean()) for o in options]
    # Among layouts that are all wrong, the plainest is the one to report.
    best = int(np.argmin(misses))
    return options[best if misses[best] < 0.8 * misses[0] else 0]


def aligned(port: Array, reference: Array) -> Array | None:
    layout = best_layout(port, reference)
    return layout.apply(port) if layout else None
