"""One run of a graph, a stretch at a time, so that its layers can be heard and changed in between."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from portamento.backends.onnx.attributes import shared_out
from portamento.backends.onnx.draws import drawn
from portamento.backends.onnx.plan import RunPlan
from portamento.backends.onnx.scopes import LayerCall
from portamento.errors import PortamentoError
from portamento.model import Arrays, Overrides, Tap
from portamento.model.randomness import Draws, nudged, one_ulp_away
from portamento.model.runner import model_errors
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32, FLOAT64, is_float

# These give the same bits in any implementation.
_EXACT = {"Cast", "Concat", "Expand", "Flatten", "Gather", "Identity", "Pad", "Reshape", "Slice", "Split", "Squeeze"}
_EXACT |= {"Tile", "Transpose", "Unsqueeze", "Where"}
# onnxruntime's sigmoid is only exact to an ulp of 1, and it adds up in float32 where torch does in float64.
_APPROXIMATE = {"Sigmoid", "Tanh", "CumSum", "ReduceSum", "ReduceMean", "ReduceL2"}


def _is_float_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype)


class Walk:
    def __init__(
        self,
        plan: RunPlan,
        spans: Sequence[LayerCall],
        constant: Callable[[str], Array],
        tap: Tap | None,
        overrides: Overrides,
    ) -> None:
        self._plan, self._constant, self._tap, self._overrides = plan, constant, tap, overrides
        self._values: dict[str, Any] = {}
        self._draws = Draws()
        self._jitter = None if overrides.jitter is None else np.random.default_rng(overrides.jitter)
        self._jittered: set[str] = set()
        self._entering: dict[int, list[LayerCall]] = defaultdict(list)
        self._ending: dict[int, list[LayerCall]] = defaultdict(list)
        self._settings: dict[int, Any] = {}
        self._cuts = set(plan.cuts)
        self._careful = {
            index for index, node in enumerate(plan.nodes) if overrides.careful and node.op_type in _APPROXIMATE
        }
        self._cuts |= {index + after for index in self._careful for after in (0, 1)}
        for span in spans:
            self._ending[span.nodes[-1]].append(span)
            if span.name in overrides.feed or span.name in overrides.watch:
                self._entering[span.nodes[0]].append(span)
                self._cuts.add(span.nodes[0])
            if span.name in overrides.nudge or span.name in overrides.substitute or self._jitters(span):
                self._cuts.add(span.nodes[-1] + 1)
            if span.name == overrides.until and (overrides.substitute or overrides.settings):
                self._cuts.add(span.nodes[-1] + 1)  # later nodes may not take the shapes that come of these
            if span.name in overrides.settings:
                nodes = [plan.nodes[index] for index in span.nodes]
                shares = shared_out(nodes, overrides.settings[span.name], plan.opsets)
                for index, share in zip(span.nodes, shares, strict=True):
                    if share:
                        self._settings[index] = self._settings.get(index, {}) | share

    def run(self, inputs: Arrays, also: Collection[str] = ()) -> dict[str, Any]:
        """The graph's outputs and the values named in `also`. Nothing, if the run stopped early."""
        plan = self._plan
        if plan.noisy_loops:
            raise PortamentoError(
                f"{plan.noisy_loops[0]} draws noise inside a loop, where it can't be given the other model's",
                "Export the loop's body as a graph of its own, or make the noise an input.",
            )
        self._values = dict(inputs)
        for start, stop in pairwise(sorted(self._cuts)):
            if all(bool(self._value(name)) == taken for name, taken in plan.guards[start]):
                for span in self._entering[start]:
                    self._enter(span)
                with model_errors():
                    self._values |= self._compute(range(start, stop), also)
                for index in range(start, stop):
                    if self._finish(index):
                        return {}
            self._values = {
                name: value
                for name, value in self._values.items()
                if plan.last_use.get(name, -1) >= stop or name in also
            }
        return {name: self._values[name] for name in (*plan.outputs, *also) if name in self._values}

    def _finish(self, index: int) -> bool:
        """Leave the layers that end with a node. Says whether the run has gone far enough."""
        for span in self._ending[index]:
            self._leave(span)
            if span.name == self._overrides.until:
                return True
        return False

    def _value(self, name: str) -> Any:
        return self._constant(name) if name in self._plan.constants else self._values[name]

    def _compute(self, stretch: range, also: Collection[str]) -> dict[str, Any]:
        plan, first = self._plan, self._plan.nodes[stretch.start]
        if stretch.start in plan.choices:
            condition, *results = first.input
            count = len(first.output)
            taken = results[:count] if self._value(condition) else results[count:]
            return dict(zip(first.output, map(self._value, taken), strict=True))
        if stretch.start in plan.random:
            given = [self._value(name) if name else None for name in first.input]
            return dict(zip(first.output, drawn(first, given, self._draws, self._overrides.evaluate), strict=False))
        gives = tuple(
            name
            for index in stretch
            for name in plan.nodes[index].output
            if name and (self._ending[index] or plan.last_use.get(name, -1) >= stretch.stop or name in also)
        )
        if not gives:
            return {}
        takes = {
            name: self._value(name)
            for name in dict.fromkeys(name for index in stretch for name in plan.reads[index])
            if name in self._values or (name in plan.constants and plan.is_fed(name))
        }
        widened = stretch.start in self._careful and first.input[0] in takes and takes[first.input[0]].dtype == FLOAT32
        if widened:
            takes[first.input[0]] = takes[first.input[0]].astype(FLOAT64)
        results = plan.session(stretch, takes, gives, self._settings).run(None, takes)
        return dict(zip(gives, [values.astype(FLOAT32) for values in results] if widened else results, strict=True))

    def _enter(self, span: LayerCall) -> None:
        names = (name for name in self._plan.reads[span.nodes[0]] if name in self._plan.carried)
        name = next((name for name in names if _is_float_array(self._values.get(name))), None)
        if name is None:
            return
        if span.name in self._overrides.feed:
            self._values[name] = np.asarray(self._overrides.feed[span.name], self._values[name].dtype, order="C")
        if self._tap and span.name in self._overrides.watch:
            self._tap(f"{span.name}<", self._values[name])

    def _jitters(self, span: LayerCall) -> bool:
        return self._jitter is not None and any(self._plan.nodes[index].op_type not in _EXACT for index in span.nodes)

    def _leave(self, span: LayerCall) -> None:
        outputs = self._plan.nodes[span.nodes[-1]].output
        name = next((name for name in outputs if _is_float_array(self._values.get(name))), None)
        if name is None:
            return
        values = self._values[name]
        if substitute := self._overrides.substitute.get(span.name):
            values = np.asarray(substitute(values), values.dtype, order="C")
        if self._jitter is not None and self._jitters(span) and name not in self._jittered:
            self._jittered.add(name)
            # Graphs hold lengths and masks in floats. Those are exact, and a Floor would magnify an ulp.
            values = np.where(values == np.rint(values), values, one_ulp_away(values, self._jitter))
        if span.name in self._overrides.nudge:
            values = nudged(values, self._overrides.nudge[span.name])
        self._values[name] = values
        if self._tap:
            self._tap(span.name, values)
