"""One step of a mapping, and the search for the layout that makes two arrays equal."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import combinations, permutations
from typing import Any

import numpy as np

from portamento.recipes.pattern import escape
from portamento.recipes.rule import Rule
from portamento.tensors import Array, Shape, Tensor
from portamento.tensors.size import numeric, size_of

Operations = dict[str, Any]
"""The keys of a recipe's rule, without its names."""

_SAMPLE = 256
_MOST_AXES = 5


@dataclass(frozen=True)
class Link:
    sources: tuple[str, ...]
    targets: tuple[str, ...]
    operations: Operations = field(default_factory=dict)

    def apply(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        names = {"from": list(map(escape, self.sources)), "to": list(map(escape, self.targets))}
        results = Rule.model_validate(names | self.operations).transform(
            [tensors[n] for n in self.sources], self.sources[0]
        )
        return dict(zip(self.targets, results, strict=True))


@dataclass
class Mapped:
    links: list[Link] = field(default_factory=list)
    ambiguous: list[str] = field(default_factory=list)
    """Each choice that the evidence didn't settle, and what was chosen."""

    @property
    def sources(self) -> set[str]:
        return {name for link in self.links for name in link.sources}

    @property
    def targets(self) -> set[str]:
        return {name for link in self.links for name in link.targets}


def _arrangements(have: Shape, want: Shape) -> Iterator[Operations]:
    """The plainest first."""

    def orders(rank: int) -> list[tuple[int, ...]]:
        # Reversing all axes is the usual way between frameworks, so it wins ties among axes of length 1.
        return sorted(list(permutations(range(rank)))[1:], reverse=True) if rank <= _MOST_AXES else []

    if have == want:
        yield {}
    exact = [order for order in orders(len(have)) if tuple(have[axis] for axis in order) == want]
    yield from ({"transpose": order} for order in exact)
    if have != want:
        yield {"reshape": want}
    yield from ({"transpose": order, "reshape": want} for order in orders(len(have)) if order not in exact)
    for order in orders(len(want)) if len(want) != len(have) else ():
        yield {"from_shape": tuple(want[axis] for axis in np.argsort(order)), "transpose": order}
    plainest: list[Operations] = [{}] if have == want else []
    for plain in plainest + [{"transpose": order} for order in exact]:
        axes = [axis for axis, length in enumerate(want) if length > 1]
        yield from (plain | {"flip": chosen} for count in (1, 2, 3) for chosen in combinations(axes, count))


def _arranged(values: Array, operations: Operations) -> Array:
    values = values.reshape(operations.get("from_shape", values.shape))
    values = np.flip(values.transpose(operations.get("transpose", range(values.ndim))), operations.get("flip", ()))
    return values.reshape(operations.get("reshape", values.shape))


def arrangements(source: Array, target: Array, tolerance: float = 0.0) -> Iterator[Operations]:
    """Each way to turn `source` into `target`. `tolerance` is a share of the target's largest value."""
    if source.size != target.size:
        return
    allowed = tolerance and tolerance * size_of(target).peak
    sample = (
        np.unravel_index(np.random.default_rng(0).integers(target.size or 1, size=_SAMPLE), target.shape)
        if target.size > 1
        else ...
    )

    def equal(a: Array, b: Array) -> bool:
        return bool(
            np.allclose(numeric(a), numeric(b), 0, allowed)
            if allowed
            else np.array_equal(a, b, equal_nan=a.dtype.kind == "f")
        )

    for operations in _arrangements(source.shape, target.shape):
        moved = _arranged(source, operations)
        if equal(moved[sample], target[sample]) and equal(moved, target):
            yield operations
