"""What a graph's wiring says of its values: which follow from its inputs, and which float16 must not touch."""

from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir as ir

from portamento.backends.onnx.draws import RANDOM
from portamento.backends.onnx.graph import OnnxGraph

PRODUCTS = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Einsum")
RECURRENT = ("LSTM", "GRU", "RNN")
SIZES = ("Shape", "Size")
MOVES = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Gather", "Identity", "Expand")

# These magnify an error near zero, or turn it into a whole step.
_MAGNIFYING = ("Log", "Sqrt", "Reciprocal", "Floor", "Ceil", "Round", "Mod", "CumSum", "Range")
# What goes into these may be rounded, whatever is done to what comes out.
_FORGIVING = ("Softmax", "Sigmoid", "Tanh", "ReduceL2", "ReduceSumSquare", "LayerNormalization", "Pow", *SIZES)


def key_of(node: ir.Node) -> str:
    """It is the same in a copy of the graph, and no two nodes share it, as they may a name."""
    return next((str(value.name) for value in node.outputs if value.name), "")


def is_square(node: ir.Node) -> bool:
    return node.op_type == "Mul" and node.inputs[0] is node.inputs[1]


def carried_values(graph: OnnxGraph) -> set[ir.Value]:
    """Those that depend on the inputs' values. Positions and masks that come of their shapes alone don't."""
    carried = {value for owner in graph.model.graphs() for value in owner.inputs}
    for node in graph.nodes():
        has_body = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        reads_one = node.op_type not in SIZES and not carried.isdisjoint(node.inputs)
        if has_body or reads_one or node.op_type in RANDOM:
            carried.update(node.outputs)
    return carried


def upstream(values: Iterable[ir.Value | None], through: Callable[[ir.Node], bool]) -> Iterator[ir.Value]:
    """These values, and all that they are made from by such nodes."""
    pending, seen = list(values), set()
    while pending:
        value = pending.pop()
        if value is None or value in seen:
            continue
        seen.add(value)
        yield value
        if (node := value.producer()) is not None and through(node):
            pending += node.inputs


def _magnified(graph: OnnxGraph, node: ir.Node) -> ir.Value | None:
    if node.op_type in _MAGNIFYING:
        return node.inputs[0]
    if node.op_type == "Div":
        return node.inputs[1]
    if node.op_type == "Cast" and ir.DataType(node.attributes["to"].as_int()).is_integer():
        return node.inputs[0]
    if node.op_type == "Pow" and node.inputs[1] is not None:
        exponent = graph.tensors.get(str(node.inputs[1].name))
        return node.inputs[0] if exponent is None or (exponent.read() < 1).any() else None
    return None


def delicate_values(graph: OnnxGraph) -> set[ir.Value]:
    """All on the way into a log, a root, a divisor or a rounding, from the product before it on."""

    def passes_errors_on(node: ir.Node) -> bool:
        return node.op_type not in (*PRODUCTS, *RECURRENT, *_FORGIVING) and not is_square(node)

    return set(upstream((_magnified(graph, node) for node in graph.nodes()), passes_errors_on))


def angles(graph: OnnxGraph, carried: Collection[ir.Value]) -> set[ir.Value]:
    """What goes into a sine, and the positions and rates behind it. Its error grows past any measured length."""
    arguments = (node.inputs[0] for node in graph.nodes() if node.op_type in ("Sin", "Cos"))

    def makes_angles(node: ir.Node) -> bool:
        of_positions = node.outputs[0] not in carried and node.op_type not in SIZES
        return of_positions or node.op_type in (*MOVES, "Concat", "Cast")

    return set(upstream(arguments, makes_angles))
