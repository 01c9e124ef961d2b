"""The ways to export: each exporter as its own manual uses it, and `portamento.convert`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

import portamento
from benchmarks.architectures import Architecture


class Refused(Exception):
    """Portamento kept no file."""


@dataclass(frozen=True)
class Way:
    target: str
    export: Callable[[Architecture, Path], tuple[Path, str]]
    """Writes in this folder, and gives the file and the route that it took."""
    imports: tuple[str, ...]


def tensors_in(result: object) -> list[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        return [result]
    members = result.values() if isinstance(result, dict) else result if isinstance(result, (tuple, list)) else ()
    return [tensor for member in members for tensor in tensors_in(member)]


class ByPosition(torch.nn.Module):
    """The wrapper that anyone would write: tensors in, tensors out."""

    def __init__(self, model: torch.nn.Module, names: list[str]) -> None:
        super().__init__()
        self.model = model
        self.names = names

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensors_in(self.model(**dict(zip(self.names, tensors, strict=True)))))


def _wrapped(architecture: Architecture) -> tuple[ByPosition, tuple[torch.Tensor, ...]]:
    inputs = architecture.inputs(0)
    return ByPosition(architecture.build(), list(inputs)).eval(), tuple(map(torch.from_numpy, inputs.values()))


def time_axes(architecture: Architecture) -> dict[str, list[int]]:
    short, long = architecture.inputs(0), architecture.inputs(0, 2.0)
    return {name: np.flatnonzero(np.not_equal(short[name].shape, long[name].shape)).tolist() for name in short}


def _onnx_default(architecture: Architecture, folder: Path) -> tuple[Path, str]:
    model, example = _wrapped(architecture)
    free = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in time_axes(architecture).values())
    torch.onnx.export(model, example, folder / "model.onnx", input_names=model.names, dynamic_shapes=(free,))
    return folder / "model.onnx", ""


def _onnx_torchscript(architecture: Architecture, folder: Path) -> tuple[Path, str]:
    model, example = _wrapped(architecture)
    free = {name: dict.fromkeys(axes, "time") for name, axes in time_axes(architecture).items()}
    torch.onnx.export(model, example, folder / "model.onnx", input_names=model.names, dynamic_axes=free, dynamo=False)
    return folder / "model.onnx", ""


def _coremltools(architecture: Architecture, folder: Path) -> tuple[Path, str]:
    import coremltools

    model, example = _wrapped(architecture)
    program = torch.export.export(model, example).run_decompositions({})
    package = coremltools.convert(program, compute_precision=coremltools.precision.FLOAT32, skip_model_load=True)
    package.save(str(folder / "model.mlpackage"))
    return folder / "model.mlpackage", ""


def _litert_torch(architecture: Architecture, folder: Path) -> tuple[Path, str]:
    import litert_torch

    litert_torch.convert(*_wrapped(architecture)).export(str(folder / "model.tflite"))
    return folder / "model.tflite", ""


def _portamento(target: str, name: str, architecture: Architecture, folder: Path) -> tuple[Path, str]:
    """A transformers model is given as its folder, with no inputs."""
    if architecture.from_transformers:
        result = portamento.convert(architecture.save(folder / "source"), folder / name, target)
    else:
        result = portamento.convert(architecture.build(), folder / name, target, inputs=architecture.inputs(0))
    if not result.passed:
        stops = result.export.stops if result.export else []
        raise Refused("; ".join(f"{stop.route}: {stop.problem}" for stop in stops) or result.first_divergence.cause)
    route = result.export.route if result.export else "the family's builder"
    return (folder / name / "model.onnx" if target == "onnx" else folder / name), route


WAYS = {
    "torch.onnx": Way("onnx", _onnx_default, ("onnxscript",)),
    "TorchScript": Way("onnx", _onnx_torchscript, ("onnx",)),
    "to-onnx": Way("onnx", partial(_portamento, "onnx", "port"), ("onnxscript",)),
    "coremltools": Way("coreml", _coremltools, ("coremltools",)),
    "to-coreml": Way("coreml", partial(_portamento, "coreml", "port.mlpackage"), ("coremltools",)),
    "litert-torch": Way("litert", _litert_torch, ("litert_torch",)),
    "to-litert": Way("litert", partial(_portamento, "litert", "port.tflite"), ()),
}
