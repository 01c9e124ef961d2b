"""The lines of a manifest, as text or as JSON."""

import json
import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.formats.tables import Rows
from portamento.formats.text import split_lines

_REMARK = re.compile(r"(#+|//)(\s|$)|```\w*$")


def numbered_lines(text: str) -> list[tuple[int, str]]:
    """Without empty lines and remarks. `#1` starts an entry, and `# 1` a remark."""
    stripped = enumerate(map(str.strip, split_lines(text)), 1)
    return [(number, line) for number, line in stripped if line and not _REMARK.match(line)]


def _entries(found: Any) -> list[Any]:
    if isinstance(found, list):
        return found
    if isinstance(found, dict) and found and all(isinstance(row, dict) for row in found.values()):
        return [{"key": key} | row for key, row in found.items()]  # SpeechBrain's JSON
    return [found]


def _object(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise PortamentoError(f"{path} has the key {key!r} twice in one object", "Rename or remove one.")
    return found


def json_rows(path: Path, text: str) -> Rows:
    """An object a line, or objects and lists of them laid out in any way."""
    text = "\n".join("" if line.lstrip().startswith(("#", "//", "```")) else line for line in split_lines(text))
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=partial(_object, path))
    between = re.compile(r"[\s,]*")
    place, counted, number = 0, 0, 1
    while (gap := between.match(text, place)) and gap.end() < len(text):
        number += text.count("\n", counted, gap.end())
        counted = gap.end()
        try:
            found, place = decoder.raw_decode(text, counted)
        except (ValueError, RecursionError) as error:
            raise PortamentoError(
                f"{path}, line {number}, is not JSON ({error})", "Each line is one object."
            ) from error
        for index, row in enumerate(_entries(found), number):
            yield index, row if isinstance(row, dict) else {}
