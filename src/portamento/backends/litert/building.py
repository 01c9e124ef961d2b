"""Make a model in memory from some of a graph's nodes, and have LiteRT run it."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from portamento.backends.litert.graph import Subgraph, listed
from portamento.silence import silenced
from portamento.tensors import Array, Shape, Tensor

_SCHEMA_VERSION = 3
_BY_BLOCK = schema.QuantizationDetails.BlockwiseQuantization


class _Builder:
    def __init__(self) -> None:
        self.model = schema.ModelT()
        self.model.version = _SCHEMA_VERSION
        self.model.subgraphs, self.model.operatorCodes, self.model.buffers = [], [], [schema.BufferT()]

    def _buffer(self, data: Array | Tensor) -> int:
        buffer = schema.BufferT()
        buffer.data = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
        self.model.buffers.append(buffer)
        return len(self.model.buffers) - 1

    def add(self, graph: Subgraph, shapes: Mapping[int, Shape]) -> None:
        """With only the tensors that its nodes use."""
        built, places = schema.SubGraphT(), {-1: -1}
        built.tensors, built.operators = [], []

        def place(index: int) -> int:
            if index not in places:
                tensor = copy.copy(graph.tensors[index])
                places[index] = len(built.tensors)
                built.tensors.append(tensor)
                tensor.name = None
                tensor.buffer = self._buffer(graph.data[index]) if index in graph.data else 0
                if index in shapes:
                    tensor.shape, tensor.shapeSignature = list(shapes[index]), None
                if tensor.quantization and tensor.quantization.detailsType == _BY_BLOCK:
                    tensor.quantization = copy.deepcopy(tensor.quantization)
                    blocks = tensor.quantization.details
                    blocks.scales, blocks.zeroPoints = place(blocks.scales), place(blocks.zeroPoints)
            return places[index]

        built.inputs, built.outputs = list(map(place, graph.inputs)), list(map(place, graph.outputs))
        for node in graph.nodes:
            operator = copy.copy(node.operator)
            operator.opcodeIndex, operator.debugMetadataIndex = len(self.model.operatorCodes), -1
            operator.inputs, operator.outputs = list(map(place, node.reads)), list(map(place, node.writes))
            operator.intermediates = list(map(place, listed(operator.intermediates))) or None
            self.model.operatorCodes.append(node.code)
            built.operators.append(operator)
        self.model.subgraphs.append(built)


def interpreter_of(main: Subgraph, others: Sequence[Subgraph], shapes: Mapping[int, Shape], threads: int) -> Any:
    """`others` are the file's graphs after its first, which a loop or a branch calls by number."""
    builder = _Builder()
    builder.add(main, shapes)
    for graph in others if any(node.calls for node in main.nodes) else ():
        builder.add(graph, {})
    packer = flatbuffers.Builder()
    packer.Finish(builder.model.Pack(packer), b"TFL3")
    # The default delegate takes work on constants alone for a part of whatever reads it, and never does it.
    kernels = OpResolverType.AUTO if main.inputs else OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    content = bytes(packer.Output())
    interpreter = Interpreter(model_content=content, num_threads=threads or None, experimental_op_resolver_type=kernels)
    with silenced():  # it announces its delegate
        interpreter.allocate_tensors()
    return interpreter


def invoke(interpreter: Any, inputs: Sequence[Array]) -> list[Array]:
    """In the order of its first graph's inputs and outputs."""
    declared = interpreter.get_input_details()
    for given, values in zip(declared, inputs, strict=True):
        if tuple(given["shape"]) != values.shape:
            interpreter.resize_tensor_input(given["index"], values.shape)
    interpreter.allocate_tensors()
    interpreter.reset_all_variables()
    for given, values in zip(declared, inputs, strict=True):
        interpreter.set_tensor(given["index"], values)
    interpreter.invoke()
    return [_output(interpreter, made) for made in interpreter.get_output_details()]


def _output(interpreter: Any, made: Mapping[str, Any]) -> Array:
    empty = 0 in made["shape"]  # which LiteRT refuses to hand over
    return np.zeros(made["shape"], made["dtype"]) if empty else np.asarray(interpreter.get_tensor(made["index"]))
