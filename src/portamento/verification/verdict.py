"""What a verification found. The field names are the JSON keys."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, get_args

from portamento.model import Assumption, Cost, Divergence, Overrides, Transcript, Variation
from portamento.model.findings import Status
from portamento.tensors import Array

Level = Literal["weights", "outputs", "task"]
LEVELS: tuple[Level, ...] = get_args(Level)
NO_OUTPUTS = "Outputs were not run"
"""How the note starts that says why."""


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


@dataclass(frozen=True)
class Skipped:
    variation: Variation | None
    case: str
    """Empty if no case of this variation could be made."""
    reason: str

    @property
    def note(self) -> str:
        return f"Not run on {self.case}: {self.reason}."


@dataclass(frozen=True)
class StreamCoverage:
    """How a step model was run. Lengths are in steps of its input along time: samples or frames."""

    input: str
    axis: int
    chunk: int
    hop: int
    """Less than `chunk` where chunks overlap."""
    chunks: int
    """In the longest stream."""
    state: dict[str, str]
    delay: int
    """By which the port's main output is late, in that output's frames."""
    delays: dict[str, int]
    """Of each of the port's layers and outputs that is late, in its own frames."""
    not_compared: list[str]
    """The frames of each output that were left out, in words."""


@dataclass(frozen=True)
class Coverage:
    """What was tried, and what was not."""

    shortest_input: int | None = None
    """Along time: in samples, frames or tokens."""
    longest_input: int | None = None
    variations: list[Variation] = field(default_factory=list)
    """Those that both models were run on."""
    skipped: list[Skipped] = field(default_factory=list)
    outputs_left_out: list[str] = field(default_factory=list)
    """The reference's: auxiliary ones that the port lacks, and those that the user's pairs leave out."""
    weights_unreached: list[str] = field(default_factory=list)
    """The reference's weights that no input reached."""
    outputs_only: list[str] = field(default_factory=list)
    """Cases whose layers were too large to keep. Their outputs were compared whole, and layers on shorter cases."""
    windowed: list[str] = field(default_factory=list)
    """Recordings that were run a window at a time, so that neither model heard one in one piece."""
    stream: StreamCoverage | None = None


@dataclass(frozen=True)
class Change:
    file: str
    name: str
    """The tensor, attribute or key. Empty for a whole file."""
    action: str


@dataclass(frozen=True)
class Fix:
    """What `--fix` did. All of it is said of the files that it wrote, or of the port if it wrote none."""

    output: Path | None
    passed: bool
    levels: Levels
    changes: list[Change] = field(default_factory=list)
    mended: list[Divergence] = field(default_factory=list)
    left: list[Divergence] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@dataclass
class Verdict:
    passed: bool | None = None
    levels: Levels = field(default_factory=Levels)
    assumptions: list[Assumption] = field(default_factory=list)
    first_divergence: Divergence | None = None
    divergences: list[Divergence] = field(default_factory=list)
    """Every independent fault, in the order that the model runs."""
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
    coverage: Coverage = field(default_factory=Coverage)
    fix: Fix | None = None
    """The mended port, if one was asked for. The rest of the verdict is of the port as it was given."""
    _pictures: tuple[Array, Array] | None = field(default=None, repr=False, compare=False)
    """The first wrong layer on each side, as (channels, time)."""
    _mends: dict[Divergence, Overrides] = field(default_factory=dict, repr=False, compare=False)
    """For each fault that is in weights or settings: what was shown to mend the port's runner."""

    def fail(self, level: Level, divergence: Divergence) -> None:
        setattr(self.levels, level, "failed")
        self._add(divergence)

    def _add(self, divergence: Divergence) -> None:
        self.divergences.append(divergence)
        self.first_divergence = self.divergences[0]

    def conclude(self, require: Collection[Level] = ()) -> None:
        reached = {level: getattr(self.levels, level) for level in LEVELS}
        missed = [level for level in require if reached[level] == "not_run"]
        if missed and self.first_divergence is None:
            evidence = f"--require {missed[0]} was given, and that level was not run."
            self._add(Divergence(missed[0], "required, and not run", "See the notes for why.", (evidence,)))
        self.passed = not missed and "failed" not in reached.values() and "passed" in reached.values()

    def __bool__(self) -> bool:
        """So that `assert verify(...)` can't pass by being an object."""
        return self.passed is True

    def __str__(self) -> str:
        """What the command prints."""
        from portamento.report.verdict import as_text

        return as_text(self)

    def _repr_html_(self) -> str:
        """What a notebook shows: the page that --report writes."""
        from portamento.report.html import in_a_notebook

        return in_a_notebook(self)
