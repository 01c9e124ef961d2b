"""Read a tokenizer from the files of transformers or of tiktoken, with neither library."""

import base64
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from portamento.errors import PortamentoError
from portamento.families.companions import tokenizer_in
from portamento.families.whisper.token_names import END, ids_in
from portamento.families.whisper.tokenizer import Tokenizer, piece_of
from portamento.formats.text import read_bytes, read_text

__all__ = ["NotBytePairs", "find_tokenizer", "ids_in", "read_merges", "read_tokenizer"]

WHOLE, VOCABULARY, MERGES, SETTINGS = "tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json"
COMPANIONS = (WHOLE, VOCABULARY, MERGES, SETTINGS, "added_tokens.json", "special_tokens_map.json", "normalizer.json")

_MOST_TOKENS = 2**21
_Id = Annotated[int, Field(ge=0, lt=_MOST_TOKENS)]


class NotBytePairs(PortamentoError):
    """A sound tokenizer, of a kind that Whisper's runtimes don't have."""


class _AddedToken(BaseModel):
    id: _Id
    content: str


class _Pieces(BaseModel):
    vocab: dict[str, _Id] | list[Any]
    type: str = "BPE"


class _Whole(BaseModel):
    model: _Pieces
    added_tokens: list[_AddedToken] = []
    decoder: dict[str, Any] | None = None


class _Merges(BaseModel):
    merges: list[str | tuple[str, str]]


def _parsed(path: Path, kind: Any, data: bytes | None = None) -> Any:
    try:
        return TypeAdapter(kind).validate_json((data or read_bytes(path)).removeprefix(b"\xef\xbb\xbf"))
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))[:80]
        raise PortamentoError(
            f"{path} is not a tokenizer's file ({f'{where}: ' if where else ''}{first['msg']})",
            "Give the model's own tokenizer.json, vocab.json or .tiktoken file.",
        ) from error


def find_tokenizer(folder: Path) -> Tokenizer | None:
    """None if the folder has none."""
    path = next((folder / name for name in (WHOLE, VOCABULARY) if (folder / name).is_file()), None)
    return read_tokenizer(path) if path else None


def read_tokenizer(path: Path) -> Tokenizer:
    """From a folder, a tokenizer.json, a vocab.json with what lies beside it, or tiktoken's ranks."""
    if path.is_dir():
        if tokenizer := find_tokenizer(path):
            return tokenizer
        raise PortamentoError(f"{path} has no {WHOLE} and no {VOCABULARY}", "Give the model's tokenizer with --vocab.")
    data = read_bytes(path)
    if not data.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{") and path.suffix != ".json":
        return _from_ranks(path, data)
    beside = path.name in (WHOLE, VOCABULARY)
    files = tuple(path.with_name(name) for name in COMPANIONS if beside and path.with_name(name).is_file())
    added: dict[int, str] = tokenizer_in(path.parent)["added_tokens"] if beside else {}
    in_one_file = False
    if path.name == WHOLE or (path.name != VOCABULARY and b'"added_tokens"' in data):
        whole = _parsed(path, _Whole, data)
        vocabulary = whole.model.vocab
        if (
            whole.model.type != "BPE"
            or isinstance(vocabulary, list)
            or "ByteLevel" not in str(whole.decoder or "ByteLevel")
        ):
            raise NotBytePairs(f"{path} is not a byte-level BPE tokenizer", "Only transformers can run such a model.")
        own = {token.id: token.content for token in whole.added_tokens}
        named = set(own.values())
        # A slow tokenizer saves its new tokens, and leaves an older tokenizer.json as it was.
        added = {token: name for token, name in added.items() if name not in named and name not in vocabulary} | own
        in_one_file = added == own
    else:
        vocabulary = _parsed(path, dict[str, _Id], data)
        files = tuple(file for file in files if file.name != WHOLE)
    tokenizer = _assembled(path, vocabulary, added)
    return replace(tokenizer, files=tuple(dict.fromkeys((path, *files))), in_one_file=in_one_file)


def _assembled(path: Path, vocabulary: Mapping[str, int], added: Mapping[int, str]) -> Tokenizer:
    if not all(0 <= token < _MOST_TOKENS for token in added):
        raise PortamentoError(f"the added tokens beside {path} have ids that no model has", "Mend them.")
    spelled = {token: spelling for spelling, token in vocabulary.items()}
    end = vocabulary.get(END, next((token for token, name in added.items() if name == END), len(spelled)))
    if not spelled:
        raise PortamentoError(f"{path} has no tokens", "Give the model's own tokenizer with --vocab.")
    pieces = tuple(
        added[token].encode(errors="replace") if token in added else piece_of(spelled.get(token, ""))
        for token in range(end)
    )
    later = {token: name for token, name in sorted((spelled | dict(added)).items()) if token >= end}
    return Tokenizer(pieces, later, frozenset(later.keys() - added.keys()))


def _from_ranks(path: Path, data: bytes) -> Tokenizer:
    """Each line is a piece in base64, and its rank."""
    try:
        lines = (line.split() for line in data.splitlines() if line.strip())
        # OpenAI's files spell the empty piece as padding alone.
        ranked = {int(rank): base64.b64decode(piece.lstrip(b"="), validate=True) for piece, rank in lines}
        pieces = tuple(ranked[rank] for rank in range(max(len(ranked), 1)))
    except (ValueError, KeyError) as error:
        raise PortamentoError(
            f"{path} is not a tokenizer's file: it is neither JSON nor a line of base64 for each rank",
            "Give the model's own tokenizer.json, vocab.json or .tiktoken file.",
        ) from error
    return Tokenizer(pieces, files=(path,))


def read_merges(tokenizer: Tokenizer) -> list[str] | None:
    """Each as two spellings and a space between them. None if its files don't list them."""
    files = {path.name: path for path in tokenizer.files}
    if WHOLE in files:
        merges = _parsed(files[WHOLE], dict[str, Any]).get("model")
        try:
            return [pair if isinstance(pair, str) else " ".join(pair) for pair in _Merges(**merges).merges]
        except ValidationError as error:
            raise PortamentoError(f"{files[WHOLE]} has no list of merges", "Give the model's own.") from error
    if MERGES in files:
        lines = read_text(files[MERGES]).splitlines()
        return [line for line in lines if line and not line.startswith("#version")]
    return None
