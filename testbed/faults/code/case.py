"""A wrong port, what a reader should be told of it, and a check that it is wrong which doesn't use Portamento."""

import contextlib
import io
import logging
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import twins
from .planting import Fault, Line, WrongWeight, layer_at, line_of, new_folder, plant
from .references import reference as new_reference

GRAPHS = ("onnx", "dynamo", "coreml")
"""`onnx` is the TorchScript exporter's file, and `dynamo` the newer exporter's."""
TWINS = ("flax", "paddle")


@dataclass(frozen=True)
class Expected:
    layers: tuple[str, ...]
    cause: str
    port_lines: tuple[Line, ...] = ()
    reference_lines: tuple[Line, ...] = ()
    """Only for a graph, or a step that was left out."""
    operators: tuple[str, ...] = ()


@dataclass(frozen=True)
class Built:
    reference: Any
    port: Any
    inputs: tuple[torch.Tensor, ...]
    expected: list[Expected]
    distance: float
    """The largest error in an output, over that output's largest value."""


@dataclass(frozen=True)
class Case:
    model: str
    faults: tuple[Fault | WrongWeight, ...]
    form: str = "torch"
    backwards: bool = False
    """The reference has the new line, and the port the old one."""
    half: bool = False
    zeroed: tuple[int, ...] = ()
    """Inputs that are given as zeros, as a stream's first states are. They may hide the fault."""

    def build(self) -> Built:
        reference, inputs = new_reference(self.model)
        port = new_reference(self.model)[0]
        if self.form in TWINS:
            port = twins.twin(self.form, self.model)
            self._load(port, reference)
            if _distance(reference, port, inputs, self.form) > 1e-4:
                raise AssertionError(f"the {self.form} {self.model} is wrong before any fault is planted")
        expected = [self._plant(fault, reference, port) for fault in self.faults]
        fed = tuple(x.half() if self.half and x.is_floating_point() else x for x in inputs)
        port = port.half() if self.half else port
        if self.form == "coreml":
            # Apple's runtime needs macOS, so the check is of the module that is converted.
            distance = _distance(reference, port, inputs, "torch")
            port = _export(port, fed, self.form)
        else:
            port = _export(port, fed, self.form) if self.form in GRAPHS else port
            distance = _distance(reference, port, inputs, self.form, fed)
        if distance < 1e-4:
            raise AssertionError(f"the fault moves no output by more than {distance:.1e}")
        given = tuple(torch.zeros_like(x) if n in self.zeroed else x for n, x in enumerate(inputs))
        return Built(reference, port, given, expected, distance)

    def _load(self, port: Any, reference: Any) -> None:
        if self.form in TWINS:
            twins.load(self.form, self.model, port, reference)
        else:
            port.load_state_dict(reference.state_dict())
            port.eval()

    def _plant(self, fault: Fault | WrongWeight, reference: Any, port: Any) -> Expected:
        if isinstance(fault, WrongWeight):
            with torch.no_grad():
                fault.change(layer_at(port, fault.at))
            return Expected((fault.at,), fault.cause)
        paths = fault.at.split() or [""]
        if self.backwards:
            reference_lines = [plant(reference, paths, fault)]
            self._load(reference, port)
            fault = replace(fault, new=fault.old)
        else:
            mirror = fault.mirror if self.form in TWINS else fault.old
            reference_lines = [line_of(type(layer_at(reference, paths[0])), mirror)] if mirror else []
        in_port = [twins.renamed(self.form, self.model, path) for path in paths] if self.form in TWINS else paths
        port_lines = [plant(port, in_port, fault)]
        if fault.in_constructor:
            self._load(port, reference)
            port_lines.append(line_of(type(layer_at(port, in_port[0])), fault.runs))
        layers = tuple(fault.layers.split() or paths[:1])
        if self.form in GRAPHS:
            if fault.runs:
                reference_lines.append(line_of(type(layer_at(reference, paths[0])), fault.runs))
            return Expected(layers, fault.cause, (), tuple(reference_lines), tuple(fault.operators.split()))
        left_out = fault.left_out and not self.backwards
        return Expected(layers, fault.cause, tuple(port_lines), tuple(reference_lines) if left_out else ())


def _export(model: Any, inputs: tuple[torch.Tensor, ...], form: str) -> Path:
    """For the shapes of the inputs."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
        if form != "coreml":
            path = new_folder() / "port.onnx"
            torch.onnx.export(model, inputs, path, dynamo=form == "dynamo", verbose=False)
            return path
        import coremltools as ct

        program = ct.convert(
            torch.jit.trace(model, inputs),
            inputs=[ct.TensorType(shape=x.shape) for x in inputs],
            compute_precision=ct.precision.FLOAT32,
            minimum_deployment_target=ct.target.iOS17,
            skip_model_load=True,
        )
        path = new_folder() / "port.mlpackage"
        program.save(str(path))
        return path


def _outputs(model: Any, inputs: tuple[torch.Tensor, ...], form: str) -> list[np.ndarray]:
    arrays = [x.numpy() for x in inputs]
    if form in GRAPHS:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3  # errors only
        session = onnxruntime.InferenceSession(model, options)
        return session.run(None, {given.name: x for given, x in zip(session.get_inputs(), arrays, strict=True)})
    if form == "paddle":
        import paddle

        result = model(*map(paddle.to_tensor, arrays))
    elif form == "flax":
        result = model(*arrays)
    else:
        with torch.no_grad():
            result = model(*inputs)
    if isinstance(result, Mapping):
        result = tuple(result.values())
    return [np.asarray(x) for x in (result if isinstance(result, tuple) else (result,))]


def _distance(reference: Any, port: Any, inputs: Any, form: str, port_inputs: Any = None) -> float:
    wanted, found = _outputs(reference, inputs, "torch"), _outputs(port, port_inputs or inputs, form)
    if [x.shape for x in wanted] != [x.shape for x in found] or not all(np.isfinite(x).all() for x in found):
        return float("inf")
    return max(float(np.abs(a - b).max() / np.abs(a).max()) for a, b in zip(wanted, found, strict=True))
