"""An original that is a whole tensor, with its axes in any order."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import permutations

import numpy as np

from portamento.tensors import Array, Shape
from portamento.tensors.dtypes import FLOAT32
from portamento.verification.originals.bounds import RoundedValues
from portamento.verification.originals.match import Match, WeightSource

_SLICES = 8  # sampled along each axis,
_PER_SLICE = 8  # with so many elements of each
_MOST_AXES = 5
_RIVALS = 4  # candidates that fit, among which the nearest is taken
_LEAST_VALUES = 16
_NEARLY_ALL = 0.9
_MOST_SAMPLES = 0.75  # a wrong row may be an eighth of them
_FAR_STEPS = 3


@dataclass(frozen=True)
class Arranged:
    source: WeightSource
    axes: tuple[int, ...]
    flipped: tuple[int, ...] = ()

    def view(self, values: Array) -> Array:
        return (np.flip(values, self.flipped) if self.flipped else values).transpose(self.axes)

    def read(self) -> Array:
        return self.view(self.source.read())


def _arrangements(source: WeightSource) -> Iterator[Arranged]:
    axes = tuple(range(len(source.shape)))
    # A transposed conv's kernel may be mirrored. Its own axes are the first or the last, by framework.
    kernel = max(len(axes) - 2, 1)
    for flipped in dict.fromkeys(((), axes[:kernel], axes[-kernel:])):
        for order in permutations(axes) if len(axes) <= _MOST_AXES else [axes]:
            yield Arranged(source, order, flipped)


@cache
def sampled(shape: Shape) -> Array:
    """Flat positions, as (axis, slice, element): a slice's elements have the same index along that axis."""
    random = np.random.default_rng(0)
    index = np.stack([random.integers(length, size=(len(shape), _SLICES, _PER_SLICE)) for length in shape])
    if len(shape) > 1:
        for axis in range(len(shape)):
            index[axis, axis] = index[axis, axis, :, :1]
    return np.asarray(np.ravel_multi_index(tuple(index), shape))


@dataclass(frozen=True)
class Samples:
    """Every candidate for one shape, and enough of each to reject it unread."""

    candidates: list[Arranged]
    values: Array  # (candidate, axis, slice, element)
    leeways: Array
    margins: Array
    ranks: Array


class Layouts:
    def __init__(self, sources: Iterable[WeightSource], used: Collection[str] = ()) -> None:
        self._by_size: dict[int, list[WeightSource]] = defaultdict(list)
        for source in sources:
            self._by_size[source.size].append(source)
        self._used = used
        self._samples: dict[Shape, Samples] = {}

    def of_size(self, size: int) -> list[WeightSource]:
        return self._by_size.get(size, [])

    def samples(self, shape: Shape) -> Samples:
        if shape not in self._samples:
            positions = sampled(shape)
            candidates, rows = [], []
            for source in self.of_size(int(np.prod(shape))):
                values = source.read()
                for one in _arrangements(source):
                    candidates.append(one)
                    rows.append(one.view(values).flat[positions])
            self._samples[shape] = Samples(
                candidates,
                np.array(rows, FLOAT32).reshape(-1, *positions.shape),
                np.array([one.source.leeway for one in candidates], FLOAT32).reshape(-1, 1, 1, 1),
                np.array([one.source.margin for one in candidates], FLOAT32).reshape(-1, 1, 1, 1),
                np.array([one.source.rank for one in candidates], int),
            )
        return self._samples[shape]

    def nearest(self, stored: RoundedValues) -> Arranged | None:
        samples = self.samples(stored.shape)
        probe = stored.reshape(-1)[sampled(stored.shape)]
        passed = np.flatnonzero(probe.holds(samples.values, samples.leeways, samples.margins).all((1, 2, 3)))
        # Of equal tensors, each should be the source of one of the port's.
        order = sorted(
            (samples.ranks[n], probe.distance(samples.values[n]), self._is_used(samples.candidates[n].source), n)
            for n in passed
        )
        fitting: list[tuple[int, float, int]] = []
        for place, (rank, _, _, n) in enumerate(order):
            one = samples.candidates[n]
            values = one.read().reshape(stored.shape)
            if stored.fits(values, one.source.leeway, one.source.margin):
                if len(order) == 1:
                    return one
                fitting.append((rank, stored.distance(values), place))
                if len(fitting) == _RIVALS or not fitting[-1][1]:
                    break
        return samples.candidates[order[min(fitting)[2]][3]] if fitting else None

    def find(self, stored: RoundedValues) -> Match | None:
        found = self.nearest(stored)
        return Match(found.read, found.source.names) if found else None

    def all_but_a_few(self, stored: RoundedValues) -> Match | None:
        """An original of all but a few values, which are too far off for any quantiser. They stay as they are."""
        samples = self.samples(stored.shape)
        if not samples.candidates or stored.size < _LEAST_VALUES:
            return None
        probe = stored.reshape(-1)[sampled(stored.shape)]
        shares = probe.holds(samples.values, samples.leeways, samples.margins).mean((1, 2, 3))
        if shares.max() < _MOST_SAMPLES:
            return None
        one = samples.candidates[int(shares.argmax())]
        values = one.read().reshape(stored.shape)
        inside = stored.holds(values, one.source.leeway, one.source.margin)
        if inside.all() or inside.mean() < _NEARLY_ALL or np.mean(stored.values[inside] != 0) < 0.5:
            return None
        others, wanted = stored[~inside].closed(), values[~inside]
        pruned = not others.values.any() and np.abs(wanted).max() <= np.abs(values[inside]).min()
        far = ~(np.abs(wanted - others.values) <= _FAR_STEPS * (others.high - others.low))
        # It has no sources, since it isn't that weight.
        return None if pruned or far.mean() < 0.5 else Match.of(np.where(inside, values, stored.values), ())

    def _is_used(self, source: WeightSource) -> bool:
        return all(name in self._used for name in source.names)
