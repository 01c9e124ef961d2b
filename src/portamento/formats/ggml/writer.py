"""Write the file, a few blocks of each tensor at a time."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from portamento.errors import PortamentoError
from portamento.formats.ggml.header import HEADER, MAGIC, Header, TensorType
from portamento.formats.ggml.quantise import QUANTISERS, on_float16_grid
from portamento.tensors import Array, Tensor, ops
from portamento.tensors.dtypes import FLOAT16, FLOAT32
from portamento.tensors.parallel import for_each

_FLOAT16_OVERFLOW = 65520  # from here on a value is rounded to infinity


def _within_float16(name: str, block: Array) -> Array:
    values = block.astype(FLOAT32, copy=False)
    peak = np.maximum(values.max(), -values.min())
    if not peak < _FLOAT16_OVERFLOW:
        raise PortamentoError(
            f"{name} holds {peak:.6g}, which is not within the range of float16",
            "whisper.cpp's matrices are float16, or are quantised from that. Choose a target that has float32.",
        )
    return values


def _encoded(name: str, tensor: Tensor, kind: TensorType) -> Iterator[Array]:
    for block in ops.even_blocks(tensor):
        if kind.quantised:
            # whisper-quantize starts from the float16 file, so the same bytes come only from the same values.
            values = on_float16_grid(_within_float16(name, block))
            yield QUANTISERS[kind.name](values.reshape(-1, kind.block_values))
        elif block.dtype.name == kind.name:
            yield block
        elif kind.name == FLOAT16.name:
            yield _within_float16(name, block).astype(FLOAT16)
        else:
            yield block.astype(kind.name)


def _heading(name: str, tensor: Tensor, kind: TensorType) -> bytes:
    spelled, rank = name.encode(), len(tensor.shape)
    return struct.pack(f"<{3 + rank}i", rank, len(spelled), kind.code, *reversed(tensor.shape)) + spelled


def write(
    path: Path,
    header: Header,
    filters: Array,
    tokens: Sequence[bytes],
    tensors: Mapping[str, Tensor],
    types: Mapping[str, TensorType],
) -> None:
    """`filters` is (mels, frequency bins). A quantised tensor's rows must be whole blocks."""
    starts = {}
    with path.open("wb") as file:
        file.write(HEADER.pack(MAGIC, *header))
        file.write(struct.pack("<2i", *filters.shape) + filters.astype("<f4").tobytes())
        file.write(struct.pack("<i", len(tokens)))
        file.writelines(struct.pack("<i", len(token)) + token for token in tokens)
        for name, tensor in tensors.items():
            file.write(_heading(name, tensor, types[name]))
            starts[name] = file.tell()
            file.seek(types[name].nbytes(tensor.shape), 1)

    def put(name: str, tensor: Tensor) -> None:
        with path.open("r+b") as file:
            file.seek(starts[name])
            file.writelines(block.data for block in _encoded(name, tensor, types[name]))

    for_each(tensors, put)
