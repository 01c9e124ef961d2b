"""The nodes whose values are too large or too small for float16, found by running the graph."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
import onnx_ir as ir

from portamento.backends.onnx.graph import OnnxGraph
from portamento.backends.onnx.halving.flow import key_of
from portamento.backends.onnx.halving.layers import LARGEST, float_inputs
from portamento.tensors.dtypes import FLOAT32

_HEADROOM = 8  # times, for inputs that are louder or longer than those measured
_LEAST_PEAK = 1e-3  # float16 has few digits below 6e-5


def out_of_range(graph: OnnxGraph, keys: Collection[str], run: Callable[[OnnxGraph], list[list[Any]]]) -> set[str]:
    """Of the nodes with these keys. `run` gives a graph's outputs on each feed."""
    graph = graph.copy()
    main, kept = graph.model.graph, len(graph.model.graph.outputs)
    nodes = [node for node in main if key_of(node) in keys]
    flat, zero = graph.literal(np.array([-1], np.int64)), graph.literal(np.zeros(1, FLOAT32))
    watched = {node: [*float_inputs(node).values(), *node.outputs] for node in nodes}
    places: dict[ir.Value, int] = {}
    for node, values in watched.items():
        for value in values:
            if value in places or value.is_initializer():
                continue
            sizes = graph.insert(node, "Reshape", [graph.insert(node, "Abs", [value]), flat])
            never_empty = graph.insert(node, "Concat", [sizes, zero], axis=0)
            places[value] = len(places)
            main.outputs.append(graph.insert(node, "ReduceMax", [never_empty]))
    main.sort()
    peaks = np.max([outputs[kept:] for outputs in run(graph)], axis=0).ravel()
    fits = (peaks >= _LEAST_PEAK) & (peaks <= LARGEST / _HEADROOM)
    return {
        key_of(node)
        for node, values in watched.items()
        if not all(fits[places[value]] for value in values if value in places)
    }
