"""The route through torch.export and onnxscript."""

from functools import cache
from pathlib import Path

import torch

from portamento.backends.export import Exportable, FreeAxis
from portamento.backends.onnx.from_torch.finishing import OPSET, finish, refuse_beyond, save
from portamento.backends.onnx.from_torch.folding import fold_constants
from portamento.backends.onnx.from_torch.rewrites import REWRITES
from portamento.backends.onnx.from_torch.translations import TRANSLATIONS
from portamento.backends.onnx.runner import OnnxRunner
from portamento.backends.torch.export.bounds import Run, bounded_program, right_within
from portamento.backends.torch.export.program import retracing
from portamento.formats.reading import read_file
from portamento.model import Arrays, CannotRun
from portamento.tensors import Array


def _runner_of(path: Path) -> Run:
    """The file is opened only if it is run."""
    opened = cache(lambda: OnnxRunner(read_file(path)))

    def run(inputs: Arrays) -> list[Array]:
        outputs = opened().run(inputs)
        for name, declared in opened().outputs.items():
            if any(0 < fixed != found for fixed, found in zip(declared, outputs[name].shape, strict=False)):
                raise CannotRun(f"{name} is declared as {declared}, and is {outputs[name].shape}")
        return list(outputs.values())

    return run


def write_program(exportable: Exportable, path: Path) -> tuple[FreeAxis, ...]:
    """Gives the free axes, with the bounds that the file is right within."""
    program, exportable = bounded_program(exportable, REWRITES)
    with retracing():
        converted = torch.onnx.export(
            program, opset_version=OPSET, custom_translation_table=TRANSLATIONS, optimize=False, verbose=False
        )
    model = converted.model
    fold_constants(model)
    finish(model, exportable)
    save(model, path)
    # Decomposing may have assumed more, and the file may have made a constant of what the program still computed.
    axes = right_within(converted.exported_program, exportable, _runner_of(path))
    shortened = [axis for axis, before in zip(axes, exportable.axes, strict=True) if axis.most != before.most]
    for axis in shortened:
        refuse_beyond(model.graph, axis)
    if shortened:
        save(model, path)
    return axes
