"""Flax's msgpack. Containers and arrays are walked by hand, since the library would load every array."""

import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import msgpack

from portamento.formats import limits
from portamento.formats.storage import Span, Stored, as_bytes
from portamento.formats.tree import flatten
from portamento.tensors import Array, Checkpoint, Tensor, ops
from portamento.tensors.dtypes import DTYPES

CHUNK_BYTES = 2**30  # Flax cuts larger arrays into pieces

_CHUNKED = "__msgpack_chunked_array__"
_ARRAY, _SCALAR = 1, 3  # Flax's extension codes
_LENGTHS = {  # first byte: the kind of value, and the bytes in its length
    **{0xC4 + n: ("bin", 2**n) for n in range(3)},
    **{0xC7 + n: ("ext", 2**n) for n in range(3)},
    **{0xDC + n: ("list", 2 << n) for n in range(2)},
    **{0xDE + n: ("map", 2 << n) for n in range(2)},
}


class _Walker:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path, self._size = file, path, path.stat().st_size
        self._values = 0

    def _number(self, nbytes: int) -> int:
        data = self._file.read(nbytes)
        if len(data) < nbytes:
            raise EOFError
        return int.from_bytes(data)

    def _head(self) -> tuple[str, int]:
        first = self._number(1)
        if 0x80 <= first < 0xA0:
            return "map" if first < 0x90 else "list", first & 0xF
        if 0xD4 <= first <= 0xD8:
            return "ext", 2 ** (first - 0xD4)
        kind, nbytes = _LENGTHS.get(first, ("plain", 0))
        return kind, self._number(nbytes)

    def value(self, depth: int = 0) -> Any:
        start = self._file.tell()
        kind, length = self._head()
        self._values += length if kind in ("map", "list") else 0
        limits.check(self._path, "nesting", depth, limits.NESTING)
        limits.check(self._path, "the number of values", self._values, limits.VALUES)
        if kind == "map":
            entries = {self.value(depth + 1): self.value(depth + 1) for _ in range(length)}
            return _joined(entries) if _CHUNKED in entries else entries
        if kind == "list":
            return [self.value(depth + 1) for _ in range(length)]
        if kind == "plain":
            self._file.seek(start)
            unpacker = msgpack.Unpacker(self._file, read_size=64, max_buffer_size=limits.HEADER_BYTES)
            try:
                value = unpacker.unpack()
            except msgpack.OutOfData:
                raise EOFError from None
            self._file.seek(start + unpacker.tell())
            return value
        code = self._number(1) if kind == "ext" else None
        value = span = Span(self._path, self._file.tell(), length)
        if span.offset + length > self._size:
            raise EOFError
        if code in (_ARRAY, _SCALAR):
            shape, dtype, data = self.value(depth + 1)
            value = Stored(data, shape, DTYPES[dtype])
            if value.nbytes != data.nbytes:
                raise ValueError(f"an array of shape {value.shape} has {data.nbytes:,} bytes")
        self._file.seek(span.offset + length)
        return value


def _joined(entries: dict[str, Any]) -> Tensor:
    shape, chunks = ([entries[part][str(n)] for n in range(len(entries[part]))] for part in ("shape", "chunks"))
    return ops.reshape(ops.join(chunks, 0), shape)


def read(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        tree = _Walker(file, path).value()
        if file.read(1):
            raise ValueError("more bytes follow its end")
    return flatten(tree, "msgpack", path)


def _nest(tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Dots become nesting, except below a name that is itself a tensor."""
    tree: dict[str, Any] = {}
    for name, tensor in tensors.items():
        parts, branch, depth = name.split("."), tree, 0
        while depth < len(parts) - 1 and parts[depth] and ".".join(parts[: depth + 1]) not in tensors:
            branch = branch.setdefault(parts[depth], {})
            depth += 1
        branch[".".join(parts[depth:])] = tensor
    return tree


def _array_head(shape: tuple[int, ...], dtype: str, nbytes: int) -> bytes:
    inner = b"\x93" + msgpack.packb(shape) + msgpack.packb(dtype) + struct.pack(">BI", 0xC6, nbytes)
    return bytes(struct.pack(">BIB", 0xC9, len(inner) + nbytes, _ARRAY) + inner)


def _chunked(tensor: Tensor) -> Iterator[bytes | Array]:
    packer = msgpack.Packer()
    shape = {str(axis): length for axis, length in enumerate(tensor.shape)}
    yield packer.pack_map_header(3) + b"".join(map(packer.pack, (_CHUNKED, True, "shape", shape, "chunks")))
    yield packer.pack_map_header(-(-tensor.nbytes // CHUNK_BYTES))
    done = 0
    for block in tensor.blocks():
        data = as_bytes(block)
        while data.size:
            if done % CHUNK_BYTES == 0:
                nbytes = min(CHUNK_BYTES, tensor.nbytes - done)
                yield packer.pack(str(done // CHUNK_BYTES))
                yield _array_head((nbytes // tensor.dtype.itemsize,), tensor.dtype.name, nbytes)
            part = data[: CHUNK_BYTES - done % CHUNK_BYTES]
            yield part
            data, done = data[part.size :], done + part.size


def _packed(tree: dict[str, Any] | Tensor) -> Iterator[Any]:
    if isinstance(tree, dict):
        yield msgpack.Packer().pack_map_header(len(tree))
        for key, branch in tree.items():
            yield msgpack.packb(key)
            yield from _packed(branch)
    elif tree.nbytes > CHUNK_BYTES:
        yield from _chunked(tree)
    else:
        yield _array_head(tree.shape, tree.dtype.name, tree.nbytes)
        yield from map(as_bytes, tree.blocks())


def write(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with path.open("wb") as file:
        file.writelines(_packed(_nest(tensors)))
