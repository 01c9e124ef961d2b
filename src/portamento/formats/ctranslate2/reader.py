"""Read model.bin, of any specification: a header, then named variables, then other names for some of those."""

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from portamento.errors import DamagedFile, PortamentoError
from portamento.formats import limits
from portamento.formats.ctranslate2.quantised import SCALE, with_scales_applied
from portamento.formats.storage import Span, Stored
from portamento.tensors import Checkpoint, Rounded, Tensors
from portamento.tensors.dtypes import DTYPES, DType, is_float

FORMAT = "ctranslate2"
FILE = "model.bin"
VERSION = 6
TYPES = ("float32", "int8", "int16", "int32", "float16", "bfloat16")
"""By their codes."""
HEADER_KEYS = ("binary_version", "spec", "revision", "quantization", "aliases")
"""The settings that describe the file. Every other is one of its variables of rank 0."""

# The first binary version that has each.
_ALIASES = 3
_TYPE_CODES = 4
_ROUNDING = 5

_TYPE_OF_WIDTH = {4: "float32", 2: "int16", 1: "int8"}


@dataclass(frozen=True)
class _Cursor:
    file: IO[bytes]
    path: Path
    size: int

    def numbers(self, layout: str) -> tuple[int, ...]:
        return struct.unpack(f"<{layout}", self.file.read(struct.calcsize(f"<{layout}")))

    def count(self) -> int:
        (count,) = self.numbers("I")
        limits.check(self.path, "the number of tensors", count, limits.TENSORS)
        return count

    def text(self) -> str:
        (length,) = self.numbers("H")
        data = self.file.read(length)
        if len(data) < length:
            raise EOFError
        if not data.endswith(b"\0") or b"\0" in data[:-1]:
            raise DamagedFile(self.path, f"is corrupt: there is no name at byte {self.file.tell() - length:,}")
        return data[:-1].decode()


def _type_and_bytes(cursor: _Cursor, name: str, version: int) -> tuple[DType, int]:
    code, length = cursor.numbers("BI")
    if version >= _TYPE_CODES:
        kind, nbytes = dict(enumerate(TYPES)).get(code), length
    else:
        kind, nbytes = _TYPE_OF_WIDTH.get(code), length * code
    if kind is None:
        raise DamagedFile(cursor.path, f"is corrupt: {name} has the unknown type {code}")
    return DTYPES[kind], nbytes


def _variables(cursor: _Cursor, version: int) -> Tensors:
    variables: Tensors = {}
    for _ in range(cursor.count()):
        name = cursor.text()
        (rank,) = cursor.numbers("B")
        shape = cursor.numbers(f"{rank}I")
        dtype, nbytes = _type_and_bytes(cursor, name, version)
        if name in variables or name in HEADER_KEYS:
            raise DamagedFile(cursor.path, f"is corrupt: it has {name} twice")
        variables[name] = Stored(Span(cursor.path, cursor.file.tell(), nbytes), shape, dtype)
        if variables[name].nbytes != nbytes:
            raise DamagedFile(cursor.path, f"is corrupt: {name} has {nbytes:,} bytes, and the shape {shape}")
        if cursor.file.seek(nbytes, 1) > cursor.size:
            raise DamagedFile(cursor.path, f"is cut off: it ends in the middle of {name}, at {cursor.size:,} bytes")
    return variables


def _aliases(cursor: _Cursor, variables: Tensors) -> dict[str, str]:
    aliases: dict[str, str] = {}
    for _ in range(cursor.count()):
        alias = cursor.text()
        original = cursor.text()
        if alias in variables or alias in aliases or alias in HEADER_KEYS:
            raise DamagedFile(cursor.path, f"is corrupt: it has {alias} twice")
        aliases[alias] = aliases.get(original, original)
        if aliases[alias] not in variables:
            raise DamagedFile(cursor.path, f"is corrupt: {alias} stands for {original}, which it doesn't hold")
    return aliases


def read(path: Path) -> Checkpoint:
    with path.open("rb") as file:
        cursor = _Cursor(file, path, path.stat().st_size)
        (version,) = cursor.numbers("I")
        if version > VERSION:
            raise PortamentoError(
                f"{path} has version {version} of CTranslate2's format, and {VERSION} is the latest that can be read",
                "Give the checkpoint that it was converted from.",
            )
        spec = cursor.text()
        (revision,) = cursor.numbers("I")
        stored = _variables(cursor, version)
        aliases = _aliases(cursor, stored) if version >= _ALIASES else {}
        if file.tell() != cursor.size:
            raise DamagedFile(path, f"is corrupt: it has {cursor.size:,} bytes, and describes {file.tell():,}")
    variables = with_scales_applied(stored, truncated=version < _ROUNDING)
    for alias, original in aliases.items():
        if original in variables:
            variables[alias] = variables[original]
        elif not alias.endswith(SCALE):
            variables[alias] = stored[original]
    settings: dict[str, Any] = {"binary_version": version, "spec": spec, "revision": revision}
    if schemes := sorted(tensor.scheme for tensor in variables.values() if isinstance(tensor, Rounded)):
        settings["quantization"] = schemes[-1]
    if aliases:
        settings["aliases"] = aliases
    for name, tensor in variables.items():
        if not tensor.shape:
            settings[name] = float(tensor.read()) if is_float(tensor.dtype) else int(tensor.read())
    return Checkpoint({name: tensor for name, tensor in variables.items() if tensor.shape}, FORMAT, path, settings)
