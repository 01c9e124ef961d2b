"""Read the file's header, filters and tokens, and find its tensors."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from portamento.errors import DamagedFile, PortamentoError
from portamento.formats import limits
from portamento.formats.ggml.blocks import GRIDS, BlockGrid
from portamento.formats.ggml.header import BLOCKS_VERSION, HEADER, TYPES, Header, TensorType
from portamento.formats.storage import Span, Stored
from portamento.tensors import Array, Checkpoint, Rounded, Shape, Tensor, Tensors, ops
from portamento.tensors.dtypes import DTYPES, FLOAT32
from portamento.tensors.tensor import Bounds

FORMAT = "ggml"

_BY_CODE = {kind.code: kind for kind in TYPES.values()}
_UNREAD = {9: "q8_1", 15: "q8_k", 16: "iq2_xxs", 17: "iq2_xs", 18: "iq3_xxs", 19: "iq1_s", 20: "iq4_nl", 21: "iq3_s"}
_UNREAD |= {22: "iq2_s", 23: "iq4_xs", 29: "iq1_m", 34: "tq1_0", 35: "tq2_0", 39: "mxfp4", 40: "nvfp4"}
_RESIZED = ("q4_0", "q4_1", "q8_0")  # their steps were float32 before the second version

_MOST_RANK = 4
_MOST_TEXT_BYTES = 2**12  # of a token or a name
_MOST_FILTER_LENGTH = 2**11
_VALUES_AT_A_TIME = 2**16


class Quantised(Rounded):
    def __init__(self, span: Span, shape: Shape, kind: TensorType) -> None:
        super().__init__(shape, FLOAT32, lambda: Tensor.read(self), kind.name, self._bounds, knows_its_groups=True)
        self._bytes = Stored(span, (span.nbytes // kind.block_bytes, kind.block_bytes), DTYPES["uint8"])
        self._kind = kind

    @property
    def streams(self) -> bool:
        return True

    def _grids(self) -> Iterator[BlockGrid]:
        return map(GRIDS[self._kind.name], ops.row_blocks(self._bytes, self._kind.nbytes((_VALUES_AT_A_TIME,))))

    def blocks(self) -> Iterator[Array]:
        for grid in self._grids():
            yield grid.values().reshape(-1)

    def _bounds(self) -> Bounds:
        low, high = np.empty((2, self.size), FLOAT32)
        for start, grid in zip(range(0, self.size, _VALUES_AT_A_TIME), self._grids(), strict=True):
            part = slice(start, start + _VALUES_AT_A_TIME)
            low[part], high[part] = (end.reshape(-1) for end in grid.bounds())
        return low.reshape(self.shape), high.reshape(self.shape)


@dataclass(frozen=True, eq=False)
class Contents:
    """All that whisper.cpp will find in the file, whatever is done to the checkpoint's tensors later."""

    header: Header
    filters: Array
    """(mels, frequency bins)."""
    tokens: tuple[bytes, ...]
    tensors: Tensors
    types: dict[str, TensorType]


@dataclass(eq=False, repr=False, kw_only=True)
class GgmlCheckpoint(Checkpoint):
    contents: Contents


