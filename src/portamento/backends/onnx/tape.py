"""A run of a graph that writes down each of its nodes."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from portamento.backends.graph_recorder import GraphRecorder, RecordedNode, Seal, as_argument
from portamento.backends.onnx.attributes import attributes_of, input_names
from portamento.backends.onnx.plan import RunPlan
from portamento.backends.onnx.scopes import LayerCall, scopes_of
from portamento.backends.onnx.stretches import Walk
from portamento.model import Arrays, CannotRun, Overrides
from portamento.model.findings import Operation
from portamento.model.runner import model_errors
from portamento.model.tape import Tape
from portamento.tensors import Array


def _layers(plan: RunPlan, spans: Sequence[LayerCall]) -> list[str]:
    """The innermost around each node. One that doesn't depend on the inputs is in no span, and goes by its scope."""
    by_size = sorted(spans, key=lambda span: (-len(span.nodes), not span.scoped, len(span.name)))
    innermost = {index: span.name for span in by_size for index in span.nodes}
    calls = defaultdict(list)
    for span in spans:
        calls[span.name.partition("#")[0]].append(span)

    def by_scope(index: int) -> str:
        around = (span for path in reversed(scopes_of(plan.nodes[index])) for span in calls[path])
        return next((span.name for span in around if span.nodes[-1] > index), "")

    return [innermost.get(index) or by_scope(index) for index in range(len(plan.nodes))]


def _node(plan: RunPlan, index: int, layer: str) -> RecordedNode:
    node = plan.nodes[index]
    captured = (name for name in plan.reads[index] if name not in node.input)
    return RecordedNode((*filter(None, node.input), *captured), tuple(filter(None, node.output)), layer)


def _name(node: Any) -> str:
    return str(node.name or next(filter(None, node.output), node.op_type))


def _as_typed(attribute: Any) -> Any:
    if isinstance(attribute, list):
        return [_as_typed(item) for item in attribute]
    return as_argument(np.array(attribute, np.float32)) if isinstance(attribute, float) else attribute


class TapedWalk(Walk):
    def __init__(
        self,
        plan: RunPlan,
        spans: Sequence[LayerCall],
        constant: Callable[[str], Array],
        overrides: Overrides,
        tape: Tape,
        agreed: Collection[str],
    ) -> None:
        super().__init__(plan, spans, constant, None, overrides)
        ends = {span.nodes[-1] for span in spans if span.name == overrides.until}
        self._cuts |= {end + 1 for end in ends}
        seals = [
            Seal(span.name, Operation(span.layer.kind, {}, _name(plan.nodes[span.nodes[-1]])), span.nodes)
            for span in spans
            if (span.name in agreed or span.name in overrides.substitute) and ends.isdisjoint(span.nodes[:-1])
        ]
        nodes = [_node(plan, index, layer) for index, layer in enumerate(_layers(plan, spans))]
        self._recorder = GraphRecorder(tape, nodes, seals, plan.outputs, self._stored)
        self._recorder.seal_servants(set(range(len(nodes))).difference(*(span.nodes for span in plan.spans)))

    def record(self, inputs: Arrays, known_as: Mapping[str, str]) -> dict[str, Any]:
        self._recorder.start(inputs, known_as)
        return self.run(inputs)

    def _stored(self, name: str) -> Array | None:
        is_numeric = name in self._plan.constants and self._plan.constants[name].const_value is None
        return self._constant(name) if is_numeric else None

    def _compute(self, stretch: range, also: Collection[str]) -> dict[str, Any]:
        wanted = {name for index in stretch for name in self._recorder.wanted(index)}
        try:
            with model_errors():
                return super()._compute(stretch, wanted)
        except CannotRun:
            # The nodes before the one that fails belong on the tape.
            for index in stretch[:-1]:
                self._values |= super()._compute(range(index, index + 1), wanted)
                self._finish(index)
            raise

    def _finish(self, index: int) -> bool:
        reached = super()._finish(index)
        self._recorder.ran(index, self._values, partial(self._operation, index))
        return reached

    def _operation(self, index: int) -> Operation:
        node, opsets = self._plan.nodes[index], self._plan.opsets
        given = zip(input_names(node, opsets), node.input, strict=True)
        arguments = {key: self._recorder.shown(name) for key, name in given if name}
        attributes = attributes_of(node, opsets) | self._settings.get(index, {})
        return Operation(
            node.op_type, arguments | {key: _as_typed(one) for key, one in attributes.items()}, _name(node)
        )
