"""A copy of a graph with some of its weights and nodes in float16. Its inputs and outputs keep their types."""

from collections.abc import Collection
from functools import partial

import onnx_ir as ir

from portamento.backends.onnx.graph import OnnxGraph, remove
from portamento.backends.onnx.halving.flow import SIZES, key_of
from portamento.backends.onnx.halving.layers import float_inputs
from portamento.tensors import Array, Computed, Tensor
from portamento.tensors.dtypes import FLOAT16


def _rounded(tensor: Tensor) -> Array:
    return tensor.read().astype(FLOAT16)


class _Rewriter:
    """Whatever becomes float16 is cast back for all its readers, and those that take float16 then skip the cast."""

    def __init__(self, graph: OnnxGraph) -> None:
        self._graph = graph
        self._narrow: dict[ir.Value, ir.Value] = {}
        self._casts: list[ir.Node] = []

    def _cast_back(self, value: ir.Value, beside: ir.Node) -> ir.Node:
        """The cast is put before that node, and in its layer."""
        wide = self._graph.insert(beside, "Cast", [value], to=ir.DataType.FLOAT)
        cast = wide.producer()
        assert cast is not None
        if value.is_graph_output():
            self._graph.supplant(value, wide)
            value.type, value.shape = None, None
        else:
            value.replace_all_uses_with(wide)
        cast.replace_input_with(0, value)
        for reader in wide.consumers():
            if reader.op_type in SIZES:
                reader.replace_input_with(0, value)
        self._narrow[wide] = value
        self._casts.append(cast)
        return cast

    def store(self, name: str) -> None:
        main, tensor = self._graph.model.graph, self._graph.tensors[name]
        self._graph.tensors[name] = Computed(tensor.shape, FLOAT16, partial(_rounded, tensor))
        constant = main.initializers[name]
        constant.type = ir.TensorType(ir.DataType.FLOAT16)
        cast = self._cast_back(constant, main[0])
        cast.name = self._graph.new_name(f"{name}_Cast")
        cast.outputs[0].name = self._graph.new_name(f"{name}.float32")
        cast.metadata_props.clear()

    def compute(self, node: ir.Node) -> None:
        for place, value in float_inputs(node).items():
            if value not in self._narrow:
                self._narrow[value] = self._graph.insert(node, "Cast", [value], to=ir.DataType.FLOAT16)
            node.replace_input_with(place, self._narrow[value])
        for value in node.outputs:
            node.append(self._cast_back(value, node))

    def drop_unread_casts(self) -> None:
        for cast in self._casts:
            if not cast.outputs[0].uses() and not cast.outputs[0].is_graph_output():
                remove(cast)


def halved(graph: OnnxGraph, weights: Collection[str], nodes: Collection[str]) -> OnnxGraph:
    """`weights` are constants by name, and `nodes` go by their keys."""
    copy = graph.copy()
    chosen = [node for node in copy.model.graph if key_of(node) in nodes]
    rewriter = _Rewriter(copy)
    for name in weights:
        rewriter.store(name)
    for node in chosen:
        rewriter.compute(node)
    rewriter.drop_unread_casts()
    return copy
