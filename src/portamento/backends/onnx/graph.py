"""An ONNX graph in one plain form, apart from the values of its constants.

Functions are inlined, nodes are sorted, and no two values share a name. Every constant is an initialiser of the
outermost graph, whether the file held it there, in a subgraph or in a node, and is read only when it is needed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from portamento.errors import PortamentoError, first_line
from portamento.tensors import Array, Checkpoint, Held, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32, is_float, is_half

CALLER = "portamento.caller"
"""In a node's metadata: the name of the function call that it was inlined from."""
_LISTED: dict[str, Any] = {
    "value_float": FLOAT32,
    "value_floats": FLOAT32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


@dataclass(eq=False)
class OnnxGraph:
    model: ir.Model
    """Its initialisers have a type and a shape. Their values are in `tensors`."""
    tensors: Tensors = field(default_factory=dict)
    incidental: set[str] = field(default_factory=set)
    """Constants that are no weights, such as the 0.5 in a GELU."""
    as_stored: bool = True
    """It computes what its file does."""
    plans: dict[Any, Any] = field(default_factory=dict)
    """Ways to run it. They hold no weights, so graphs that differ only in those share them."""
    _names: set[str] = field(default_factory=set)
    naming: Callable[[str], str | None] | None = None
    """From the name that its nodes give a layer to the one that it goes by. None for what is no layer of the model."""

    def copy(self) -> "OnnxGraph":
        """To be edited."""
        model, tensors, incidental = self.model.clone(), dict(self.tensors), set(self.incidental)
        return OnnxGraph(model, tensors, incidental, False, {}, set(self._names), self.naming)

    def holding(self, tensors: Tensors) -> "OnnxGraph":
        return replace(self, tensors=self.tensors | tensors, as_stored=False)

    def weights(self) -> Tensors:
        floats = {name: tensor for name, tensor in self.tensors.items() if is_float(tensor.dtype) and tensor.size}
        return {name: tensor for name, tensor in floats.items() if name not in self.incidental}

    def nodes(self) -> list[ir.Node]:
        """Those of its subgraphs too."""
        return list(ir.traversal.RecursiveGraphIterator(self.model.graph))

    def new_name(self, wanted: str) -> str:
        name, count = wanted, 1
        while name in self._names:
            count += 1
            name = f"{wanted}_{count}"
        self._names.add(name)
        return name

    def hold(self, name: str, tensor: Tensor, dtype: ir.DataType | None = None) -> ir.Value:
        """A new constant, under a name that is free. `dtype` is for 4-bit values, which `tensor` gives as bytes."""
        dtype = dtype or ir.DataType.from_numpy(tensor.dtype)
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(tensor.shape))
        self.model.graph.initializers[name] = value
        self.tensors[name] = tensor
        return value

    def literal(self, values: Array) -> ir.Value:
        name = self.new_name(f"literal_{len(self.tensors)}")
        self.incidental.add(name)
        return self.hold(name, Held(values))

    def insert(
        self, before: ir.Node, operator: str, inputs: Sequence[ir.Value | None], /, **attributes: Any
    ) -> ir.Value:
        """A new node with one output, in the same layer as `before`. `operator` is `Add` or `com.microsoft:Gelu`."""
        domain, _, kind = operator.rpartition(":")
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        node = ir.node(kind, given, attributes, domain=domain, metadata_props=dict(before.metadata_props))
        node.name = self.new_name(f"{before.name}_{kind}")
        node.outputs[0].name = self.new_name(f"{node.name}_result")
        before.prepend(node)
        return node.outputs[0]

    def supplant(self, old: ir.Value, new: ir.Value) -> None:
        """`new`, which a node has just made, takes the place and the name of `old`."""
        name = old.name
        old.name = self.new_name(f"{name}_replaced")
        new.name, new.type, new.shape = name, old.type, old.shape
        old.replace_all_uses_with(new, replace_graph_outputs=True)


