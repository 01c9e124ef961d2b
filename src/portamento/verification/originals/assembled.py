"""Put an original together from the lines that were found for it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from portamento.tensors import Array, Shape
from portamento.verification.originals.bounds import RoundedValues
from portamento.verification.originals.lines import COINCIDENCE, Index, LineRun, View, in_blocks, views
from portamento.verification.originals.match import Match, WeightSource, best, joined

_MOST_BLOCKS = 64


def is_bias(shape: Shape) -> bool:
    """A vector, or a recurrent layer's two."""
    return len(shape) == 1 or (len(shape) == 2 and shape[0] == 2)


def _assemble(shape: Shape, view: View, runs: Sequence[LineRun], rest: Array | None) -> Array:
    values = np.zeros(shape, np.float32) if rest is None else rest.astype(np.float32)
    lines = view(values)
    for run in runs:
        lines[run.into] = run.view(run.source.read())[run.taken]
    if not np.may_share_memory(lines, values):  # lines along an inner axis are a copy
        values.reshape(-1)[view(np.arange(values.size).reshape(shape))] = lines
    return values


class Assembler:
    def __init__(self, sources: Sequence[WeightSource]) -> None:
        self._biases = [source for source in sources if is_bias(source.shape)]
        self._by_width: dict[int, list[tuple[WeightSource, View]]] = defaultdict(list)
        for source in sources:
            for width, view in views(source.shape):
                self._by_width[width].append((source, view))
        self._lines: dict[int, Index] = {}
        self._blocks: dict[int, Index] = {}
        self._orders: dict[int, dict[bytes, list[LineRun]]] = defaultdict(dict)
        """By count of lines: how matrices were put together, since their biases were put together alike."""

    def find(self, stored: RoundedValues, reread: Callable[[], Array]) -> Match | None:
        """`reread` gives the stored values again, for the lines that have no source."""
        return best(self._attempts(stored, reread))

    def _attempts(self, stored: RoundedValues, reread: Callable[[], Array]) -> Iterator[Match | None]:
        if len(stored.shape) > 1:
            for width, view in views(stored.shape):
                if width not in self._lines:
                    self._lines[width] = Index(width, self._by_width[width])
                yield self._covered(stored, reread, view, self._lines[width])
        if not is_bias(stored.shape):
            return
        flat = stored.reshape(-1)
        for count in range(1, min(_MOST_BLOCKS, stored.size // 2) + 1):
            if stored.size % count == 0:
                width = stored.size // count
                yield self._covered(stored, reread, partial(in_blocks, width), self._blocks_of(width))
        yield from (self._in_order(flat, runs) for runs in list(self._orders[stored.size].values()))
        yield self._slice(flat)

    def _blocks_of(self, width: int) -> Index:
        if width not in self._blocks:
            view = partial(in_blocks, width)
            self._blocks[width] = Index(width, [(one, view) for one in self._biases if one.size % width == 0])
        return self._blocks[width]

    def _covered(self, stored: RoundedValues, reread: Callable[[], Array], view: View, index: Index) -> Match | None:
        lines = RoundedValues(view(stored.values), view(stored.low), view(stored.high))
        runs, unknown = index.cover(lines)
        if not runs:
            return None
        if not unknown and not is_bias(stored.shape):
            key = b"".join(run.into.tobytes() + run.taken.tobytes() for run in runs)
            self._orders[lines.shape[0]][key] = runs
        shape = stored.shape
        names = joined(*(run.source.names for run in runs))
        return Match(lambda: _assemble(shape, view, runs, reread().reshape(shape) if unknown else None), names, unknown)

    def _in_order(self, stored: RoundedValues, runs: Sequence[LineRun]) -> Match | None:
        values = np.zeros_like(stored.values)
        names: tuple[str, ...] = ()
        for run in runs:
            part = stored[run.into]
            if not part.values.any():
                continue
            offered = [(one, one.read().reshape(-1)[run.taken]) for one in self._biases if one.size == run.count]
            fitting = [(one, some) for one, some in offered if part.fits(some, one.leeway, one.margin)]
            if not fitting:
                return None
            source, values[run.into] = min(fitting, key=lambda pair: part.distance(pair[1]))
            names = joined(names, source.names)
        return Match.of(values, names) if stored.fits(values, margin=self._margin()) else None

    def _margin(self) -> float:
        return max((source.margin for source in self._biases), default=0.0)

    def _slice(self, stored: RoundedValues) -> Match | None:
        """A stretch of a longer vector, from anywhere in it."""
        longer = [source for source in self._biases if source.size > stored.size]
        if stored.chance(stored.spread()) * sum(source.size for source in longer) > COINCIDENCE:
            return None
        for source in longer:
            windows = np.lib.stride_tricks.sliding_window_view(source.read().reshape(-1), stored.size)
            starts = np.flatnonzero(stored[-1:].holds(windows[:, -1], source.leeway))
            for column in np.linspace(0, stored.size - 1, 16).astype(int) if starts.size else ():
                starts = starts[stored[column : column + 1].holds(windows[starts, column], source.leeway)]
            for start in starts[:_MOST_BLOCKS]:
                if stored.fits(windows[start], source.leeway):
                    return Match.of(windows[start].copy(), source.names)
        return None
