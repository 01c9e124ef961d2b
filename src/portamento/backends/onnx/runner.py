"""Run an ONNX file in onnxruntime.

Outputs come from the file as it is, optimised as its users will run it. Layers come from a second run, of the
graph cut into short stretches, so that no more than one stretch's values are ever in memory.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from portamento.errors import PortamentoError, first_line, some
from portamento.model import PLAIN, Arrays, CannotRun, Runner, Tap, Overrides
from portamento.backends.onnx.scopes import carrying, reads, spans
from portamento.tensors import Checkpoint, Tensors
from portamento.tensors.dtypes import FLOAT16, FLOAT32, is_float

_STRETCH = 48  # nodes


def open_session(model: Path | bytes, device: str | None = None, optimise: bool = True, threads: int = 0) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_cpu_mem_arena = False
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device not in (None, "cpu"):
        kind, _, index = str(device).partition(":")
        if kind not in ("cuda", "gpu") or "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
            raise PortamentoError(
                f"--device {device} needs a CUDA GPU, and this onnxruntime has none",
                "Use --device cpu, or install onnxruntime-gpu on a machine with one.",
            )
        providers.insert(0, ("CUDAExecutionProvider", {"device_id": index or "0", "use_tf32": "0"}))
    session = onnxruntime.InferenceSession(model if isinstance(model, bytes) else str(model), options, providers)
    if len(session.get_providers()) < len(providers):
        raise PortamentoError(
            f"--device {device} needs a CUDA GPU, and onnxruntime can't start one", "Use --device cpu."
        )
    return session


@contextmanager
def _guarded() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no base class
        if isinstance(error, (PortamentoError, CannotRun, OSError, MemoryError)):
            raise
        raise CannotRun(first_line(error)) from error


def widened(node: Any) -> Any:
    """The node, making float32 wherever it made float16."""
    node = copy.deepcopy(node)
    for attribute in node.attribute:
        if attribute.name in ("to", "dtype") and attribute.i == onnx.TensorProto.FLOAT16:
            attribute.i = onnx.TensorProto.FLOAT
        elif attribute.t.data_type == onnx.TensorProto.FLOAT16:
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t).astype(FLOAT32)))
    return node


class OnnxRunner(Runner):
    framework = "onnx"

    def __init__(
        self,
        checkpoint: Checkpoint,
        device: str | None = None,
        threads: int = 0,
        by_role: bool = False,
        session: Any = None,
    ) -> None:
        """`by_role`: the graph is ours, and its scopes are its family's canonical layers."""
        self.description = f"onnxruntime {onnxruntime.__version__} {checkpoint.path.name}"
        self._checkpoint, self._device = checkpoint, device
        try:
            with _guarded():
                self.session = session or open_session(checkpoint.path, device, threads=threads)
                self._model = onnx.load(checkpoint.path, "protobuf", load_external_data=False)
        except CannotRun as error:
            raise PortamentoError(f"onnxruntime can't load {checkpoint.path} ({error})", "Export it again.") from error
        graph = self._model.graph
        self._initialisers = {tensor.name for tensor in graph.initializer}
        graph.ClearField("initializer")  # they are read from the file, a stretch at a time
        self._model = onnx.load_from_string(self._model.SerializeToString())  # only a copy gives their memory back
        graph = self._model.graph
        self._inputs = {
            value.name: value.type.tensor_type for value in graph.input if value.name not in self._initialisers
        }
        self._outputs = [value.name for value in graph.output]
        self.nodes = list(graph.node)
        live, self._carried = carrying(self.nodes, set(self._inputs))
        self.spans = {span.name: span for span in spans(self.nodes, live)}
        self.layers = {name: span.layer for name, span in self.spans.items()}
        if by_role:
            self.spans = {
                name: span for name, span in self.spans.items() if name != self.nodes[span.nodes[0]].output[0]
            }
            self.layers = {name: replace(span.layer, role=name) for name, span in self.spans.items()}
        self.inputs = {name: tuple(dim.dim_value for dim in kind.shape.dim) for name, kind in self._inputs.items()}
        """Their shapes, with 0 for a length that is free."""
        self._last_use = {name: index for index, node in enumerate(self.nodes) for name in reads(node)}
        self._stretches: dict[tuple[int, int, bool], Any] = {}

    def _bind(self, inputs: Arrays) -> Arrays:
        """By name where the names are the graph's, and in order where they aren't."""
        if not set(self._inputs) <= set(inputs) and len(inputs) != len(self._inputs):
            raise CannotRun(f"the graph takes {some(self._inputs)}, and was given {some(inputs)}")
        named = inputs if set(self._inputs) <= set(inputs) else dict(zip(self._inputs, inputs.values(), strict=True))
        return {
            name: np.asarray(named[name], helper.tensor_dtype_to_np_dtype(kind.elem_type), order="C")
            for name, kind in self._inputs.items()
        }

    def declines(self, inputs: Arrays) -> str:
        try:
            bound = self._bind(inputs)
        except CannotRun as error:
            return str(error)
        for name, values in bound.items():
            fixed = self.inputs[name]
            if any(0 < want != have for want, have in zip(fixed, values.shape, strict=False)):
                return f"its input {name} is fixed to the shape {tuple(length or 'any' for length in fixed)}"
        return ""

    def weights(self) -> Tensors:
        return {
            name: t
            for name, t in self._checkpoint.items()
            if name in self._initialisers and is_float(t.dtype) and t.size
        }

    def weights_of(self, layer: str) -> list[str]:
        span, known = self.spans.get(layer), self.weights()
        inner = {index for other in self.spans.values() if other.name.startswith(f"{layer}.") for index in other.nodes}
        used = (
            name for index in (span.nodes if span else ()) if index not in inner for name in self.nodes[index].input
        )
        return [name for name in dict.fromkeys(used) if name in known]

    def settings(self, layer: str) -> dict[str, Any]:
        span = self.spans.get(layer)
        attributes = (
            one for index in (span.nodes if span and span.layer.leaf else ()) for one in self.nodes[index].attribute
        )
        return {one.name: one.f for one in attributes if one.type == onnx.AttributeProto.FLOAT}

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        if overrides.dtype and overrides.dtype != FLOAT32:
            raise CannotRun("a graph computes in its own types")
        bound = self._bind(inputs)
        outputs = self._in_stretches(bound, tap, overrides) if tap or overrides.alters else {}
        if not overrides.alters and overrides.until not in self.spans:
            with _guarded():
                outputs = dict(zip(self._outputs, self.session.run(None, bound), strict=True))
        return {name: values for name, values in outputs.items() if isinstance(values, np.ndarray)}

    def _entrance(self, layer: str, values: Arrays) -> str | None:
        """The first value that a layer takes in."""
        names = (name for name in self.nodes[self.spans[layer].nodes[0]].input if name in self._carried)
        return next((name for name in names if name in values and is_float(values[name].dtype)), None)

    def _in_stretches(self, values: Arrays, tap: Tap | None, overrides: Overrides) -> Arrays:
        if overrides.dtype:
            values = {name: a.astype(FLOAT32) if a.dtype == FLOAT16 else a for name, a in values.items()}
        entering = defaultdict(list)
        for layer in (name for name in (*overrides.feed, *overrides.watch) if name in self.spans):
            entering[self.spans[layer].nodes[0]].append(layer)
        pending = list(self.spans.values())[::-1]
        cuts = sorted({*range(0, len(self.nodes), _STRETCH), *entering, len(self.nodes)})
        taps = {self.nodes[span.nodes[-1]].output[0] for span in pending}
        for start, stop in pairwise(cuts):
            for layer in entering[start]:
                if name := self._entrance(layer, values):
                    values = values | {name: overrides.feed.get(layer, values[name]).astype(values[name].dtype)}
                    if tap and layer in overrides.watch:
                        tap(f"{layer}<", values[name])
            with _guarded():
                if session := self._stretch(start, stop, values, taps, overrides):
                    results = session.run(None, {one.name: values[one.name] for one in session.get_inputs()})
                    values = values | dict(zip((one.name for one in session.get_outputs()), results, strict=True))
            while pending and pending[-1].nodes[-1] < stop:
                span = pending.pop()
                output = values.get(self.nodes[span.nodes[-1]].output[0])
                if tap and isinstance(output, np.ndarray) and is_float(output.dtype):
                    tap(span.name, output)
                if span.name == overrides.until:
                    return {}
            values = {n: v for n, v in values.items() if self._last_use.get(n, -1) >= stop or n in self._outputs}
        return {name: values[name] for name in self._outputs if name in values}

    def _stretch(self, start: int, stop: int, values: Arrays, taps: set[str], overrides: Overrides) -> Any:
        changes = {
            i: new for layer, new in overrides.settings.items() for i in self.spans[layer].nodes if start <= i < stop
        }
        used = {name: None for node in self.nodes[start:stop] for name in reads(node)}
        edited, key = changes or not used.keys().isdisjoint(overrides.weights), (start, stop, bool(overrides.dtype))
        if not edited and key in self._stretches:
            return self._stretches[key]
        nodes = [widened(node) if overrides.dtype else copy.deepcopy(node) for node in self.nodes[start:stop]]
        for index, new in changes.items():
            for attribute in (one for one in nodes[index - start].attribute if one.name in new):
                attribute.f = new[attribute.name]
        constants = []
        for name in filter(self._initialisers.__contains__, used):
            dtype = FLOAT32 if overrides.dtype and self._checkpoint[name].dtype == FLOAT16 else self._checkpoint[name].dtype
            stored = overrides.weights[name] if name in overrides.weights else self._checkpoint[name].read()
            constants.append(numpy_helper.from_array(np.asarray(stored, dtype, order="C"), name))
        made = [name for node in nodes for name in node.output if name]
        kept = [name for name in made if name in taps or name in self._outputs or self._last_use.get(name, -1) >= stop]
        if not kept:
            return None
        takes = [_described(name, values[name]) for name in used if name in values and name not in made]
        graph = helper.make_graph(nodes, "stretch", takes, [onnx.ValueInfoProto(name=name) for name in kept], constants)
        whole = self._model
        model = helper.make_model(
            graph, opset_imports=whole.opset_import, functions=whole.functions, ir_version=max(whole.ir_version, 4)
        )
        session = open_session(model.SerializeToString(), self._device, optimise=False)
        if not edited:
            self._stretches[key] = session
        return session


def _described(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return helper.make_tensor_sequence_value_info(name, helper.np_dtype_to_tensor_dtype(value[0].dtype), None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), [None] * value.ndim)
