"""The table of a verdict's layers, cut down to what fits a screen."""

import re
from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from portamento.report.table import print_table
from portamento.verification.verdict import Compared, Verdict

_AROUND = 4  # rows shown on each side of the first wrong one
_MOST_ROWS = 40


def _block(name: str) -> str:
    name = name.partition("/")[2] if name.startswith("chunk ") else name
    found = re.match(r".*?(^|\.)\d+(?=\.|$)", name)
    return found[0] if found else name.partition("#")[0]


def _telling(rows: Sequence[Compared]) -> list[tuple[str, Compared]]:
    """The rows around the first wrong one; or if all are right, the worst of each numbered block."""
    wrong = next((index for index, row in enumerate(rows) if not row.passed), None)
    if wrong is not None:
        return [(row.name, row) for row in rows[max(wrong - _AROUND, 0) : wrong + _AROUND + 1]]
    worst: dict[str, Compared] = {}
    for row in rows:
        block = _block(row.name)
        worst[block] = max(worst.get(block, row), row, key=lambda one: one.times_noise)
    highest = sorted(worst, key=lambda block: -worst[block].times_noise)[:_MOST_ROWS]
    return [(block, row) for block, row in worst.items() if block in highest]


def _cells(name: str, row: Compared) -> tuple[object, ...]:
    times = f"{row.times_noise:.1f}" if row.times_noise < 1000 else f"{row.times_noise:.0e}"
    mark = Text("ok", "green") if row.passed else Text("WRONG", "bold red")
    return name, f"{row.error:.1e}", f"{row.noise:.1e}", times, mark


def print_layers(console: Console, verdict: Verdict, every_row: bool) -> None:
    for title, rows in (("Layer", verdict.layers), ("Loss or gradient", verdict.gradients)):
        if rows:
            shown = [(row.name, row) for row in rows] if every_row else _telling(rows)
            print_table(console, (title, "error", "noise", "x noise", ""), [_cells(*one) for one in shown])
            console.print()
