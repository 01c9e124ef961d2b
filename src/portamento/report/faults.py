"""Each fault of a verdict, with the two models' operations side by side."""

import json
import linecache
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.table import Table

from portamento.model import Divergence
from portamento.model.findings import Operation, Operations
from portamento.report.text import plain, section

_LONGEST = 160  # characters of a call or of a source line


def _is_tensor(value: object) -> bool:
    return str(value).lstrip("['").startswith("tensor(")


def _call(operation: Operation, other: Operation | None) -> str:
    """With the arguments that tell it from the other; or if none does, with all but its tensors."""
    other_arguments = other.arguments if other and other.name == operation.name else {}
    given = operation.arguments.items()
    plain_ones = {key: value for key, value in given if not _is_tensor(value) and value is not None}
    # One library's None is often another's 0.
    telling = {key: value for key, value in given if (other_arguments.get(key, value) or None) != (value or None)}
    shown = []
    for key, value in (telling or plain_ones).items():
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, str) and not _is_tensor(value) else value
        text = f"{value:.6g}" if isinstance(value, float) else text
        shown.append(str(text) if key.isdigit() else f"{key}={text}")
    return f"{operation.name}({', '.join(shown)})"[:_LONGEST]


def place_of(operation: Operation) -> str:
    if operation.line is None:
        return f"node {operation.file}"
    path = Path(operation.file)
    if "site-packages" in path.parts:
        path = Path(*path.parts[path.parts.index("site-packages") + 1 :])
    elif path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return f"{path}:{operation.line}"


def _column(operation: Operation | None, other: Operation | None) -> tuple[str, str, str]:
    if operation is None:
        return "no such step", "", ""
    source = ""
    if operation.line is not None and not operation.file.startswith("<"):
        linecache.checkcache(operation.file)
        source = linecache.getline(operation.file, operation.line).strip()[:_LONGEST]
    return _call(operation, other), place_of(operation), source


def side_by_side(operations: Operations | None) -> list[tuple[str, str]]:
    """Rows of the reference's and the port's: the call, its place, and the line of source there."""
    if operations is None:
        return []
    columns = _column(operations.reference, operations.port), _column(operations.port, operations.reference)
    return [row for row in zip(*columns, strict=True) if any(row)]


def _print_operations(console: Console, rows: list[tuple[str, str]]) -> None:
    drawn = Table(box=None, pad_edge=False, header_style="bold", padding=(0, 2))
    for header in ("Reference", "Port"):
        drawn.add_column(header, overflow="fold")
    for row in rows:
        drawn.add_row(*map(plain, row))
    console.print(Padding(drawn, (0, 0, 0, 12), expand=False))


def print_faults(console: Console, faults: Sequence[Divergence]) -> None:
    """Below the headline, which names the first."""
    for number, found in enumerate(faults, 1):
        if number > 1:
            console.print()
            title = f"Fault {number} of {len(faults)}, at {found.layer}: {found.cause}"
            console.print(plain(title, "bold red"), soft_wrap=True)
        if rows := side_by_side(found.operation):
            _print_operations(console, rows)
        section(console, "In the port", [found.port_layer] if found.port_layer not in ("", found.layer) else [])
        section(console, "Evidence", filter(None, found.evidence))
        section(console, "Fix", [found.fix] if found.fix else [])
