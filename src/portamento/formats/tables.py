"""Tables as spreadsheets save them: any usual separator, and perhaps a title above the header."""

import csv
import io
import re
import string
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import dropwhile
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError

Rows = Iterator[tuple[int, Mapping[str, Any]]]
"""Each row's line number, and its cells by column."""

Numbered = tuple[str, int]
"""A cell and its number."""

SEPARATORS = "\t;,|"

_SPACES = " \t\xa0"
_MIXED = ";," + _SPACES
_Cells = list[tuple[int, list[str]]]
_IsKey = Callable[[str], object]

_MOST_TITLE_ROWS = 20
_MOST_DIGITS = 18


def column_name(name: object) -> str:
    """`Start Time (ms)`, `startTimeMs` and `start.time[ms]` are all `start_time_ms`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name))
    return re.sub(r"[\W_]+", "_", spaced.lower()).strip("_")


def is_number(cell: str) -> bool:
    return bool(re.fullmatch(r"[-+]?\d[\d.,]*(e[-+]?\d+)?", cell, re.IGNORECASE))


def _readings(text: str, separators: str) -> Iterator[_Cells]:
    for separator in separators:
        # Common Voice's tab-separated files have bare quotes in their sentences.
        quoted = rf'(?:[^"{separator}]|"")*"|(?:[^"\n]|"")*"'
        bare = separator in "\t|" and re.search(rf'(?m)(^|[{separator}])"(?!({quoted})\s*([{separator}]|$))', text)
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
        yield [(number, cells) for number, cells in rows if not re.fullmatch(r"```\w*", "".join(cells))]


def _is_remark(cells: list[str], key_column: int, is_key: _IsKey) -> bool:
    """A row may start with `#` and still be a row: a title, a hashtag, a file's name."""
    if not cells[0].startswith("#"):
        return False
    if not any(cells[1:]):
        return bool(re.match(r"#+(\s|$)", cells[0])) or len(cells) == 1
    key = "".join(cells[key_column : key_column + 1])
    if is_key(key):
        return False
    return not key or key == "#" or " " in key


def _under(path: Path, header: list[str], rows: _Cells, is_key: _IsKey, separators: str) -> Rows:
    advice = "Put a text that holds the separator or a quote in double quotes, and double the quotes inside it."
    for number, cells in rows:
        if any(cells[len(header) :]):
            raise PortamentoError(f"{path}, line {number}, has {len(cells)} cells under {len(header)} columns", advice)
        swallowed = [line for cell in cells for line in cell.splitlines()[1:]]
        if any(is_key(part.strip()) for line in swallowed for part in re.split(f"[{separators}]", line)):
            raise PortamentoError(
                f"{path}, line {number - len(swallowed)}, has a quote that takes in the rows below it", advice
            )
        yield number, dict(zip(header, cells, strict=False))


def _header_place(rows: _Cells, columns: Sequence[Sequence[str]]) -> int | None:
    places = [
        place
        for place, (_, cells) in enumerate(rows[:_MOST_TITLE_ROWS])
        if all(set(map(column_name, cells)) & set(names) for names in columns)
    ]
    # NumPy writes its header after a `#`, but a remark may name the columns too.
    return min(places, key=lambda place: rows[place][1][0].startswith("#"), default=None)


def _refuse_rows_above(path: Path, above: _Cells, key_column: int, is_key: _IsKey) -> None:
    """Sorting a file leaves its header among the rows."""
    for number, cells in above:
        filled = sum(map(bool, cells))
        if filled > 1 and not cells[0].startswith("# ") and is_key("".join(cells[key_column : key_column + 1])):
            raise PortamentoError(
                f"{path}, line {number}, is a row above the header", "Move the header up, or remove that line."
            )


