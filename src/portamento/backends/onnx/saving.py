"""Write an ONNX file a block of weights at a time. The `onnx` package would hold them all in memory, twice."""

from pathlib import Path
from typing import IO, Any

import onnx
from onnx import helper

from portamento.tensors import Tensor, Tensors

_GRAPH, _INITIALISER, _RAW_DATA = 7, 5, 9  # field numbers in onnx.proto
_SMALL_BYTES = 1024  # onnxruntime has to see shapes and axes when it loads a graph
_PAGE_BYTES = 4096


def _field(number: int, nbytes: int) -> bytes:
    """What precedes a protobuf field's bytes: its tag, and its length as a varint."""
    header = bytearray([number << 3 | 2])
    while nbytes >= 0x80:
        header.append(nbytes & 0x7F | 0x80)
        nbytes >>= 7
    return bytes([*header, nbytes])


def _described(name: str, tensor: Tensor) -> Any:
    return onnx.TensorProto(name=name, dims=tensor.shape, data_type=helper.np_dtype_to_tensor_dtype(tensor.dtype))


def _write_values(file: IO[bytes], tensor: Tensor) -> None:
    for block in tensor.blocks():
        file.write(block.tobytes())


def _write_data_file(graph: Any, tensors: Tensors, path: Path) -> None:
    with path.open("wb") as file:
        for name, tensor in tensors.items():
            file.write(bytes(-file.tell() % _PAGE_BYTES))  # so that it can be mapped
            initialiser = _described(name, tensor)
            initialiser.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": path.name, "offset": file.tell(), "length": tensor.nbytes}.items():
                initialiser.external_data.add(key=key, value=str(value))
            graph.initializer.append(initialiser)
            _write_values(file, tensor)


def save_model(model: Any, tensors: Tensors, path: Path, data: Path | None) -> None:
    """`model` has no initialisers yet, and is used up. With `data`, all but the small ones go into that file."""
    if data:
        outside = {name: tensor for name, tensor in tensors.items() if tensor.nbytes >= _SMALL_BYTES}
        _write_data_file(model.graph, outside, data)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in outside}
    headers = {}
    for name, tensor in tensors.items():
        header = _described(name, tensor).SerializeToString() + _field(_RAW_DATA, tensor.nbytes)
        headers[name] = _field(_INITIALISER, len(header) + tensor.nbytes) + header
    graph = model.graph.SerializeToString()
    graph_bytes = len(graph) + sum(len(headers[name]) + tensor.nbytes for name, tensor in tensors.items())
    # Fields go in the order of their numbers, as every other writer has them.
    before, after = onnx.ModelProto(), onnx.ModelProto()
    for field, _ in model.ListFields():
        if field.number != _GRAPH:
            (before if field.number < _GRAPH else after).MergeFrom(
                onnx.ModelProto(**{field.name: getattr(model, field.name)})
            )
    with path.open("wb") as file:
        file.write(before.SerializeToString() + _field(_GRAPH, graph_bytes) + graph)
        for name, tensor in tensors.items():
            file.write(headers[name])
            _write_values(file, tensor)
        file.write(after.SerializeToString())
