"""Quantised operators that store their weights in another layout than the float operator reads."""

from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from portamento.backends.onnx import grids
from portamento.backends.onnx.dequantise import Obstacle, Reals, width_of
from portamento.backends.onnx.graph import input_of
from portamento.backends.onnx.grids import Codes
from portamento.tensors import Array, Tensor


def in_place_of(reals: Reals, node: ir.Node, operator: str, inputs: list[Any]) -> None:
    """A float node with the same attributes and outputs."""
    outputs = reals.like(node, operator, inputs, dict(node.attributes), len(node.outputs))
    for old, new in zip(node.outputs, outputs, strict=True):
        if old.name:
            reals.graph.supplant(old, new)


def product(reals: Reals, node: ir.Node, x: ir.Value | None, weight: ir.Value, bias: ir.Value | None) -> None:
    (y,) = reals.like(node, "MatMul", [x, weight], {})
    if bias is not None:
        y = reals.graph.insert(node, "Add", [y, bias])
    reals.graph.supplant(node.outputs[0], y)


def _stored(reals: Reals, node: ir.Node, index: int) -> tuple[ir.Value, Tensor]:
    value = node.inputs[index]
    if value is None or not value.is_initializer():
        raise Obstacle("has a weight that is computed")
    return value, reals.graph.tensors[str(value.name)]


def scaled(reals: Reals, cast: ir.Node, scale: Array) -> ir.Value:
    """The weight that a Cast reads, times a scale that broadcasts against it."""
    value, stored = _stored(reals, cast, 0)
    if np.broadcast_shapes(stored.shape, scale.shape) != stored.shape:
        raise Obstacle(f"has scales of shape {scale.shape} for a weight of shape {stored.shape}")
    weight = grids.rounded(stored.shape, *width_of(value), lambda: Codes(stored.read(), scale, np.zeros(())))
    return reals.weight(value, weight)


def lstm(reals: Reals, node: ir.Node) -> None:
    """Its two matrices are (directions, inputs, gates), where LSTM's are (directions, gates, inputs)."""

    def matrix(index: int, at: int) -> ir.Value:
        value, stored = _stored(reals, node, index)
        directions, inputs, gates = stored.shape
        scale, zero = (reals.fixed(one).reshape(directions, 1, -1) for one in node.inputs[at : at + 2])
        weight = grids.rounded(
            (directions, gates, inputs),
            *width_of(value),
            lambda: Codes(stored.read(), scale, zero),
            lambda values: values.transpose(0, 2, 1),
        )
        return reals.weight(value, weight)

    in_place_of(reals, node, "LSTM", [node.inputs[0], matrix(1, 8), matrix(2, 10), *node.inputs[3:8]])


def _zero_points(reals: Reals, value: ir.Value | None, scale: Array, bits: int) -> Array:
    """For unsigned codes: the grid's middle if there are none, and packed along the last axis if they are bytes."""
    if value is None:
        return np.array(2 ** (bits - 1))
    zero = reals.fixed(value).reshape(*scale.shape[:-1], -1)
    return grids.unpacked(zero, bits)[..., : scale.shape[-1]] if zero.dtype == np.uint8 else zero


def few_bits(reals: Reals, node: ir.Node) -> None:
    """MatMulNBits holds (outputs, blocks, bytes)."""
    if input_of(node, 4) is not None or node.attributes.get_int("weight_prepacked", 0):
        raise Obstacle("has its weights reordered")
    inputs, outputs, block = (node.attributes[name].as_int() for name in ("K", "N", "block_size"))
    bits = node.attributes.get_int("bits", 4)
    if 8 % bits:
        raise Obstacle(f"has weights of {bits} bits")
    value, stored = _stored(reals, node, 1)
    scale = reals.fixed(node.inputs[2]).reshape(outputs, -(-inputs // block))
    zero = _zero_points(reals, input_of(node, 3), scale, bits)

    def read() -> Codes:
        codes = grids.unpacked(stored.read().reshape(outputs, -1), bits)[:, :inputs]
        return grids.in_blocks(Codes(codes, scale, zero), 1, block)

    weight = grids.rounded(
        (inputs, outputs), bits, False, read, lambda values: grids.out_of_blocks(values, 1, inputs).T
    )
    product(reals, node, node.inputs[0], reals.weight(value, weight), input_of(node, 5))


def gather(reals: Reals, node: ir.Node) -> None:
    """GatherBlockQuantized holds 4-bit integers, or bytes that are packed along the last axis."""
    value, stored = _stored(reals, node, 0)
    scale, block = reals.fixed(node.inputs[2]), node.attributes.get_int("block_size", 128)
    axis = node.attributes.get_int("quantize_axis", 1) % len(stored.shape)
    bits, signed = width_of(value)
    in_bytes, shape = bits == 8, stored.shape
    if in_bytes:
        bits = node.attributes.get_int("bits", 4)
        shape = (*shape[:-1], shape[-1] * 8 // bits)
        zero = _zero_points(reals, input_of(node, 3), scale, bits)
    else:
        zero = reals.fixed(input_of(node, 3))

    def read() -> Codes:
        codes = grids.unpacked(stored.read(), bits) if in_bytes else stored.read()
        return grids.in_blocks(Codes(codes, scale, zero), axis, block)

    table = grids.rounded(shape, bits, signed, read, partial(grids.out_of_blocks, axis=axis, length=shape[axis]))
    inputs = [reals.weight(value, table), node.inputs[1]]
    (rows,) = reals.like(node, "Gather", inputs, {"axis": node.attributes.get_int("gather_axis", 0)})
    reals.graph.supplant(node.outputs[0], rows)
