"""Which layers and inputs a value of a graph is made from, going back no further than the nearest of them."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from portamento.backends.onnx.wiring import Miswired, Node, Wiring


@dataclass(frozen=True)
class AttentionNodes:
    queries: str
    keys: str
    values: str
    scale: float
    heads: int


class GraphFlow:
    def __init__(self, wiring: Wiring, layers: Iterable[str]) -> None:
        self._wiring = wiring
        self._known = {name: [name] for name, value in wiring.inputs.items() if value.dtype.startswith("float")}
        for layer in layers:
            with suppress(Miswired):  # whoever asks for that layer will say so
                self._known[wiring.result(layer)] = [layer]
        self._ends = set(self._known)

    def sources(self, value: str) -> list[str]:
        """In the order of the nodes' inputs. One entry of a stacked input is `name[2]`."""
        if value not in self._known:
            self._known[value] = self.behind(value) if self._wiring.is_made(value) else []
        return self._known[value]

    def behind(self, value: str) -> list[str]:
        """The same, for what went into a value that is itself a layer's result."""
        node = self._wiring.maker(value)
        if node.operator in ("Shape", "Size"):
            return []
        inputs = node.inputs
        if node.operator == "If":
            inputs = inputs[1 + node.outputs.index(value) :: len(node.outputs)]
        found = list(dict.fromkeys(source for name in inputs for source in self.sources(name)))
        if node.operator == "Gather" and not node.attributes.get("axis") and self._is_number(inputs[1]):
            return [f"{source}[{self._wiring.integers(inputs[1])[0]}]" for source in found]
        return found

    def _is_number(self, value: str) -> bool:
        return value in self._wiring.checkpoint and self._wiring.checkpoint[value].size == 1

    def steps_to(self, value: str) -> Iterator[Node]:
        """The nodes since the last layer, latest first, going back by first inputs."""
        while value not in self._ends and self._wiring.is_made(value):
            yield (node := self._wiring.maker(value))
            value = node.inputs[0]

    def _factor(self, steps: Iterable[Node]) -> float:
        constants = (node.inputs[1] for node in steps if node.operator == "Mul" and self._is_number(node.inputs[1]))
        return math.prod(self._wiring.checkpoint[name].read().item() for name in constants)

    def attentions(self, layer: str, width: int) -> list[AttentionNodes]:
        """One for each branch that the layer has."""
        nodes = self._wiring.within(layer, "Softmax", "MultiHeadAttention")
        if not nodes:
            raise Miswired("it has no softmax")
        return [self._spelled_out(node) if node.operator == "Softmax" else self._fused(node, width) for node in nodes]

    def _fused(self, node: Node, width: int) -> AttentionNodes:
        queries, keys, values = node.inputs[:3]
        heads = node.attributes["num_heads"]
        scale = node.attributes.get("scale") or (width // heads) ** -0.5
        return AttentionNodes(queries, keys, values, scale * self._factor(self.steps_to(queries)), heads)

    def _spelled_out(self, softmax: Node) -> AttentionNodes:
        wiring = self._wiring
        queries, keys = wiring.upstream(softmax.inputs[0], "MatMul").inputs
        weighing = [node for node in wiring.readers(softmax.outputs[0]) if node.operator == "MatMul"]
        if len(weighing) != 1 or softmax.attributes.get("axis", -1) not in (-1, 3):
            raise Miswired("its softmax doesn't weigh the values along time")
        heads = wiring.integers(wiring.upstream(queries, "Reshape").inputs[1])[-2]
        scale = self._factor([*self.steps_to(softmax.inputs[0]), *self.steps_to(keys)])
        return AttentionNodes(queries, keys, weighing[0].inputs[1], scale, heads)
