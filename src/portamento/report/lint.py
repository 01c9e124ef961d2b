"""`lint`, for the terminal."""

from collections import defaultdict
from typing import Any

from rich.console import Console

from portamento.errors import some
from portamento.report.text import count, section

_LABELS = {
    "refused": "Refused",
    "limit": "Over limit",
    "float16": "In float16",
    "int8": "In int8",
    "cpu": "On the CPU",
    "slow": "Slow",
}


def _line(reason: str, findings: list[dict[str, str]]) -> str:
    operators = some(dict.fromkeys(one["operator"] for one in findings), 8)
    nodes = f"{count(len(findings), 'node')}: {some((one['node'] for one in findings), 2)}"
    return f"{operators}: {reason}. {nodes}".removeprefix(": ")


def print_lint(console: Console, found: dict[str, Any]) -> None:
    for kind, label in _LABELS.items():
        groups = defaultdict(list)
        for finding in (finding for finding in found["findings"] if finding["kind"] == kind):
            groups[finding["reason"]].append(finding)
        section(console, label, [_line(reason, alike) for reason, alike in groups.items()])
    share = found["bpu_share"]
    if found["device"] == "xj3":
        said = "unknown: no shape is fixed" if share is None else f"{share:.1%} of the arithmetic"
        section(console, "On the BPU", [said])
    section(console, "Source", [found["source"], "The graph was not compiled. --json lists every node."])
    console.print()
    console.print(
        "WITHIN THE LIMITS" if found["passed"] else "BREAKS LIMITS",
        style="bold green" if found["passed"] else "bold red",
    )
