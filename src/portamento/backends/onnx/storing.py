"""Write a graph that was read from a file, and then edited."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from portamento.backends.onnx.builder import EMBEDDED_BYTES
from portamento.backends.onnx.graph import OnnxGraph
from portamento.backends.onnx.saving import save_model
from portamento.backends.onnx.scopes import reads
from portamento.backends.onnx.sessions import embedded, passes_as_array
from portamento.tensors import Array, Tensors


def constant_node(name: str, values: Array) -> Any:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(values))


def _without_constants(graph: OnnxGraph) -> Any:
    """As a ModelProto."""
    model = graph.model.clone()
    model.graph.initializers.clear()
    return ir.to_proto(model)


def nodes_of(graph: OnnxGraph) -> list[Any]:
    """Those of the outermost graph, as NodeProtos."""
    return list(_without_constants(graph).graph.node)


def store(graph: OnnxGraph, nodes: Sequence[Any], added: Tensors, path: Path) -> None:
    """The graph with these nodes in place of its own, and `added` beside its constants.

    A constant that only the old nodes read is left out. Over 2 GB, the weights go into one data file.
    """
    read = {name for node in nodes for name in reads(node)} - {name for node in nodes for name in node.output}
    tensors: Tensors = {}
    first = []
    for name, constant in graph.model.graph.initializers.items():
        if constant.uses() and name not in read:
            continue
        # A number in a formula goes back into a node: as an initialiser it would be taken for a weight.
        if name in graph.incidental or not passes_as_array(constant):
            first.append(helper.make_node("Constant", [], [name], value=embedded(graph, name)))
        else:
            tensors[name] = graph.tensors[name]
    tensors |= added
    model: onnx.ModelProto = _without_constants(graph)
    del model.graph.node[:]
    model.graph.node.extend([*first, *nodes])
    large = sum(tensor.nbytes for tensor in tensors.values()) > EMBEDDED_BYTES
    save_model(model, tensors, path, path.with_name(f"{path.name}.data") if large else None)
