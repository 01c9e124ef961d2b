"""Run a float graph as a device with only int8 would: every tensor rounded, to one scale that calibration fixed."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from portamento.backends.onnx.sessions import open_session
from portamento.model import Arrays
from portamento.tensors import Array

_LEVELS = 127
_LEAST_STEP = 1e-30
_WEIGHTLESS = 20  # nats below a row's best score, where a softmax gives next to nothing


@dataclass(frozen=True)
class Flattened:
    """A softmax whose input's scale is so coarse that it can't tell its scores apart."""

    node: str
    step: float
    largest_score: float
    """In magnitude, among those that get any weight."""


class InInt8:
    """Each scale is symmetric, and holds the largest value that its tensor has on `feeds`."""

    def __init__(self, path: Path, feeds: Iterable[Arrays]) -> None:
        model = onnx.load(path, "protobuf")
        softmaxes = {node.input[0]: node.name for node in model.graph.node if node.op_type == "Softmax"}
        peaks, scores = _calibrate(model, feeds, softmaxes)
        steps = {name: max(peak / _LEVELS, _LEAST_STEP) for name, peak in peaks.items()}
        self.flattened = [
            Flattened(softmaxes[name], steps[name], score) for name, score in scores.items() if steps[name] > score > 0
        ]
        _round_weights(model.graph)
        _round_values(model.graph, steps)
        self._session = open_session(model.SerializeToString(), optimise=False)

    def run(self, inputs: Arrays) -> list[Array]:
        return list(self._session.run(None, {one.name: inputs[one.name] for one in self._session.get_inputs()}))


def _calibrate(
    model: Any, feeds: Iterable[Arrays], softmaxes: Mapping[str, str]
) -> tuple[dict[str, float], dict[str, float]]:
    """The largest magnitude of each float tensor, and of the scores that count in each softmax's input."""
    outputs = model.graph.output
    declared = [value.name for value in outputs]
    inner = [name for node in model.graph.node for name in node.output if name and name not in declared]
    outputs.extend(onnx.ValueInfoProto(name=name) for name in inner)
    session = open_session(model.SerializeToString(), optimise=False)
    del outputs[len(declared) :]

    peaks: dict[str, float] = {}
    scores: dict[str, float] = {}
    for feed in feeds:
        given = {one.name: feed[one.name] for one in session.get_inputs()}
        for name, values in (given | dict(zip(declared + inner, session.run(None, given), strict=True))).items():
            if values.dtype != np.float32 or not values.size:
                continue
            peaks[name] = max(peaks.get(name, 0.0), float(np.abs(values).max()))
            if name in softmaxes:
                counted = values[values >= values.max(axis=-1, keepdims=True) - _WEIGHTLESS]
                scores[name] = max(scores.get(name, 0.0), float(np.abs(counted).max(initial=0)))
    return peaks, scores


def _round_weights(graph: Any) -> None:
    """A conv's kernel has a scale for each output channel, and its bias stays as wide as its sums."""
    convs = [node for node in graph.node if node.op_type == "Conv"]
    kernels = {node.input[1] for node in convs}
    biases = {name for node in convs for name in node.input[2:]}
    for tensor in graph.initializer:
        if tensor.data_type != onnx.TensorProto.FLOAT or tensor.name in biases or not tensor.dims:
            continue
        values = numpy_helper.to_array(tensor)
        shared = tuple(range(1 if tensor.name in kernels else 0, values.ndim))
        step = np.maximum(np.abs(values).max(axis=shared, keepdims=True, initial=0) / _LEVELS, _LEAST_STEP)
        tensor.CopyFrom(numpy_helper.from_array((np.rint(values / step) * step).astype(np.float32), tensor.name))


def _round_values(graph: Any, steps: Mapping[str, float]) -> None:
    graph.initializer.append(numpy_helper.from_array(np.array(0, np.int8), "int8 zero"))

    def rounding(exact: str, rounded: str, step: float) -> list[Any]:
        graph.initializer.append(numpy_helper.from_array(np.array(step, np.float32), f"{exact} step"))
        grid = [f"{exact} step", "int8 zero"]
        return [
            helper.make_node("QuantizeLinear", [exact, *grid], [f"{exact} int8"]),
            helper.make_node("DequantizeLinear", [f"{exact} int8", *grid], [rounded]),
        ]

    inputs = {value.name: f"{value.name} rounded" for value in graph.input if value.name in steps}
    nodes = [node for name, rounded in inputs.items() for node in rounding(name, rounded, steps[name])]
    for original in graph.node:
        node = onnx.NodeProto()
        node.CopyFrom(original)
        node.input[:] = [inputs.get(name, name) for name in original.input]
        node.output[:] = [f"{name} exact" if name in steps else name for name in original.output]
        nodes.append(node)
        for name in (name for name in original.output if name in steps):
            nodes += rounding(f"{name} exact", name, steps[name])
    del graph.node[:]
    graph.node.extend(nodes)
