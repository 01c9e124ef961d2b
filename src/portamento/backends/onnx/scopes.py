"""Which nodes of an ONNX graph make up which layer, going by the names that exporters give nodes and values."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

from portamento.backends.onnx.draws import RANDOM
from portamento.backends.onnx.graph import CALLER
from portamento.model import Layer

Guard = tuple[tuple[str, bool], ...]
"""The conditions under which a node runs: for each If around it, the value that is tested and what it has to be."""

_SIMPLE = 3  # nodes; with more, the last need not give what the module returned
_TELLING = re.compile(r"Conv|Gemm|MatMul|Norm(?!al$|alLike)|Gather|LSTM|GRU|RNN|Attention")
_EXPORTED_VALUE = re.compile(r"(/[^/]+)+_output_\d+")
_FUSION = re.compile(r"(/\w*(Fusion|Transformer)\w*/*)+$")


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer."""

    name: str
    nodes: tuple[int, ...]
    layer: Layer
    scoped: bool = True
    """It is a module of the model, and not a node by itself."""


def inner_nodes(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            for inner in graph.node:
                yield inner
                yield from inner_nodes(inner)


def reads(node: Any) -> Iterator[str]:
    """Every name that a node uses, in its subgraphs too."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            for inner in graph.node:
                yield from reads(inner)
            yield from (output.name for output in graph.output)


def carrying(nodes: Sequence[Any], inputs: set[str]) -> tuple[list[int], set[str]]:
    """The nodes, and the values, that depend on noise or on the inputs' values, and not only on their shapes."""
    values, found = set(inputs), []
    for index, node in enumerate(nodes):
        if node.op_type in RANDOM or (node.op_type not in ("Shape", "Size") and not values.isdisjoint(reads(node))):
            values.update(filter(None, node.output))
            found.append(index)
    return found, values


def _paths(name: str) -> list[str]:
    def below(parent: str, child: str) -> str:
        # The older exporter writes the items of a Sequential as /net/net.0/
        shared = child.rpartition(".")[0]
        return parent.removesuffix(shared) + child if f".{parent}".endswith(f".{shared}") else f"{parent}.{child}"

    return list(accumulate(name.split("/")[1:-1], below)) if name.startswith("/") else []


def scopes_of(node: Any) -> list[str]:
    """The module paths that a node is inside, outermost first."""
    metadata = {entry.key: entry.value for entry in node.metadata_props}
    listed = metadata.get("pkg.torch.onnx.name_scopes", "")
    if re.fullmatch(r"\[('[^'\\]*'(, )?)*\]", listed):
        return [path for path in ast.literal_eval(listed)[:-1] if path]
    if CALLER in metadata:  # names inside a function are those of whichever call it was made from
        return _paths(metadata[CALLER])
    # A fused node is named after its first part, or after none. Its output keeps the name of what it holds.
    if node.output and _EXPORTED_VALUE.fullmatch(node.output[0]):
        return _paths(node.output[0])
    name = node.name.removeprefix("fused ")
    return _paths(_FUSION.sub("", name) if name.count("/") > 1 else name)


def _adopt(nodes: Sequence[Any], scopes: dict[int, list[str]]) -> None:
    """Where a tool rewrote a linear layer, its first nodes may have lost the scope that its last still has."""
    makers = {name: index for index in scopes for name in nodes[index].output}
    parents = {path for inside in scopes.values() for path in inside[:-1]}
    for index in reversed(scopes):
        sources = [makers[name] for name in nodes[index].input if name in makers]
        if len(sources) != 1 or scopes[sources[0]] or not scopes[index] or scopes[index][-1] in parents:
            continue
        if (nodes[sources[0]].op_type, nodes[index].op_type) in (("MatMul", "Add"), ("Reshape", "Gemm")):
            scopes[sources[0]] = scopes[index]


def _place_skip_norms(nodes: Sequence[Any], scopes: dict[int, list[str]]) -> None:
    """The parts of a fused residual sum and norm have no scope, and the block that they end would end too soon."""
    makers = {name: index for index in scopes for name in nodes[index].output}
    known = {path for inside in scopes.values() for path in inside}
    for index, inside in scopes.items():
        node = nodes[index]
        if inside or not node.name.startswith("SkipLayerNormalization"):
            continue
        if node.op_type == "Add" and all(name in makers for name in node.input):
            first, second = (scopes[makers[name]] for name in node.input)
            scopes[index] = [path for path in first[:-1] if path in second[:-1]]
        elif node.op_type == "LayerNormalization" and node.input[1].endswith(".weight"):
            own = node.input[1].removesuffix(".weight")
            if own not in known:  # an exporter keeps one of several equal weights
                scopes[index] = [*sorted((path for path in known if own.startswith(f"{path}.")), key=len), own]


def _within(guard: Guard, outer: Guard) -> bool:
    return guard[: len(outer)] == outer


def _calls(nodes: Sequence[Any], scopes: dict[int, list[str]], guards: Sequence[Guard]) -> dict[str, list[list[int]]]:
    """The nodes of each call of each module. Tools reorder nodes, so a call's own need not be next to each other."""
    calls: dict[str, list[list[int]]] = defaultdict(list)
    made: dict[str, set[str]] = {}
    previous = -1

    def continues(path: str, index: int) -> bool:
        members = calls[path][-1]
        first = members[0]
        if not _within(guards[index], guards[first]):
            return False
        starts_alike = nodes[index].op_type == nodes[first].op_type and scopes[index] == scopes[first]
        return members[-1] == previous or not starts_alike or not made[path].isdisjoint(nodes[index].input)

    for index, inside in scopes.items():
        for path in dict.fromkeys(inside):
            if not calls[path] or not continues(path, index):
                calls[path].append([])
                made[path] = set()
            calls[path][-1].append(index)
            made[path].update(nodes[index].output)
        previous = index
    return calls


def spans(nodes: Sequence[Any], live: Collection[int], guards: Sequence[Guard]) -> list[LayerCall]:
    """In the order that they finish. A node outside any innermost module is a layer by itself.

    Two branches of an If may each have a span of one name.
    """
    # This quantiser is named after the layer before it, and serves the layers after it.
    scopes = {index: scopes_of(nodes[index]) for index in live if nodes[index].op_type != "DynamicQuantizeLinear"}
    _adopt(nodes, scopes)
    _place_skip_norms(nodes, scopes)
    parents = {path for inside in scopes.values() for path in inside[:-1]}
    found = [
        LayerCall(next(filter(None, nodes[index].output)), (index,), Layer(nodes[index].op_type), scoped=False)
        for index, inside in scopes.items()
        if not inside or inside[-1] in parents
    ]
    by_depth = sorted(_calls(nodes, scopes, guards).items(), key=lambda entry: -len(entry[0]))
    for path, calls in by_depth:
        for count, members in enumerate(calls):
            guard = guards[members[0]]
            number = 1 + sum(_within(guard, guards[earlier[0]]) for earlier in calls[:count])
            operators = [nodes[index].op_type for index in members]
            operators = [operator for operator in operators if operator != "Cast"] or operators
            kind = next(filter(_TELLING.search, operators), operators[-1])
            leaf = path not in parents and len(operators) <= _SIMPLE
            name = path if number == 1 else f"{path}#{number}"
            found.append(LayerCall(name, tuple(members), Layer(kind if leaf else "block", leaf)))
    return sorted(found, key=lambda span: span.nodes[-1])


def renamed(found: Sequence[LayerCall], naming: Callable[[str], str | None]) -> list[LayerCall]:
    """Only the modules that `naming` knows."""
    return [replace(span, name=name) for span in found if span.scoped and (name := naming(span.name))]
