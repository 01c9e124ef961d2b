"""Tensors that live in a stretch of a file, checksummed as they are read."""

import math
import struct
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np
from zlib_ng import zlib_ng

from portamento.errors import DamagedFile, first_line
from portamento.formats import limits
from portamento.tensors import BLOCK_BYTES, Array, Computed, Shape, Tensor
from portamento.tensors.dtypes import DType

Opener = Callable[[], IO[bytes]]
"""Opens a file that lies inside another."""


def as_bytes(block: Array) -> Array:
    return block.view(np.uint8)


class Span:
    """`nbytes` of a file, from `offset`. With `inner`, the file is one inside `path`."""

    def __init__(self, path: Path, offset: int, nbytes: int, inner: Opener | None = None) -> None:
        self.path, self.offset, self.nbytes = path, offset, nbytes
        self.inner = inner

    def open_file(self) -> Any:
        return self.inner() if self.inner else self.path.open("rb", buffering=0)

    @contextmanager
    def opened(self, start: int = 0) -> Iterator[Any]:
        with self.open_file() as file:
            file.seek(self.offset + start)
            yield file

    def chunks(self, start: int, nbytes: int, into: Array | None = None) -> Iterator[Array]:
        """The bytes, a block at a time, in one reused buffer or in successive parts of `into`."""
        buffer = np.empty(min(nbytes, BLOCK_BYTES), np.uint8) if into is None else into
        with self.opened(start) as file:
            for done in range(0, nbytes, BLOCK_BYTES):
                chunk = buffer[0 if into is None else done :][: min(BLOCK_BYTES, nbytes - done)]
                if file.readinto(chunk) != chunk.size:
                    raise DamagedFile(self.path, "is cut off: it ends in the middle of a tensor")
                yield chunk

    def read(self) -> bytes:
        return Stored(self, (self.nbytes,), np.dtype(np.uint8)).read().tobytes()

    def confirm(self, start: int, nbytes: int, crc: int) -> None:
        """Hear that these bytes were read with this CRC. A plain span has nothing to hold it against."""


class Member(Span):
    """One file inside a zip archive. Stored ones are read in place, which `zipfile` can't do."""

    def __init__(self, info: zipfile.ZipInfo, path: Path, inner: Opener | None = None) -> None:
        super().__init__(path, info.header_offset, info.file_size, inner)
        self._info = info
        # torch can be told to skip CRCs, and then writes zero.
        self._sound = info.CRC == 0
        self._checking = threading.Lock()

    @contextmanager
    def opened(self, start: int = 0) -> Iterator[Any]:
        try:
            with self.open_file() as file:
                file.seek(self.offset)
                magic, name_bytes, extra_bytes = struct.unpack("<4s22xHH", file.read(30))
                if magic != b"PK\x03\x04":
                    raise zipfile.BadZipFile("its header is not where the index says")
                file.seek(name_bytes + extra_bytes, 1)
                if self._info.compress_type == zipfile.ZIP_STORED:
                    file.seek(start, 1)
                    yield file
                else:
                    with zipfile.ZipExtFile(file, "r", self._info) as inflated:
                        inflated.seek(start)
                        yield inflated
        except (zipfile.BadZipFile, zlib.error, struct.error, EOFError, NotImplementedError) as error:
            raise DamagedFile(self.path, f"is corrupt in {self._info.filename} ({first_line(error)})") from error

    def confirm(self, start: int, nbytes: int, crc: int) -> None:
        with self._checking:
            if self._sound:
                return
            if start + nbytes < self.nbytes or start > BLOCK_BYTES:
                # A view into a larger storage: check all of that, once.
                start, nbytes, crc = self.nbytes, 0, 0
            head = 0
            for chunk in self.chunks(0, start):
                head = zlib_ng.crc32(chunk, head)
            if zlib_ng.crc32_combine(head, crc, nbytes) != self._info.CRC:
                raise DamagedFile(self.path, f"is corrupt: {self._info.filename} fails its CRC checksum")
            self._sound = True


