"""A sentencepiece model, as far as it says how a text is cut into pieces. Field numbers are those of its protobuf."""

import struct
from collections import defaultdict
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from portamento.errors import DamagedFile, first_line

_ALGORITHMS = {1: "unigram", 2: "bpe", 3: "word", 4: "char"}
_VARINT, _SIZED, _FLOAT = 0, 2, 5  # wire types
_FIXED_BYTES = {1: 8, _FLOAT: 4}


class PieceKind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Piece:
    text: str
    score: float = 0.0
    kind: PieceKind = PieceKind.NORMAL


@dataclass(frozen=True)
class SentencePieces:
    pieces: tuple[Piece, ...]
    algorithm: str
    character_map: bytes = b""
    """How a text is normalised first, in sentencepiece's compiled form."""
    marks_first_word: bool = True
    merges_spaces: bool = True

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(piece.text for piece in self.pieces)

    @property
    def has_bytes(self) -> bool:
        return any(piece.kind is PieceKind.BYTE for piece in self.pieces)


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        value |= (data[at] & 0x7F) << shift
        at += 1
        if data[at - 1] < 0x80:
            return value, at
    raise ValueError("a number never ends")


def _fields(data: bytes) -> dict[int, list[Any]]:
    found: dict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(data):
        key, at = _varint(data, at)
        number, wire = divmod(key, 8)
        if wire == _VARINT:
            value, at = _varint(data, at)
            found[number].append(value)
            continue
        nbytes, at = _varint(data, at) if wire == _SIZED else (_FIXED_BYTES[wire], at)
        if at + nbytes > len(data):
            raise EOFError("it ends too soon")
        found[number].append(data[at : at + nbytes])
        at += nbytes
    return found


def _last(fields: dict[int, list[Any]], number: int, default: Any) -> Any:
    return fields.get(number, [default])[-1]


def _piece(data: bytes) -> Piece:
    fields = _fields(data)
    (score,) = struct.unpack("<f", _last(fields, 2, bytes(4)))
    return Piece(_last(fields, 1, b"").decode(), score, PieceKind(_last(fields, 3, PieceKind.NORMAL)))


def parse(data: bytes, name: str) -> SentencePieces:
    try:
        model = _fields(data)
        trainer, normaliser = (_fields(_last(model, number, b"")) for number in (2, 3))
        character_map = _last(normaliser, 2, b"")
        if not model[1] or not isinstance(character_map, bytes):
            raise ValueError("it has no pieces")
        return SentencePieces(
            tuple(map(_piece, model[1])),
            _ALGORITHMS[_last(trainer, 3, 1)],
            character_map,
            marks_first_word=bool(_last(normaliser, 3, True)),
            merges_spaces=bool(_last(normaliser, 4, True)),
        )
    except (ValueError, LookupError, TypeError, AttributeError, EOFError, struct.error) as error:
        raise DamagedFile(name, f"is not a whole sentencepiece model ({first_line(error)})") from error


def _as_varint(value: int) -> bytes:
    value %= 2**64
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _message(*fields: tuple[int, int | float | str | bytes]) -> bytes:
    parts = []
    for number, value in fields:
        if isinstance(value, float):
            parts += [_as_varint(number * 8 + _FLOAT), struct.pack("<f", value)]
        elif isinstance(value, int):
            parts += [_as_varint(number * 8 + _VARINT), _as_varint(value)]
        else:
            data = value.encode() if isinstance(value, str) else value
            parts += [_as_varint(number * 8 + _SIZED), _as_varint(len(data)), data]
    return b"".join(parts)


def serialise(model: SentencePieces) -> bytes:
    pieces = ((1, _message((1, one.text), (2, float(one.score)), (3, one.kind))) for one in model.pieces)
    algorithm = next(number for number, name in _ALGORITHMS.items() if name == model.algorithm)
    trainer = _message((3, algorithm), (4, len(model.pieces)), (35, model.has_bytes))
    rule = "user_defined" if model.character_map else "identity"
    normaliser = _message((1, rule), (2, model.character_map), (3, model.marks_first_word), (4, model.merges_spaces))
    return _message(*pieces, (2, trainer), (3, normaliser))
