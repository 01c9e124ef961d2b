"""The path that a model's code took on one input: its operations, and each number that its Python looked at."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np


class Site(NamedTuple):
    """A place in the model's own code."""

    layer: str = ""
    file: str = ""
    line: int = 0
    instruction: int = 0
    """Tells apart two conditions on one line."""


class PathStep(NamedTuple):
    """An operation, in terms that are the same at every length unless the code went another way."""

    operation: str
    site: Site
    wiring: int
    """A hash of where its tensors come from, and of the formulas of the lengths that it is given."""


Kind = Literal["comparison", "division", "number", "truth"]


@dataclass(frozen=True)
class ValueRead:
    """A length or a tensor's value that became a plain Python value, which a trace then holds for ever."""

    kind: Kind
    site: Site
    after: int
    """How many operations came before it."""
    outcome: object = None
    """What Python got. None where nothing is decided yet, as in a division."""
    value: float | None = None
    """For a comparison, its left side less its right."""
    constants: tuple[float, ...] = ()
    """A division's divisor, and the numbers in the code around it that its result may be compared with."""
    inputs: frozenset[str] = frozenset()
    """Those whose values it depends on."""
    of_finiteness: bool = False
    """It only asks whether there is a NaN or an infinity."""


class PathChange(NamedTuple):
    step: PathStep
    how: Literal["more", "fewer", "other numbers", "other lengths", "other extent"]


@dataclass
class Path:
    steps: list[tuple[int, PathStep]] = field(default_factory=list)
    """Those that the outputs depend on, each with its place among all the operations."""
    numbers: Mapping[PathStep, list[tuple[float, ...]]] = field(default_factory=dict)
    """The plain numbers that each was given."""
    lengths: Mapping[PathStep, list[tuple[float, ...]]] = field(default_factory=dict)
    """And those that come from sizes, which one exporter follows and another takes for constants."""
    whole: frozenset[PathStep] = frozenset()
    """Slices that kept all of their tensor, which an exporter may take to hold at every length."""
    readings: list[ValueRead] = field(default_factory=list)
    outputs: list[tuple[tuple[int, ...], float, float]] = field(default_factory=list)
    """Each one's shape, sum and sum of squares, unless it ran on shapes alone."""
    operations: int = 0
    values: int = 0
    """In the results of all its operations."""
    largest: int = 0
    """Values in the largest tensor."""
    outgrown: int = 0
    """The rows of the longest table that it replaced with one of another size."""
    end: Literal["returned", "refused", "failed", "cut short", "needs values"] = "returned"
    """The model's own `raise` or `assert` has `refused`. An operation has `failed`."""

    @property
    def room_for_another_way(self) -> int:
        """The most operations that a run on inputs of the same size gets, before it is cut short."""
        return 4 * self.operations + 1000

    @property
    def raised(self) -> bool:
        return self.end in ("refused", "failed")

    def changes_from(self, other: "Path") -> set[PathChange]:
        """Empty if a trace of either is a trace of the other."""
        own, others = (Counter(step for _, step in path.steps) for path in (self, other))
        changes = {PathChange(step, "more") for step in own - others} | {
            PathChange(step, "fewer") for step in others - own
        }
        for step in own.keys() & others.keys():
            if own[step] == others[step] and self.numbers[step] != other.numbers[step]:
                changes.add(PathChange(step, "other numbers"))
            if own[step] == others[step] and self.lengths[step] != other.lengths[step]:
                changes.add(PathChange(step, "other lengths"))
            if (step in self.whole) != (step in other.whole):
                changes.add(PathChange(step, "other extent"))
        return changes

    def gives_the_same_as(self, other: "Path") -> bool:
        return len(self.outputs) == len(other.outputs) and all(
            one[0] == two[0] and np.allclose(one[1:], two[1:], rtol=1e-4)
            for one, two in zip(self.outputs, other.outputs, strict=True)
        )

    def by_site(self) -> dict[tuple[Kind, Site, int], ValueRead]:
        """Each reading under a key that finds it again in another run."""
        counts: Counter[tuple[Kind, Site]] = Counter()
        found = {}
        for reading in self.readings:
            found[reading.kind, reading.site, counts[reading.kind, reading.site]] = reading
            counts[reading.kind, reading.site] += 1
        return found
