"""Run a graph with some of its weights rounded. A run starts as late as it can, from the values of the exact run."""

import copy
import math
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise
from typing import Any

import onnx
from onnx import helper, numpy_helper

from portamento.backends.onnx.draws import RANDOM, drawn, fix_noise
from portamento.backends.onnx.graph import OnnxGraph
from portamento.backends.onnx.int8.lengths import ROUNDINGS
from portamento.backends.onnx.int8.schemes import Rewriter
from portamento.backends.onnx.scopes import inner_nodes, reads
from portamento.backends.onnx.sessions import embedded, open_session
from portamento.backends.onnx.storing import nodes_of
from portamento.model import Arrays
from portamento.model.randomness import Draws
from portamento.model.runner import model_errors
from portamento.tasks.signal import error_ratio
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32

_SEGMENTS = 32
_KEPT_BYTES = 2**29  # of the exact runs' values
_MOST_THREADS = 8  # each segment has a pool of its own


@dataclass
class PartialRun:
    """How far a run has come."""

    values: dict[str, Any]
    draws: Draws = field(default_factory=Draws)
    drift: float = 0.0
    """The relative error of the values that lengths are rounded from."""
    other_lengths: bool = False
    """They round to other lengths than in the exact run."""

    def copy(self) -> "PartialRun":
        return PartialRun(dict(self.values), copy.deepcopy(self.draws))


def _described(name: str, value: Any) -> Any:
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else FLOAT32)
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)