def input_of(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def remove(node: ir.Node) -> None:
    assert node.graph is not None
    node.graph.remove(node, safe=True)


def _subgraphs(node: ir.Node) -> Iterator[tuple[str, ir.Graph]]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.name, attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from ((attribute.name, graph) for graph in attribute.as_graphs())


def _keys(graph: ir.Graph, scope: str = "") -> Iterator[tuple[ir.Value, str]]:
    """Each stored tensor's value and scope, in the order in which the file's reader names them."""
    yield from ((value, scope) for value in graph.initializers.values())
    for index, node in enumerate(graph):
        if node.op_type == "Constant" and "value" in node.attributes:
            yield node.outputs[0], scope
        for name, inner in _subgraphs(node):
            yield from _keys(inner, f"{scope}{node.name or f'node{index}'}.{name}.")


def _inline(model: ir.Model) -> None:
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if node.op_identifier() in model.functions:
            node.metadata_props[CALLER] = node.name or ""
    for function in model.functions.values():
        # onnxruntime, too, reads a function's body in the model's opsets.
        function.opset_imports.update(
            {key: model.opset_imports.get(key, n) for key, n in function.opset_imports.items()}
        )
    InlinePass()(model)
    model.functions.clear()


def _constant_of(node: ir.Node) -> Any:
    """What a Constant node holds, as an ir tensor. None for other nodes, and for text."""
    if node.op_type != "Constant" or node.domain:
        return None
    attribute = next(iter(node.attributes.values()))
    if attribute.name in _LISTED:
        return ir.tensor(np.array(attribute.value, _LISTED[attribute.name]))
    return attribute.value if attribute.name == "value" and attribute.value.dtype != ir.DataType.STRING else None


def _hoist(graph: OnnxGraph, stored: dict[ir.Value, Tensor]) -> None:
    def hold(old: ir.Value, held: Any, owner: ir.Graph) -> ir.Value:
        name = str(old.name)
        tensor = stored[old] if old in stored else Held(np.array(held.numpy()))
        new = graph.hold(graph.new_name(f"{name}.value") if old.is_graph_output() else name, tensor, held.dtype)
        if old.is_graph_output():
            owner.append(copy := ir.node("Identity", [new]))
            graph.supplant(old, copy.outputs[0])
        old.replace_all_uses_with(new)
        return new

    for owner in list(graph.model.graphs()):
        for value in list(owner.initializers.values()):
            if value.const_value is not None and value.const_value.dtype != ir.DataType.STRING:
                del owner.initializers[str(value.name)]
                if value.is_graph_input():
                    owner.inputs.remove(value)
                hold(value, value.const_value, owner)
        for node in list(owner):
            new = None
            if (held := _constant_of(node)) is not None:
                new = hold(node.outputs[0], held, owner)
                remove(node)
            elif node.op_type == "ConstantOfShape" and "value" in node.attributes:
                fill = np.array(node.attributes["value"].as_tensor().numpy()).reshape(())
                if is_float(fill.dtype):
                    new = graph.hold(graph.new_name(f"{node.outputs[0].name}.value"), Held(fill))
                    graph.supplant(node.outputs[0], graph.insert(node, "Expand", [new, node.inputs[0]]))
                    remove(node)
            if new is not None:
                tensor = graph.tensors[str(new.name)]
                if tensor.size == 1 and not is_half(tensor.dtype):
                    graph.incidental.add(str(new.name))


def _tidy(graph: OnnxGraph) -> None:
    """Make names unique, and forget inner types, which edits would make stale."""
    values: dict[ir.Value, None] = {}
    for owner in graph.model.graphs():
        values |= dict.fromkeys([*owner.inputs, *owner.initializers.values()])
        values |= dict.fromkeys(value for node in owner for value in node.outputs if value.name)
    repeated = []
    for value in values:
        if value.name in graph._names:
            repeated.append(value)
        graph._names.add(str(value.name))
        if value.producer() is not None and not value.is_graph_output():
            value.type, value.shape = None, None
    for value in repeated:
        value.name = graph.new_name(str(value.name))


def read_graph(checkpoint: Checkpoint) -> OnnxGraph:
    try:
        model = ir.from_proto(onnx.load(checkpoint.path, "protobuf", load_external_data=False))
        stored: dict[ir.Value, Tensor] = {}
        seen: set[str] = set()
        for value, scope in _keys(model.graph):
            key = f"{scope}{value.name}" if value.name in seen else str(value.name)
            seen.add(key)
            if key in checkpoint:
                stored[value] = checkpoint[key]
        _inline(model)
        graph = OnnxGraph(model)
        _tidy(graph)
        _hoist(graph, stored)
        model.graph.sort()
    except (ValueError, RuntimeError) as error:
        raise PortamentoError(
            f"{checkpoint.path} is not a valid ONNX graph ({first_line(error)})", "Export it again."
        ) from error
    model.ir_version = max(model.ir_version, 4)  # from which an initialiser need not be an input
    # Any tensor that is left in an attribute would keep the whole parsed file in memory.
    for node in graph.nodes():
        for name, attribute in list(node.attributes.items()):
            if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype != ir.DataType.STRING:
                node.attributes[name] = ir.AttrTensor(name, ir.tensor(np.array(attribute.value.numpy())))
    return graph