def table_rows(
    path: Path, text: str, columns: Sequence[Sequence[str]], is_key: _IsKey, separators: str = SEPARATORS
) -> Rows | None:
    """`columns` has the names that each needed column may go by, and `is_key` knows a cell of the first.

    The separator is the one under which some row is a header; or failing that, under which every row has just
    those columns. None if the text is no such table.
    """
    readings = []
    for rows in _readings(text, separators):
        readings.append(rows)
        if (place := _header_place(rows, columns)) is None:
            continue
        number, cells = rows[place]
        # Under a separator that ends the header is the rest of a text with that separator in it.
        named = max(index for index, cell in enumerate(cells, 1) if cell)
        header = [column_name(cell) or f"column_{index}" for index, cell in enumerate(cells[:named], 1)]
        if twice := [name for name, count in Counter(header).items() if count > 1]:
            raise PortamentoError(f"{path}, line {number}, has two columns named {twice[0]}", "Rename or remove one.")
        key_column = next(header.index(name) for name in columns[0] if name in header)
        _refuse_rows_above(path, rows[:place], key_column, is_key)
        below = [row for row in rows[place + 1 :] if row[1] != cells and not _is_remark(row[1], key_column, is_key)]
        return _under(path, header, below, is_key, separators)
    for rows in readings:
        rows = [row for row in rows if not _is_remark(row[1], 0, is_key)]
        if rows and all(len(cells) == len(columns) and is_key(cells[0]) for _, cells in rows):
            return _under(path, [names[0] for names in columns], rows, is_key, separators)
    return None


def without_empty_columns(lines: Sequence[str]) -> list[str]:
    """A spreadsheet pads its rows. Only what every row has is taken for padding: in a plain list, `,,` is a cell."""
    lines = list(lines)
    if all(re.search("[,;]", line) for line in lines):
        lines = [line for line in lines if line.strip(",;")]
    while lines and all(len(line) > 1 and line[-1] in ",;" for line in lines):
        lines = [line[:-1] for line in lines]
    return lines


def _unquoted(cell: str) -> str:
    if len(cell) > 2 and cell[0] == cell[-1] == '"':
        return cell[1:-1].replace('""', '"')
    return cell


def _numbered(cell: str, digits: str) -> Numbered | None:
    return (_unquoted(cell), int(digits)) if cell and 0 < len(digits) <= _MOST_DIGITS else None


def cell_then_number(line: str, separators: str = _MIXED) -> Numbered | None:
    head = line.rstrip(string.digits)
    digits = line.removeprefix(head)
    if " " not in separators:
        head = head.rstrip(" \t")
    if not head.endswith(tuple(separators)):
        return None
    return _numbered(head[:-1].strip(" \t"), digits)


def number_then_cell(line: str, separators: str) -> Numbered | None:
    tail = line.lstrip(string.digits)
    digits = line.removesuffix(tail)
    if " " not in separators:
        tail = tail.lstrip(" \t")
    if not tail.startswith(tuple(separators)):
        return None
    cell = tail[1:].strip(" \t")
    has_more_columns = len(cell) > 1 and cell[0] != '"' and any(mark in cell for mark in separators + _SPACES)
    return None if has_more_columns else _numbered(cell, digits)


def numbered_cells(lines: Sequence[str], read_row: Callable[[str, str], Numbered | None]) -> list[Numbered]:
    """Two columns with no header, where a cell may be a bare separator or quote, which `csv` would split.

    The separator is the first under which `read_row` reads every row but a title. Empty if there is none.
    """
    for separators in (";", ",", "|", _SPACES, _MIXED):
        below_the_title = list(dropwhile(lambda row: row is None, (read_row(line, separators) for line in lines)))
        rows = [row for row in below_the_title if row]
        if len(rows) < len(below_the_title) or len(rows) * 2 <= len(lines):
            continue
        numbers = {number for _, number in rows}
        if separators == "|" and len(numbers) < len(rows):
            continue  # it is part of labels such as `a|1` and `b|1`
        # A first line with a number of its own is no title, but a row with another separator.
        title = filter(None, (read_row(line, _MIXED) for line in lines[: -len(rows)]))
        if all(number in numbers for _, number in title):
            return rows
    return []
