"""A node's options in words, and the ones that an experiment may change."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from portamento.backends.litert.graph import LiteNode, Subgraph, listed, names_of, with_options
from portamento.backends.litert.layers import Stretch

_WORDS = {
    "padding": names_of(schema.Padding),
    "mode": names_of(schema.MirrorPadMode),
    "fusedActivationFunction": names_of(schema.ActivationFunctionType),
}
_OF_STORAGE = re.compile(r"quant|potScale|weightsFormat|keepNumDims|DataType", re.IGNORECASE)
"""They say nothing of what is computed."""


def _in_snake_case(key: str) -> str:
    return re.sub(r"[A-Z]", lambda capital: f"_{capital[0].lower()}", key)


def as_written(value: Any) -> Any:
    """A float32 as its author would have typed it."""
    return float(str(np.float32(value))) if isinstance(value, (float, np.floating)) else value


def options_of(node: LiteNode) -> dict[str, Any]:
    found = {}
    for key, value in vars(node.options).items() if node.options else ():
        if key in _WORDS:
            value = _WORDS[key].get(value, str(value)).lower()
        if isinstance(value, bytes):
            value = value.decode(errors="replace")
        if value is not None and not _OF_STORAGE.search(key) and not (key in _WORDS and value == "none"):
            found[_in_snake_case(key)] = value.tolist() if isinstance(value, np.ndarray) else as_written(value)
    return found


def changed(node: LiteNode, settings: Mapping[str, Any]) -> LiteNode:
    changes = {}
    for key in vars(node.operator.builtinOptions) if node.operator.builtinOptions else ():
        if (value := settings.get(_in_snake_case(key))) is not None:
            numbers = {word.lower(): number for number, word in _WORDS.get(key, {}).items()}
            changes[key] = numbers.get(value, value)
    return with_options(node, **changes) if changes else node


def epsilon_of(graph: Subgraph, stretch: Stretch) -> tuple[int, int] | None:
    """The node that adds a number before a root is taken, and the tensor in which it reads that."""
    rooted = {graph.nodes[index].reads[0] for index in stretch.nodes if graph.nodes[index].kind in ("RSQRT", "SQRT")}
    for index in stretch.nodes:
        node = graph.nodes[index]
        if node.kind == "ADD" and node.writes[0] in rooted:
            for tensor in node.reads:
                if (
                    graph.origins.get(tensor, tensor) in graph.names
                    and math.prod(listed(graph.tensors[tensor].shape)) == 1
                ):
                    return index, tensor
    return None
