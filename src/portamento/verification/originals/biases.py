"""A bias that took in what was folded into its weight: `bias * scale + shift`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT64
from portamento.verification.originals.bounds import ARITHMETIC, RoundedValues
from portamento.verification.originals.gains import Scaled
from portamento.verification.originals.lines import COINCIDENCE
from portamento.verification.originals.match import Match, WeightSource, joined
from portamento.verification.originals.names import layer_and_role

_SAMPLED = 12
_TRIED = 16


@dataclass(frozen=True)
class BiasFold:
    scale: Array | float
    shift: Array | float
    names: tuple[str, ...]
    margin: float = 0.0
    rank: int = 0


def _of_norm(scale: WeightSource) -> BiasFold:
    assert scale.shift is not None
    return BiasFold(scale.read(), scale.shift.read(), scale.names, scale.shift.margin, scale.rank)


class Biases:
    def __init__(self, sources: Sequence[WeightSource]) -> None:
        self._vectors: dict[int, list[tuple[WeightSource, Array]]] = defaultdict(list)
        for source in sources:
            if source.is_vector:
                self._vectors[source.size].append((source, source.read()))
        self._learnt: dict[int, list[BiasFold]] = defaultdict(list)
        self._tables: dict[int, list[_Table]] = {}

    def learn(self, scaled: Scaled, gain: Array, source: WeightSource | None, names: tuple[str, ...]) -> None:
        """From a weight that took in a gain: what that would do to a bias. `source` is the gain's, if it has one."""
        if scaled.axis is None:
            for length in {1, *scaled.shape}:
                self._learnt[length].append(BiasFold(float(gain[0]), 0.0, names))
            if source and source.shift:  # a batch norm of one channel
                extra = float(gain[0] / source.read()[0])
                self._learnt[1].append(
                    BiasFold(float(gain[0]), source.shift.read() * extra, names, source.shift.margin)
                )
            return
        self._learnt[gain.size].append(BiasFold(gain, 0.0, names))
        if source is None:
            return
        shifts = [source.shift] if source.shift else self._siblings(source)
        weight = scaled.base.read().reshape(scaled.shape) if shifts else np.empty(0)
        with np.errstate(all="ignore"):
            extra = float(np.nanmedian(gain / source.read()))  # a scalar that was folded in as well
        axes = list(range(weight.ndim))
        for shift in shifts:
            both = joined(names, shift.names)
            self._learnt[gain.size].append(BiasFold(gain, shift.read() * extra, both, shift.margin))
            # If the gain came before the weight, the shift went through it: `x * gain + shift`, or `(x - mean) * gain`.
            for through in (shift.read() * extra, -shift.read() * gain):
                for axis in set(axes) - {scaled.axis}:
                    others = tuple(set(axes) - {axis, scaled.axis})
                    matrix = weight.sum(others, FLOAT64)
                    added = matrix @ through if axis < scaled.axis else through @ matrix
                    margin = 4 * ARITHMETIC * float(np.abs(added).max())
                    self._learnt[added.size].append(
                        BiasFold(extra, added, joined(both, scaled.base.source.names), margin)
                    )

    def _siblings(self, gain: WeightSource) -> list[WeightSource]:
        layer = layer_and_role(gain.names[0])[0]
        others = (one for one, _ in self._vectors[gain.size] if one.names != gain.names and len(one.names) == 1)
        return [one for one in others if layer_and_role(one.names[0])[0] == layer][:4]

    def find(self, stored: RoundedValues, norms: Sequence[WeightSource]) -> Match | None:
        """`norms` are the batch norms' vectors of this length."""
        size = stored.size
        if size not in self._tables:
            vectors = self._vectors[size]
            # No bias at all is a candidate too, so a port that lost its bias is restored without it.
            sums = [BiasFold(1.0, values, source.names) for source, values in vectors]
            products = [BiasFold(values, 0.0, source.names) for source, values in vectors]
            groups = [BiasFold(1.0, 0.0, ()), *sums], [_of_norm(one) for one in norms if one.shift], sums + products
            self._tables[size] = [_Table(folds, size) for folds in groups]
        biases, of_norms, of_any = self._tables[size]
        found = _fitting(stored, _Table(self._learnt[size], size), biases) or _fitting(stored, of_norms, biases)
        # For the sum or product of any two vectors, nothing speaks but the fit.
        chance = stored[:256].chance(stored.spread() or float(np.abs(stored.values).max()))
        if found is None and chance * len(of_any.folds) * len(biases.folds) < COINCIDENCE:
            return _fitting(stored, of_any, biases)
        return found


class _Table:
    """A few elements of each of many folds, as (fold, column)."""

    def __init__(self, folds: Sequence[BiasFold], size: int) -> None:
        self.folds = folds
        self.columns = np.unique(np.linspace(0, size - 1, _SAMPLED).astype(int))
        self.scales, self.shifts = np.empty((2, len(folds), self.columns.size))
        self.margins = np.array([fold.margin for fold in folds])
        for row, fold in enumerate(folds):
            self.scales[row] = fold.scale[self.columns] if isinstance(fold.scale, np.ndarray) else fold.scale
            self.shifts[row] = fold.shift[self.columns] if isinstance(fold.shift, np.ndarray) else fold.shift


def _pairs(stored: RoundedValues, table: _Table, biases: _Table) -> tuple[Array, Array]:
    """The folds and biases that fit at the first column. Each fold is solved for its bias, as pairs are too many."""
    order = np.argsort(biases.shifts[:, 0])
    offered, scales, shifts = biases.shifts[order, 0], table.scales[:, 0], table.shifts[:, 0]
    spare = table.margins + 4 * ARITHMETIC * (np.abs(shifts) + np.abs(stored.values[0]))
    ends = np.array([stored.low[0] - spare - shifts, stored.high[0] + spare - shifts]) / scales
    starts = np.searchsorted(offered, np.nan_to_num(ends.min(axis=0), nan=-np.inf))
    counts = np.searchsorted(offered, np.nan_to_num(ends.max(axis=0), nan=np.inf), side="right") - starts
    places = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
    return np.repeat(np.arange(counts.size), counts), order[places]


def _fitting(stored: RoundedValues, table: _Table, biases: _Table) -> Match | None:
    """Each of `biases` is the shift of a fold."""
    found = []
    with np.errstate(all="ignore"):
        folds, taken = _pairs(stored, table, biases)
        for place, column in enumerate(table.columns):
            product = biases.shifts[taken, place] * table.scales[folds, place]
            margin = table.margins[folds] + ARITHMETIC * np.abs(product)
            kept = stored[column : column + 1].holds(product + table.shifts[folds, place], margin=margin)
            folds, taken = folds[kept], taken[kept]
        pairs = [(table.folds[one], biases.folds[other]) for one, other in zip(folds, taken, strict=True)]
        for fold, bias in sorted(pairs, key=lambda pair: pair[0].rank):
            product = np.zeros(stored.size) + np.multiply(bias.shift, fold.scale, dtype=FLOAT64)
            values = product + fold.shift
            if stored.holds(values, margin=fold.margin + ARITHMETIC * np.abs(product)).all():
                found.append(((fold.rank, stored.distance(values)), Match.of(values, joined(bias.names, fold.names))))
            if len(found) == _TRIED:
                break
    return min(found, key=lambda pair: pair[0])[1] if found else None
