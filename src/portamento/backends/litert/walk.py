"""Run a graph one node at a time, each in an interpreter of its own, so that any value can be heard or changed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

import numpy as np

from portamento.backends.litert import settings
from portamento.backends.litert.building import interpreter_of, invoke
from portamento.backends.litert.graph import DRAWS, MOVES, LiteNode, LiteProgram, Subgraph, as_real, as_stored, type_of
from portamento.backends.litert.layers import Stretch
from portamento.model import CannotRun, Overrides, Tap
from portamento.model.randomness import Distribution, Draws, nudged, one_ulp_away
from portamento.tensors import Array

Values = dict[int, Array]
"""By the tensor's index."""

_KEPT_BYTES = 2**26  # of interpreters, between runs; the rest are made again each time
_BYTES_OF_AN_INTERPRETER = 2**14


def replacing(graph: Subgraph, weights: Mapping[str, Array]) -> Values:
    found = {index: weights[name] for index, name in graph.names.items() if name in weights}
    for index in found:
        if "int" in type_of(graph.tensors[index]) and found[index].dtype.kind == "f":
            raise CannotRun(f"{graph.names[index]} can't be changed in a quantised graph")
    return {index: as_stored(graph.tensors[index], values) for index, values in found.items()}


def called_graphs(program: LiteProgram, weights: Mapping[str, Array]) -> list[Subgraph]:
    return [replace(graph, data={**graph.data, **replacing(graph, weights)}) for graph in program.graphs[1:]]


class Kernels:
    """The interpreters of a graph's nodes."""

    def __init__(self, program: LiteProgram, graph: Subgraph, threads: int) -> None:
        self.program, self.graph, self._threads = program, graph, threads
        self._kept: dict[int, Any] = {}
        self._kept_bytes = 0
        self._inner_names = {name for inner in program.graphs[1:] for name in inner.names.values()}

    def run(
        self, index: int, node: LiteNode, given: Values, constants: Values, weights: Mapping[str, Array]
    ) -> list[Array]:
        """`constants` stand in place of the file's, and so do `weights` in the graphs that it calls."""
        graph = self.graph
        as_filed = node is graph.nodes[index] and not constants and self._inner_names.isdisjoint(weights)
        shapes = {tensor: values.shape for tensor, values in given.items()}
        kept_shapes, interpreter = self._kept.get(index, (None, None))
        if not as_filed or kept_shapes != shapes:
            alone = replace(graph, nodes=[node], inputs=list(given), outputs=list(node.writes))
            alone = replace(alone, data={**graph.data, **constants}) if constants else alone
            others = called_graphs(self.program, weights) if weights else self.program.graphs[1:]
            interpreter = interpreter_of(alone, others, shapes, self._threads)
        results = invoke(interpreter, list(given.values()))
        if as_filed and kept_shapes != shapes:
            stored = [graph.data[tensor] for tensor in node.reads if tensor in graph.data]
            self._keep(index, shapes, interpreter, sum(one.nbytes for one in (*stored, *given.values(), *results)))
        return results

    def _keep(self, index: int, shapes: Any, interpreter: Any, nbytes: int) -> None:
        """Only for a node's first shapes, which are those that experiments are made on."""
        nbytes = 2 * nbytes + _BYTES_OF_AN_INTERPRETER  # weights are packed anew
        if index not in self._kept and self._kept_bytes + nbytes <= _KEPT_BYTES:
            self._kept[index] = shapes, interpreter
            self._kept_bytes += nbytes


