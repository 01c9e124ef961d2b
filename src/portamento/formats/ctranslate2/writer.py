"""Write model.bin a block at a time, to the same bytes as CTranslate2's converter."""

import math
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np

from portamento.errors import PortamentoError
from portamento.formats.ctranslate2.quantised import SCALE, int8_rows
from portamento.formats.ctranslate2.reader import TYPES, VERSION
from portamento.formats.storage import as_bytes, write_values
from portamento.tensors import Array, Held, Shape, Streamed, Tensor, Tensors, ops
from portamento.tensors.dtypes import DTYPES, DType

_COMPARED_FIRST = 64  # values, by which tensors that may be equal are found


@dataclass(frozen=True)
class WeightTypes:
    floats: DType
    int8: bool = False
    """For the weights of linears, convs and embeddings."""

    def quantises(self, name: str) -> bool:
        return self.int8 and name.endswith("weight")


def _text(text: str) -> bytes:
    data = text.encode() + b"\0"
    return struct.pack("<H", len(data)) + data


def _heading(name: str, shape: Shape, dtype: DType) -> bytes:
    nbytes = math.prod(shape) * dtype.itemsize
    return _text(name) + struct.pack(f"<B{len(shape)}IBI", len(shape), *shape, TYPES.index(dtype.name), nbytes)


def _write_plain(file: IO[bytes], name: str, tensor: Tensor) -> None:
    file.write(_heading(name, tensor.shape, tensor.dtype))
    write_values(file, tensor)


def _write_int8(file: IO[bytes], name: str, shape: Shape, blocks: Iterable[Array]) -> None:
    file.write(_heading(name, shape, DTYPES["int8"]))
    scales = []
    for rows in blocks:
        try:
            codes, row_scales = int8_rows(rows)
        except FloatingPointError:
            raise PortamentoError(
                f"{name} holds a value that is not finite, so it can't be quantised",
                "Training may have diverged. Give an earlier checkpoint.",
            ) from None
        file.write(as_bytes(codes).data)
        scales.append(row_scales)
    _write_plain(file, name + SCALE, Held(np.concatenate(scales)))


def _joined(like: Tensor, blocks: Iterable[Array]) -> Tensor:
    """It can be read once."""
    return Streamed(like.shape, like.dtype, lambda: (rows.reshape(-1) for rows in blocks))


def _first_equal(tensor: Tensor, names: Iterable[str], variables: Tensors) -> str | None:
    for name in names:
        other = variables[name]
        if other is tensor or all(map(np.array_equal, ops.even_blocks(tensor), ops.even_blocks(other))):
            return name
    return None


def write(path: Path, spec: str, revision: int, variables: Tensors, precision: WeightTypes) -> None:
    """Variables of rank 0 are settings, and keep their types. None is empty. Equal tensors are stored once."""
    aliases: dict[str, str] = {}
    alike: dict[object, list[str]] = {}
    count = 0
    with path.open("wb") as file:
        file.write(struct.pack("<I", VERSION) + _text(spec) + struct.pack("<I", revision))
        place_of_count = file.tell()
        file.write(struct.pack("<I", count))
        for name, tensor in sorted(variables.items()):
            if not tensor.shape:
                _write_plain(file, name, tensor)
                count += 1
                continue
            blocks = ops.row_blocks(tensor)
            first = next(blocks)
            start = first.reshape(-1)[:_COMPARED_FIRST].tobytes()
            earlier = alike.setdefault((tensor.shape, tensor.dtype, precision.quantises(name), start), [])
            if original := _first_equal(tensor, earlier, variables):
                aliases[name] = original
                continue
            earlier.append(name)
            if precision.quantises(name):
                _write_int8(file, name, tensor.shape, chain([first], blocks))
                count += 2
            else:
                values = _joined(tensor, chain([first], blocks))
                _write_plain(file, name, ops.cast(values, precision.floats, name))
                count += 1
        file.write(struct.pack("<I", len(aliases)))
        file.writelines(_text(alias) + _text(original) for alias, original in aliases.items())
        file.seek(place_of_count)
        file.write(struct.pack("<I", count))
