"""Which nodes of an ONNX graph make up which layer, going by the names that exporters give nodes."""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from portamento.model import Layer

_SIMPLE = 3  # nodes; with more, the last need not give what the module returned
_TELLING = re.compile(r"Conv|Gemm|MatMul|Norm|Gather|LSTM|GRU|RNN")


@dataclass(frozen=True)
class Span:
    """One call of a layer."""

    name: str
    nodes: tuple[int, ...]
    layer: Layer


def reads(node: Any) -> Iterator[str]:
    """Every name that a node uses, in its subgraphs too."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs):
            for inner in graph.node:
                yield from reads(inner)
            yield from (output.name for output in graph.output)


def _scopes(node: Any) -> list[str]:
    """The module paths that a node is inside, outermost first."""
    for entry in node.metadata_props:
        if entry.key == "pkg.torch.onnx.name_scopes" and re.fullmatch(r"\[('[^'\\]*'(, )?)*\]", entry.value):
            return [path for path in ast.literal_eval(entry.value)[:-1] if path]

    def below(parent: str, child: str) -> str:
        # The older exporter writes the items of a Sequential as /net/net.0/
        shared = child.rpartition(".")[0]
        return parent.removesuffix(shared) + child if f".{parent}".endswith(f".{shared}") else f"{parent}.{child}"

    return list(accumulate(node.name.split("/")[1:-1], below)) if node.name.startswith("/") else []


def carrying(nodes: Sequence[Any], inputs: set[str]) -> tuple[list[int], set[str]]:
    """The nodes, and the values, that depend on the inputs' values and not only on their shapes."""
    values, found = set(inputs), []
    for index, node in enumerate(nodes):
        if node.op_type not in ("Shape", "Size") and not values.isdisjoint(reads(node)):
            values.update(node.output)
            found.append(index)
    return found, values


def spans(nodes: Sequence[Any], live: Sequence[int]) -> list[Span]:
    """In the order that they finish. A node outside any innermost module is a layer by itself."""
    scopes = {index: _scopes(nodes[index]) for index in live}
    parents = {path for inside in scopes.values() for path in inside[:-1]}
    found: list[Span] = []
    running: dict[str, list[int]] = {}
    calls: Counter[str] = Counter()

    def finish(path: str) -> None:
        members = running.pop(path)
        calls[path] += 1
        operators = [nodes[index].op_type for index in members]
        kind = next(filter(_TELLING.search, operators), operators[-1])
        leaf = path not in parents and len(members) <= _SIMPLE
        name = path if calls[path] == 1 else f"{path}#{calls[path]}"
        found.append(Span(name, tuple(members), Layer(kind if leaf else "block", leaf)))

    for index in live:
        for path in reversed([path for path in running if path not in scopes[index]]):
            finish(path)
        for path in scopes[index]:
            running.setdefault(path, []).append(index)
        if not scopes[index] or scopes[index][-1] in parents:
            found.append(Span(nodes[index].output[0], (index,), Layer(nodes[index].op_type)))
    for path in reversed(list(running)):
        finish(path)
    return found