class Trials:
    def __init__(
        self, graph: OnnxGraph, rewriter: Rewriter, roundings: Collection[str], feeds: Sequence[Arrays]
    ) -> None:
        """`roundings` are the outputs of the nodes that round a value to a length."""
        graph = graph.copy()
        fix_noise(graph.model)
        nodes = nodes_of(graph)
        self._graph = graph
        self._rewriter = rewriter
        self._feeds = feeds
        weights = {weight.name for weight in rewriter.weights}
        layers = [index for index, node in enumerate(nodes) if not weights.isdisjoint(reads(node))]
        own = [index for index, node in enumerate(nodes) if node.op_type in RANDOM or node.output[0] in roundings]
        cuts = {0, len(nodes), *layers[:: math.ceil(len(layers) / _SEGMENTS)], *own, *(index + 1 for index in own)}
        self._segments = [nodes[start:stop] for start, stop in pairwise(sorted(cuts))]
        self._roundings = roundings
        self._reads = [{name for node in segment for name in reads(node)} for segment in self._segments]
        self._outputs = [str(value.name) for value in graph.model.graph.outputs]
        self._wanted_after = [set(self._outputs).union(*self._reads[after:]) for after in range(1, len(cuts))]
        self._heard = {product.node.input[0] for weight in rewriter.weights for product in weight.products}
        self._sessions: dict[tuple[int, bool], tuple[Any, Any]] = {}
        """For each segment, the exact one and the latest other, with what each was made for."""
        self._entries: dict[int, dict[int, PartialRun]] = {}
        self._exact_lengths: dict[tuple[int, str], Array] = {}

    def listen(self, feed: int, hear: Callable[[str, Array], None]) -> PartialRun:
        """The exact run. `hear` gets the input of each product."""
        run = PartialRun(dict(self._feeds[feed]))
        for made in chain([self._feeds[feed]], self._steps(run, 0, {}, feed, pinned=False)):
            for name in self._heard & made.keys():
                hear(name, made[name])
        return run

    def outputs_of(self, run: PartialRun) -> list[Array]:
        return [run.values[name] for name in self._outputs]

    def keep_exact_runs(self, feeds: Sequence[int]) -> None:
        most_bytes = _KEPT_BYTES // (len(self._segments) * len(feeds))
        for feed in feeds:
            run = PartialRun(dict(self._feeds[feed]))
            self._entries[feed] = {
                segment: run.copy()
                for segment, _ in enumerate(self._steps(run, 0, {}, feed, pinned=False), 1)
                if sum(getattr(value, "nbytes", 0) for value in run.values.values()) <= most_bytes
            }

    def run(self, schemes: Mapping[str, str], feed: int, pinned: bool) -> PartialRun:
        """`schemes` has the weights that are rounded. A `pinned` run is given the exact run's lengths."""
        changed = (index for index, names in enumerate(self._reads) if not names.isdisjoint(schemes))
        first_changed = next(changed, len(self._segments))
        entries = self._entries.get(feed, {}) | {0: PartialRun(self._feeds[feed])}
        start = max(segment for segment in entries if segment <= first_changed)
        run = entries[start].copy()
        for _ in self._steps(run, start, schemes, feed, pinned):
            pass
        return run

    def _steps(
        self, run: PartialRun, start: int, schemes: Mapping[str, str], feed: int, pinned: bool
    ) -> Iterator[Arrays]:
        """Takes `run` through each segment, and gives what that made."""
        for index in range(start, len(self._segments)):
            first = self._segments[index][0]
            if first.op_type in RANDOM:
                given = [run.values[name] if name in run.values else self._constant(name) for name in first.input]
                made = dict(zip(first.output, drawn(first, given, run.draws, evaluate=False), strict=True))
            elif first.output[0] in self._roundings:
                made = {first.output[0]: self._rounded(first, run, feed, pinned)}
            else:
                made = self._computed(index, run.values, schemes)
            run.values = {name: one for name, one in (run.values | made).items() if name in self._wanted_after[index]}
            yield made

    def _constant(self, name: str) -> Array:
        return self._graph.tensors[name].read()

    def _rounded(self, node: Any, run: PartialRun, feed: int, pinned: bool) -> Array:
        found, rounding = run.values[node.input[0]], ROUNDINGS[node.op_type]
        exact = self._exact_lengths.setdefault((feed, node.output[0]), found)
        if found.shape == exact.shape:
            run.drift = math.hypot(run.drift, error_ratio(exact, found))
            run.other_lengths |= bool((rounding(found) != rounding(exact)).any())
            found = exact if pinned else found
        return rounding(found, out=found.copy())

    def _computed(self, index: int, values: Arrays, schemes: Mapping[str, str]) -> Arrays:
        nodes, wanted = self._segments[index], self._wanted_after[index] | self._heard
        gives = [name for node in nodes for name in node.output if name in wanted]
        if not gives:
            return {}
        takes = {name: value for name, value in values.items() if name in self._reads[index]}
        inputs = [_described(name, value) for name, value in takes.items()]
        own = {name: scheme for name, scheme in schemes.items() if name in self._reads[index]}
        made_for, session = self._sessions.get((index, bool(own)), (None, None))
        with model_errors():
            if made_for != (own, inputs):
                session = self._session(nodes, own, inputs, gives)
                # What is drawn inside a branch or a loop is the same only in a new session.
                if not any(inner.op_type in RANDOM for node in nodes for inner in inner_nodes(node)):
                    self._sessions[index, bool(own)] = (own, inputs), session
            return dict(zip(gives, session.run(None, takes), strict=True))

    def _session(self, nodes: Sequence[Any], schemes: Mapping[str, str], inputs: list[Any], gives: list[str]) -> Any:
        nodes, added = self._rewriter.rewritten(nodes, schemes)
        whole = self._graph.model
        body = helper.make_graph(nodes, "segment", inputs, [onnx.ValueInfoProto(name=name) for name in gives])
        opsets = [helper.make_opsetid(domain, version) for domain, version in whole.opset_imports.items()]
        model = helper.make_model(body, opset_imports=opsets, ir_version=whole.ir_version)
        read = {name for node in nodes for name in reads(node)} - schemes.keys()
        model.graph.initializer.extend(embedded(self._graph, name) for name in read if name in whole.graph.initializers)
        model.graph.initializer.extend(numpy_helper.from_array(one.read(), name) for name, one in added.items())
        threads = _MOST_THREADS if (os.cpu_count() or 1) > 2 * _MOST_THREADS else 0
        return open_session(model.SerializeToString(), threads=threads, one_of_many=True)
