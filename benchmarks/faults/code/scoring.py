"""Hold each verdict to what was planted."""

import re
import traceback
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import portamento
from benchmarks.harness import goal

from .case import Built, Expected
from .cases import CASES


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


def _show(built: Built, verdict: Any) -> None:
    print(f"    outputs are {built.distance:.2g} apart")
    for expected in built.expected:
        lines = ", ".join(f"{path.name}:{line}" for path, line in expected.port_lines + expected.reference_lines)
        print(f"    planted at {' or '.join(expected.layers)} ({lines}): /{expected.cause}/")
    for divergence in verdict.divergences:
        print(f"    found at {divergence.layer}: {divergence.cause}. {divergence.fix}")
        for side in ("reference", "port") if divergence.operation else ():
            if operation := getattr(divergence.operation, side):
                print(f"      {side}: {operation.name} {operation.arguments} at {operation.file}:{operation.line}")
        for line in divergence.evidence:
            print(f"      {line}")


def _row(name: str, result: Result) -> str:
    located = ",".join("located" if mark.located else "MISSED" for mark in result.marks)
    causes = ",".join(mark.cause for mark in result.marks)
    operations = ",".join("operation" if mark.operation else "-" for mark in result.marks)
    extra = "".join(f" EXTRA({mark.cause})" for mark in result.extra)
    return f"{name:<50} {located:<8} {causes:<8} {operations:<10}{extra} {result.reported}"


def _run(name: str, verbose: bool) -> Result:
    built = CASES[name].build()
    try:
        verdict = portamento.verify(built.reference, built.port, built.inputs)
    except Exception as error:  # one case that raises is a miss, and shouldn't hide the others
        result = Result([Mark() for _ in built.expected], reported=f"RAISED {error!r:.200}")
        print(_row(name, result), flush=True)
        if verbose:
            traceback.print_exc()
        return result
    result = judge(built, verdict)
    print(_row(name, result), flush=True)
    if verbose:
        _show(built, verdict)
    return result


def score(pattern: str = "", verbose: bool = False) -> None:
    """Print a row for each case whose name matches, and the totals."""
    results = {name: _run(name, verbose) for name in CASES if re.search(pattern, name)}
    if not results:
        raise SystemExit(f"no case's name matches {pattern!r}")
    marks = [mark for result in results.values() for mark in result.marks]
    extra = [mark for result in results.values() for mark in result.extra]
    named = sum(mark.cause == "named" for mark in marks)
    explained = sum(mark.cause == "named" or mark.operation for mark in marks)
    print(f"\n{len(marks)} faults in {len(results)} ports; {sum(mark.operation for mark in marks)} right operations")
    goal("share located", sum(mark.located for mark in marks) / len(marks), at_least=0.97)
    goal("share with their cause", named / len(marks), at_least=0.75)
    goal("share with their cause or the right operation", explained / len(marks), at_least=0.95)
    goal("false causes", sum(mark.cause == "FALSE" for mark in marks + extra), at_most=0)
    goal("wrong ports that passed", sum(result.passed for result in results.values()), at_most=0)
    several = [result for name, result in results.items() if len(result.marks) > 1 or "every_layer" in name]
    goal("ports with several wrong layers, not listed exactly", sum(not one.listed for one in several), at_most=0)
    goal("divergences that no fault accounts for", len(extra), at_most=0)
