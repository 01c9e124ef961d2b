"""A graph's layers: the stretches of nodes that came from one call of one of the source model's."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

from portamento.backends.litert.graph import MOVES, WEIGHTED, Subgraph, listed, text
from portamento.formats.tflite.scopes import Level, Scope, dotted, scopes_in
from portamento.model import Layer

_ACTIVATION = re.compile(r"elu|tanh|sigmoid|softmax|softplus|silu|swish", re.IGNORECASE)
_KINDS = {"FULLY_CONNECTED": "Linear", "TRANSPOSE_CONV": "ConvTranspose", "LOGISTIC": "Sigmoid"}


@dataclass(frozen=True)
class Stretch:
    name: str
    layer: Layer
    nodes: tuple[int, ...]
    entrance: int | None
    """The tensor that is its input, unless that lacks a folded gain and so is not what the source's layer gets."""
    result: int
    folded: bool
    """The converter moved its gain and bias into the weights of the layers that read it."""


def _scopes(graph: Subgraph, live: list[int]) -> dict[int, Scope]:
    """A TensorFlow layer with one product at most is taken whole, but for its activation, as other frameworks have it.

    Any other has each of its operations as a layer.
    """
    scopes = {index: graph.nodes[index].scope for index in live}
    layers = {index: scope[:-1] for index, scope in scopes.items() if len(scope) > 1 and scope[-1].operation}
    outer = {layer[:depth] for layer in layers.values() for depth in range(len(layer))}
    products = Counter(layer for index, layer in layers.items() if graph.nodes[index].kind in WEIGHTED)
    for index, layer in layers.items():
        operation = scopes[index][-1].name
        if layer in outer or products[layer] > 1:
            continue
        apart = products[layer] and _ACTIVATION.search(operation)
        scopes[index] = (*layer[:-1], Level(f"{layer[-1].name}_{operation}")) if apart else layer
    return scopes


def _calls(scopes: Mapping[int, Scope], nodes: list[int], depth: int) -> Iterator[tuple[Scope, list[int]]]:
    """Inner ones first, as they finish."""
    for scope, group in groupby(nodes, lambda index: scopes[index][: depth + 1]):
        if len(scope) > depth:
            members = list(group)
            yield from _calls(scopes, members, depth + 1)
            yield scope, members


def _kind(scope: Scope, operators: list[str]) -> str:
    if scope[-1].kind:
        return scope[-1].kind
    main = [kind for kind in operators if kind in WEIGHTED] or operators
    return _KINDS.get(main[0], main[0].title().replace("_", "")) if len(main) == 1 else scope[-1].name


def _folded(graph: Subgraph) -> set[tuple[Scope, int]]:
    """Each value whose layer left its gain to the weights of the node that reads it, with that layer's scope."""
    found = set()
    for node in (node for node in graph.nodes if node.kind in WEIGHTED):
        reads = [graph.origins.get(index, index) for index in node.reads if index >= 0]
        named = {
            scope for index in reads if index in graph.data for scope in scopes_in(text(graph.tensors[index].name))
        }
        found |= {(scope, index) for scope in named - {node.scope} for index in reads}
    return found


def stretches_of(graph: Subgraph) -> list[Stretch]:
    live = [index for index, node in enumerate(graph.nodes) if not graph.carried.isdisjoint(node.writes)]
    scopes = _scopes(graph, live)
    parents = {scope[:depth] for scope in scopes.values() for depth in range(len(scope))}
    last_read: dict[int, float] = defaultdict(int)
    last_read |= {tensor: index for index in live for tensor in graph.nodes[index].reads}
    last_read |= dict.fromkeys(graph.outputs, math.inf)
    folded = _folded(graph)
    without_gains: set[int] = set()
    calls: Counter[str] = Counter()
    found = []
    for scope, members in _calls(scopes, live, 0):
        nodes = [graph.nodes[index] for index in members]
        operators = [node.kind for node in nodes if node.kind not in MOVES]
        made = [tensor for node in nodes for tensor in node.writes]
        results = [tensor for tensor in made if last_read[tensor] > members[-1] and graph.is_real(tensor)]
        if not operators or not results:
            continue
        leaf = scope not in parents
        # A recurrent layer gives its last state too, which is the smaller.
        largest = max(reversed(results), key=lambda tensor: math.prod(listed(graph.tensors[tensor].shape)))
        result = largest if leaf else results[-1]
        given = (tensor for node in nodes for tensor in node.reads if tensor in graph.carried and tensor not in made)
        path = dotted(scope)
        calls[path] += 1
        name = path if calls[path] == 1 else f"{path}#{calls[path]}"
        kind = _kind(scope, operators) if leaf else scope[-1].kind or "block"
        entrance = next(filter(graph.is_real, given), None)
        if entrance is not None and graph.origins.get(entrance, entrance) in without_gains:
            entrance = None
        is_folded = leaf and (scope, graph.origins.get(result, result)) in folded
        if is_folded:
            without_gains.add(graph.origins.get(result, result))
        found.append(Stretch(name, Layer(kind, leaf), tuple(members), entrance, result, is_folded))
    return found
