"""The ways to make an original from one set of tensors, from the plainest to the most contrived."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate

import numpy as np

from portamento.tensors import Array, Shape
from portamento.verification.originals import derived
from portamento.verification.originals.assembled import Assembler
from portamento.verification.originals.biases import Biases
from portamento.verification.originals.bounds import Stored
from portamento.verification.originals.gains import Scaled, scalings
from portamento.verification.originals.layouts import Layouts
from portamento.verification.originals.match import ESTIMATE, Match, Source, best, joined, squeezed
from portamento.verification.originals.scalars import Scalars


class Pool:
    """Nothing is read until a search needs it."""

    def __init__(
        self,
        tensors: Sequence[Source],
        scalars: Scalars,
        epsilons: Callable[[], Mapping[str, float]],
        used: Collection[str],
    ) -> None:
        self._tensors = tensors
        self._scalars = scalars
        self._epsilons = epsilons
        self._sources = [*tensors, *derived.folded_weight_norms(tensors), *derived.summed_biases(tensors)]
        self.whole = Layouts(self._sources, used)

    @cached_property
    def _assembler(self) -> Assembler:
        return Assembler(self._sources)

    @cached_property
    def _biases(self) -> Biases:
        return Biases([*self._sources, *derived.thirds(self._sources)])

    @cached_property
    def _thirds(self) -> Layouts:
        return Layouts(derived.thirds(self._sources))

    @cached_property
    def _norms(self) -> Layouts:
        return Layouts(derived.batch_norms(self._tensors, self._epsilons))

    @cached_property
    def _functions(self) -> Layouts:
        return Layouts(derived.functions(self._tensors))

    @cached_property
    def _unfolded(self) -> Layouts:
        return Layouts(derived.unfolded_gains(self._tensors))

    def rearranged(self, stored: Stored, reread: Callable[[], Array]) -> Iterator[Match | None]:
        """With no arithmetic but a weight norm's."""
        yield self.whole.find(stored)
        yield self._assembler.find(stored, reread)

    def computed(self, stored: Stored) -> Iterator[Match | None]:
        yield from self._folded(stored)
        for axis, lengths in self._splits(stored.shape):
            yield self._in_parts(stored, axis, lengths)
        if len(stored.shape) == 1:
            yield self._functions.find(stored)
            yield self._unfolded.find(stored)

    def bias(self, stored: Stored) -> Match | None:
        return self._biases.find(stored, self._norms.of_size(stored.size))

    def _folded(self, stored: Stored) -> Iterator[Match | None]:
        if len(stored.shape) == 1:
            yield self.bias(stored)
            yield self._norms.find(stored)
        for layouts in (self.whole, self._thirds):
            yield from (self._with_gain(stored, scaled) for scaled in scalings(stored, layouts))

    def _with_gain(self, stored: Stored, scaled: Scaled) -> Match | None:
        gain, source, sure = self._gain(scaled)
        names = source.names if source else ()
        compute = scaled.times(gain)
        # The gain's bounds were widened for float32's arithmetic, and so is its product's.
        if not stored.fits(compute(), scaled.base.source.leeway + (source.leeway if source else 0) + 2e-6):
            return None
        if sure:
            self._biases.learn(scaled, gain, source, names)
        return Match(compute, joined(scaled.base.source.names, names), 0.0 if sure else ESTIMATE)

    def _gain(self, scaled: Scaled) -> tuple[Array, Source | None, bool]:
        """Its values, what it is made from, and whether it is more than a fit."""
        if scaled.axis is None:
            number, sure = self._scalars.meant(scaled.gain)
            return np.array([number]), None, sure
        for layouts in (self.whole, self._norms, self._functions):
            if found := layouts.nearest(scaled.gain):
                return found.read().reshape(-1), found.source, True
        for layouts in (self.whole, self._norms, self._functions):
            for twice in scalings(scaled.gain, layouts):
                number, sure = self._scalars.meant(twice.gain)
                if sure:
                    return twice.times(np.array([number]))(), twice.base.source, True
        return scaled.gain.values, None, False

    @cached_property
    def _shapes(self) -> set[Shape]:
        return {tuple(sorted(source.shape)) for source in (*self._sources, *derived.thirds(self._sources))}

    def _splits(self, shape: Shape) -> Iterator[tuple[int, list[int]]]:
        """Ways to cut a fused tensor into some that the reference has: evenly, or as a query and two smaller ones."""
        known = sorted({length for one in self._shapes for length in one if length > 1})
        for axis in dict.fromkeys((0, len(shape) - 1)):
            total = shape[axis]
            even = [[total // count] * count for count in (3, 2, 4) if total % count == 0 and total > count]
            grouped = [[total - 2 * n, n, n] for n in known if 3 * n < total and total % n == 0]
            for lengths in (*even, *grouped):
                parts = (squeezed((*shape[:axis], length, *shape[axis + 1 :])) for length in lengths)
                if all(tuple(sorted(part)) in self._shapes for part in parts):
                    yield axis, lengths

    def _in_parts(self, stored: Stored, axis: int, lengths: list[int]) -> Match | None:
        """Each part may have a gain of its own, as a query has."""
        parts: list[tuple[Shape, Match]] = []
        for stop, length in zip(accumulate(lengths), lengths, strict=True):
            part = stored[(slice(None),) * axis + (slice(stop - length, stop),)]
            part = Stored(*map(np.ascontiguousarray, (part.values, part.low, part.high)))
            if part.values.any():
                found = self.whole.find(part) or self._thirds.find(part) or best(self._folded(part))
            else:
                found = Match.of(part.values, ())
            if found is None:
                return None
            parts.append((part.shape, found))
        return Match(
            lambda: np.concatenate([match.compute().reshape(shape) for shape, match in parts], axis),
            joined(*(match.sources for _, match in parts)),
            max(match.unknown for _, match in parts),
        )
