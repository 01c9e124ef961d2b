"""Take apart the operators that onnxruntime's optimisers fuse across two layers, so that each can be tapped."""

from collections.abc import Callable

import onnx_ir as ir

from portamento.backends.onnx.graph import OnnxGraph, input_of, remove

_ACTIVATIONS = {"Relu": (), "Sigmoid": (), "Tanh": (), "LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta")}


def _biased(graph: OnnxGraph, node: ir.Node, x: ir.Value | None, bias: ir.Value | None) -> ir.Value | None:
    """The bias goes back to the layer whose product it follows."""
    if x is None or bias is None:
        return x
    total = graph.insert(node, "Add", [x, bias])
    product, added = x.producer(), total.producer()
    assert added is not None
    added.name = graph.new_name("bias")
    added.metadata_props.clear()
    if product is not None and "MatMul" in product.op_type:
        added.name = graph.new_name(f"{product.name}_bias")
        added.metadata_props.update(product.metadata_props)
    return total


def _is_product(value: ir.Value | None) -> bool:
    producer = value.producer() if value is not None else None
    return producer is not None and "MatMul" in producer.op_type


def _gelu(graph: OnnxGraph, node: ir.Node) -> ir.Value | None:
    if input_of(node, 1) is None:
        return None
    operator = "com.microsoft:Gelu" if node.op_type == "BiasGelu" else "com.microsoft:FastGelu"
    return graph.insert(node, operator, [_biased(graph, node, node.inputs[0], node.inputs[1])])


def _skip_norm(graph: OnnxGraph, node: ir.Node) -> ir.Value | None:
    if any(value.uses() or value.is_graph_output() for value in node.outputs[1:3]):  # its statistics
        return None
    x, skip = node.inputs[:2]
    if _is_product(skip) and not _is_product(x):
        x, skip = skip, x
    total = graph.insert(node, "Add", [_biased(graph, node, x, input_of(node, 4)), skip])
    if len(node.outputs) > 3 and node.outputs[3].name:
        graph.supplant(node.outputs[3], total)
    epsilon = node.attributes.get_float("epsilon", 1e-12)
    return graph.insert(node, "LayerNormalization", [total, node.inputs[2], input_of(node, 3)], epsilon=epsilon)


def _activated(graph: OnnxGraph, node: ir.Node) -> ir.Value | None:
    activation = node.attributes.get_string("activation", "")
    if activation not in _ACTIVATIONS or input_of(node, 3) is not None:
        return None
    names = _ACTIVATIONS[activation]
    settings = dict(zip(names, node.attributes.get_floats("activation_params", ()), strict=False))
    settings |= {name: one.value for name in names if (one := node.attributes.get(f"activation_{name}"))}
    own = {name: one for name, one in node.attributes.items() if not name.startswith("activation")}
    x = graph.insert(node, node.op_type.removeprefix("Fused"), node.inputs[:3], **own)
    producer = x.producer()
    assert producer is not None
    producer.name = node.name
    node.name = activation  # the activation's own name is lost, unless its output has it
    return graph.insert(node, activation, [x], **settings)


_PARTS: dict[str, Callable[[OnnxGraph, ir.Node], ir.Value | None]] = {
    "BiasGelu": _gelu,
    "FastGelu": _gelu,
    "SkipLayerNormalization": _skip_norm,
    "FusedConv": _activated,
    "FusedGemm": _activated,
}


def unfused(graph: OnnxGraph) -> OnnxGraph:
    def fused(node: ir.Node) -> bool:
        return node.domain == "com.microsoft" and node.op_type in _PARTS

    if not any(map(fused, graph.nodes())):
        return graph
    graph = graph.copy()
    for node in filter(fused, graph.nodes()):
        if (result := _PARTS[node.op_type](graph, node)) is not None:
            graph.supplant(node.outputs[0], result)
            remove(node)
    return graph
