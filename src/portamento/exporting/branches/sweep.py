"""Hear a model at the sizes where its code may go another way: far apart, side by side, and where a condition flips."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from portamento.backends.export import BATCH
from portamento.backends.paths import Kind, Path, Site, ValueRead
from portamento.backends.torch.export.hearing.runs import Hearing
from portamento.exporting.branches.dials import Dial

MOST_OPERATIONS = 200_000

_MOST_VALUES, _LARGEST_TENSOR = 2**31, 2**26  # of a run that can be verified
_COSTLY_VALUES = 2**27
_CHEAP_VALUES = 2**23
_RUNG = 16
_MOST_RUNS = 160
_REFINEMENTS = 4
_BEYOND_THE_SWEEP = 100  # times as far, for a condition that says where it flips
_MOST_RESIDUES = 8
_ROUND_SAMPLES = (8000, 16_000, 32_000, 48_000)

Key = tuple[Kind, Site, int]


def can_be_verified(path: Path) -> bool:
    return path.end == "returned" and path.values <= _MOST_VALUES and path.largest <= _LARGEST_TENSOR


def is_costly(path: Path) -> bool:
    return path.end != "returned" or path.values > _COSTLY_VALUES


@dataclass
class Sweep:
    hearing: Hearing
    dial: Dial
    signals: Collection[str]
    """The inputs that hold a signal, and not lengths or a mask."""
    paths: dict[int, Path] = field(default_factory=dict)
    unheard: dict[Site, int] = field(default_factory=dict)
    """Conditions that flip at a size at which the model can't be heard."""
    _readings: dict[int, dict[Key, ValueRead]] = field(default_factory=dict)

    @cached_property
    def first(self) -> Path:
        return self.hearing.run(self.dial.turned(self.dial.start), MOST_OPERATIONS)

    @cached_property
    def _can_sketch(self) -> bool:
        path = self._sketch(self.dial.start)
        return path.end == "returned" and not path.changes_from(self.first)

    @property
    def _most_operations(self) -> int:
        return 8 * self.first.operations + 2000

    def _sketch(self, size: int) -> Path:
        return self.hearing.sketch(self.dial.outline(size), self._most_operations, self.signals, self.first)

    def at(self, size: int) -> Path:
        if size not in self.paths:
            self.paths[size] = self.first if size == self.dial.start else self._heard(size)
            self._readings[size] = self.paths[size].by_site()
        return self.paths[size]

    def _heard(self, size: int) -> Path:
        times = size / self.dial.start
        if self.first.values * times**2 > _CHEAP_VALUES and self._can_sketch:
            path = self._sketch(size)
            if path.end != "needs values":
                return path
        if times > 2 and not self._is_affordable(size):
            return Path(end="needs values")
        try:
            return self.hearing.run(self.dial.turned(size), self._most_operations)
        except MemoryError:
            if times <= 2:
                raise
            return Path(end="needs values")  # it was not affordable after all

    def _is_affordable(self, size: int) -> bool:
        """With no sketch to go by, the cost is taken to grow with the square of the size, as attention's does."""
        known = max(one for one, path in self.paths.items() if one < size and path.end == "returned")
        path = self.paths[known]
        return path.values * size / known <= _MOST_VALUES / 16 and path.largest * (size / known) ** 2 <= 2**28

    def run(self) -> "Sweep":
        for size in (*self.usual_sizes(), *self._rungs()):
            if self.at(size).end != "returned" and size > 2 * self.dial.start:
                break
        solved: set[Key] = set()
        while len(self.paths) < _MOST_RUNS and (keys := [key for key in self._keys() if key not in solved]):
            solved.update(keys)
            # Layers of one class ask the same of the same lengths.
            distinct = {(key[0], key[1][1:], *self._points(key)[:3]): key for key in keys}
            for key in sorted(distinct.values(), key=self._urgency):
                self._solve(key)
        return self

    def usual_sizes(self) -> list[int]:
        """The least, and several remainders at any stride."""
        start, sizes = self.dial.start, self.dial.sizes
        if self.dial.axis == BATCH:
            return [start, 1, 3]
        round_size = 1 << start.bit_length()
        if self.dial.unit == "samples":
            round_size = math.ceil(start / 1280) * 1280
        wanted = (start, sizes.least, start + 1, start * 5 // 6, round_size, round_size - sizes.step, 2 * start + 3)
        return list(dict.fromkeys(map(sizes.up, wanted)))

    def _rungs(self) -> Iterator[int]:
        size = self.dial.sizes.up(2 * self.dial.start + 3)
        while size < self.dial.sizes.down(self.dial.farthest):
            yield size
            size = self.dial.sizes.up(size * (_RUNG if self._can_sketch else 3) + 1)
        yield self.dial.sizes.down(self.dial.farthest)

    def _urgency(self, key: Key) -> tuple[bool, float]:
        """A remainder of a small divisor is likely to be met by chance."""
        reading = next(readings[key] for readings in self._readings.values() if key in readings)
        return key[0] != "comparison", -max(reading.constants, default=0)

    def _keys(self) -> list[Key]:
        return list(dict.fromkeys(key for readings in self._readings.values() for key in readings))

    def _points(self, key: Key) -> list[tuple[int, float]]:
        """Its value at each size so far, unless that comes from a signal."""
        found = ((size, readings.get(key)) for size, readings in sorted(self._readings.items()))
        return [
            (size, reading.value)
            for size, reading in found
            if reading and reading.value is not None and math.isfinite(reading.value)
            if reading.inputs.isdisjoint(self.signals)
        ]

    def _solve(self, key: Key) -> None:
        if len(points := self._points(key)) == 1:
            self.at(self.dial.sizes.up(points[0][0] * 9 // 8 + 1))
            points = self._points(key)
        values = [value for _, value in points]
        if len(set(values)) < 2 or values not in (sorted(values), sorted(values, reverse=True)):
            return
        near, value = min(points, key=lambda point: abs(point[0] - self.dial.start))
        reading = self._readings[near][key]
        if reading.kind == "number" and self.dial.unit == "samples":
            for size in _ROUND_SAMPLES:
                self.at(self.dial.sizes.up(size))
        for target in _targets(reading, value, values):
            if len(self.paths) < (_MOST_RUNS if reading.kind == "comparison" else _MOST_RUNS // 3):
                self._reach(key, target, both_sides=reading.kind != "division" or isinstance(value, float))

    def _reach(self, key: Key, target: float, both_sides: bool) -> None:
        """Hear the size at which a reading has this value."""
        sizes = self.dial.sizes
        for _ in range(_REFINEMENTS):
            points = self._points(key)
            slope = (points[-1][1] - points[0][1]) / (points[-1][0] - points[0][0])
            size, value = min(points, key=lambda point: abs(point[1] - target))
            wanted = size + round((target - value) / slope)
            if not sizes.least <= wanted <= (sizes.most or self.dial.farthest * _BEYOND_THE_SWEEP):
                return
            size = sizes.up(wanted)
            if size in self.paths:
                break
            self.at(size)
        # A count of frames stays the same over a stride.
        stride = math.ceil(1 / abs(slope)) if all(float(value).is_integer() for _, value in points) else 1
        around = (sizes.down(size - stride), sizes.up(size + stride)) if both_sides else ()
        for one in (size, *around):
            if self.at(one).end == "needs values" and key[0] == "comparison":
                self.unheard.setdefault(key[1], one)

    def first_where(self, holds: Callable[[Path], bool], size: int, exactly: bool) -> int:
        """The size nearest the start from which on it holds, as it does at `size`."""
        between = [one for one in self.paths if self.dial.start <= one <= size]
        before, after = next(pair for pair in pairwise(sorted(between)) if holds(self.paths[pair[1]]))
        sizes = self.dial.sizes
        while after - before > (sizes.step if exactly else max(sizes.step, after // 3)):
            middle = sizes.down((before + after) // 2)
            before, after = (before, middle) if holds(self.at(middle)) else (middle, after)
        return after

    def forced(self, site: Site) -> Path:
        """At the start, with the condition there answered the other way."""
        outcome = next((one.outcome for one in self.first.readings if one.site == site), None)
        if outcome is None:
            return Path(end="needs values")
        return self.hearing.run(self.dial.turned(self.dial.start), self._most_operations, {site: not outcome})

    def most(self) -> int | None:
        """The greatest size that the model takes, if it raises on all that are far greater."""
        last = max(size for size, path in self.paths.items() if path.end == "returned" or size == self.dial.start)
        beyond = [size for size, path in self.paths.items() if size > last and path.raised]
        if not beyond or self.dial.sizes.most:
            return self.dial.sizes.most
        sizes, bad = self.dial.sizes, min(beyond)
        if not all(self.at(sizes.up(size)).raised for size in (bad * 3 // 2, 2 << bad.bit_length())):
            return None
        return sizes.last_where(lambda size: not self.at(size).raised, last, bad)


def _targets(reading: ValueRead, value: float, heard: list[float]) -> Iterator[float]:
    """The values that it should be heard with, besides those that it has been."""
    if reading.kind == "comparison":
        yield 0
    elif reading.kind == "number":
        for constant in reading.constants:
            yield from (constant, (value // constant + 1) * constant)
    elif reading.kind == "division" and (divisor := reading.constants[0]) > 0:
        residues = {0, 1, divisor - 1, *(one for one in reading.constants if one < divisor)}
        if divisor <= _MOST_RESIDUES:
            residues = set(range(math.ceil(divisor)))
        residues -= {one % divisor for one in heard}
        yield from ((value // divisor + 1) * divisor + residue for residue in sorted(residues))
