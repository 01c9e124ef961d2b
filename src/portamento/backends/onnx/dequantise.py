"""For each quantised value of a graph, a float value with the real numbers that it stands for, unrounded.

What integers mean is up to whoever reads them. So each is followed back from its reader to where it was made, and if
the two disagree about the scale or the zero point, the float value is as wrong as the integers are.
"""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from portamento.backends.onnx import grids
from portamento.backends.onnx.graph import OnnxGraph, input_of
from portamento.backends.onnx.grids import Codes
from portamento.backends.onnx.saturation import dropped_limits
from portamento.tensors import Array, Rounded
from portamento.tensors.dtypes import FLOAT32

# Operators that do the same to integers as to what they stand for, and which of their inputs those are.
_MOVES = {
    **dict.fromkeys(("Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand"), slice(1)),
    **dict.fromkeys(("Slice", "Split", "Gather", "GatherElements", "GatherND", "Tile"), slice(1)),
    **dict.fromkeys(("MaxPool", "ReduceMax", "ReduceMin", "Resize", "DepthToSpace", "SpaceToDepth"), slice(1)),
    "Concat": slice(None),
    "Where": slice(1, 3),
    "Pad": slice(0, 3, 2),
}
_ADDED = re.compile(r"(_quantized|(_DQ)?_Q\d)$")


class Obstacle(Exception):
    """Why a node has no float equal."""


@dataclass(frozen=True)
class Grid:
    scale: ir.Value
    zero: ir.Value | None
    axis: int = 1
    """Along which the scale varies, if it does."""
    block: int = 0
    """How many values along that axis share a scale, if it varies along the others too."""


