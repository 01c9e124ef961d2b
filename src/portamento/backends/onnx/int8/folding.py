"""Work out once the weights that a graph computes from other constants, such as weight norm's."""

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from portamento.backends.onnx.draws import RANDOM
from portamento.backends.onnx.graph import OnnxGraph, remove
from portamento.backends.onnx.int8.weights import weight_inputs
from portamento.backends.onnx.sessions import embedded, open_session
from portamento.model import CannotRun
from portamento.model.runner import model_errors
from portamento.tensors import Array, Held
from portamento.tensors.dtypes import FLOAT32

_NEVER_CONSTANT = (*RANDOM, "Dropout", "If", "Loop", "Scan")


def _constant_nodes(graph: OnnxGraph) -> dict[ir.Node, None]:
    """In the order that they run."""
    found: dict[ir.Node, None] = {}
    for node in graph.nodes():
        fixed = (one is None or one.is_initializer() or one.producer() in found for one in node.inputs)
        if node.op_type not in _NEVER_CONSTANT and all(fixed):
            found[node] = None
    return found


def _ancestry(value: ir.Value) -> tuple[set[ir.Node], set[ir.Value]]:
    """The nodes that make a constant value, and the stored ones that they start from."""
    nodes: set[ir.Node] = set()
    stored: set[ir.Value] = set()
    pending = [value]
    while pending:
        one = pending.pop()
        node = one.producer()
        if node is None:
            stored.add(one)
        elif node not in nodes:
            nodes.add(node)
            pending += [source for source in node.inputs if source is not None]
    return nodes, stored


def _evaluate(graph: OnnxGraph, value: ir.Value, nodes: list[ir.Node], stored: set[ir.Value]) -> Array:
    constants = [embedded(graph, str(one.name)) for one in stored]
    body = helper.make_graph(
        [ir.to_proto(node) for node in nodes], "weight", [], [onnx.ValueInfoProto(name=value.name)], constants
    )
    opsets = [helper.make_opsetid(domain, version) for domain, version in graph.model.opset_imports.items()]
    model = helper.make_model(body, opset_imports=opsets, ir_version=graph.model.ir_version)
    with model_errors():
        session = open_session(model.SerializeToString(), optimise=False, threads=1, one_of_many=True)
        return np.asarray(session.run(None, {})[0])


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _prune(graph: OnnxGraph, nodes: list[ir.Node], stored: set[ir.Value]) -> None:
    for node in reversed(nodes):
        if not any(map(_is_read, node.outputs)):
            remove(node)
    for value in stored:
        if not _is_read(value):
            del graph.model.graph.initializers[str(value.name)]
            del graph.tensors[str(value.name)]


def fold_weights(graph: OnnxGraph) -> None:
    """Afterwards a layer reads its weight as a constant, unless that would store more than there is now."""
    constant = _constant_nodes(graph)
    read = dict.fromkeys(value for node in graph.nodes() for value in weight_inputs(node).values())
    used_nodes: set[ir.Node] = set()
    used_constants: set[ir.Value] = set()
    for value in read:
        if value.producer() not in constant or value.is_graph_output():
            continue
        nodes, stored = _ancestry(value)
        sizes = {one: graph.tensors[str(one.name)].size for one in stored if one.name in graph.tensors}
        if not sizes or max(sizes, key=sizes.__getitem__) in read:  # tied to another layer's, as a head may be
            continue
        try:
            values = _evaluate(graph, value, [node for node in constant if node in nodes], stored)
        except CannotRun:  # a branch that is never taken need not be valid
            continue
        if values.dtype != FLOAT32 or values.size > sum(sizes.values()):
            continue
        name = str(value.name)
        value.name = graph.new_name(f"{name}_replaced")
        value.replace_all_uses_with(graph.hold(name, Held(values)))
        used_nodes |= nodes
        used_constants |= stored
    _prune(graph, [node for node in constant if node in used_nodes], used_constants)
