"""From a torch module to ONNX, by each of torch's exporters.

torch.export comes first, though it is the slower: it records what it assumed of each length, so a graph that is wrong
at a length that the verifier never tries can still be found out.
"""

import inspect
from pathlib import Path

from portamento import extras
from portamento.backends.export import Exportable, Route, Written
from portamento.formats.scratch import Scratch


def _by_torch_export(exportable: Exportable, path: Path) -> Written:
    from portamento.backends.onnx.from_torch.exported import write_program

    return Written(write_program(exportable, path))


def _by_torchscript(exportable: Exportable, path: Path) -> Written:
    from portamento.backends.onnx.from_torch.finishing import finish, save
    from portamento.backends.onnx.from_torch.torchscript import traced

    with Scratch() as folder:
        model = traced(exportable, Path(folder))
        finish(model, exportable)
        save(model, path)
    return Written(exportable.axes)


def routes() -> list[Route]:
    extras.require("onnxscript", "exporting to ONNX")
    import torch

    found = [Route("torch.export", _by_torch_export)]
    if "dynamo" in inspect.signature(torch.onnx.export).parameters:  # the switch goes when TorchScript does
        found.append(Route("TorchScript", _by_torchscript))
    return found
