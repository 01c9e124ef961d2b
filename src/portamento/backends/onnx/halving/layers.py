"""The layers of a graph that can be float16, and the nodes between them that can follow."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from portamento.backends.onnx.graph import OnnxGraph
from portamento.backends.onnx.halving.flow import (
    MOVES,
    PRODUCTS,
    RECURRENT,
    SIZES,
    angles,
    carried_values,
    delicate_values,
    key_of,
    upstream,
)
from portamento.backends.onnx.scopes import scopes_of
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT16, FLOAT32

LARGEST = float(np.finfo(FLOAT16).max)

_LEAST_STORED = 16  # values; fewer are a formula's own numbers, and save nothing
_OWN_LAYER = 4096  # values; a smaller bias or gain goes with the layer before it
_MOST_ROUNDING = 2e-3  # of a constant's size. It is 2e-4 unless its values are too small for float16.

_GATES = ("Sigmoid", "Tanh", "HardSigmoid")
_ACTIVATIONS = ("Relu", "LeakyRelu", "Elu", "Gelu", "HardSwish", "Neg", "AveragePool", *_GATES)
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "PRelu", "Clip", "Concat")
_FLOAT_INPUTS = {
    **dict.fromkeys((*MOVES, *_ACTIVATIONS), slice(1)),
    **dict.fromkeys((*PRODUCTS, *_ARITHMETIC), slice(None)),
    "Pad": slice(0, 3, 2),
}
"""The operators that may compute in float16. Norms, softmaxes, sums, squares and recurrences never do."""


@dataclass
class WeightedNode:
    node: str
    """The key of its product or its table's lookup. Empty if only its weights can be float16."""
    weights: list[str] = field(default_factory=list)


def float_inputs(node: ir.Node) -> dict[int, ir.Value]:
    """By position: not axes, shapes or indices."""
    places = range(len(node.inputs))[_FLOAT_INPUTS[node.op_type]]
    return {place: value for place in places if (value := node.inputs[place]) is not None}


def _fits(values: Array) -> bool:
    """No mask, no epsilon, and no whole numbers that float16 would merge, such as positions."""
    if not np.abs(values).max(initial=0) <= LARGEST:
        return False
    error = values.astype(FLOAT16).astype(FLOAT32) - values
    if (values == np.rint(values)).all():
        return not error.any()
    return bool(np.linalg.norm(error) <= _MOST_ROUNDING * np.linalg.norm(values))


class Candidates:
    def __init__(self, graph: OnnxGraph) -> None:
        self._graph = graph
        self._carried = carried_values(graph)
        self._delicate = delicate_values(graph)
        self._angles = angles(graph, self._carried)
        self._fitting: dict[ir.Value, bool] = {}
        self.layers: dict[str, WeightedNode] = {}
        self._find_layers()

    def _is_float32(self, value: ir.Value) -> bool:
        return value.is_initializer() and value.dtype == ir.DataType.FLOAT

    def _fits(self, constant: ir.Value) -> bool:
        if constant not in self._fitting:
            self._fitting[constant] = _fits(self._graph.tensors[str(constant.name)].read())
        return self._fitting[constant]

    def _size(self, constant: ir.Value) -> int:
        return self._graph.tensors[str(constant.name)].size

    def _constants_behind(self, node: ir.Node) -> list[ir.Value]:
        """Those that it reads as they are, or after they have been rearranged."""
        fixed = [value for value in node.inputs if value not in self._carried]
        return list(filter(self._is_float32, upstream(fixed, lambda maker: maker.op_type not in SIZES)))

    def _may_compute(self, node: ir.Node) -> bool:
        """Nothing inside a branch or a loop does, since the range of its values can't be measured."""
        if node.domain or node.op_type not in _FLOAT_INPUTS or node.graph is not self._graph.model.graph:
            return False
        outputs = node.outputs
        return outputs[0] in self._carried and self._delicate.isdisjoint(outputs) and self._angles.isdisjoint(outputs)

    def _is_weighted(self, node: ir.Node) -> bool:
        if node.op_type == "Gather":
            return node.inputs[0] is not None and self._is_float32(node.inputs[0])
        return node.op_type in (*PRODUCTS, *RECURRENT)

    def _add(self, node: ir.Node, layer: WeightedNode) -> None:
        scopes = scopes_of(ir.to_proto(node))
        name = scopes[-1] if scopes else node.name or key_of(node)
        self.layers[key_of(node) if name in self.layers else name] = layer

    def _find_layers(self) -> None:
        taken = set(self._angles)
        for node in self._graph.nodes():
            if self._carried.isdisjoint(node.outputs) and not any(value.is_graph_output() for value in node.outputs):
                continue
            constants = self._constants_behind(node)
            # A layer whose result goes into a sine, as a phase does, may be large. Rates of positions never are.
            if not self._angles.isdisjoint(node.outputs) and sum(map(self._size, constants)) < _OWN_LAYER:
                continue
            weighted = self._is_weighted(node)
            stored = [one for one in constants if one not in taken and self._size(one) >= _LEAST_STORED]
            stored = [one for one in stored if self._fits(one) and (weighted or one not in self._delicate)]
            taken.update(stored)
            names = [str(one.name) for one in stored]
            if weighted and constants and self._may_compute(node) and self._weights_fit(node, constants):
                self._add(node, WeightedNode(key_of(node), names))
            elif names and (weighted or not self.layers or sum(map(self._size, stored)) >= _OWN_LAYER):
                self._add(node, WeightedNode("", names))
            elif names:
                next(reversed(self.layers.values())).weights += names

    def _weights_fit(self, node: ir.Node, constants: Collection[ir.Value]) -> bool:
        """Also that it is float32 at all, and doesn't only take something that was cast from that."""
        sources = upstream(float_inputs(node).values(), lambda maker: maker.outputs[0] not in self._carried)
        casts = (maker for value in sources if (maker := value.producer()) is not None and maker.op_type == "Cast")
        widened = any(cast.attributes["to"].as_int() == ir.DataType.DOUBLE for cast in casts)
        return not widened and all(map(self._fits, constants))

    def _follows(self, node: ir.Node, halves: Collection[ir.Value]) -> bool:
        inputs = list(float_inputs(node).values())
        signals = [value for value in inputs if not value.is_initializer()]
        if not any(value in halves for value in signals):
            return False
        if not all(self._fits(value) for value in inputs if value.is_initializer()):
            return False
        if node.op_type in PRODUCTS:  # as in attention, whose softmax gives float32
            return all(value in self._carried for value in inputs)
        if node.op_type == "Div" and not inputs[1].is_initializer():
            return False
        if node.op_type == "Mul" and len(signals) == 2:  # a power, unless one is a gate
            makers = (value.producer() for value in signals)
            if not any(maker is not None and maker.op_type in _GATES for maker in makers):
                return False
        return all(value in halves for value in signals)

    def nodes(self, seeds: Collection[str], barred: Collection[str] = ()) -> Iterator[ir.Node]:
        """Those that compute in float16 if the `seeds` do. All go by their keys."""
        halves: set[ir.Value] = set()
        for node in self._graph.model.graph:
            key = key_of(node)
            if key not in barred and (key in seeds or (self._may_compute(node) and self._follows(node, halves))):
                halves.update(node.outputs)
                yield node
