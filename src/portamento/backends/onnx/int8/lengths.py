"""Where a graph rounds a value that then sets a length, as a voice does with its durations."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from portamento.backends.onnx.scopes import reads

ROUNDINGS = {"Ceil": np.ceil, "Floor": np.floor, "Round": np.rint}

_LENGTH_INPUTS = {
    "Range": slice(0, 2),
    "ConstantOfShape": slice(0, 1),
    "Loop": slice(0, 1),
    **dict.fromkeys(("Expand", "Reshape", "Tile", "Pad", "Split", "SplitToSequence"), slice(1, 2)),
    "Slice": slice(1, 3),
}


def sources_of(nodes: Sequence[Any], names: Collection[str]) -> set[str]:
    """Everything whose values, and not only whose shape, these depend on."""
    found = set(names)
    for node in reversed(nodes):
        if node.op_type not in ("Shape", "Size") and not found.isdisjoint(node.output):
            found.update(reads(node))
    return found


def length_roundings(nodes: Sequence[Any], weights: Collection[str]) -> set[str]:
    """The outputs of those that depend on one of these weights."""
    lengths = [name for node in nodes for name in node.input[_LENGTH_INPUTS.get(node.op_type, slice(0))]]
    setting = sources_of(nodes, list(filter(None, lengths)))
    rounded = [node.output[0] for node in nodes if node.op_type in ROUNDINGS and node.output[0] in setting]
    return {name for name in rounded if not sources_of(nodes, [name]).isdisjoint(weights)}
