"""How the nodes of a graph that we exported are joined, read from the file alone."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
import onnx
from onnx import helper

from portamento.errors import DamagedFile, first_line
from portamento.tensors import Array, Checkpoint, Shape

_NUMBERED = re.compile(r"(?:/[^/]+)*/([A-Za-z]+)_(\d+)")


class Miswired(Exception):
    """The nodes are not what the model's layer calls for."""


@dataclass(frozen=True, eq=False)
class Node:
    operator: str
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]

    @property
    def layer(self) -> str:
        """The path of the innermost layer that it is in."""
        return ".".join(self.name.split("/")[1:-1])


@dataclass(frozen=True)
class Operand:
    """An initialiser as a node receives it, after any nodes that only rearrange it."""

    name: str
    shape: Shape
    moves: tuple[tuple[Shape, Shape | None], ...] = ()
    """For each rearrangement: the shape before it, and its order of axes if it is a transpose."""

    def as_stored(self, values: Array) -> Array:
        """What the initialiser must hold for the node to receive these values."""
        values = values.reshape(self.shape)
        for shape, axes in reversed(self.moves):
            values = values.reshape(shape) if axes is None else values.transpose(np.argsort(axes))
        return values


@dataclass(frozen=True)
class Declared:
    """A graph's input or output."""

    dtype: str
    shape: tuple[int | None, ...]
    """None for a length that is free."""

    def allows(self, shape: Shape) -> bool:
        """In the lengths that it declares."""
        return all(own in (None, length) for own, length in zip(self.shape, shape, strict=False))

    def __str__(self) -> str:
        return f"{self.dtype} ({', '.join('any' if length is None else str(length) for length in self.shape)})"


def _declared(value: Any) -> Declared:
    kind = value.type.tensor_type
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type).name if kind.elem_type else "no tensor"
    return Declared(dtype, tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in kind.shape.dim))


def _node(proto: Any) -> Node:
    plain = (onnx.AttributeProto.INT, onnx.AttributeProto.INTS, onnx.AttributeProto.FLOAT, onnx.AttributeProto.STRING)
    attributes = {one.name: helper.get_attribute_value(one) for one in proto.attribute if one.type in plain}
    return Node(proto.op_type, proto.name, tuple(proto.input), tuple(proto.output), attributes)


def _nodes(graph: Any) -> Iterator[Node]:
    """An If comes after the nodes of its branches, and takes its condition and then the results of each."""
    for proto in graph.node:
        node = _node(proto)
        branches = {one.name: one.g for one in proto.attribute} if node.operator == "If" else {}
        for branch in (branches[name] for name in ("then_branch", "else_branch") if name in branches):
            yield from _nodes(branch)
            node = replace(node, inputs=(*node.inputs, *(value.name for value in branch.output)))
        yield node


