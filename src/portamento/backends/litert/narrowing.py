"""Find a file's weights, and store some of them in float16 or int8."""

import copy
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from portamento.backends.litert.editing import add_buffer, add_tensor, code_for, kind_of, new_operator
from portamento.backends.litert.graph import listed, type_of
from portamento.tensors import Array

INT8, INT8_WEIGHTS, FLOAT16 = "int8", "int8 weights", "float16"
"""With the first, LiteRT also rounds the layer's input as it runs. With the others it computes in float32."""

_LEVELS = 127
_FEWEST_IN_A_CHANNEL = 8  # with fewer, a channel's scale takes about what its values save
# Which input of an operator is its weight, and which axis of that has the channels of the result.
_CHANNEL_AXES = {
    "FULLY_CONNECTED": {1: 0},
    "CONV_2D": {1: 0},
    "DEPTHWISE_CONV_2D": {1: 3},
    "TRANSPOSE_CONV": {1: 0},
    "CONV_3D": {1: 4},
    "EMBEDDING_LOOKUP": {1: 0},
    "GATHER": {0: 0},
    "BATCH_MATMUL": {0: -2, 1: -1},
}
# The versions of operators that take a scale for each channel.
_IN_INTEGERS = {"FULLY_CONNECTED": 12, "CONV_2D": 5}
_DEQUANTIZE = {INT8_WEIGHTS: 5, FLOAT16: 3}


@dataclass(frozen=True)
class Use:
    graph: int
    operator: int
    position: int
    in_integers: bool
    """Whether LiteRT has an int8 kernel for it."""


@dataclass(frozen=True, eq=False)
class LiteWeight:
    values: Array
    channel_axis: int
    uses: list[Use]

    def suits(self, scheme: str) -> bool:
        largest = np.abs(self.values).max()
        if scheme == FLOAT16:
            return bool(largest <= np.finfo(np.float16).max)
        channel = self.values.size // self.values.shape[self.channel_axis]
        return bool(np.isfinite(largest)) and channel >= _FEWEST_IN_A_CHANNEL

    @cached_property
    def in_int8(self) -> tuple[Array, Array]:
        """Its codes, and each channel's scale."""
        others = tuple(axis for axis in range(self.values.ndim) if axis != self.channel_axis)
        scales = np.abs(self.values).max(others, keepdims=True) / np.float32(_LEVELS)
        scales = np.maximum(scales, np.float32(1e-20))  # LiteRT refuses a scale of zero
        return np.rint(self.values / scales).astype(np.int8), scales.reshape(-1)


def _channel_axis(kind: str, operator: Any, position: int, axes: int) -> int:
    axis = _CHANNEL_AXES[kind][position]
    if kind == "BATCH_MATMUL" and getattr(operator.builtinOptions, ("adjX", "adjY")[position], False):
        axis = -3 - axis
    return axis % axes


def _uses(model: Any) -> Iterator[tuple[Any, int, Use]]:
    """Each with its tensor, and the axis of its channels."""
    for number, graph in enumerate(model.subgraphs):
        for index, operator in enumerate(graph.operators or ()):
            kind = kind_of(model, operator)
            for position in _CHANNEL_AXES.get(kind, ()):
                tensor = graph.tensors[operator.inputs[position]]
                data, shape = model.buffers[tensor.buffer].data, listed(tensor.shape)
                if type_of(tensor) != "float32" or data is None or not len(data) or len(shape) < 2:
                    continue
                grouped = kind == "CONV_2D" and listed(graph.tensors[operator.inputs[0]].shape)[-1:] != shape[-1:]
                use = Use(number, index, position, kind in _IN_INTEGERS and not grouped)
                yield tensor, _channel_axis(kind, operator, position, len(shape)), use


def weights_of(model: Any) -> list[LiteWeight]:
    """Of products, convs and lookups. One that several layers share is listed once."""
    uses = defaultdict(list)
    for tensor, axis, use in _uses(model):
        uses[tensor.buffer, tuple(listed(tensor.shape)), axis].append(use)
    return [
        LiteWeight(model.buffers[buffer].data.view(np.float32).reshape(shape), axis, found)
        for (buffer, shape, axis), found in uses.items()
    ]


def _stored_as(model: Any, weight: LiteWeight, scheme: str) -> dict[str, Any]:
    """What changes in its tensor."""
    if scheme == FLOAT16:
        return {"type": schema.TensorType.FLOAT16, "buffer": add_buffer(model, weight.values.astype(np.float16))}
    codes, scales = weight.in_int8
    grid = schema.QuantizationParametersT()
    grid.scale, grid.zeroPoint, grid.quantizedDimension = scales, np.zeros(len(scales), np.int64), weight.channel_axis
    return {"type": schema.TensorType.INT8, "buffer": add_buffer(model, codes), "quantization": grid}


def _drop_unread(model: Any, replaced: Collection[tuple[int, int]]) -> None:
    """A float32 tensor that nothing reads now keeps its place in the list, and loses its values."""
    freed = set()
    for number, graph in enumerate(model.subgraphs):
        read = {*listed(graph.outputs), *(one for operator in graph.operators or () for one in listed(operator.inputs))}
        for index, tensor in enumerate(graph.tensors or ()):
            if (number, index) in replaced and index not in read:
                freed.add(tensor.buffer)
                tensor.buffer, tensor.name, tensor.shape = 0, None, [0]
    for buffer in freed - {tensor.buffer for graph in model.subgraphs for tensor in graph.tensors or ()}:
        model.buffers[buffer].data = None


def narrow(model: Any, schemes: Mapping[LiteWeight, str]) -> None:
    """The weights were found in another copy of the same model."""
    widening, replaced = defaultdict(list), set()
    for weight, scheme in schemes.items():
        stored, narrow_tensors, wide_tensors = _stored_as(model, weight, scheme), {}, {}
        for use in weight.uses:
            graph = model.subgraphs[use.graph]
            operator = graph.operators[use.operator]
            operator.inputs = listed(operator.inputs)
            original = operator.inputs[use.position]
            replaced.add((use.graph, original))
            if use.graph not in narrow_tensors:
                narrow_tensors[use.graph] = add_tensor(graph, original, **stored)
            if scheme == INT8 and use.in_integers:
                _compute_in_integers(model, operator)
                operator.inputs[use.position] = narrow_tensors[use.graph]
                continue
            if use.graph not in wide_tensors:
                name = f"dequantized_{len(graph.tensors)}".encode()
                wide_tensors[use.graph] = add_tensor(graph, original, buffer=0, name=name)
                version = _DEQUANTIZE[FLOAT16 if scheme == FLOAT16 else INT8_WEIGHTS]
                ends = narrow_tensors[use.graph], wide_tensors[use.graph]
                widening[use.graph].append(new_operator(model, "DEQUANTIZE", version, *ends))
            operator.inputs[use.position] = wide_tensors[use.graph]
    for number, operators in widening.items():
        model.subgraphs[number].operators[:0] = operators
    _drop_unread(model, replaced)


def _compute_in_integers(model: Any, operator: Any) -> None:
    kind = kind_of(model, operator)
    operator.opcodeIndex = code_for(model, kind, _IN_INTEGERS[kind])
    if kind == "FULLY_CONNECTED":
        operator.builtinOptionsType = schema.BuiltinOptions.FullyConnectedOptions
        operator.builtinOptions = copy.copy(operator.builtinOptions) or schema.FullyConnectedOptionsT()
        operator.builtinOptions.asymmetricQuantizeInputs = True
