"""`weight.bin`. coremltools' reader is native code that trusts its offsets and can't read lazily.

After a 64-byte header, each blob is a 64-byte record and then its data, both aligned to 64 bytes.
"""

import math
import struct
from collections.abc import Callable
from pathlib import Path
from typing import IO

import numpy as np

from portamento.errors import DamagedFile, PortamentoError
from portamento.formats.coreml.program import NARROW_BITS, numpy_type
from portamento.formats.folders import sibling
from portamento.formats.storage import Span, Stored, valid_shape, write_values
from portamento.tensors import Array, Computed, Shape, Tensor

FILE = "@model_path/weights/weight.bin"
_ALIGN, _VERSION, _MARK = 64, 2, 0xDEADBEEF
_HEADER, _RECORD = struct.Struct("<II56x"), struct.Struct("<IIQQQ32x")
_TYPES = "fp16 fp32 uint8 int8 bf16 int16 uint16 int4 uint1 uint2 uint4 uint3 uint6 int32 uint32 fp8e4m3fn fp8e5m2"
_CODES = {dtype: code for code, dtype in enumerate(_TYPES.split(), 1)}


class Packed(Computed):
    """Integers that may be stored in less than a byte, which their dtype doesn't show."""

    def __init__(self, shape: Shape, kind: str, compute: Callable[[], Array]) -> None:
        super().__init__(shape, numpy_type(kind), compute)
        self.kind = kind
        """As MIL names it, such as `int4`."""


def unpack(packed: Array, bits: int, shape: Shape, signed: bool = False) -> Array:
    """Fields of `bits` each, lowest bit first, as one byte each."""
    count = math.prod(shape)
    if packed.size != -(-count * bits // 8):
        raise ValueError(f"{packed.size:,} bytes don't hold {count:,} values of {bits} bits")
    fields = np.unpackbits(packed.view(np.uint8), count=count * bits, bitorder="little").reshape(count, bits)
    values = (fields @ (1 << np.arange(bits, dtype=np.uint8))).reshape(shape)
    return np.asarray((values << (8 - bits)).view(np.int8) >> (8 - bits)) if signed else values


def missing_weights(name: str, owner: Path) -> PortamentoError:
    return PortamentoError(
        f"{name} is missing from {owner}, so the program has no weights",
        "Copy or download the whole folder. `inspect` and `lint` work without it.",
    )


class Blobs:
    """The weight files that the program in `owner` points into."""

    def __init__(self, owner: Path) -> None:
        self._owner = owner
        self.files: dict[str, Path] = {}
        self.missing = ""

    def tensor(self, file: str, offset: int, dtype: str, shape: Shape) -> Tensor:
        name, shape = file.removeprefix("@model_path/"), valid_shape(shape)
        if name not in self.files and not (self._owner.parent / name).exists():
            self.missing = name

            def absent() -> Array:
                raise missing_weights(name, self._owner.parent)

            return Packed(shape, dtype, absent) if dtype in NARROW_BITS else Computed(shape, numpy_type(dtype), absent)
        if name not in self.files:
            self.files[name] = sibling(self._owner, name)
        bits = NARROW_BITS.get(dtype, 8 * numpy_type(dtype).itemsize)
        span = _data(self.files[name], offset, dtype, -(-math.prod(shape) * bits // 8))
        if dtype not in NARROW_BITS:
            return Stored(span, shape, numpy_type(dtype))
        packed = Stored(span, (span.nbytes,), np.dtype(np.uint8))
        return Packed(shape, dtype, lambda: unpack(packed.read(), bits, shape, dtype == "int4"))


def _data(path: Path, offset: int, dtype: str, nbytes: int) -> Span:
    size = path.stat().st_size
    with path.open("rb") as file:
        header = file.read(_ALIGN)
        if header.startswith(b"version https://git-lfs"):
            raise PortamentoError(f"{path} is a Git LFS pointer, not the weights", "Fetch them with: git lfs pull")
        if offset % _ALIGN or offset < _ALIGN:
            raise DamagedFile(path, f"has no blob at the bad offset {offset}: offsets are multiples of 64")
        if offset + _ALIGN > size:
            raise DamagedFile(path, f"is too short: it has {size:,} bytes, and the program reads at offset {offset}")
        if (version := _HEADER.unpack(header)[1]) != _VERSION:
            raise DamagedFile(path, f"is not a Core ML weight file: its version reads {version}, not {_VERSION}")
        file.seek(offset)
        mark, code, stored, start, _ = _RECORD.unpack(file.read(_ALIGN))
    if mark != _MARK or start < offset + _ALIGN:
        raise DamagedFile(path, f"has no blob at offset {offset}: it is damaged, or belongs to another program")
    if (code, stored) != (_CODES.get(dtype), nbytes):
        raise DamagedFile(path, f"doesn't fit its program, which wants {nbytes:,} bytes of {dtype} at offset {offset}")
    if start + nbytes > size:
        raise DamagedFile(path, f"is too short: it has {size:,} bytes, and a blob ends at {start + nbytes:,}")
    return Span(path, start, nbytes)


class BlobWriter:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0
        file.write(_HEADER.pack(0, _VERSION))

    def add(self, tensor: Tensor, dtype: str) -> int:
        """Returns the offset that a program names it by."""
        self._file.write(bytes(-self._file.tell() % _ALIGN))
        offset, self._count = self._file.tell(), self._count + 1
        self._file.write(_RECORD.pack(_MARK, _CODES[dtype], tensor.nbytes, offset + _ALIGN, 0))
        write_values(self._file, tensor)
        return offset

    def finish(self) -> None:
        self._file.seek(0)
        self._file.write(_HEADER.pack(self._count, _VERSION))