class LiteWalk:
    """One run."""

    def __init__(self, kernels: Kernels, stretches: list[Stretch], tap: Tap | None, overrides: Overrides) -> None:
        self.graph, self.stretches = kernels.graph, stretches
        self._kernels, self._tap, self._overrides = kernels, tap, overrides
        self._starting: dict[int, list[Stretch]] = defaultdict(list)
        self._ending: dict[int, list[Stretch]] = defaultdict(list)
        self._weights = replacing(self.graph, overrides.weights)
        self._fed: dict[int, Values] = defaultdict(dict)
        self._constants: dict[int, Values] = defaultdict(dict)
        self._nodes = list(self.graph.nodes)
        self._draws = Draws()
        self._jitter = None if overrides.jitter is None else np.random.default_rng(overrides.jitter)
        for stretch in stretches:
            self._starting[stretch.nodes[0]].append(stretch)
            self._ending[stretch.nodes[-1]].append(stretch)
            self._alter(stretch)

    def _alter(self, stretch: Stretch) -> None:
        graph, fed = self.graph, self._overrides.feed.get(stretch.name)
        if fed is not None and stretch.entrance is not None:
            for index in stretch.nodes:
                self._fed[index][stretch.entrance] = as_stored(graph.tensors[stretch.entrance], fed)
        if changes := self._overrides.settings.get(stretch.name):
            for index in stretch.nodes:
                self._nodes[index] = settings.changed(self._nodes[index], changes)
            # Norms share one constant, so it is changed for this node alone.
            if "eps" in changes and (epsilon := settings.epsilon_of(graph, stretch)):
                index, tensor = epsilon
                self._constants[index][tensor] = as_stored(graph.tensors[tensor], np.array(changes["eps"]))

    def steps(self, values: Values) -> Iterator[tuple[int, LiteNode, Values]]:
        """After each node: its index, and what it was given. `values` holds whatever is still to be read."""
        graph = self.graph
        last_use = {tensor: index for index, node in enumerate(graph.nodes) for tensor in (*node.writes, *node.reads)}
        for index, node in enumerate(self._nodes):
            for stretch in self._starting[index]:
                if self._tap and stretch.name in self._overrides.watch and stretch.entrance is not None:
                    entered = self._fed[index].get(stretch.entrance, values[stretch.entrance])
                    self._tap(f"{stretch.name}<", as_real(graph.tensors[stretch.entrance], entered))
            given = {tensor: self._fed[index].get(tensor, values[tensor]) for tensor in node.reads if tensor in values}
            values.update(zip(node.writes, self._results(index, node, given), strict=True))
            reached = any(self._finish(stretch, values) for stretch in self._ending[index])
            yield index, node, given
            if reached:
                values.clear()
                return
            for tensor in {*node.reads, *node.writes}.difference(graph.outputs):
                if last_use[tensor] == index:
                    values.pop(tensor, None)

    def _results(self, index: int, node: LiteNode, given: Values) -> list[Array]:
        constants = {tensor: self._weights[tensor] for tensor in node.reads if tensor in self._weights}
        constants |= self._constants[index]
        given = {tensor: values for tensor, values in given.items() if tensor not in constants}
        results = self._kernels.run(index, node, given, constants, self._overrides.weights)
        if node.kind in DRAWS:
            return [self._draws.draw(cast(Distribution, DRAWS[node.kind]), results[0].shape)]
        if self._jitter is None or node.kind in MOVES:
            return results
        # Whole numbers are masks and counts, which come out the same in any order of arithmetic.
        return [
            np.where(one == np.rint(one), one, one_ulp_away(one, self._jitter)) if one.dtype.kind == "f" else one
            for one in results
        ]

    def _finish(self, stretch: Stretch, values: Values) -> bool:
        """Whether the run may stop here."""
        name, overrides, tensor = stretch.name, self._overrides, self.graph.tensors[stretch.result]
        result = as_real(tensor, values[stretch.result])
        if name in overrides.substitute and stretch.folded:
            raise CannotRun(f"{name} has its gain in later weights, so another model's values can't stand in for it")
        if name in overrides.substitute or name in overrides.nudge:
            substitute: Callable[[Array], Array] = overrides.substitute.get(name, np.asarray)
            result = np.asarray(substitute(result), result.dtype)
            result = nudged(result, overrides.nudge[name]) if name in overrides.nudge else result
            values[stretch.result] = as_stored(tensor, result)
        if self._tap and (overrides.only is None or name in overrides.only):
            self._tap(name, result)
        return name == overrides.until