def valid_shape(shape: Any) -> Shape:
    if len(shape) > limits.RANK or not all(type(length) is int and 0 <= length < 2**48 for length in shape):
        raise ValueError(f"a tensor has the impossible shape {str(shape)[:80]}")
    if math.prod(length or 1 for length in shape) >= 2**58:
        raise ValueError(f"a tensor has the impossible shape {tuple(shape)}")
    return tuple(shape)


class Stored(Tensor):
    """A C-contiguous tensor, `start` bytes into a span."""

    def __init__(self, span: Span, shape: Sequence[int], dtype: DType, start: int = 0) -> None:
        super().__init__(valid_shape(shape), dtype.newbyteorder("=") if dtype.byteorder == ">" else dtype)
        if self.size and not 0 <= start <= span.nbytes - self.nbytes:
            raise ValueError(f"a {dtype} tensor of shape {self.shape} doesn't fit its {span.nbytes:,} bytes")
        self.span, self.start = span, start
        self.native = dtype.byteorder != ">"
        self.crc: int | None = None
        """Of the bytes as stored; known once they have been read."""

    def blocks(self, into: Array | None = None) -> Iterator[Array]:
        crc = 0
        if self.size:
            for chunk in self.span.chunks(self.start, self.nbytes, into):
                crc = zlib_ng.crc32(chunk, crc)
                block = chunk.view(self.dtype)
                yield block if self.native else block.byteswap(inplace=True)
            self.span.confirm(self.start, self.nbytes, crc)
        self.crc = crc

    def read(self) -> Array:
        values = np.empty(self.size, self.dtype)
        for _ in self.blocks(as_bytes(values)):
            pass
        return values.reshape(self.shape)


class Strided(Computed):
    """A view of stored values that is not in C order. `steps` count elements."""

    def __init__(self, flat: Stored, shape: Shape, steps: Sequence[int]) -> None:
        super().__init__(shape, flat.dtype, lambda: self.view_of(flat.read()))
        self.flat, self._steps = flat, steps

    def view_of(self, values: Array) -> Array:
        strides = [step * self.dtype.itemsize for step in self._steps]
        return np.ndarray(self.shape, values.dtype, as_bytes(values), strides=strides)


def strided(span: Span, shape: Sequence[int], strides: Sequence[int], offset: int, dtype: DType) -> Tensor:
    """A view into a storage, as torch describes one. `strides` and `offset` count elements."""
    lengths = valid_shape(shape)
    if not all(type(count) is int and count >= 0 for count in (offset, *strides)):
        raise ValueError("a tensor has a negative stride or offset")
    steps = tuple(stride if length > 1 else 0 for length, stride in zip(lengths, strides, strict=True))
    dense = tuple(math.prod(lengths[axis + 1 :]) if length > 1 else 0 for axis, length in enumerate(lengths))
    if steps == dense or 0 in lengths:
        return Stored(span, lengths, dtype, offset * dtype.itemsize)
    reach = 1 + sum((length - 1) * step for length, step in zip(lengths, steps, strict=True))
    return Strided(Stored(span, (reach,), dtype, offset * dtype.itemsize), lengths, steps)


def write_values(file: IO[bytes], tensor: Tensor) -> None:
    for block in tensor.blocks():
        file.write(as_bytes(block).data)


def whole_file(path: Path) -> Span:
    return Span(path, 0, path.stat().st_size)


def members(path: Path, whole: Span | None = None) -> dict[str, Member]:
    """The files in a zip archive, by name. `whole` is the archive, if it lies inside `path`."""
    whole = whole or whole_file(path)
    try:
        with whole.open_file() as file, zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
    except zipfile.BadZipFile as error:
        raise DamagedFile(path, "is a zip archive without its index: the download was probably cut off") from error
    for info in entries:
        if not 0 <= info.header_offset <= whole.nbytes - info.compress_size:
            raise DamagedFile(path, f"is cut off: {info.filename} lies past its end")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) or info.flag_bits & 1:
            raise DamagedFile(path, f"is encrypted, or compressed as no framework does it, in {info.filename}")
        limits.check(path, "expansion", info.file_size // max(info.compress_size, 1), limits.EXPANSION)
    return {info.filename: Member(info, path, whole.inner) for info in entries}
