"""The weights in an ONNX file: initialisers and constants, in subgraphs and external data too.

The protobuf is walked by hand, because the `onnx` package can only load a file whole, weights and all.
Field numbers are those of `onnx.proto`.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from portamento.errors import DamagedFile, PortamentoError
from portamento.formats import limits
from portamento.formats.folders import sibling
from portamento.formats.storage import Span, Stored, valid_shape
from portamento.tensors import Array, Checkpoint, Computed, Tensor, Tensors
from portamento.tensors.dtypes import DTYPES, DType

_DTYPES = dict(enumerate(["float32", "uint8", "int8", "uint16", "int16", "int32", "int64"], 1))
_DTYPES |= dict(enumerate(["bool", "float16", "float64", "uint32", "uint64", "complex64", "complex128"], 9))
_DTYPES |= dict(enumerate(["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"], 16))
_DTYPES[24] = "float8_e8m0fnu"
_STRING = 8
_NIBBLES = {21: "uint8", 22: "int8"}  # 4-bit integers are widened

Fields = dict[int, list[Any]]


def _varints(data: bytes) -> Array:
    raw = np.frombuffer(data, np.uint8)
    if not raw.size:
        return np.zeros(0, np.uint64)
    starts = np.flatnonzero(np.r_[True, raw[:-1] < 0x80])
    place = np.arange(raw.size) - np.repeat(starts, np.diff(np.r_[starts, raw.size]))
    return np.add.reduceat((raw & 0x7F).astype(np.uint64) << (7 * place).astype(np.uint64), starts)


class _Walker:
    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path
        self._values = 0
        self.external: dict[Path, None] = {}

    def _varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            if not (byte := self._file.read(1)):
                raise EOFError
            value |= (byte[0] & 0x7F) << shift
            if byte[0] < 0x80:
                return value
        raise ValueError("a number never ends")

    def fields(self, message: Span) -> Fields:
        """Each field's values: integers as they are, anything else as the span of its bytes."""
        found: Fields = defaultdict(list)
        end = message.offset + message.nbytes
        self._file.seek(message.offset)
        while self._file.tell() < end:
            self._values += 1
            limits.check(self._path, "the number of values", self._values, limits.VALUES)
            number, wire = divmod(self._varint(), 8)
            if wire == 0:
                found[number].append(self._varint())
                continue
            nbytes = self._varint() if wire == 2 else {1: 8, 5: 4}[wire]
            found[number].append(Span(self._path, self._file.tell(), nbytes))
            if self._file.seek(nbytes, 1) > end:
                raise EOFError
        return found

    def text(self, values: list[Span]) -> str:
        if not values:
            return ""
        self._file.seek(values[0].offset)
        return self._file.read(values[0].nbytes).decode()

    def pairs(self, entries: list[Span]) -> dict[str, str]:
        return {self.text(pair[1]): self.text(pair[2]) for pair in map(self.fields, entries)}

    def graph(self, span: Span, scope: str, depth: int) -> Iterator[tuple[str, str, Fields]]:
        """The scope, name and fields of each tensor."""
        limits.check(self._path, "nesting", depth, limits.NESTING)
        graph = self.fields(span)
        if graph[15]:
            raise PortamentoError(f"{self._path} holds sparse initialisers, which can't be read", "Export it dense.")
        for tensor in map(self.fields, graph[5]):
            yield scope, self.text(tensor[8]), tensor
        for index, node in enumerate(map(self.fields, graph[1])):
            for attribute in map(self.fields, node[5]):
                if attribute[5] and self.text(node[4]) == "Constant":
                    yield scope, self.text(node[2]), self.fields(attribute[5][0])
                for inner in attribute[6] + attribute[11]:
                    owner = self.text(node[3]) or f"node{index}"
                    yield from self.graph(inner, f"{scope}{owner}.{self.text(attribute[1])}.", depth + 1)

    def tensor(self, name: str, proto: Fields) -> Tensor:
        shape, code = valid_shape(_integers(proto[1]).tolist()), proto[2][0]
        if code in _NIBBLES:
            packed = self._values_of(proto, ((math.prod(shape) + 1) // 2,), DTYPES[_NIBBLES[code]])
            return Computed(shape, packed.dtype, lambda: _widened(packed.read(), shape))
        if code not in _DTYPES:
            raise PortamentoError(
                f"{name} in {self._path} has ONNX data type {code}, which can't be read",
                "Give the model from before it was quantised.",
            )
        return self._values_of(proto, shape, DTYPES[_DTYPES[code]])

    def _values_of(self, proto: Fields, shape: tuple[int, ...], dtype: DType) -> Tensor:
        if proto[14] == [1]:
            place = self.pairs(proto[13])
            file = sibling(self._path, place["location"])
            self.external[file] = None
            offset, nbytes = int(place.get("offset", 0)), math.prod(shape) * dtype.itemsize
            if not 0 <= offset <= file.stat().st_size - nbytes:
                raise DamagedFile(file, f"is cut off: {self._path.name} needs {offset + nbytes:,} bytes of it")
            return Stored(Span(file, offset, int(place.get("length", nbytes))), shape, dtype)
        if raw := proto[9] or proto[4] or proto[10]:
            if len(raw) == 1:
                return Stored(raw[0], shape, dtype)
            values = np.frombuffer(b"".join(span.read() for span in raw), dtype)
        else:  # integers, and the bits of small floats, as varints
            values = _integers(proto[5] + proto[7] + proto[11]).astype(f"u{dtype.itemsize}").view(dtype)
        return Computed(shape, dtype, values.reshape(shape).copy)


def _integers(values: list[Any]) -> Array:
    parts = [np.array([value], np.uint64) if isinstance(value, int) else _varints(value.read()) for value in values]
    return np.concatenate([np.zeros(0, np.uint64), *parts])


def _widened(packed: Array, shape: tuple[int, ...]) -> Array:
    return np.stack([(packed << 4) >> 4, packed >> 4], axis=-1).reshape(-1)[: math.prod(shape)].reshape(shape)


def read(path: Path) -> Checkpoint:
    tensors: Tensors = {}
    with path.open("rb") as file:
        walker = _Walker(file, path)
        model = walker.fields(Span(path, 0, path.stat().st_size))
        if not model[7] or not model[8]:
            raise EOFError
        for scope, name, proto in walker.graph(model[7][0], "", 0):
            if proto[2] != [_STRING]:
                # Two branches may each use a name; only then is the scope spelled out.
                tensors[scope + name if name in tensors else name] = walker.tensor(name, proto)
        opsets = {walker.text(entry[1]) or "ai.onnx": entry[2][0] for entry in map(walker.fields, model[8])}
        settings = {"ir_version": model[1][0], "opsets": opsets, "producer": walker.text(model[2])}
        metadata = walker.pairs(model[14])
        if description := walker.text(model[6]):
            metadata.setdefault("doc_string", description)
        return Checkpoint(tensors, "onnx", path, settings | metadata, files=tuple(walker.external), metadata=metadata)
