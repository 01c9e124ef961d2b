"""Recognise a product, a sliding window and an attention by how their nodes are joined, whatever they are named."""

from dataclasses import dataclass

import numpy as np

from portamento.backends.onnx.wiring import Miswired, Node, Operand, Wiring


@dataclass(frozen=True)
class ProductPattern:
    """`rows @ matrix + bias`"""

    rows: str
    matrix: Operand
    transposed: bool
    """The node takes the matrix as (outputs, inputs)."""
    bias: Operand | None
    scales: tuple[str, ...] = ()
    """The initialisers that bring an int8 matrix back to real numbers."""


def product_giving(wiring: Wiring, value: str) -> ProductPattern:
    bias = None
    if wiring.made_by(value, "Add"):
        added = wiring.maker(value)
        bias = wiring.constant(added, 1)
        value = added.inputs[0]
    if wiring.made_by(value, "Mul"):
        return _int8_product(wiring, value, bias)
    node = wiring.maker(value, "MatMul", "Gemm")
    if len(node.inputs) > 2:
        bias = wiring.constant(node, 2)
    return ProductPattern(node.inputs[0], wiring.constant(node, 1), bool(node.attributes.get("transB")), bias)


def _int8_product(wiring: Wiring, value: str, bias: Operand | None) -> ProductPattern:
    """Each column's step multiplies the result, and each channel's smoothing, if any, the rows."""
    scaling = wiring.maker(value)
    ranges = None
    if wiring.made_by(scaling.inputs[0], "Mul"):  # by each frame's own range
        ranges = scaling.inputs[1]
        scaling = wiring.maker(scaling.inputs[0])
    node = wiring.maker(wiring.before(scaling.inputs[0], ["Cast"]), "MatMulInteger")
    scales = [wiring.constant(wiring.maker(scaling.inputs[1], "Mul"), 1).name]
    quantiser = wiring.maker(wiring.before(node.inputs[0], ["Reshape"]), "DynamicQuantizeLinear", "QuantizeLinear")
    rows = quantiser.inputs[0]
    if quantiser.operator == "QuantizeLinear":
        smoothing = wiring.maker(wiring.before(rows, ["Reshape"]), "Mul")
        scales.append(wiring.constant(smoothing, 1).name)
        rows = smoothing.inputs[0]
    elif wiring.made_by(rows, "Div") and wiring.made_by(wiring.maker(rows).inputs[1], "Max"):
        rows, divisor = wiring.maker(rows).inputs
        if divisor != ranges:
            raise Miswired("it divides its rows by their ranges, and doesn't multiply its result by them")
    return ProductPattern(rows, wiring.constant(node, 1), False, bias, tuple(scales))


def check_windows(wiring: Wiring, value: str) -> None:
    """The value must hold windows of a channels-last input, each with its taps in order and its channels innermost."""
    gather = wiring.maker(wiring.before(value, ["Reshape"]), "Gather")
    pending, counted = [gather.inputs[1]], 0
    while pending:
        place = pending.pop()
        if not wiring.made_by(place, "Add", "Mul", "Reshape"):
            continue
        node = wiring.maker(place)
        pending += node.inputs
        if node.operator == "Add" and node.inputs[1] in wiring.checkpoint:
            offsets = np.atleast_1d(wiring.checkpoint[node.inputs[1]].read())
            counted += 1
            if (np.diff(offsets) != 1).any():
                raise Miswired(f"{gather.name} doesn't take a window's taps in order")
    if not counted or gather.attributes.get("axis") != 1:
        raise Miswired(f"{gather.name} doesn't take windows along time")


@dataclass(frozen=True)
class Projected:
    """An attention's operand, traced back to the layer that made it."""

    layer: str
    added: tuple[Operand, ...]
    factors: tuple[Operand, ...]


@dataclass(frozen=True)
class AttentionPattern:
    scores: list[tuple[Projected, Projected]]
    """The query and the key of each product that goes into the softmax."""
    value: Projected


def attention_in(wiring: Wiring, layer: str) -> AttentionPattern:
    """Which projection plays which part, going by where its result is used."""
    softmax = wiring.only(layer, "Softmax")
    products = _products_summed(wiring, layer, softmax.inputs[0])
    if not products:
        raise Miswired("no product gives its scores")
    weights = softmax.outputs[0]
    readers = wiring.readers(weights)
    while len(readers) == 1 and readers[0].operator == "Transpose":
        weights = readers[0].outputs[0]
        readers = wiring.readers(weights)
    if [node.operator for node in readers] != ["MatMul"]:
        raise Miswired("its softmax doesn't weigh any values")
    values = readers[0].inputs[1 - readers[0].inputs.index(weights)]
    scores = [(_traced(wiring, layer, node.inputs[0]), _traced(wiring, layer, node.inputs[1])) for node in products]
    return AttentionPattern(scores, _traced(wiring, layer, values))


def _products_summed(wiring: Wiring, layer: str, value: str) -> list[Node]:
    if not wiring.made_by(value, "Add", "Mul", "MatMul") or wiring.maker(value).layer != layer:
        return []
    node = wiring.maker(value)
    if node.operator == "MatMul":
        return [node]
    return [product for given in node.inputs for product in _products_summed(wiring, layer, given)]


def _traced(wiring: Wiring, layer: str, value: str) -> Projected:
    """Keys and values go into a cache side by side, and are cut apart again. The newest frames come last."""
    constants: dict[str, list[Operand]] = {"Add": [], "Mul": []}
    halves: dict[int, int] = {}  # by axis, the one that was cut out
    node = wiring.maker(value)
    while node.layer == layer:
        position = 0
        if node.operator in constants:
            constants[node.operator].append(wiring.constant(node, 1))
        elif node.operator == "Split":
            halves[node.attributes["axis"]] = node.outputs.index(value)
        elif node.operator == "Slice":
            halves[wiring.integers(node.inputs[3])[0]] = 0 if wiring.integers(node.inputs[1]) == [0] else -1
        elif node.operator == "Concat":
            position = halves.pop(node.attributes["axis"], -1)
        value = node.inputs[position]
        node = wiring.maker(value)
    return Projected(node.layer, tuple(constants["Add"]), tuple(constants["Mul"]))


def joined_product(wiring: Wiring, layers: list[str]) -> tuple[str, list[int]]:
    """For linear layers that are computed as one product: its result, and which share of it each of them takes."""
    shares = [wiring.only(layer, "Identity").inputs[0] for layer in layers]
    split = wiring.maker(shares[0], "Split")
    if sorted(split.outputs) != sorted(shares) or split.attributes.get("axis") != -1:
        raise Miswired("its projections don't each take one share of a product")
    return split.inputs[0], [split.outputs.index(share) for share in shares]
