"""A quantised or float16 program as one that computes in float32."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from ai_edge_litert import schema_py_generated as schema

from portamento.backends.litert.graph import LiteNode, LiteProgram, Subgraph, grid_of, plain_node, type_of, with_options
from portamento.tensors import Array, Computed, Rounded, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32, HALVES, is_float


def rounded_weights(program: LiteProgram) -> Tensors:
    return {
        name: tensor
        for name, tensor in program.weights.items()
        if isinstance(tensor, Rounded) or (is_float(tensor.dtype) and tensor.dtype.itemsize < FLOAT32.itemsize)
    }


def _rounded_activations(graph: Subgraph) -> list[int]:
    computed = (index for index in range(len(graph.tensors)) if index not in graph.data)
    return [index for index in computed if grid_of(graph.tensors[index]) or type_of(graph.tensors[index]) in HALVES]


def activation_types(program: LiteProgram) -> set[str]:
    """The narrow types that it computes in."""
    return {type_of(graph.tensors[index]) for graph in program.graphs for index in _rounded_activations(graph)}


def _in_float32(tensor: Tensor) -> Array:
    return tensor.read().astype(FLOAT32, copy=False)


def _float_node(node: LiteNode) -> LiteNode:
    if node.kind in ("QUANTIZE", "DEQUANTIZE"):
        return plain_node("CAST", node.reads[0], node.writes[0], node.scope)
    return with_options(node, quantizedBiasType=0) if getattr(node.options, "quantizedBiasType", 0) else node


def _float_graph(graph: Subgraph, restored: Tensors) -> Subgraph:
    data = {index: restored[name] for index, name in graph.names.items() if name in restored}
    tensors = list(graph.tensors)
    for index in (*data, *_rounded_activations(graph)):
        tensors[index] = copy.copy(tensors[index])
        tensors[index].type, tensors[index].quantization = schema.TensorType.FLOAT32, None
    return replace(graph, tensors=tensors, nodes=list(map(_float_node, graph.nodes)), data={**graph.data, **data})


def unrounded(program: LiteProgram, exact: Mapping[str, Tensor]) -> LiteProgram:
    """With the `exact` weights in place of those so named, and the stored values of the rest."""
    restored: Tensors = {
        name: Computed(tensor.shape, FLOAT32, partial(_in_float32, exact.get(name, tensor)))
        for name, tensor in rounded_weights(program).items()
    }
    graphs = [_float_graph(graph, restored) for graph in program.graphs]
    return LiteProgram(graphs, program.signatures, program.weights | restored, as_stored=False)
