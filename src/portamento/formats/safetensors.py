"""safetensors files. Its own library needs every tensor in memory to write one, and a framework for bfloat16."""

import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from portamento.errors import DamagedFile, PortamentoError
from portamento.formats import limits
from portamento.formats.storage import Span, Stored, write_values
from portamento.tensors import Checkpoint, Tensor, Tensors
from portamento.tensors.dtypes import DTYPES
from portamento.tensors.parallel import for_each

CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}
_DTYPE_OF = {code: name for name, code in CODES.items()}


def as_text(value: Any) -> str:
    """Metadata is text. Some writers store other JSON there, which the library itself then refuses to open."""
    return value if isinstance(value, str) else json.dumps(value)


def read(path: Path) -> Checkpoint:
    size = path.stat().st_size
    with path.open("rb") as file:
        (header_bytes,) = struct.unpack("<Q", file.read(8))
        limits.check(path, "header bytes", header_bytes, limits.HEADER_BYTES)
        if 8 + header_bytes > size:
            raise EOFError
        header = json.loads(file.read(header_bytes))
    settings = dict(header.pop("__metadata__", None) or {})
    limits.check(path, "the number of tensors", len(header), limits.TENSORS)
    tensors: Tensors = {}
    end = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _DTYPE_OF:
            raise PortamentoError(
                f"{name} in {path} has the dtype {entry['dtype']}, which can't be read",
                "Save it again with its tensors in a plain dtype.",
            )
        start, stop = entry["data_offsets"]
        span = Span(path, 8 + header_bytes + start, stop - start)
        tensors[name] = Stored(span, entry["shape"], DTYPES[_DTYPE_OF[entry["dtype"]]])
        if start != end or tensors[name].nbytes != span.nbytes:
            raise DamagedFile(path, f"is corrupt: the bytes of {name} are not where its header says")
        end = stop
    if (expected := 8 + header_bytes + end) != size:
        fault = "is cut off" if size < expected else "is corrupt"
        raise DamagedFile(path, f"{fault}: it has {size:,} bytes, and its header describes {expected:,}")
    metadata = {key: as_text(value) for key, value in settings.items()}
    return Checkpoint({name: tensors[name] for name in header}, "safetensors", path, settings, metadata=metadata)


def write(path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> None:
    starts, end = {}, 0
    # Widest elements first, so that every tensor is aligned without padding, which the format forbids.
    for name in sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize):
        starts[name], end = end, end + tensors[name].nbytes
    entries = {
        name: {
            "dtype": CODES[t.dtype.name],
            "shape": t.shape,
            "data_offsets": (starts[name], starts[name] + t.nbytes),
        }
        for name, t in tensors.items()
    }
    header = json.dumps({"__metadata__": metadata or {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(struct.pack("<Q", len(header)) + header)

    def put(name: str, tensor: Tensor) -> None:
        with path.open("r+b") as file:
            file.seek(8 + len(header) + starts[name])
            write_values(file, tensor)

    for_each(tensors, put)
