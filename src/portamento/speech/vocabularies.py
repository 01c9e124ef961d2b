"""Vocabulary files: vocab.json, fairseq dictionaries, `token id` tables and plain lists."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError, some
from portamento.formats.tables import (
    Numbered,
    cell_then_number,
    number_then_cell,
    numbered_cells,
    without_empty_columns,
)
from portamento.formats.text import read_json, read_text, split_lines
from portamento.model import Vocabulary
from portamento.speech.token_tables import ids_in_a_mapping, ids_under_a_header

FAIRSEQ_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")

_BLANKS = ("<blank>", "<blk>", "<ctc_blank>", "[blank]", "<pad>", "[pad]")
# sentencepiece's .vocab, whose numbers are log-probabilities, or ranks below zero.
_SCORED = re.compile(r"(?P<token>[^\t]+)\t(0(\.0+)?|-\d+(\.\d+)?(e-?\d+)?)")
_QUOTED = re.compile(r"""(["'])(?P<token>.+)\1,?""")
_CSV_CELL = re.compile(r'"(?=.*[,;"].*")(?P<token>([^"]|"")+)"')
_REMARK = re.compile(r"# +[^\W\d].*")
_SPACE_ROW = re.compile(r"^ (?=(([ \t]| ?[,;|][ \t]?)\d+[,;]*)?\r?$)", re.MULTILINE)
_FOR_A_SPACE = "\0"  # which no text file has


def names_a_blank(tokens: Sequence[str]) -> bool:
    return any(token.lower() in _BLANKS for token in tokens)


def from_tokens(tokens: Sequence[str]) -> Vocabulary:
    """The blank is the token that is named so. Failing that it is the first, as torchaudio's `-` is."""
    if tuple(tokens[:4]) == FAIRSEQ_SPECIALS:
        # fairseq's blank is its first symbol. transformers' is <pad>, so those two trade names.
        tokens = ("<pad>", "<s>", *tokens[2:])
    lowered = [token.lower() for token in tokens]
    blank = next((lowered.index(name) for name in _BLANKS if name in lowered), 0)
    return Vocabulary(tuple(tokens), blank, next((token for token in ("|", " ", "<space>") if token in tokens), None))


def _is_by_id(table: Any) -> bool:
    """As id2label is: {"0": "a", ...}."""
    if not isinstance(table, dict) or set(table) != set(map(str, range(len(table)))):
        return False
    tokens = table.values()
    return all(isinstance(token, str) for token in tokens) and not all(token.isdecimal() for token in tokens)


def tokens_by_id(ids: Any, path: Path) -> list[str]:
    if isinstance(ids, dict) and ids and all(isinstance(inner, dict) for inner in ids.values()):
        raise PortamentoError(
            f"{path} has a vocabulary for each language, as models with MMS language adapters do",
            "For such a model, choose one with --set language=CODE. Otherwise give one language's table with --vocab.",
        )
    if isinstance(ids, list) and all(isinstance(token, str) for token in ids):
        return ids
    if _is_by_id(ids):
        return [ids[str(index)] for index in range(len(ids))]
    if not isinstance(ids, dict) or not all(str(index).isdecimal() for index in ids.values()):
        raise PortamentoError(f"{path} is not a vocabulary", 'Expected {"token": id, ...} or a list of tokens.')
    if sorted(map(int, ids.values())) != list(range(len(ids))):
        gap = min(set(range(len(ids))) - set(map(int, ids.values())))
        raise PortamentoError(f"{path} has no token with id {gap}", "Ids run from 0, each used once.")
    return sorted(ids, key=lambda token: int(ids[token]))


def read_tokens(path: Path, size: int) -> list[str]:
    """The tokens for a head with `size` outputs."""
    text = read_text(path)
    if path.suffix.lower() == ".json" or text.lstrip().startswith(('{"', '["', "{\n", "{\r", "[\n", "[\r")):
        tokens = tokens_by_id(read_json(path), path)
    elif ids := ids_under_a_header(text, path) or ids_in_a_mapping(text):
        tokens = tokens_by_id(ids, path)
    else:
        tokens = _from_rows_with_a_space(text, size, path) or _from_rows(text, size, path)
    if len(tokens) != size:
        raise PortamentoError(
            f"{path} gives {len(tokens)} labels, but the model's head has {size} outputs",
            "Give the vocabulary that the model was trained with, the blank included.",
        )
    if twice := [token for token, count in Counter(tokens).items() if count > 1]:
        raise PortamentoError(f"{path} lists {some(twice)} more than once", "Give each label its own name.")
    return tokens


def _from_rows_with_a_space(text: str, size: int, path: Path) -> list[str]:
    """A row of one space is a token, if the count needs it. Otherwise nothing."""
    marked, count = _SPACE_ROW.subn(_FOR_A_SPACE, text)
    if count == 1 and not re.search(r"^ +\S", marked, re.MULTILINE):
        with suppress(PortamentoError):
            tokens = _from_rows(marked, size, path)
            if len(tokens) == size and _FOR_A_SPACE in tokens:
                return [token.replace(_FOR_A_SPACE, " ") for token in tokens]
    return []


def _from_rows(text: str, size: int, path: Path) -> list[str]:
    lines = [line.rstrip(" \t").removesuffix("#fairseq:overwrite").strip(" \t") for line in split_lines(text)]
    lines = without_empty_columns([line for line in lines if line])
    if scored := _mostly(_SCORED, lines):
        return scored
    if rows := numbered_cells(lines, cell_then_number):
        numbers = sorted(number for _, number in rows)
        if numbers == list(range(len(rows))) or (len(rows) == size and 0 in numbers):
            return _in_order(rows, path)
        return _as_fairseq_reads([token for token, _ in rows], path)
    if rows := numbered_cells(lines, number_then_cell):
        return _in_order(rows, path)
    _refuse_a_row_without_its_number(lines, path)
    return _from_list(lines, path)


def _as_fairseq_reads(tokens: list[str], path: Path) -> list[str]:
    """The numbers are counts, and the special symbols are not listed."""
    if sum(map(bool, map(cell_then_number, tokens))) * 2 > len(tokens):
        raise PortamentoError(
            f"{path} has two numbers in a row, as after {tokens[-1][:60]!r}", "Give each token and then its id alone."
        )
    return [*FAIRSEQ_SPECIALS, *tokens]


def _in_order(rows: list[Numbered], path: Path) -> list[str]:
    ids = dict(rows)
    if len(ids) < len(rows):
        return [token for token, _ in rows]  # the caller names the token that is listed twice
    return tokens_by_id(ids, path)


def _refuse_a_row_without_its_number(lines: list[str], path: Path) -> None:
    below_the_title = list(dropwhile(lambda line: not cell_then_number(line), lines))
    bare = [line for line in below_the_title if not cell_then_number(line)]
    if bare and (len(below_the_title) - len(bare)) * 2 > len(lines):
        raise PortamentoError(
            f"{path} has the row {bare[0]!r} among rows of a token and a number",
            "Give that row its number, or remove it.",
        )


def _mostly(pattern: re.Pattern[str], lines: list[str]) -> list[str]:
    """Each line's token, if all but a title or a header have this form."""
    found = list(dropwhile(lambda match: match is None, map(pattern.fullmatch, lines)))
    if len(found) * 2 <= len(lines) or None in found:
        return []
    return [match["token"] for match in found if match]


def _from_list(lines: list[str], path: Path) -> list[str]:
    """Rows with no number. Whatever else they hold must not become part of a label."""
    if tokens := _mostly(_QUOTED, lines):
        return ['"' if token == '""' else token for token in tokens]
    lines = [line for line in lines if not _REMARK.fullmatch(line)]
    characters = sum(len(line) == 1 for line in lines)
    if characters * 2 > len(lines) and " " in lines[0]:
        lines = lines[1:]  # a title: no label among characters is several words
    several = [line for line in lines if len(line) > 1 and re.search(r"[\s,;]|^\d+\|", line)]
    if len(several) * 2 > len(lines):
        raise PortamentoError(
            f"{path} has rows such as {several[0][:60]!r}, which are neither a token nor a token and its number",
            "Give one token a line, or each token and then its id.",
        )
    return [cell["token"].replace('""', '"') if (cell := _CSV_CELL.fullmatch(line)) else line for line in lines]