class Wiring:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        try:
            graph = onnx.load(checkpoint.path, "protobuf", load_external_data=False).graph
        except (OSError, MemoryError):
            raise
        except Exception as error:  # protobuf's own classes
            raise DamagedFile(checkpoint.path, f"is not a whole ONNX file ({first_line(error)})") from error
        self.inputs = {value.name: _declared(value) for value in graph.input if value.name not in checkpoint}
        self.outputs = {value.name: _declared(value) for value in graph.output}
        self._all = list(_nodes(graph))
        self._makers = {name: node for node in self._all for name in node.outputs}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        self._layers: dict[str, list[Node]] = defaultdict(list)
        self.nodes = self._needed()
        """Only those that an output depends on."""
        self._ends: dict[str, int] = {}
        for position, node in enumerate(self.nodes):
            self._layers[node.layer].append(node)
            for layer in accumulate(node.layer.split("."), "{}.{}".format):
                self._ends[layer] = position
            for name in node.inputs:
                self._readers[name].append(node)

    def _needed(self) -> list[Node]:
        needed: set[Node] = set()
        pending = list(self.outputs)
        while pending:
            node = self._makers.get(pending.pop())
            if node and node not in needed:
                needed.add(node)
                pending += node.inputs
        return [node for node in self._all if node in needed]

    def _serial_numbers(self) -> list[int]:
        """We number a graph's nodes from 1, after their operator. A tool that rewrites the graph breaks the series."""
        found = ((node, _NUMBERED.fullmatch(node.name)) for node in self._all)
        return sorted(int(match[2]) for node, match in found if match and match[1] == node.operator)

    @property
    def keeps_its_layers(self) -> bool:
        """No node has been fused or removed since it was exported."""
        numbers = self._serial_numbers()
        return bool(numbers) and numbers == list(range(1, len(numbers) + 1))

    @property
    def as_exported(self) -> bool:
        """None has been added either."""
        return self._serial_numbers() == list(range(1, len(self._all) + 1))

    def within(self, layer: str, *operators: str) -> list[Node]:
        """A layer's own nodes, of these operators if any are given."""
        return [node for node in self._layers.get(layer, ()) if not operators or node.operator in operators]

    def only(self, layer: str, operator: str) -> Node:
        nodes = self.within(layer, operator)
        if len(nodes) != 1:
            raise Miswired(f"it needs one {operator} node, and has {len(nodes)}")
        return nodes[0]

    def end(self, layer: str) -> int:
        """The position of a layer's last node, which may be in a layer inside it."""
        if layer not in self._ends:
            raise Miswired("no output depends on any node of it")
        return self._ends[layer]

    def result(self, layer: str) -> str:
        return self.nodes[self.end(layer)].outputs[0]

    def maker(self, value: str, *operators: str) -> Node:
        node = self._makers.get(value)
        if node is None or (operators and node.operator not in operators):
            raise Miswired(f"{value} doesn't come from {' or '.join(operators) or 'a node'}")
        return node

    def is_made(self, value: str) -> bool:
        """By a node, and so neither an input nor a constant."""
        return value in self._makers

    def made_by(self, value: str, *operators: str) -> bool:
        return value in self._makers and self._makers[value].operator in operators

    def readers(self, value: str) -> list[Node]:
        return list(self._readers.get(value, ()))

    def before(self, value: str, operators: Collection[str]) -> str:
        """The value that became this one through nodes of these operators, by their first inputs."""
        while self.made_by(value, *operators):
            value = self._makers[value].inputs[0]
        return value

    def upstream(self, value: str, operator: str) -> Node:
        """The nearest node of this operator, going back by first inputs."""
        node = self.maker(value)
        while node.operator != operator:
            node = self.maker(node.inputs[0])
        return node

    def integers(self, value: str) -> list[int]:
        if value not in self.checkpoint:
            raise Miswired(f"{value} is not a constant")
        return [int(number) for number in self.checkpoint[value].read().reshape(-1)]

    def operand(self, value: str) -> Operand | None:
        """None unless the value is an initialiser, perhaps rearranged."""
        if value in self.checkpoint:
            return Operand(value, self.checkpoint[value].shape)
        if not self.made_by(value, "Cast", "Identity", "Transpose", "Reshape", "Unsqueeze"):
            return None
        node = self._makers[value]
        given = self.operand(node.inputs[0])
        if given is None or node.operator in ("Cast", "Identity"):
            return given
        axes = tuple(node.attributes["perm"]) if node.operator == "Transpose" else None
        shape = self._reshaped(node, given.shape) if axes is None else tuple(given.shape[axis] for axis in axes)
        return replace(given, shape=shape, moves=(*given.moves, (given.shape, axes)))

    def _reshaped(self, node: Node, shape: Shape) -> Shape:
        numbers = self.integers(node.inputs[1])
        if node.operator == "Unsqueeze":
            return tuple(np.expand_dims(np.broadcast_to(False, shape), numbers).shape)
        lengths = [length or shape[axis] for axis, length in enumerate(numbers)]
        rest = math.prod(shape) // math.prod(length for length in lengths if length > 0)
        return tuple(length if length > 0 else rest for length in lengths)

    def constant(self, node: Node, position: int) -> Operand:
        operand = self.operand(node.inputs[position]) if position < len(node.inputs) else None
        if operand is None:
            raise Miswired(f"input {position} of {node.name} is not a weight")
        return operand

    def terms(self, layer: str, operator: str) -> list[Operand]:
        """The weights that a layer's nodes of one operator take as their second input. Scalars are no weights."""
        operands = (self.operand(node.inputs[1]) for node in self.within(layer, operator))
        return [one for one in operands if one and one.shape and self.checkpoint[one.name].dtype.kind == "f"]

    def term(self, layer: str, operator: str) -> Operand:
        found = self.terms(layer, operator)
        if len(found) != 1:
            raise Miswired(f"it needs one {operator} node with a weight, and has {len(found)}")
        return found[0]
