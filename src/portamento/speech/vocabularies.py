"""Vocabulary files: vocab.json, fairseq dictionaries, `token id` tables and plain lists."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError, some
from portamento.formats.tables import table_rows
from portamento.formats.text import read_json, read_text, split_lines
from portamento.model import Vocabulary

FAIRSEQ_SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")

_BLANKS = ("<blank>", "<blk>", "<ctc_blank>", "[blank]", "<pad>", "[pad]")
_ID_COLUMNS, _TOKEN_COLUMNS = ("id", "index", "token_id"), ("token", "label", "symbol", "unit", "piece", "char")
_SCORED = re.compile(r"[^\t]+\t-?[0-9.]+(e-?[0-9]+)?")
"""A line of SentencePiece's `.vocab`: a piece and its log-probability, in the order of the ids."""


def from_tokens(tokens: Sequence[str]) -> Vocabulary:
    """The blank is the token that is named so. Failing that it is the first, as torchaudio's `-` is."""
    if tuple(tokens[:4]) == FAIRSEQ_SPECIALS:
        # fairseq's blank is its first symbol. transformers' is <pad>, so those two trade names.
        tokens = ("<pad>", "<s>", *tokens[2:])
    lowered = [token.lower() for token in tokens]
    blank = next((lowered.index(name) for name in _BLANKS if name in lowered), 0)
    return Vocabulary(tuple(tokens), blank, next((token for token in ("|", " ", "<space>") if token in tokens), None))


def tokens_by_id(ids: Any, path: Path) -> list[str]:
    if isinstance(ids, dict) and ids and all(isinstance(inner, dict) for inner in ids.values()):
        raise PortamentoError(
            f"{path} has a vocabulary for each language, as models with MMS language adapters do",
            "MMS language adapters are not supported. Give one language's table with --vocab.",
        )
    if isinstance(ids, list) and all(isinstance(token, str) for token in ids):
        return ids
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
    else:
        tokens = _from_rows(text, size, path)
    if len(tokens) != size:
        raise PortamentoError(
            f"{path} gives {len(tokens)} labels, but the model's head has {size} outputs",
            "Give the vocabulary that the model was trained with, the blank included.",
        )
    if twice := [token for token, count in Counter(tokens).items() if count > 1]:
        raise PortamentoError(f"{path} lists {some(twice)} more than once", "Give each label its own name.")
    return tokens


def _from_rows(text: str, size: int, path: Path) -> list[str]:
    if named := _under_a_header(text, path):
        return named
    lines = _lines(text)
    if all(_SCORED.fullmatch(line) for line in lines) and any("\t-" in line for line in lines):
        return [line.rpartition("\t")[0] for line in lines]
    rows = max(([read(line) for line in lines] for read in (_row, _id_first)), key=lambda rows: sum(map(bool, rows)))
    numbered = [row for row in rows if row is not None]
    if len(numbered) * 2 <= len(rows):
        return _plain_list(lines, path)
    first = rows.index(numbered[0])  # a title or a header may stand above the table
    if None in rows[first:]:
        raise PortamentoError(
            f"{path} has the row {lines[rows.index(None, first)]!r} among rows of a token and a number",
            "Give that row its number, or remove it.",
        )
    if all(len(token) > 1 and token[-1] in ",;" for token, _ in numbered):  # a space after the separator
        numbered = [(_unquoted(token[:-1]), number) for token, number in numbered]
    tokens, numbers = zip(*numbered, strict=True)
    if sorted(numbers) == list(range(len(numbers))) or (len(tokens) == size and 0 in numbers):
        return tokens_by_id(dict(numbered), path) if len(set(tokens)) == len(tokens) else list(tokens)
    return [*FAIRSEQ_SPECIALS, *tokens]  # the numbers are counts


def _under_a_header(text: str, path: Path) -> list[str] | None:
    """A spreadsheet with the columns `token` and `id`, or their like."""
    rows = table_rows(path, text, (_ID_COLUMNS, _TOKEN_COLUMNS), str.isdecimal, ";,") or ()
    ids = {}
    for number, row in rows:
        index, token = (next((row[n] for n in names if n in row), "") for names in (_ID_COLUMNS, _TOKEN_COLUMNS))
        if not token or token in ids:
            raise PortamentoError(f"{path}, line {number}, has no token of its own", "Give each label its own name.")
        ids[token] = index.removesuffix(".0")
    return tokens_by_id(ids, path) if ids else None


def _lines(text: str) -> list[str]:
    lines = [line.removesuffix("#fairseq:overwrite").strip(" \t") for line in split_lines(text)]
    lines = [line for line in lines if line and not re.fullmatch(r"```\w*|[,;]{2,}", line)]
    while lines and all(len(line) > 1 and line[-1] in ",;" for line in lines):  # a spreadsheet's empty columns
        lines = [line[:-1] for line in lines]
    return lines


def _plain_list(lines: list[str], path: Path) -> list[str]:
    tokens = list(map(_unquoted, lines))
    with_cells = [token for token in tokens if re.search(r".[ \t,;|].", token)]
    if len(with_cells) * 2 > len(tokens):
        raise PortamentoError(
            f"{path} has rows such as {with_cells[-1]!r}, and it isn't known which part is the token",
            "Give each line a token alone, or a token and its id.",
        )
    return tokens


def _unquoted(token: str) -> str:
    is_quoted = len(token) > 2 and token[0] == token[-1] == '"'
    return token[1:-1].replace('""', '"') if is_quoted else token


def _id_first(line: str) -> tuple[str, int] | None:
    found = re.fullmatch(r"([0-9]+)[ \t,;\xa0][ \t]*([^ \t,;]+|[,;]|\".*\")", line)
    return (_unquoted(found[2]), int(found[1])) if found else None


def _row(line: str) -> tuple[str, int] | None:
    """`token number`, with spaces, a tab, a comma or a semicolon between."""
    head = line.rstrip("0123456789")
    if head == line or len(head) < 2 or head[-1] not in " \t,;\xa0":
        return None
    return _unquoted(head[:-1].strip(" \t")), int(line[len(head) :])
