"""A graph as one list of nodes, any stretch of which can be run by itself.

A stretch's session is handed its weights on each run. So it takes little memory, and serves whatever their values.
"""

import copy
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import onnx
import onnx_ir as ir
from onnx import helper

from portamento.backends.onnx.attributes import set_attributes
from portamento.backends.onnx.draws import RANDOM
from portamento.backends.onnx.graph import OnnxGraph
from portamento.backends.onnx.scopes import Guard, carrying, inner_nodes, reads, renamed, spans
from portamento.backends.onnx.sessions import embedded, is_small, open_session, passes_as_array
from portamento.backends.onnx.unfuse import unfused
from portamento.tensors.dtypes import FLOAT32, is_float

STRETCH = 48  # nodes
_HEAVY = re.compile(r"Conv|Gemm|MatMul|LSTM|GRU|RNN|Attention|Einsum|Loop|Scan")
_FEW_THREADS = 4  # each session has a pool of its own, and short stretches are many


class RunPlan:
    def __init__(self, graph: OnnxGraph, device: str | None = None, threads: int = 0) -> None:
        self._graph, self._device, self._threads = unfused(graph), device, threads
        main = self._graph.model.graph
        self.constants = main.initializers
        self.opsets = self._graph.model.opset_imports
        self.outputs = [str(value.name) for value in main.outputs]
        self.nodes: list[Any] = []
        self.guards: list[Guard] = []
        self.choices: set[int] = set()
        """Ifs whose branches are in the list. Each takes its condition, then the results of both branches."""
        for node in main:
            self._add(ir.to_proto(node), ())
        self.reads = [tuple(dict.fromkeys(reads(node))) for node in self.nodes]
        self.random = {index for index, node in enumerate(self.nodes) if self._is_random(node)}
        self.noisy_loops = [node.name or node.op_type for node in self.nodes if self._has_random_inside(node)]
        self.live, self.carried = carrying(self.nodes, {str(value.name) for value in main.inputs})
        self.spans = spans(self.nodes, self.live, self.guards)
        if graph.naming:
            self.spans = renamed(self.spans, graph.naming)
        self.makers = {name: index for index, node in enumerate(self.nodes) for name in node.output if name}
        self.last_use = {name: index for index, names in enumerate(self.reads) for name in names}
        self.last_use |= dict.fromkeys(self.outputs, len(self.nodes))
        self.cuts = {*range(0, len(self.nodes), STRETCH), len(self.nodes)}
        self.cuts |= {index + after for index in self.random | self.choices for after in (0, 1)}
        self.cuts |= {index for index in range(1, len(self.nodes)) if self.guards[index] != self.guards[index - 1]}
        self._sessions: dict[Any, Any] = {}

    def _is_random(self, node: Any) -> bool:
        if node.op_type != "Dropout" or len(node.input) < 3 or not node.input[2]:
            return node.op_type in RANDOM
        training = self._graph.tensors.get(node.input[2])
        return training is None or bool(training.read().any())

    def _has_random_inside(self, node: Any) -> bool:
        return any(map(self._is_random, inner_nodes(node)))

    def _add(self, node: Any, guard: Guard) -> None:
        has_layers = any(_HEAVY.search(inner.op_type) for inner in inner_nodes(node))
        if node.op_type == "If" and (has_layers or self._has_random_inside(node)):
            branches = {attribute.name: attribute.g for attribute in node.attribute}
            for name, taken in (("then_branch", True), ("else_branch", False)):
                for inner in branches[name].node:
                    self._add(copy.deepcopy(inner), (*guard, (node.input[0], taken)))
                node.input.extend(value.name for value in branches[name].output)
            node.ClearField("attribute")
            self.choices.add(len(self.nodes))
        self.nodes.append(node)
        self.guards.append(guard)

    def is_fed(self, name: str) -> bool:
        """Whether a constant is an input of the sessions that read it."""
        if not passes_as_array(self.constants[name]):
            return False
        tensor = self._graph.tensors[name]
        return bool(tensor.size) if is_float(tensor.dtype) else not is_small(self._graph, name)

    def sources(self, index: int) -> Iterator[str]:
        """The constants that a node reads, as they are or after they have been rearranged."""
        pending, seen = list(self.reads[index])[::-1], set()
        while pending:
            name = pending.pop()
            if name in seen or name in self.carried:
                continue
            seen.add(name)
            if name in self.constants:
                yield name
            elif name in self.makers and self.nodes[self.makers[name]].op_type not in ("Shape", "Size"):
                pending += self.reads[self.makers[name]][::-1]

    def session(
        self,
        stretch: range,
        takes: Mapping[str, Any],
        gives: tuple[str, ...],
        settings: Mapping[int, Mapping[str, Any]],
    ) -> Any:
        """`settings` are new values for attributes, by the index of their node."""
        edited = any(index in stretch for index in settings)
        key = (stretch, gives, tuple(_signature(value) for value in takes.values()))
        if not edited and key in self._sessions:
            return self._sessions[key]
        used = dict.fromkeys(name for index in stretch for name in self.reads[index])
        graph = helper.make_graph(
            [self.nodes[index] for index in stretch],
            "stretch",
            [_described(name, value, name in self.constants) for name, value in takes.items()],
            [onnx.ValueInfoProto(name=name) for name in gives],
            [embedded(self._graph, name) for name in used if name in self.constants and name not in takes],
        )
        for index, node in zip(stretch, graph.node, strict=True):
            node.name = f"{index} {node.name}"  # onnxruntime refuses two of one name
            if index in settings:
                set_attributes(node, settings[index], self.opsets)
        whole = self._graph.model
        opsets = [helper.make_opsetid(domain, version) for domain, version in self.opsets.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=whole.ir_version)
        threads = self._threads_for(stretch)
        session = open_session(model.SerializeToString(), self._device, False, threads, one_of_many=True)
        if not edited:
            self._sessions[key] = session
        return session

    def _threads_for(self, stretch: range) -> int:
        if not any(_HEAVY.search(self.nodes[index].op_type) for index in stretch):
            return 1
        if len(stretch) < STRETCH // 4:
            return min(self._threads or os.cpu_count() or 1, _FEW_THREADS)
        return self._threads


def plan_of(graph: OnnxGraph, device: str | None = None, threads: int = 0) -> RunPlan:
    if (device, threads) not in graph.plans:
        graph.plans[device, threads] = RunPlan(graph, device, threads)
    plan: RunPlan = graph.plans[device, threads]
    return plan


def _signature(value: Any) -> tuple[Any, int | None]:
    """A value's element type, and its rank unless it is a sequence."""
    if isinstance(value, list):
        return value[0].dtype if value else FLOAT32, None
    return value.dtype, value.ndim


def _described(name: str, value: Any, fixed: bool) -> Any:
    dtype, rank = _signature(value)
    if rank is None:
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
    shape = value.shape if fixed else [None] * rank
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