class Reals:
    def __init__(self, graph: OnnxGraph) -> None:
        self.graph = graph
        self.origins: dict[ir.Value, tuple[ir.Value, Grid]] = {}
        """For each value that a quantiser makes: what it was made from, and on which grid."""
        self.calibrated = False
        self._found: dict[tuple[ir.Value, Any], ir.Value] = {}

    def constant(self, value: ir.Value | None) -> Array | None:
        """A scale's or a zero point's values, if they are fixed. A zero point that is left out is 0."""
        if value is None:
            return np.zeros((), np.uint8)
        node = value.producer()
        if node is not None:
            values = self.constant(node.inputs[0]) if node.op_type in ("Identity", "Cast") else None
            if values is not None and node.op_type == "Cast":
                return values.astype(ir.DataType(node.attributes["to"].as_int()).numpy())
            return values
        return self.graph.tensors[str(value.name)].read() if value.is_initializer() else None

    def fixed(self, value: ir.Value | None) -> Array:
        if (values := self.constant(value)) is None:
            raise Obstacle("has a weight whose scale or zero point is computed")
        return values

    def quantised(self, node: ir.Node, x: ir.Value, grid: Grid) -> None:
        """Hear that a node's output is `x` on a grid."""
        scale, zero = self.constant(grid.scale), self.constant(grid.zero)
        if scale is not None and zero is not None and not x.is_initializer():
            self.calibrated = True
            if scale.size == 1 and zero.dtype.kind in "iu":
                x = self._saturated(node, x, float(scale.item()), zero)
        self.origins[node.outputs[0]] = x, grid

    def _saturated(self, node: ir.Node, x: ir.Value, step: float, zero: Array) -> ir.Value:
        ends = np.iinfo(zero.dtype)
        reach = [(end - int(zero.item())) * step for end in (ends.min, ends.max)]
        by_name = node.op_type == "QuantizeLinear"
        low, high = dropped_limits(x, step, reach[0], reach[1], by_name)
        if low is None and high is None:
            return x
        if (low, high) == (0, None):
            limited = self.graph.insert(node, "Relu", [x])
        elif self.graph.model.opset_imports[""] < 11:
            given = {name: limit for name, limit in (("min", low), ("max", high)) if limit is not None}
            limited = self.graph.insert(node, "Clip", [x], **given)
        else:
            limits = [None if one is None else self.graph.literal(np.array(one, FLOAT32)) for one in (low, high)]
            limited = self.graph.insert(node, "Clip", [x, *limits])
        activation, producer = limited.producer(), x.producer()
        assert activation is not None and producer is not None
        activation.name = self.graph.new_name(activation.op_type)
        limited.name = self.graph.new_name(f"{activation.name}_restored")
        if by_name and not x.is_graph_output():
            name, x.name = x.name, self.graph.new_name(f"{producer.name}_result")
            limited.name = name
        return limited

    def _identity(self, grid: Grid) -> Any:
        """Equal for grids that are sure to be the same."""
        parts: list[Any] = []
        varies = False
        for value in (grid.scale, grid.zero):
            values = self.constant(value)
            if values is None:
                parts.append(value)
                producer = value.producer() if value is not None else None
                varies |= producer is None or producer.op_type != "DynamicQuantizeLinear"
            else:
                parts.append(values.astype(float).tobytes())
                varies |= values.size > 1
        return (*parts, (grid.axis, grid.block) if varies else None)

    def varies(self, grid: Grid) -> bool:
        return self._identity(grid)[-1] is not None

    @staticmethod
    def moves(node: ir.Node) -> bool:
        return node.op_type in _MOVES and not node.domain

    def real(self, value: ir.Value | None, grid: Grid) -> ir.Value:
        if value is None:
            raise Obstacle("lacks an input")
        key = value, self._identity(grid)
        if key not in self._found:
            self._found[key] = self._real(value, grid)
        return self._found[key]

    def _real(self, value: ir.Value, grid: Grid) -> ir.Value:
        if value.is_initializer():
            return self.weight(value, self.on_grid(value, grid))
        node = value.producer()
        if node is None:
            raise Obstacle(f"reads {value.name}, which is quantised before it reaches the graph")
        if value in self.origins:
            x, own = self.origins[value]
            return x if self._identity(own) == self._identity(grid) else self._regridded(node, x, own, grid)
        if node.op_type == "Identity" or (node.op_type == "Cast" and self._is_idle(node)):
            return self.real(node.inputs[0], grid)
        if not self.moves(node) or self.varies(grid):
            raise Obstacle(f"reads integers that {node.op_type} has computed")
        inputs = list(node.inputs)
        if node.op_type == "Pad" and input_of(node, 2) is None:
            inputs[2:3] = [self.graph.literal(np.zeros((), np.uint8))]
        inputs[_MOVES[node.op_type]] = [self.real(one, grid) for one in inputs[_MOVES[node.op_type]]]
        moved = self.like(node, node.op_type, inputs, dict(node.attributes), len(node.outputs))
        self._found |= {(old, self._identity(grid)): new for old, new in zip(node.outputs, moved, strict=True)}
        return moved[node.outputs.index(value)]

    def _is_idle(self, cast: ir.Node) -> bool:
        """Whether it casts integers to the type that they have."""
        source = cast.inputs[0]
        typed = self.origins[source][1].zero if source in self.origins else source
        return typed is not None and typed.dtype == cast.attributes["to"].as_int()

    def like(
        self, node: ir.Node, operator: str, inputs: list[Any], attributes: dict[str, Any], count: int = 1
    ) -> list[ir.Value]:
        """The outputs of a float node that has the name of `node`, and as far as can be told, the original's."""
        made = self.graph.insert(node, operator, inputs, **attributes).producer()
        assert made is not None
        made.name, node.name = node.name, f"{node.name}_replaced"
        made.resize_outputs(count)
        for old, new in zip(node.outputs, made.outputs, strict=False):
            new.name = self.graph.new_name(_ADDED.sub("", old.name)) if old.name else ""
        return list(made.outputs)

    def _regridded(self, node: ir.Node, x: ir.Value, own: Grid, read: Grid) -> ir.Value:
        """(x / own scale + own zero - the reader's zero) * the reader's scale."""
        if own.block or read.block:
            raise Obstacle("reads blocks of values with another scale than they were given")
        make = partial(self.graph.insert, node)

        def spread(value: ir.Value | None, grid: Grid) -> ir.Value:
            if value is None:
                return self.graph.literal(np.zeros((), FLOAT32))
            self.graph.incidental.add(str(value.name))
            value = make("Cast", [value], to=ir.DataType.FLOAT)
            if not self.varies(grid) or grid.axis == -1:
                return value
            start, stop, one, any_length = (self.graph.literal(np.array([n])) for n in (grid.axis + 1, 2**62, 1, -1))
            later = make("Slice", [make("Shape", [x]), start, stop])
            ones = make("Expand", [one, make("Shape", [later])])
            return make("Reshape", [value, make("Concat", [any_length, ones], axis=0)])

        shift = make("Sub", [spread(own.zero, own), spread(read.zero, read)])
        return make("Mul", [make("Add", [make("Div", [x, spread(own.scale, own)]), shift]), spread(read.scale, read)])

    def on_grid(self, value: ir.Value, grid: Grid) -> Rounded:
        stored = self.graph.tensors[str(value.name)]
        scale, zero = self.fixed(grid.scale), self.fixed(grid.zero)
        bits, signed = width_of(value)
        axis = grid.axis % max(len(stored.shape), 1)
        if grid.block:
            blocks = [-(-n // grid.block) if index == axis else n for index, n in enumerate(stored.shape)]
            if list(scale.shape) != blocks or zero.size not in (1, scale.size):
                raise Obstacle(f"has scales of shape {scale.shape} for a weight of shape {stored.shape}")
            arrange = partial(grids.out_of_blocks, axis=axis, length=stored.shape[axis])
            return grids.rounded(
                stored.shape,
                bits,
                signed,
                lambda: grids.in_blocks(Codes(stored.read(), scale, zero), axis, grid.block),
                arrange,
            )

        def along(values: Array) -> Array:
            if values.size == 1:
                return values.reshape(())
            if not stored.shape or values.size != stored.shape[axis]:
                raise Obstacle(f"has {values.size} scales for a weight of shape {stored.shape}")
            return values.reshape(-1, *[1] * (len(stored.shape) - axis - 1))

        scale, zero = along(scale), along(zero)
        return grids.rounded(stored.shape, bits, signed, lambda: Codes(stored.read(), scale, zero))

    def weight(self, codes: ir.Value, weight: Rounded) -> ir.Value:
        """A new constant, under the name that the weight had before it was quantised."""
        name = str(codes.name)
        if not weight.shape and not weight.read():  # a zero point, used as padding
            return self.graph.literal(np.zeros((), FLOAT32))
        if not name.endswith(".int8"):
            return self.graph.hold(self.graph.new_name(_ADDED.sub("", name)), weight)
        stem = name.removesuffix(".int8")
        name = self.graph.new_name(f"{stem.removesuffix('.smoothed')}.matrix")
        smoothing = self.graph.tensors.get(f"{stem}.by")
        if smoothing is None or len(weight.shape) != 2 or smoothing.shape != weight.shape[:1]:
            return self.graph.hold(name, weight)
        # Our exports multiply a product's input by these factors, and have divided its matrix by them.
        factors = smoothing.read()
        self.graph.incidental.add(f"{stem}.by")
        matrix = self.graph.hold(name, grids.rows_scaled(weight, factors))
        return self.graph.insert(codes.consumers()[0], "Div", [matrix, self.graph.literal(factors[:, None])])


def width_of(codes: ir.Value) -> tuple[int, bool]:
    """The bits of each integer, and whether it has a sign."""
    if codes.dtype is None or not codes.dtype.is_integer():
        raise Obstacle(f"has weights of type {codes.dtype}")
    return codes.dtype.bitwidth, codes.dtype.is_signed()
