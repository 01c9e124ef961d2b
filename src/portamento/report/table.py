"""Names with figures beside them, in columns that hold at any width of terminal."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from portamento.report.text import one_line, plain

_GAP = "  "


def print_table(console: Console, headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A name that is too long for its column gets a line of its own, so that it stays whole and can be copied."""
    lines = [[plain(header, "bold") for header in headers]]
    lines += [[cell if isinstance(cell, Text) else Text(one_line(cell)) for cell in row] for row in rows]
    _, *widths = (max(cell.cell_len for cell in column) for column in zip(*lines, strict=True))
    room = console.width - sum(widths) - len(_GAP) * len(widths)
    name_width = max((name.cell_len for name, *_ in lines if name.cell_len <= room), default=0)
    for name, *figures in lines:
        if name.cell_len > name_width:
            console.print(name, soft_wrap=True)
            name = Text()
        line = Text.assemble(name, " " * (name_width - name.cell_len))
        for figure, width in zip(figures, widths, strict=True):
            line += Text.assemble(_GAP, " " * (width - figure.cell_len), figure)
        line.rstrip()
        console.print(line, soft_wrap=True)
