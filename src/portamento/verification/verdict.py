"""What a verification found. The field names are the JSON keys."""

from dataclasses import dataclass, field
from typing import Literal

from portamento.model import Assumption
from portamento.tensors import Array

Status = Literal["passed", "failed", "not_run"]


def status(passed: bool) -> Status:
    return "passed" if passed else "failed"


@dataclass
class Levels:
    weights: Status = "not_run"
    outputs: Status = "not_run"
    task: Status = "not_run"


@dataclass(frozen=True)
class Compared:
    """One layer, output, loss or gradient, on the input where it came closest to failing."""

    name: str
    port_name: str
    paired_by: str
    case: str
    shape: tuple[int, ...]
    error: float
    """The largest absolute difference."""
    noise: float
    """The reference's own largest rounding error there, floor included."""
    tolerance: float
    times_noise: float
    """The larger of the two ratios to the noise: of the largest error, and of the root mean square."""
    relative: float
    """Root mean square of the difference, over that of the reference."""
    passed: bool
    problem: str = ""
    """What stood in the way of a measurement: another shape, NaN, infinity."""


@dataclass(frozen=True)
class Implementation:
    name: str
    stand_in: bool


@dataclass
class Unpaired:
    reference: list[str] = field(default_factory=list)
    port: list[str] = field(default_factory=list)


@dataclass
class Verdict:
    passed: bool | None = None
    levels: Levels = field(default_factory=Levels)
    assumptions: list[Assumption] = field(default_factory=list)
    first_divergence: Divergence | None = None
    layers: list[Compared] = field(default_factory=list)
    gradients: list[Compared] = field(default_factory=list)
    unpaired: Unpaired = field(default_factory=Unpaired)
    reference: Implementation | None = None
    port: Implementation | None = None
    cases: list[str] = field(default_factory=list)
    padding: Literal["padded", "alone"] | None = None
    """Which run of the reference the port matches on a padded batch."""
    transcripts: list[Transcript] = field(default_factory=list)
    cost: Cost | None = None
    notes: list[str] = field(default_factory=list)
    _pictures: tuple[Array, Array] | None = field(default=None, repr=False, compare=False)
    """The first wrong layer on each side, as (channels, time)."""

    def fail(self, level: Literal["weights", "outputs", "task"], divergence: Divergence) -> None:
        setattr(self.levels, level, "failed")
        self.first_divergence = self.first_divergence or divergence

    def conclude(self) -> None:
        reached = (self.levels.weights, self.levels.outputs, self.levels.task)
        self.passed = "failed" not in reached and "passed" in reached

    def __bool__(self) -> bool:
        """So that `assert verify(...)` can't pass by being an object."""
        return self.passed is True
