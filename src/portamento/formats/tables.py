"""Tables as spreadsheets save them: any usual separator, and perhaps a title above the header."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError

Rows = Iterator[tuple[int, Mapping[str, Any]]]
"""Each row's line number, and its cells by column."""

_Cells = list[tuple[int, list[str]]]


def column_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def _readings(text: str, separators: str) -> Iterator[_Cells]:
    for separator in separators:
        # Common Voice's tab-separated files have bare quotes in their sentences.
        bare = separator in "\t|" and re.search(rf'(?m)(^|[{separator}])"(?!([^"\n]|"")*"\s*([{separator}]|$))', text)
        reader = csv.reader(
            io.StringIO(text, newline=""),
            delimiter=separator,
            skipinitialspace=True,
            quoting=csv.QUOTE_NONE if bare else csv.QUOTE_MINIMAL,
        )
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(map(str.strip, row))]
        except csv.Error:
            continue
        yield [(number, cells) for number, cells in rows if not cells[0].startswith(("#", "```"))]


def _under(path: Path, header: list[str], rows: _Cells) -> Rows:
    for number, cells in rows:
        if any(cells[len(header) :]):
            raise PortamentoError(
                f"{path}, line {number}, has {len(cells)} cells under {len(header)} columns",
                "Put a text that holds the separator in double quotes.",
            )
        yield number, dict(zip(header, cells, strict=False))


def table_rows(
    path: Path,
    text: str,
    columns: Sequence[Sequence[str]],
    is_first_cell: Callable[[str], object],
    separators: str = "\t;,|",
) -> Rows | None:
    """`columns` has the names that each needed column may go by. None if the text is no such table.

    The separator is the one under which some row is a header; or failing that, under which every row has just
    those columns, and `is_first_cell` knows the first.
    """
    readings = list(_readings(text, separators))
    for rows in readings:
        for place, (_, cells) in enumerate(rows[:20]):
            header = list(map(column_name, cells))
            if all(set(header) & set(names) for names in columns):
                return _under(path, header, [row for row in rows[place + 1 :] if row[1] != cells])
    for rows in readings:
        if rows and all(len(cells) == len(columns) and is_first_cell(cells[0]) for _, cells in rows):
            return _under(path, [names[0] for names in columns], rows)
    return None
