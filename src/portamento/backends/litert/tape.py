"""A graph's nodes as the steps of a tape."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from portamento.backends.litert.graph import LiteNode, Subgraph, as_real, text
from portamento.backends.litert.layers import Stretch
from portamento.backends.litert.settings import as_written, options_of
from portamento.backends.litert.walk import LiteWalk, Values
from portamento.model import CannotRun
from portamento.model.findings import Operation
from portamento.model.runner import model_errors
from portamento.model.tape import Step, Tape, described
from portamento.tensors import Array, Tensors

_INPUTS = {
    "input weight bias": ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "CONV_3D"),
    "output_shape weight input bias": ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE"),
    "input paddings value": ("PAD", "PADV2", "MIRROR_PAD"),
    "input shape": ("RESHAPE", "BROADCAST_TO"),
    "input perm": ("TRANSPOSE",),
    "input begin size": ("SLICE",),
    "input begin end strides": ("STRIDED_SLICE",),
    "input indices": ("GATHER", "GATHER_ND"),
    "indices weight": ("EMBEDDING_LOOKUP",),
    "axis input": ("SPLIT",),
    "input sizes axis": ("SPLIT_V",),
    "condition input other": ("SELECT", "SELECT_V2"),
    "input axis": ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "CUMSUM", "REVERSE_V2", "EXPAND_DIMS"),
}
_INPUTS_OF = {kind: names.split() for names, kinds in _INPUTS.items() for kind in kinds}
_MOST_SHOWN = 12  # whole numbers, such as a padding's


def _shown(values: Array) -> Any:
    if values.dtype.kind == "i" and values.size <= _MOST_SHOWN:
        return values.tolist()
    return described(as_written(values.item()) if values.size == 1 else values)


def _operation(graph: Subgraph, node: LiteNode, given: Mapping[int, Array]) -> Operation:
    names = _INPUTS_OF.get(node.kind, ["input", "other"] if len(node.reads) <= 2 else [])
    arguments = {
        names[position] if position < len(names) else str(position): _shown(given[tensor])
        for position, tensor in enumerate(node.reads)
        if tensor in given
    }
    options = {key: described(value) for key, value in options_of(node).items()}
    kind = text(node.code.customCode) or node.kind.lower()
    return Operation(kind, arguments | options, text(graph.tensors[node.writes[0]].name) or kind)


class _Taping:
    def __init__(self, graph: Subgraph, weights: Tensors) -> None:
        self.tape, self._graph, self._weights = Tape(), graph, weights
        self._keys: dict[int, tuple[Array | None, int]] = {}
        """For each tensor, the values that it was last seen with, and their key."""

    def key(self, tensor: int, values: Array | None = None) -> int:
        """With no values, it is a constant."""
        seen, key = self._keys.get(tensor, (None, None))
        if key is None or key not in self.tape.values or seen is not values:
            graph = self._graph
            real = (
                self._weights[graph.names[tensor]].read() if values is None else as_real(graph.tensors[tensor], values)
            )
            key = self.tape.add(real)
            self._keys[tensor] = values, key
        return key

    def node(self, node: LiteNode, layer: str, given: Values, values: Values) -> None:
        known = [tensor for tensor in node.reads if tensor in given or tensor in self._graph.names]
        reads = {tensor: self.key(tensor, given.get(tensor)) for tensor in known}
        shown = {tensor: self.tape.values[key] for tensor, key in reads.items() if key in self.tape.values}
        writes = tuple(self.key(tensor, values[tensor]) for tensor in node.writes)
        operation = _operation(self._graph, node, shown)
        self.tape.steps.append(Step(operation, layer, tuple(reads[tensor] for tensor in known), writes))

    def sealed(self, stretch: Stretch, given: Values, values: Values) -> None:
        made = [tensor for index in stretch.nodes for tensor in self._graph.nodes[index].writes]
        outside = [tensor for tensor in given if tensor in self._graph.carried and tensor not in made]
        reads = tuple(self.key(tensor, given[tensor]) for tensor in outside)
        later = {tensor for node in self._graph.nodes[stretch.nodes[-1] + 1 :] for tensor in node.reads}
        results = [stretch.result, *(tensor for tensor in made if tensor in later or tensor in self._graph.outputs)]
        writes = tuple(self.key(tensor, values[tensor]) for tensor in dict.fromkeys(results))
        operation = Operation(stretch.layer.kind, {}, text(self._graph.tensors[stretch.result].name))
        self.tape.steps.append(Step(operation, stretch.name, reads, writes, sealed=True))


def record(
    walk: LiteWalk, weights: Tensors, inputs: Mapping[str, int], values: Values, agreed: Collection[str]
) -> Tape:
    """`inputs` give the tensor that each of the caller's went to, and `values` hold them."""
    taping = _Taping(walk.graph, weights)
    taping.tape.inputs = {name: taping.key(tensor, values[tensor]) for name, tensor in inputs.items()}
    innermost = {index: stretch.name for stretch in reversed(walk.stretches) for index in stretch.nodes}
    outermost_agreed = {index: one for one in walk.stretches if one.name in agreed for index in one.nodes}
    given_to_agreed: Values = {}
    with suppress(CannotRun), model_errors():
        for index, node, given in walk.steps(values):
            if (stretch := outermost_agreed.get(index)) is None:
                if node.writes:
                    taping.node(node, innermost.get(index, ""), given, values)
                continue
            given_to_agreed |= given
            if index == stretch.nodes[-1]:
                taping.sealed(stretch, given_to_agreed, values)
                given_to_agreed = {}
    return taping.tape