class _Cursor:
    """Nothing is allocated for a length until the file is known to hold it."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self.path = path
        self._file = file
        self.left = path.stat().st_size

    def _advance(self, nbytes: int, part: str) -> None:
        if nbytes > self.left:
            raise DamagedFile(self.path, f"is cut off: this ggml file ends in the middle of {part}")
        self.left -= nbytes

    def take(self, nbytes: int, part: str) -> bytes:
        self._advance(nbytes, part)
        return self._file.read(nbytes)

    def skip(self, nbytes: int, part: str) -> Span:
        self._advance(nbytes, part)
        return Span(self.path, self._file.seek(nbytes, 1) - nbytes, nbytes)

    def number(self, what: str, part: str, least: int = 0, most: int = 2**31) -> int:
        number: int = struct.unpack("<i", self.take(4, part))[0]
        if not least <= number <= most:
            raise self.corrupt(f"{what} in {part} is {number:,}")
        return number

    def corrupt(self, cause: str) -> DamagedFile:
        return DamagedFile(self.path, f"is corrupt: it starts as ggml, but {cause}")


def _header(cursor: _Cursor) -> Header:
    header = Header(*HEADER.unpack(cursor.take(HEADER.size, "its header"))[1:])
    for key, value in header._asdict().items():
        if value < (0 if key == "ftype" else 1):
            raise cursor.corrupt(f"{key} in its header is {value:,}")
    return header


def _filters(cursor: _Cursor) -> Array:
    part = "its mel filters"
    mels, bins = (cursor.number("a length", part, most=_MOST_FILTER_LENGTH) for _ in range(2))
    return np.frombuffer(cursor.take(4 * mels * bins, part), "<f4").reshape(mels, bins)


def _tokens(cursor: _Cursor) -> tuple[bytes, ...]:
    part = "its tokens"
    count = cursor.number("the count", part, most=limits.VALUES)
    return tuple(cursor.take(cursor.number("a length", part, most=_MOST_TEXT_BYTES), part) for _ in range(count))


def _tensor(cursor: _Cursor, number: int) -> tuple[str, Tensor, TensorType]:
    part = f"the heading of tensor {number}"
    rank = cursor.number("the rank", part, most=_MOST_RANK)
    name_bytes = cursor.number("the name's length", part, 1, _MOST_TEXT_BYTES)
    code = cursor.number("the type", part)
    shape = tuple(reversed([cursor.number("a length", part, 1) for _ in range(rank)]))
    name = cursor.take(name_bytes, part).decode(errors="replace")
    if not name.isprintable() or not name.isascii():
        raise cursor.corrupt(f"the name in {part} is not text")
    if code in _UNREAD:
        raise PortamentoError(
            f"{name} in {cursor.path} has the type {_UNREAD[code]}, which can't be read",
            f"Give the model in one of these types: {', '.join(TYPES)}.",
        )
    if code not in _BY_CODE:
        raise cursor.corrupt(f"{name} has the unknown type {code:,}")
    kind = _BY_CODE[code]
    if (shape[-1] if shape else 1) % kind.block_values:
        raise PortamentoError(
            f"{cursor.path} is corrupt: {name} has shape {shape}, and {kind.name} needs rows of whole blocks "
            f"of {kind.block_values}",
            "Download it again, or quantise the model to a type that fits its width.",
        )
    span = cursor.skip(kind.nbytes(shape), name)
    return name, Quantised(span, shape, kind) if kind.quantised else Stored(span, shape, DTYPES[kind.name]), kind


def _tensors(cursor: _Cursor, header: Header) -> tuple[Tensors, dict[str, TensorType]]:
    tensors: Tensors = {}
    types = {}
    while cursor.left:
        name, tensor, kind = _tensor(cursor, len(tensors) + 1)
        if name in tensors:
            raise cursor.corrupt(f"it holds {name} twice")
        tensors[name], types[name] = tensor, kind
        limits.check(cursor.path, "the number of tensors", len(tensors), limits.TENSORS)
    if len(tensors) < header.tensor_count:
        raise DamagedFile(
            cursor.path,
            f"is cut off, or lacks tensors: this ggml file has {len(tensors):,} of the {header.tensor_count:,} "
            "that its header implies",
        )
    return tensors, types


def read(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        cursor = _Cursor(path, file)
        header, filters, tokens = _header(cursor), _filters(cursor), _tokens(cursor)
        try:
            tensors, types = _tensors(cursor, header)
        except DamagedFile as error:
            kind = header.matrix_type
            if kind and kind.name in _RESIZED and header.blocks_version < BLOCKS_VERSION:
                raise PortamentoError(
                    f"{path} has the {kind.name} blocks of an early ggml, which whisper.cpp no longer reads either",
                    "Give the float16 file that it was quantised from.",
                ) from error
            raise
    # Named among the settings, so that a port with no place for them says that they are left out.
    tables: dict[str, str | int] = {"mel_filters": f"{len(filters)} of {filters.shape[1]} bins", "tokens": len(tokens)}
    if header.matrix_type and header.matrix_type.quantised:
        tables["quantisation"] = header.matrix_type.name
    contents = Contents(header, filters, tokens, dict(tensors), types)
    return GgmlCheckpoint(tensors, FORMAT, path, header._asdict() | tables, contents=contents)
