"""Run an ONNX graph in onnxruntime.

Outputs come from the file as it is, optimised as its users will run it. Layers come from a second run, of the
graph cut into short stretches, so that no more than one stretch's values are ever in memory. A graph that draws
noise, or that has been changed, has only that run.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from portamento.backends.onnx.attributes import settings_of
from portamento.backends.onnx.graph import OnnxGraph, read_graph
from portamento.backends.onnx.plan import plan_of
from portamento.backends.onnx.sessions import WholeSession, open_session
from portamento.backends.onnx.stretches import Walk
from portamento.backends.onnx.tape import TapedWalk
from portamento.backends.onnx.twin import twin_of
from portamento.errors import PortamentoError, some
from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Runner, Tap
from portamento.model.declared import DeclaredInput
from portamento.model.residency import return_freed_memory
from portamento.model.tape import Tape
from portamento.tensors import Array, Checkpoint, Held, Shape, Tensors
from portamento.tensors.dtypes import FLOAT32, as_real, is_float
from portamento.tensors.size import gap

__all__ = ["OnnxRunner", "open_session"]

_ALIKE = 4  # two errors that are within this factor have the same source
_KEPT_BYTES = 2**26  # of weights, between runs; the rest are read again each time


def _declared(value: ir.Value) -> Shape:
    return tuple(max(length, 0) if isinstance(length, int) else 0 for length in value.shape or ())


def _flat(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, (list, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flat(f"{name}.{key}", item)
    elif value is not None:
        yield name, np.asarray(value)


def _flattened(outputs: Mapping[str, Any]) -> Arrays:
    return {key: values for name, value in outputs.items() for key, values in _flat(name, value)}


class OnnxRunner(Runner):
    framework = "onnx"
    approximates = True

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str | None = None,
        threads: int = 0,
        by_role: bool = False,
        whole: WholeSession | None = None,
        graph: OnnxGraph | None = None,
    ) -> None:
        """`by_role`: the graph is ours, and its scopes are its family's canonical layers.

        `graph` runs in place of the file's own.
        """
        self.description = f"onnxruntime {onnxruntime.__version__} {checkpoint.path.name}"
        self._checkpoint, self._device, self._threads, self._by_role = checkpoint, device, threads, by_role
        self.graph = graph or read_graph(checkpoint)
        self.whole = whole or WholeSession(checkpoint.path, self.graph, device, threads)
        if self.graph.as_stored:
            try:
                self.whole.open()
            except CannotRun as error:
                problem = f"onnxruntime can't load {checkpoint.path} ({error})"
                raise PortamentoError(problem, "Export it again.") from error
        self._plan = plan_of(self.graph, device, threads)
        self._spans = [span for span in self._plan.spans if span.scoped or not by_role]
        self.layers = {span.name: replace(span.layer, role=span.name if by_role else None) for span in self._spans}
        self._inputs = {str(value.name): value for value in self.graph.model.graph.inputs}
        self.inputs = {name: _declared(value) for name, value in self._inputs.items()}
        """Their shapes, with 0 for a length that is free."""
        self.outputs = {str(value.name): _declared(value) for value in self.graph.model.graph.outputs}
        self._kept: Arrays = {}
        self._kept_bytes = 0

    @property
    def session(self) -> Any:
        return self.whole.open()

    def input_names(self, inputs: Arrays) -> dict[str, str]:
        """By name where the names are the graph's, and in order where they aren't."""
        strangers = [name for name in inputs if name not in self._inputs]
        unfilled = [name for name in self._inputs if name not in inputs]
        in_order = dict(zip(strangers, unfilled, strict=True)) if len(strangers) == len(unfilled) else {}
        return {name: in_order.get(name, name) for name in inputs}

    def _bind(self, inputs: Arrays) -> Arrays:
        named = {own: inputs[name] for name, own in OnnxRunner.input_names(self, inputs).items()}
        if not set(self._inputs) <= set(named):
            raise CannotRun(f"the graph takes {some(self._inputs)}, and was given {some(inputs)}")
        bound = {}
        for name, value in self._inputs.items():
            if not isinstance(value.type, ir.TensorType):
                raise CannotRun(f"the graph's input {name} is a {value.type}, and only arrays can be given")
            with np.errstate(over="ignore"):
                bound[name] = np.asarray(as_real(np.asarray(named[name])), value.type.dtype.numpy(), order="C")
            if self.inputs[name] == (1,) and not bound[name].ndim:
                bound[name] = bound[name].reshape(1)
        return bound

    def _misfit(self, bound: Arrays) -> str:
        for name, values in bound.items():
            fixed = self.inputs[name]
            if fixed and len(fixed) != values.ndim:
                return f"its input {name} has {len(fixed)} axes, not {values.ndim}"
            if any(0 < want != have for want, have in zip(fixed, values.shape, strict=False)):
                return f"its input {name} is fixed to the shape {tuple(length or 'any' for length in fixed)}"
        return ""

    def declines(self, inputs: Arrays) -> str:
        try:
            return self._misfit(self._bind(inputs))
        except CannotRun as error:
            return str(error)

    def declared_inputs(self) -> dict[str, DeclaredInput]:
        return {
            name: DeclaredInput(tuple(length or None for length in self.inputs[name]), value.type.dtype.numpy())
            for name, value in self._inputs.items()
            if isinstance(value.type, ir.TensorType)
        }

    def weights(self) -> Tensors:
        return twin_of(self.graph).weights

    def weights_of(self, layer: str) -> list[str]:
        weights = self.weights()
        return [name for name in self._constants_of(layer) if name in weights]

    def scalars_of(self, layer: str) -> Arrays:
        own = {name: self.graph.tensors.get(name) for name in self._constants_of(layer)}
        return {
            name: one.read() for name, one in own.items() if one is not None and one.size == 1 and is_float(one.dtype)
        }

    def _constants_of(self, layer: str) -> list[str]:
        twin = twin_of(self.graph)
        plan = plan_of(twin.graph, self._device, self._threads) if twin.graph else self._plan
        own = [index for span in plan.spans if span.name == layer for index in span.nodes]
        inner = {index for span in plan.spans if span.name.startswith(f"{layer}.") for index in span.nodes}
        used = (name for index in own if index not in inner for name in plan.sources(index))
        return list(dict.fromkeys(used))

    def settings(self, layer: str) -> dict[str, Any]:
        own = (index for span in self._spans if span.name == layer and span.layer.leaf for index in span.nodes)
        return settings_of([self._plan.nodes[index] for index in own], self._plan.opsets)

    def constants(self, inputs: Arrays) -> Tensors:
        if twin_of(self.graph).graph:
            return self._in_float32.constants(inputs)
        plan = self._plan
        held = {name: tensor for name, tensor in self.graph.tensors.items() if is_float(tensor.dtype) and tensor.size}
        used = [name for index in plan.live for name in plan.reads[index]] + plan.outputs
        computed = dict.fromkeys(name for name in used if name in plan.makers and name not in plan.carried)
        values = self._walk(None, PLAIN).run(self._bind(inputs), computed) if computed else {}
        arrays = {name: one for name, one in values.items() if name in computed and isinstance(one, np.ndarray)}
        return held | {name: Held(one) for name, one in arrays.items() if is_float(one.dtype) and one.size}

    def _prepared(self, inputs: Arrays, overrides: Overrides) -> tuple["OnnxRunner", Arrays]:
        """The runner that computes in the overrides' dtype, and the inputs as it takes them."""
        if overrides.dtype is not None and overrides.dtype != FLOAT32:
            raise CannotRun("a graph computes in its own types")
        if overrides.dtype is not None and twin_of(self.graph).halves and twin_of(self.graph).graph:
            return self._in_float32._prepared(inputs, overrides)
        if packed := [name for name in overrides.weights if name in self.weights() and name not in self.graph.tensors]:
            raise CannotRun(f"{some(packed)} can't be changed in a quantised graph")
        bound = self._bind(inputs)
        if why := self._misfit(bound):
            raise CannotRun(why)
        return self, bound

    def tape(self, inputs: Arrays, agreed: Collection[str], overrides: Overrides = PLAIN) -> Tape:
        tape = Tape()
        known_as = {own: name for name, own in self.input_names(inputs).items()}
        self.record(tape, inputs, known_as, agreed, overrides)
        return tape

    def record(
        self, tape: Tape, inputs: Arrays, known_as: Mapping[str, str], agreed: Collection[str], overrides: Overrides
    ) -> Arrays:
        """Add a run to a tape, which has the graph's inputs by `known_as`. No outputs, if it stopped or failed."""
        runner, bound = self._prepared(inputs, overrides)
        walk = TapedWalk(runner._plan, runner._spans, partial(runner._constant, overrides), overrides, tape, agreed)
        with suppress(CannotRun):
            return _flattened(walk.record(bound, known_as))
        return {}

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        runner, bound = self._prepared(inputs, overrides)
        return runner._run(bound, tap, overrides)

    def _run(self, bound: Arrays, tap: Tap | None, overrides: Overrides) -> Arrays:
        altered = replace(overrides, careful=False).alters
        whole = self.graph.as_stored and not (altered or self._plan.random or self._plan.noisy_loops)
        outputs = self._walk(tap, overrides).run(bound) if tap or overrides.careful or not whole else {}
        if whole and overrides.until not in self.layers:
            if overrides.only is not None:  # a large input, whose values would otherwise stay beside the session's own
                return_freed_memory()
            optimised = dict(zip(self._plan.outputs, self.whole.run(bound), strict=True))
            outputs = self._explained(optimised, outputs, bound) if overrides.careful else optimised
        return _flattened(outputs)

    def _explained(self, optimised: Arrays, careful: Arrays, bound: Arrays) -> Arrays:
        """A careful output stands for the one that users get, unless the optimiser moves that by far more."""
        plain = self._walk(None, PLAIN).run(bound)

        def stands(name: str) -> bool:
            shapes = {getattr(outputs[name], "shape", None) for outputs in (optimised, careful, plain)}
            if len(shapes) > 1 or None in shapes:
                return False
            return gap(optimised[name], plain[name]).rms <= _ALIKE * gap(careful[name], plain[name]).rms

        return {name: careful[name] if stands(name) else values for name, values in optimised.items()}

    @cached_property
    def _in_float32(self) -> "OnnxRunner":
        graph = twin_of(self.graph).graph
        return type(self)(self._checkpoint, self._device, self._threads, self._by_role, graph=graph)

    def _walk(self, tap: Tap | None, overrides: Overrides) -> Walk:
        wanted = (
            self.layers if overrides.only is None else {*overrides.only, *overrides.substitute, *overrides.settings}
        )
        spans = [span for span in self._spans if span.name in wanted]
        return Walk(self._plan, spans, partial(self._constant, overrides), tap, overrides)

    def _constant(self, overrides: Overrides, name: str) -> Array:
        tensor = self.graph.tensors[name]
        if name in overrides.weights:
            return np.asarray(overrides.weights[name], tensor.dtype, order="C")
        if name in self._kept:
            return self._kept[name]
        values = tensor.read()
        if self._kept_bytes + values.nbytes <= _KEPT_BYTES:
            self._kept[name] = values
            self._kept_bytes += values.nbytes
        return values
