"""What a check can find. The field names are the JSON keys."""

from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["passed", "failed", "not_run"]


@dataclass(frozen=True)
class Operation:
    name: str
    arguments: dict[str, Any] = field(hash=False)
    """By name, or by position where they have none. A tensor is given by its shape."""
    file: str
    """For a graph, the node's name."""
    line: int | None = None


@dataclass(frozen=True)
class Operations:
    """On each side, the first operation that the other side has no equal of."""

    reference: Operation | None
    port: Operation | None


@dataclass(frozen=True)
class Divergence:
    layer: str
    cause: str = "unknown"
    fix: str = ""
    evidence: tuple[str, ...] = ()
    port_layer: str = ""
    case: str = ""
    operation: Operations | None = None


@dataclass(frozen=True)
class Transcript:
    audio: str
    reference: str
    port: str
    equal: bool
    """In words and in word times."""
    aligned_within: int | None = None
    """Where the text is known: the most frames by which its forced word times differ."""


@dataclass(frozen=True)
class Cost:
    """What a lossy port gives up against the reference at full precision."""

    measure: Literal["labels", "signal", "spectra"]
    fraction: float
    """The share of labels changed, or the error over the whole: in amplitude, or for spectra in loudness."""
    snr_db: float
    """For spectra it is theirs, and not the waveform's."""
    budget: float
    passed: bool
    output: str = ""
    """The output that it was measured on: of several, the one that is nearest to its budget."""
    labels: str = "frame labels"
    """What is counted, if the measure is `labels`."""


@dataclass(frozen=True)
class Outcome:
    """What one stage of a verification found."""

    status: Status = "not_run"
    fault: Divergence | None = None
    notes: tuple[str, ...] = ()


NOT_RUN, PASSED = Outcome(), Outcome("passed")


def failed(fault: Divergence, *notes: str) -> Outcome:
    return Outcome("failed", fault, notes)
