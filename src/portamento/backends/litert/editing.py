"""A whole `.tflite` file as the schema's objects, and back."""

import copy
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from portamento.backends.litert.graph import OPERATORS
from portamento.tensors import Array

_ALIGNMENT = 16
_MOST_BYTES_INSIDE = 2**31 - 2**27  # a flatbuffer ends at 2 GiB, and the graph needs some of it
_PLACEHOLDER = 1


def load(path: Path) -> Any:
    """Its buffers are views of the file, wherever in it they are."""
    file = np.asarray(np.memmap(path, np.uint8, "r"))
    model = schema.ModelT.InitFromPackedBuf(file.data, 0)
    for buffer in model.buffers or ():
        if buffer.offset > _PLACEHOLDER:
            buffer.data = file[buffer.offset : buffer.offset + buffer.size]
        buffer.offset = buffer.size = 0
    return model


def kind_of(model: Any, operator: Any) -> str:
    code = model.operatorCodes[operator.opcodeIndex]
    return OPERATORS.get(max(code.builtinCode, code.deprecatedBuiltinCode), "UNKNOWN")


def add_buffer(model: Any, values: Array) -> int:
    buffer = schema.BufferT()
    buffer.data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    model.buffers.append(buffer)
    return len(model.buffers) - 1


def add_tensor(graph: Any, like: int, **changes: Any) -> int:
    tensor = copy.copy(graph.tensors[like])
    vars(tensor).update(changes)
    graph.tensors.append(tensor)
    return len(graph.tensors) - 1


def code_for(model: Any, kind: str, version: int) -> int:
    """The place of that operator in the model's list, to which it is added if need be."""
    number = getattr(schema.BuiltinOperator, kind)
    for index, code in enumerate(model.operatorCodes):
        if (max(code.builtinCode, code.deprecatedBuiltinCode), code.version) == (number, version):
            return index
    code = schema.OperatorCodeT()
    code.builtinCode, code.version = number, version
    code.deprecatedBuiltinCode = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    model.operatorCodes.append(code)
    return len(model.operatorCodes) - 1


def new_operator(model: Any, kind: str, version: int, read: int, write: int) -> Any:
    operator = schema.OperatorT()
    operator.opcodeIndex, operator.inputs, operator.outputs = code_for(model, kind, version), [read], [write]
    return operator


class _Aligned:
    """The schema's own class aligns a buffer to 4 bytes, and LiteRT reads them in place, 16 at a time."""

    def __init__(self, buffer: Any) -> None:
        self._buffer = buffer

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(_ALIGNMENT, _size(self._buffer))
        return int(self._buffer.Pack(builder))


def _size(buffer: Any) -> int:
    return 0 if buffer.data is None else len(buffer.data)


def _packed(model: Any, buffers: list[Any]) -> Any:
    model = copy.copy(model)
    model.buffers = list(map(_Aligned, buffers))
    builder = flatbuffers.Builder(sum(map(_size, buffers)) + 2**20)
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


def _outside(buffers: list[Any], start: int) -> list[Any]:
    """Buffers that say where their values will be, from `start` on."""
    placed = []
    for buffer in buffers:
        placed.append(schema.BufferT())
        if _size(buffer):
            start += -start % _ALIGNMENT
            placed[-1].offset, placed[-1].size = start, _size(buffer)
            start += _size(buffer)
    return placed


def save(model: Any, path: Path) -> None:
    """A large model's values go after the flatbuffer."""
    if sum(map(_size, model.buffers)) <= _MOST_BYTES_INSIDE:
        path.write_bytes(_packed(model, model.buffers))
        return
    # An offset's size doesn't depend on its value.
    placed = _outside(model.buffers, len(_packed(model, _outside(model.buffers, _ALIGNMENT))))
    with path.open("wb") as file:
        file.write(_packed(model, placed))
        for buffer, place in zip(model.buffers, placed, strict=True):
            if place.size:
                file.write(bytes(place.offset - file.tell()))
                file.write(buffer.data)
