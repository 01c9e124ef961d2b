"""A bias that took in what was folded into its weight: `bias * scale + shift`."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32, FLOAT64
from portamento.verification.originals.bounds import ARITHMETIC, Stored
from portamento.verification.originals.gains import Scaled
from portamento.verification.originals.lines import COINCIDENCE
from portamento.verification.originals.match import Match, Source, joined
from portamento.verification.originals.names import layer_and_role

_SAMPLED = 12
_TRIED = 16


@dataclass(frozen=True)
class Fold:
    scale: Array | float
    shift: Array | float
    names: tuple[str, ...]
    margin: float = 0.0
    rank: int = 0


def _of_norm(scale: Source) -> Fold:
    assert scale.shift is not None
    return Fold(scale.read(), scale.shift.read(), scale.names, scale.shift.margin, scale.rank)


class Biases:
    def __init__(self, sources: Sequence[Source]) -> None:
        self._vectors: dict[int, list[tuple[Source, Array]]] = defaultdict(list)
        for source in sources:
            if source.is_vector:
                self._vectors[source.size].append((source, source.read()))
        self._learnt: dict[int, list[Fold]] = defaultdict(list)

    def learn(self, scaled: Scaled, gain: Array, source: Source | None, names: tuple[str, ...]) -> None:
        """From a weight that took in a gain: what that would do to a bias. `source` is the gain's, if it has one."""
        if scaled.axis is None:
            for length in set(scaled.shape):
                self._learnt[length].append(Fold(float(gain[0]), 0.0, names))
            return
        self._learnt[gain.size].append(Fold(gain, 0.0, names))
        if source is None:
            return
        shifts = [source.shift] if source.shift else self._siblings(source)
        weight = scaled.base.read().reshape(scaled.shape) if shifts else np.empty(0)
        with np.errstate(all="ignore"):
            extra = float(np.nanmedian(gain / source.read()))  # a scalar that was folded in as well
        axes = list(range(weight.ndim))
        for shift in shifts:
            both = joined(names, shift.names)
            self._learnt[gain.size].append(Fold(gain, shift.read() * extra, both, shift.margin))
            # If the gain came before the weight, the shift went through it: `x * gain + shift`, or `(x - mean) * gain`.
            for through in (shift.read() * extra, -shift.read() * gain):
                for axis in set(axes) - {scaled.axis}:
                    added = np.einsum(weight, axes, through, [scaled.axis], [axis], dtype=FLOAT64)
                    margin = 4 * ARITHMETIC * float(np.abs(added).max())
                    self._learnt[added.size].append(Fold(extra, added, joined(both, scaled.base.source.names), margin))

    def _siblings(self, gain: Source) -> list[Source]:
        layer = layer_and_role(gain.names[0])[0]
        others = (one for one, _ in self._vectors[gain.size] if one.names != gain.names and len(one.names) == 1)
        return [one for one in others if layer_and_role(one.names[0])[0] == layer][:4]

    def find(self, stored: Stored, norms: Sequence[Source]) -> Match | None:
        """`norms` are the batch norms' vectors of this length."""
        # No bias at all is a candidate too, so a port that lost its bias is restored without it.
        biases = [((), np.zeros(stored.size, FLOAT32))]
        biases += [(source.names, values) for source, values in self._vectors[stored.size]]
        chance = stored[:256].chance(stored.spread() or float(np.abs(stored.values).max()))
        for folds, unfounded in self._folds(stored.size, norms):
            believable = not unfounded or chance * len(folds) * len(biases) < COINCIDENCE
            if folds and believable and (found := _fitting(stored, folds, biases)):
                return found
        return None

    def _folds(self, size: int, norms: Sequence[Source]) -> Iterator[tuple[list[Fold], bool]]:
        """In groups, each with whether nothing but the fit would speak for it."""
        yield self._learnt[size], False
        yield [_of_norm(source) for source in norms if source.shift], False
        vectors = self._vectors[size]
        yield [Fold(1.0, values, source.names) for source, values in vectors], True
        yield [Fold(values, 0.0, source.names) for source, values in vectors], True


def _fitting(stored: Stored, folds: Sequence[Fold], biases: Sequence[tuple[tuple[str, ...], Array]]) -> Match | None:
    columns = np.unique(np.linspace(0, stored.size - 1, _SAMPLED).astype(int))

    def table(vectors: Sequence[Array | float]) -> Array:
        """As (column, vector)."""
        return np.array([one[columns] if isinstance(one, np.ndarray) else [one] * columns.size for one in vectors]).T

    scales, shifts = table([fold.scale for fold in folds]), table([fold.shift for fold in folds])
    offered = table([values for _, values in biases])
    margins = np.array([fold.margin for fold in folds])
    fold_index, bias_index = np.indices((len(folds), len(biases))).reshape(2, -1)
    with np.errstate(all="ignore"):
        for row, column in enumerate(columns):
            product = offered[row, bias_index] * scales[row, fold_index]
            margin = margins[fold_index] + ARITHMETIC * np.abs(product)
            kept = stored[column : column + 1].holds(product + shifts[row, fold_index], margin=margin)
            fold_index, bias_index = fold_index[kept], bias_index[kept]
        found = []
        for pair in sorted(zip(fold_index, bias_index, strict=True), key=lambda pair: folds[pair[0]].rank):
            fold, (names, bias) = folds[pair[0]], biases[pair[1]]
            product = bias.astype(FLOAT64) * fold.scale
            values = product + fold.shift
            if stored.holds(values, margin=fold.margin + ARITHMETIC * np.abs(product)).all():
                found.append(((fold.rank, stored.distance(values)), Match.of(values, joined(names, fold.names))))
            if len(found) == _TRIED:
                break
    return min(found, key=lambda pair: pair[0])[1] if found else None
