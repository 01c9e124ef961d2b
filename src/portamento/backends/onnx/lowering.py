"""Each quantised operator, as the float operator that it stands for."""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from portamento.backends.onnx import packed
from portamento.backends.onnx.dequantise import Grid, Obstacle, Reals
from portamento.backends.onnx.graph import input_of
from portamento.tensors.dtypes import FLOAT32

_QUANTISED = re.compile(r"uantize|^QLinear|^Q[A-Z]|Integer|NBits|Bnb4|Q4$")


def is_quantised(node: ir.Node) -> bool:
    return bool(_QUANTISED.search(node.op_type)) or is_scaled_weight(node) or _table_lookups(node) is not None


def is_scaled_weight(node: ir.Node) -> bool:
    """An int8 matrix that is cast and multiplied by a constant, as some exporters write DequantizeLinear."""
    codes = node.inputs[0] if node.op_type == "Cast" else None
    if codes is None or not codes.is_initializer() or codes.dtype != ir.DataType.INT8 or len(codes.shape or ()) < 2:
        return False
    readers = node.outputs[0].consumers()
    if len(readers) != 1 or readers[0].op_type != "Mul" or readers[0].outputs[0].is_graph_output():
        return False
    is_float = ir.DataType(node.attributes["to"].as_int()).is_floating_point()
    return is_float and any(value is not None and value.is_initializer() for value in readers[0].inputs)


def _table_lookups(node: ir.Node) -> tuple[ir.Node, ir.Node] | None:
    """For a Cast of entries from an int8 table, each then multiplied by its own step: the Gather of each of those."""
    entries = node.inputs[0].producer() if node.op_type == "Cast" and node.inputs[0] is not None else None
    if entries is None or entries.op_type != "Gather" or entries.inputs[0] is None:
        return None
    readers = node.outputs[0].consumers()
    if entries.inputs[0].dtype != ir.DataType.INT8 or [reader.op_type for reader in readers] != ["Mul"]:
        return None
    others = (value.producer() for value in readers[0].inputs if value is not None and value is not node.outputs[0])
    steps = next(others, None)
    if steps is None or steps.op_type != "Gather" or steps.inputs[1] is not entries.inputs[1]:
        return None
    return entries, steps


def _grid(node: ir.Node, scale: int, zero: int, axis: int = 1) -> Grid:
    """From the positions of its two parts among a node's inputs."""
    if (value := input_of(node, scale)) is None:
        raise Obstacle("lacks a scale")
    return Grid(value, input_of(node, zero), axis)


def _operand(reals: Reals, node: ir.Node, index: int, axis: int = 1) -> ir.Value:
    """An input that is followed by its scale and its zero point."""
    return reals.real(node.inputs[index], _grid(node, index + 1, index + 2, axis))


def _own_grid(node: ir.Node) -> Grid:
    grid = _grid(node, 1, 2)
    return Grid(grid.scale, grid.zero, node.attributes.get_int("axis", 1), node.attributes.get_int("block_size", 0))


def _attributes(node: ir.Node) -> dict[str, Any]:
    if node.attributes.get_int("channels_last", 0):
        raise Obstacle("has its channels last")
    return {name: one for name, one in node.attributes.items() if name not in ("channels_last", "opset")}


def _quantize(reals: Reals, node: ir.Node) -> None:
    x = node.inputs[0]
    assert x is not None
    if node.op_type == "QuantizeLinear":
        reals.quantised(node, x, _own_grid(node))
    else:
        reals.quantised(node, x, Grid(node.outputs[1], node.outputs[2]))


def _dequantize(reals: Reals, node: ir.Node) -> None:
    old, new = node.outputs[0], reals.real(node.inputs[0], _own_grid(node))
    if not old.is_graph_output():
        old.replace_all_uses_with(new)
    elif new.producer() is None or new.is_graph_output() or new.graph is not old.graph:
        reals.graph.supplant(old, reals.graph.insert(node, "Identity", [new]))
    else:
        reals.graph.supplant(old, new)


def _sole_reader(value: ir.Value, operator: str) -> ir.Node:
    readers = value.consumers()
    if len(readers) != 1 or readers[0].op_type != operator or value.is_graph_output():
        raise Obstacle("gives integers that are not scaled in the usual way")
    return readers[0]


