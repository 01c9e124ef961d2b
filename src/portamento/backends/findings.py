"""What `lint` finds, for any device."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class LintFinding:
    node: str
    operator: str
    kind: Literal["refused", "limit", "float16", "int8", "cpu", "slow"]
    """The compiler won't take it; a limit keeps it off the device; it goes wrong in float16, or in int8; the operator
    is always on the CPU; or it runs on the device, but badly."""
    reason: str


@dataclass
class Linted:
    device: str
    findings: list[LintFinding]
    source: str
    bpu_share: float | None = None
    """Of the arithmetic, among nodes whose shapes are known."""
    passed: bool = field(init=False)

    def __post_init__(self) -> None:
        self.passed = all(finding.kind in ("cpu", "slow") for finding in self.findings)
