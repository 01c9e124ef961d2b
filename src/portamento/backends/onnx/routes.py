"""From a torch module to ONNX, by each of torch's exporters."""

from pathlib import Path

import torch

from portamento import extras
from portamento.backends.export import Exportable, Route, Written
from portamento.backends.torch.export.program import example_of, program_of

OPSET = 18


def _by_torch_export(exportable: Exportable, path: Path) -> Written:
    names = {"input_names": list(exportable.inputs), "output_names": list(exportable.outputs)}
    exported = torch.onnx.export(program_of(exportable), opset_version=OPSET, verbose=False, **names)
    exported.save(path)
    return Written(exportable.axes)


def _by_torchscript(exportable: Exportable, path: Path) -> Written:
    free = {
        name: {axis.places[name]: axis.name for axis in exportable.axes if name in axis.places}
        for name in exportable.inputs
    }
    names = {"input_names": list(exportable.inputs), "output_names": list(exportable.outputs)}
    example = example_of(exportable)
    torch.onnx.export(exportable.module, example, path, dynamo=False, opset_version=OPSET, dynamic_axes=free, **names)
    return Written(exportable.axes)


def routes() -> list[Route]:
    extras.require("onnxscript", "exporting to ONNX")
    return [Route("torch.export", _by_torch_export), Route("TorchScript", _by_torchscript)]
