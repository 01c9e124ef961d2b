"""The ways to make an original from one set of tensors, from the plainest to the most contrived."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate

import numpy as np

from portamento.tensors import Array, Computed, Shape
from portamento.tensors.dtypes import FLOAT32
from portamento.verification.originals import derived
from portamento.verification.originals.assembled import Assembler
from portamento.verification.originals.biases import Biases
from portamento.verification.originals.bounds import RoundedValues
from portamento.verification.originals.fourier import fourier_table
from portamento.verification.originals.gains import Scaled, scalings
from portamento.verification.originals.layouts import Layouts
from portamento.verification.originals.match import ESTIMATE, Match, WeightSource, best, joined, squeezed
from portamento.verification.originals.scalars import Scalars

_MOST_GROUPS = 32


def _by_output(groups: int, kernel: Array) -> Array:
    """(in, out per group, ...) as (out, the rest)."""
    inputs, outputs = kernel.shape[:2]
    return kernel.reshape(groups, inputs // groups, outputs, -1).swapaxes(1, 2).reshape(groups * outputs, -1)


def _by_input(groups: int, shape: Shape, compute: Callable[[], Array]) -> Array:
    return compute().reshape(groups, shape[1], shape[0] // groups, -1).swapaxes(1, 2).reshape(shape)


def _viewed(source: WeightSource, view: Callable[[Array], Array], shape: Shape) -> WeightSource:
    return replace(source, tensor=Computed(shape, FLOAT32, lambda: view(source.read())))


class Pool:
    """Nothing is read until a search needs it."""

    def __init__(
        self,
        tensors: Sequence[WeightSource],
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

    def rearranged(self, stored: RoundedValues, reread: Callable[[], Array]) -> Iterator[Match | None]:
        """With no arithmetic but a weight norm's."""
        yield self.whole.find(stored)
        yield self._assembler.find(stored, reread)

    def computed(self, stored: RoundedValues) -> Iterator[Match | None]:
        yield from self._folded(stored)
        for axis, lengths in self._splits(stored.shape):
            yield self._in_parts(stored, axis, lengths)
        if len(stored.shape) == 1:
            yield self._functions.find(stored)
            yield self._unfolded.find(stored)
        else:
            yield from self._in_groups(stored)
            yield fourier_table(stored, self._tensors)

    def of_one_channel(self, stored: RoundedValues) -> Match | None:
        """A single number would fit too much else. Only what a batch norm of one channel makes is tried."""
        return best(self._from_norms(stored)) if self._norms.of_size(1) else None

    def _from_norms(self, stored: RoundedValues) -> Iterator[Match | None]:
        yield self._biases.find(stored, self._norms.of_size(stored.size))
        yield self._norms.find(stored)

    def _folded(self, stored: RoundedValues) -> Iterator[Match | None]:
        if len(stored.shape) == 1:
            yield from self._from_norms(stored)
        for layouts in (self.whole, self._thirds):
            yield from (self._with_gain(stored, scaled) for scaled in scalings(stored, layouts))

    def _with_gain(self, stored: RoundedValues, scaled: Scaled) -> Match | None:
        gain, source, sure = self._gain(scaled)
        names = source.names if source else ()
        compute = scaled.times(gain)
        # The gain's bounds were widened for float32's arithmetic, and so is its product's.
        if not stored.fits(compute(), scaled.base.source.leeway + (source.leeway if source else 0) + 2e-6):
            return None
        if sure:
            self._biases.learn(scaled, gain, source, names)
        return Match(compute, joined(scaled.base.source.names, names), 0.0 if sure else ESTIMATE)

    def _gain(self, scaled: Scaled) -> tuple[Array, WeightSource | None, bool]:
        """Its values, what it is made from, and whether it is more than a fit."""
        for layouts in (self.whole, self._norms, self._functions):
            if found := layouts.nearest(scaled.gain):
                return found.read().reshape(-1), found.source, True
        if scaled.axis is None:
            return self._number(scaled.gain)
        for layouts in (self.whole, self._norms, self._functions):
            for twice in scalings(scaled.gain, layouts):
                number, sure = self._scalars.meant(twice.gain)
                if sure:
                    return twice.times(np.array([number]))(), twice.base.source, True
        return scaled.gain.values, None, False

    def _number(self, gain: RoundedValues) -> tuple[Array, WeightSource | None, bool]:
        """Or one that came after a batch norm of one channel."""
        number, sure = self._scalars.meant(gain)
        for scale in () if sure else self._norms.of_size(1):
            if scale.shift and not scale.rank and (factor := scale.read()).all():
                ends = np.sort([gain.low / factor, gain.high / factor], axis=0)
                rest, known = self._scalars.meant(RoundedValues(gain.values / factor, *ends))
                if known:
                    return factor * rest, scale, True
        return np.array([number]), None, sure

    def _in_groups(self, stored: RoundedValues) -> Iterator[Match | None]:
        """A batch norm in a grouped transposed conv, whose output channels are spread over two axes."""
        shape = stored.shape
        alike = [source for source in self.whole.of_size(stored.size) if source.shape == shape]
        for groups in range(2, min(shape[0], _MOST_GROUPS + 1)):
            if alike and shape[0] % groups == 0 and self._norms.of_size(groups * shape[1]):
                rows = partial(_by_output, groups)
                turned = RoundedValues(rows(stored.values), rows(stored.low), rows(stored.high))
                layouts = Layouts(_viewed(one, rows, turned.shape) for one in alike)
                for scaled in scalings(turned, layouts):
                    if match := self._with_gain(turned, scaled):
                        yield replace(match, compute=partial(_by_input, groups, shape, match.compute))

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

    def _in_parts(self, stored: RoundedValues, axis: int, lengths: list[int]) -> Match | None:
        """Each part may have a gain of its own, as a query has."""
        parts: list[tuple[Shape, Match]] = []
        for stop, length in zip(accumulate(lengths), lengths, strict=True):
            part = stored[(slice(None),) * axis + (slice(stop - length, stop),)]
            part = RoundedValues(*map(np.ascontiguousarray, (part.values, part.low, part.high)))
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
