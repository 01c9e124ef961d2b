"""A graph that is being built, run a segment at a time, so that a run can start from the middle of an earlier one."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

import onnx
from onnx import helper, numpy_helper

from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.scopes import reads
from portamento.backends.onnx.sessions import open_session
from portamento.model import Arrays

_MOST_THREADS = 8  # each segment has a pool of its own


class Segments:
    def __init__(self, graph: Graph, starts: Sequence[int]) -> None:
        """`starts` are the nodes at which a new segment begins. The graph's constants move into the segments."""
        self._model, self._constants = graph.proto(), graph.constants
        nodes = list(self._model.graph.node)
        self.outputs = [output.name for output in self._model.graph.output]
        self._nodes = [nodes[start:stop] for start, stop in pairwise(sorted({0, *starts, len(nodes)}))]
        self._reads = [{name for node in segment for name in reads(node)} for segment in self._nodes]
        self._readers = Counter(name for names in self._reads for name in names)
        self._wanted_after = [set(self.outputs).union(*self._reads[after + 1 :]) for after in range(len(self._nodes))]
        self._sessions: dict[int, Any] = {}

    def steps(self, values: Arrays, start: int = 0) -> Iterator[Arrays]:
        """From the values that segment `start` is entered with, those that it and each later one leave."""
        for index in range(start, len(self._nodes)):
            takes = {name: array for name, array in values.items() if name in self._reads[index]}
            wanted = self._wanted_after[index]
            gives = [name for node in self._nodes[index] for name in node.output if name in wanted]
            if index not in self._sessions:
                self._sessions[index] = self._session(index, takes, gives)
            made = dict(zip(gives, self._sessions[index].run(None, takes), strict=True))
            values = {name: array for name, array in (values | made).items() if name in wanted}
            yield values

    def run(self, values: Arrays, start: int = 0) -> Arrays:
        for left in self.steps(values, start):
            values = left
        return values

    def _session(self, index: int, takes: Arrays, gives: list[str]) -> Any:
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim)
            for name, array in takes.items()
        ]
        graph = helper.make_graph(self._nodes[index], "segment", inputs, [onnx.ValueInfoProto(name=n) for n in gives])
        model = helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        for name in sorted(self._reads[index] & self._constants.keys()):
            model.graph.initializer.append(numpy_helper.from_array(self._constants[name], name))
            self._readers[name] -= 1
            if not self._readers[name]:
                del self._constants[name]
        threads = _MOST_THREADS if (os.cpu_count() or 1) > 2 * _MOST_THREADS else 0
        return open_session(model.SerializeToString(), threads=threads, one_of_many=True)
