"""A vocabulary that went through a spreadsheet, or was printed as a mapping."""

import ast
import re
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path

from portamento.errors import PortamentoError
from portamento.formats.tables import table_rows
from portamento.formats.text import split_lines

RUNTIME_ROW = re.compile(r"((?P<token>[^ \t]+)[ \t]+)?(?P<id>[0-9]{1,9})")
"""A line as the runtimes read it: cut at white space alone. An id with no token is that of a space."""

_IDS = ("id", "index", "token_id")
_TOKENS = ("token", "label", "symbol", "unit", "piece", "char")
_SPEECHBRAINS_FOOTER = "\n================"
_ENTRY = re.compile(r"(\{(?=[\"'].+[\"']))?(?P<token>.+?) *(:|=>|->|=)[ \t]*(?P<id>\d+)[,}]?")


def ids_under_a_header(text: str, path: Path) -> dict[str, str]:
    """Each token's id, if the columns are named. Otherwise nothing."""
    ids: dict[str, str] = {}
    for number, row in table_rows(path, text, (_IDS, _TOKENS), str.isdecimal, ";,") or ():
        index, token = (next((row[name] for name in names if name in row), "") for names in (_IDS, _TOKENS))
        if not token or token in ids:
            raise PortamentoError(f"{path}, line {number}, has no token of its own", "Give each label its own name.")
        ids[token] = index.removesuffix(".0")
    return ids


def _unquoted(token: str) -> str:
    if re.fullmatch(r"""(["']).+\1""", token):
        with suppress(ValueError, SyntaxError):
            return str(ast.literal_eval(token))
    return token


def ids_in_a_mapping(text: str) -> dict[str, str]:
    """Each token's id, if the rows are like YAML's `a: 2`, `a = 2` or `'a' => 2`. Otherwise nothing."""
    lines = [line.strip(" \t") for line in split_lines(text.partition(_SPEECHBRAINS_FOOTER)[0])]
    lines = [line for line in lines if line not in ("", "{", "}", "---")]
    # Every row must have the mark, or it is part of a token, as in the long vowel `a:`.
    found = [_ENTRY.fullmatch(line) for line in dropwhile(lambda line: not re.search(r"\d[,}]?$", line), lines)]
    if len(found) < 2 or len(found) * 2 <= len(lines) or None in found:
        return {}
    return {_unquoted(entry["token"]): entry["id"] for entry in found if entry}
