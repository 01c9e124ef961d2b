"""An original whose rows or columns come from several tensors, or from one in another order.

That is what fusing, splitting, slicing and permuting all come to: qkv, an LSTM's gates, RoPE's pairs, a table's start.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from portamento.tensors import Array, Shape
from portamento.tensors.dtypes import FLOAT32, FLOAT64
from portamento.verification.originals.bounds import ARITHMETIC, MASK, RoundedValues
from portamento.verification.originals.match import WeightSource

View = Callable[[Array], Array]
"""Gives a tensor as (line, width)."""

COINCIDENCE = 1e-3
"""A match is believed only if one among all that were tried is less likely than this to fit by chance."""

_SAMPLED = 16  # elements of each line
_MISSES = 8  # lines that are looked for in vain before the rest are given up
_MOST_RUNS = 256
_SHORT_LINES = 2**16  # no more are indexed of a tensor if the sample would be most of it
_STEP = 2**18  # elements


def _along(axis: int, values: Array) -> Array:
    return np.moveaxis(values, axis, -1).reshape(-1, values.shape[axis])


def in_blocks(width: int, values: Array) -> Array:
    return values.reshape(-1, width)


def views(shape: Shape) -> Iterator[tuple[int, View]]:
    """Each way to see a tensor as lines, with their width."""
    if len(shape) > 2:
        yield math.prod(shape[1:]), partial(in_blocks, math.prod(shape[1:]))
    for axis in reversed(range(len(shape))):
        if shape[axis] > 2 * _SAMPLED or math.prod(shape) <= _SHORT_LINES * shape[axis]:
            yield shape[axis], partial(_along, axis)


@dataclass(frozen=True)
class LineRun:
    """The stored lines `into` are the lines `taken`, of the `count` that a source has."""

    source: WeightSource
    view: View
    count: int
    into: Array
    taken: Array


class Index:
    """A sample of every line of one width."""

    def __init__(self, width: int, viewed: Sequence[tuple[WeightSource, View]]) -> None:
        self._viewed = viewed
        self._columns = np.unique(np.linspace(0, width - 1, _SAMPLED).astype(int))
        samples = [view(source.read())[:, self._columns].T for source, view in viewed]
        self._starts = np.cumsum([0, *(sample.shape[1] for sample in samples)])
        self._samples = np.concatenate([np.empty((self._columns.size, 0), FLOAT32), *samples], axis=1)  # (column, line)
        self._key = self._columns.size // 2  # the column by which lines are looked up
        self._order = np.argsort(self._samples[self._key])
        self._sorted = self._samples[self._key, self._order]
        self._leeway = max((source.leeway for source, _ in viewed), default=0.0)
        self._margin = max((source.margin for source, _ in viewed), default=0.0)

    def cover(self, lines: RoundedValues) -> tuple[list[LineRun], float]:
        """Where the lines come from, and the share that come from nowhere. Lines of zeros need no source."""
        if not self._viewed:
            return [], 1.0
        pending = np.ones(lines.shape[0], bool)
        worth_probing = np.asarray(lines.values.any(axis=1))
        blank = ~worth_probing
        spread = lines.spread()
        runs: list[LineRun] = []
        misses = 0
        while misses < _MISSES and len(runs) < _MOST_RUNS and (left := np.flatnonzero(pending & worth_probing)).size:
            # The first, the last, and then wherever is furthest from those that were tried.
            probe = left[-1] if misses == 1 else left[int(misses * 0.618 % 1 * left.size)]
            worth_probing[probe] = False
            candidates = self._candidates(lines[probe])
            telling = candidates.size and lines[probe].chance(spread) * self._starts[-1] < COINCIDENCE
            run = self._run_through(probe, candidates, lines, np.flatnonzero(pending)) if telling else None
            if run is None:
                misses += 1
            else:
                runs.append(run)
                pending[run.into] = False
        return runs, float((pending & ~blank).mean())

    def _candidates(self, line: RoundedValues) -> Array:
        """The lines whose samples fit, the nearest first."""
        sample = line[self._columns]
        key = sample[self._key]
        spare = min(abs(float(key.values)), MASK) * 2 * (ARITHMETIC + self._leeway) + self._margin
        start = np.searchsorted(self._sorted, FLOAT32.type(key.low - spare))
        stop = np.searchsorted(self._sorted, FLOAT32.type(key.high + spare), side="right")
        found = self._order[start:stop]
        found = np.sort(found[sample[-1:].holds(self._samples[-1, found], self._leeway, self._margin)])
        if not found.size:
            return found
        found = found[sample.holds(self._samples[:, found].T, self._leeway, self._margin).all(axis=1)]
        if found.size < 2:
            return found
        gaps = np.abs(_tame(self._samples[:, found].T) - _tame(sample.values)).sum(axis=1)
        return np.asarray(found[np.argsort(gaps, kind="stable")])

    def _run_through(self, probe: int, candidates: Array, lines: RoundedValues, pending: Array) -> LineRun | None:
        owners = np.searchsorted(self._starts, candidates, side="right") - 1
        for owner in list(dict.fromkeys(owners.tolist()))[:_MISSES]:
            source, view = self._viewed[owner]
            own = view(source.read())
            rows = candidates[owners == owner] - self._starts[owner]
            rows = rows[self._fitting(lines, np.full(rows.size, probe), source, own, rows)]
            if not rows.size:
                continue
            # Neighbours mostly stay together. What doesn't is looked for line by line.
            taken = pending + rows[0] - probe
            found = (taken >= 0) & (taken < len(own))
            found[found] = self._fitting(lines, pending[found], source, own, taken[found])
            rest = np.flatnonzero(~found)
            for some in (rest[:: rest.size // _SAMPLED | 1], rest):
                taken[some] = self._nearest(lines, pending[some], own)
                found[some] = self._fitting(lines, pending[some], source, own, taken[some])
                if not found[some].any():
                    break
            return LineRun(source, view, len(own), pending[found], taken[found])
        return None

    def _fitting(self, lines: RoundedValues, into: Array, source: WeightSource, own: Array, taken: Array) -> Array:
        """Which of these pairs of lines fit."""
        sampled = lines[np.ix_(into, self._columns)]
        offered = own[np.ix_(taken, self._columns)]
        fitting = np.asarray(sampled.holds(offered, source.leeway, source.margin).all(axis=1))
        likely = np.flatnonzero(fitting)
        for some in np.array_split(likely, likely.size * own.shape[1] // _STEP + 1):
            fitting[some] = lines[into[some]].holds(own[taken[some]], source.leeway, source.margin).all(axis=1)
        return fitting

    def _nearest(self, lines: RoundedValues, into: Array, own: Array) -> Array:
        # More columns than the index has, since on a coarse grid a few leave many lines about as near.
        columns = np.arange(0, own.shape[1], own.shape[1] // (4 * _SAMPLED) | 1)
        wanted, offered = _tame(lines.values[np.ix_(into, columns)]), _tame(own[:, columns])
        lengths = np.square(offered).sum(axis=1)
        parts = np.array_split(wanted, len(wanted) * len(offered) // (8 * _STEP) + 1)
        return np.concatenate([(lengths - 2 * part @ offered.T).argmin(axis=1) for part in parts])


def _tame(values: Array) -> Array:
    """With every mask the same, and nothing that would spoil a distance."""
    return np.nan_to_num(values.astype(FLOAT64)).clip(-1e4, 1e4)
