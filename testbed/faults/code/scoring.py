"""Hold each verdict to what was planted."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .case import Built, Expected


@dataclass(frozen=True)
class Mark:
    """For one planted fault."""

    located: bool = False
    cause: str = "unknown"
    """`named`, `unknown` or `FALSE`."""
    operation: bool = False


@dataclass(frozen=True)
class Result:
    marks: list[Mark]
    passed: bool = False
    extra: list[Mark] = field(default_factory=list)
    """For the divergences that no fault accounts for."""
    reported: str = ""

    @property
    def listed(self) -> bool:
        return all(mark.located for mark in self.marks) and not self.extra


def _is_at(operation: Any, lines: tuple[tuple[Path, int], ...]) -> bool:
    return operation is not None and (Path(operation.file).resolve(), operation.line) in lines


def _right_operation(found: Any, expected: Expected) -> bool:
    if found is None:
        return False
    if _is_at(found.port, expected.port_lines) or _is_at(found.reference, expected.reference_lines):
        return True
    # A node's type is weak evidence, so it counts only where the reference shows no line.
    return found.reference is None and found.port is not None and found.port.name in expected.operators


def _is_located(divergence: Any, expected: Expected) -> bool:
    return re.sub(r"#\d+$", "", divergence.layer) in expected.layers


def _cause(divergence: Any, candidates: list[Expected]) -> str:
    if divergence.cause == "unknown":
        return "unknown"
    true = any(re.search(expected.cause, divergence.cause, re.IGNORECASE) for expected in candidates)
    return "named" if true else "FALSE"


def _mark(divergence: Any, expected: Expected) -> Mark:
    if divergence is None:
        return Mark()
    operation = _right_operation(divergence.operation, expected)
    return Mark(_is_located(divergence, expected), _cause(divergence, [expected]), operation)


def judge(built: Built, verdict: Any) -> Result:
    """A lone fault is held to the first divergence. Each of several is held to the first one at its layer."""
    left = list(verdict.divergences)
    marks = []
    for expected in built.expected:
        found = next((one for one in left if len(built.expected) == 1 or _is_located(one, expected)), None)
        left = [one for one in left if one is not found]
        marks.append(_mark(found, expected))
    extra = [Mark(cause=_cause(one, built.expected)) for one in left]
    reported = "; ".join(f"{one.cause} at {one.layer}" for one in verdict.divergences)
    return Result(marks, verdict.passed, extra, "PASSED" if verdict.passed else reported)