def _two_scales(reals: Reals, node: ir.Node, both: ir.Value) -> list[ir.Value]:
    """Those of an integer product's two inputs, from their product."""
    maker = both.producer()
    if maker is not None and maker.op_type == "Mul":
        scales = [value for value in maker.inputs if value is not None]
        own = reals.origins[node.inputs[0]][1].scale if node.inputs[0] in reals.origins else None
        return sorted(scales, key=lambda scale: (scale is not own, reals.constant(scale) is not None))
    if node.inputs[0] not in reals.origins:
        raise Obstacle("gives integers that are not scaled in the usual way")
    own = reals.origins[node.inputs[0]][1].scale
    return [own, reals.graph.literal(np.asarray(reals.fixed(both) / reals.fixed(own)))]


def _integer_product(reals: Reals, node: ir.Node) -> None:
    """MatMulInteger or ConvInteger, with the Cast and the Mul that make floats of its result."""
    cast = _sole_reader(node.outputs[0], "Cast").outputs[0]
    scaling = _sole_reader(cast, "Mul")
    both = scaling.inputs[1] if scaling.inputs[0] is cast else scaling.inputs[0]
    assert both is not None
    first, second = _two_scales(reals, node, both)
    is_conv = node.op_type == "ConvInteger"
    weight, scale = node.inputs[1], reals.constant(second)
    if scale is not None and scale.size > 1 and weight is not None and weight.shape is not None:
        channels = 1 - len(weight.shape) if is_conv else -1  # the axis of the result
        if scale.ndim < -channels or scale.shape[channels] != scale.size:
            raise Obstacle("is scaled along another axis than its output channels")
    x = reals.real(node.inputs[0], Grid(first, input_of(node, 2), -1))
    w = reals.real(weight, Grid(second, input_of(node, 3), 0 if is_conv else -1))
    (y,) = reals.like(node, "Conv" if is_conv else "MatMul", [x, w], _attributes(node))
    reals.graph.supplant(scaling.outputs[0], y)


def _fused_product(reals: Reals, node: ir.Node) -> None:
    if node.op_type == "DynamicQuantizeMatMul":
        x, w, bias = node.inputs[0], _operand(reals, node, 1, -1), input_of(node, 4)
    else:
        x = reals.real(node.inputs[0], _grid(node, 2, 4, -1))
        w, bias = reals.real(node.inputs[1], _grid(node, 3, 5, -1)), input_of(node, 6)
    packed.product(reals, node, x, w, bias)


def _bias(reals: Reals, node: ir.Node, index: int, factor: float = 1.0) -> ir.Value | None:
    """Its step is the product of the two inputs' scales."""
    if input_of(node, index) is None:
        return None
    step = reals.fixed(node.inputs[1]).astype(FLOAT32) * reals.fixed(node.inputs[4]).astype(FLOAT32) * factor
    return reals.real(node.inputs[index], Grid(reals.graph.literal(np.asarray(step)), None, -1))


def _requantised(reals: Reals, node: ir.Node, operator: str, inputs: list[Any], scale: int, **attributes: Any) -> None:
    """A float node whose output goes on the grid that starts at this input, if there is one."""
    (y,) = reals.like(node, operator, inputs, _attributes(node) | attributes)
    if input_of(node, scale) is None:
        reals.graph.supplant(node.outputs[0], y)
    else:
        reals.quantised(node, y, _grid(node, scale, scale + 1))


def _conv(reals: Reals, node: ir.Node) -> None:
    _requantised(reals, node, "Conv", [_operand(reals, node, 0), _operand(reals, node, 3, 0), _bias(reals, node, 8)], 6)


def _gemm(reals: Reals, node: ir.Node) -> None:
    w = _operand(reals, node, 3, 0 if node.attributes.get_int("transB", 0) else 1)
    bias = _bias(reals, node, 6, node.attributes.get_float("alpha", 1.0))
    _requantised(reals, node, "Gemm", [_operand(reals, node, 0), w, bias], 7)


def _qlinear(count: int, reals: Reals, node: ir.Node) -> None:
    inputs = [_operand(reals, node, 3 * index, -1) for index in range(count)]
    _requantised(reals, node, node.op_type.removeprefix("QLinear"), inputs, 3 * count)


