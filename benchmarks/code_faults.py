"""Score `verify` on ports whose fault is a known line of code."""

import argparse
import re
import traceback
from typing import Any

import portamento
from benchmarks.harness import goal
from testbed.faults.code import CASES
from testbed.faults.code.case import Built
from testbed.faults.code.scoring import Mark, Result, judge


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


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("regex", nargs="?", default="", help="only the cases whose names match")
    parser.add_argument("--verbose", action="store_true", help="show what was planted and what was reported")
    arguments = parser.parse_args()
    score(arguments.regex, arguments.verbose)