def _softmax(reals: Reals, node: ir.Node) -> None:
    if (node.attributes.get_int("opset", 13) < 13) != (reals.graph.model.opset_imports[""] < 13):
        raise Obstacle("takes its axis as another opset does")
    _requantised(reals, node, "Softmax", [_operand(reals, node, 0)], 3, axis=node.attributes.get_int("axis", -1))


def _concat(reals: Reals, node: ir.Node) -> None:
    _requantised(reals, node, "Concat", [_operand(reals, node, at) for at in range(2, len(node.inputs), 3)], 0)


def _where(reals: Reals, node: ir.Node) -> None:
    _requantised(reals, node, "Where", [node.inputs[0], _operand(reals, node, 1), _operand(reals, node, 4)], 7)


def _attention(reals: Reals, node: ir.Node) -> None:
    x, w = reals.real(node.inputs[0], _grid(node, 3, 6)), reals.real(node.inputs[1], _grid(node, 4, 7))
    inputs = [x, w, node.inputs[2], input_of(node, 5), input_of(node, 8)]
    packed.in_place_of(reals, node, "com.microsoft:Attention", inputs)


def _embedding(reals: Reals, node: ir.Node) -> None:
    tables = [
        None if node.inputs[at] is None else reals.real(node.inputs[at], _grid(node, at + 6, at + 11))
        for at in range(2, 7)
    ]
    packed.in_place_of(
        reals, node, "com.microsoft:EmbedLayerNormalization", [*node.inputs[:2], *tables, node.inputs[7]]
    )


def _order_only(reals: Reals, node: ir.Node) -> None:
    """A node that gives the same for integers as for what they stand for."""
    source = node.inputs[0]
    while source is not None and source not in reals.origins:
        maker = source.producer()
        source = maker.inputs[0] if maker is not None and reals.moves(maker) else None
    if source is not None:
        grid = reals.origins[source][1]
        if source is node.inputs[0] or not reals.varies(grid):
            node.replace_input_with(0, reals.real(node.inputs[0], grid))


def _scaled_weight(reals: Reals, node: ir.Node) -> None:
    if is_scaled_weight(node):
        (scaling,) = node.outputs[0].consumers()
        (scale,) = (value for value in scaling.inputs if value is not node.outputs[0])
        scaling.outputs[0].replace_all_uses_with(packed.scaled(reals, node, reals.fixed(scale)))
    elif lookups := _table_lookups(node):
        _scaled_entries(reals, node, *lookups)


def _scaled_entries(reals: Reals, cast: ir.Node, entries: ir.Node, steps: ir.Node) -> None:
    """A table with a column for each entry has the grid of a product's matrix, so a tied one stays one weight."""
    table, scale = entries.inputs[0], steps.inputs[0]
    assert table is not None and scale is not None
    if len(table.shape or ()) != 2 or entries.attributes.get_int("axis", 0) not in (1, -1):
        raise Obstacle("scales a table's entries along another axis than its columns")
    (scaling,) = cast.outputs[0].consumers()
    (found,) = reals.like(scaling, "Gather", [reals.real(table, Grid(scale, None, -1)), entries.inputs[1]], {"axis": 1})
    reals.graph.supplant(scaling.outputs[0], found)


LOWERINGS: dict[str, Callable[[Reals, ir.Node], None]] = {
    "QuantizeLinear": _quantize,
    "DynamicQuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "Cast": _scaled_weight,
    "MatMulInteger": _integer_product,
    "ConvInteger": _integer_product,
    "DynamicQuantizeMatMul": _fused_product,
    "MatMulIntegerToFloat": _fused_product,
    "DynamicQuantizeLSTM": packed.lstm,
    "MatMulNBits": packed.few_bits,
    "GatherBlockQuantized": packed.gather,
    "QLinearConv": _conv,
    "QGemm": _gemm,
    "QLinearSoftmax": _softmax,
    "QLinearConcat": _concat,
    "QLinearWhere": _where,
    "QAttention": _attention,
    "QEmbedLayerNormalization": _embedding,
    **{f"QLinear{name}": partial(_qlinear, 2) for name in ("MatMul", "Add", "Mul")},
    **{f"QLinear{name}": partial(_qlinear, 1) for name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")},
    **dict.fromkeys(("Shape", "Size", "ArgMax", "ArgMin"), _order_only),
}
