"""From a torch module to LiteRT, by litert-torch. It converts for one shape only."""

from functools import partial
from pathlib import Path

import numpy as np
import torch

from portamento import extras
from portamento.backends.export import Exportable, Route, Written
from portamento.backends.litert import editing
from portamento.backends.litert.converter.job import ConverterJob
from portamento.backends.litert.converter.process import PURPOSE, convert
from portamento.backends.litert.finishing import add_metadata, name_ends
from portamento.backends.litert.unrolling import refuse_long_loops
from portamento.backends.torch.export.program import program_of
from portamento.formats.scratch import Scratch

_NARROWED = "Its int64 inputs and outputs are int32 inside, so their values have to fit 32 bits."


def _wide_outputs(program: torch.export.ExportedProgram) -> list[bool]:
    (results,) = program.graph.output_node().args
    return [node.meta["val"].dtype == torch.int64 for node in results]


def _by_litert_torch(exportable: Exportable, path: Path, optimise: bool) -> Written:
    refuse_long_loops(exportable)
    program = program_of(exportable)
    inputs = {name: values.dtype == np.int64 for name, values in exportable.inputs.items()}
    outputs = dict(zip(exportable.outputs, _wide_outputs(program), strict=True))
    with Scratch() as folder:
        job = ConverterJob(str(Path(folder, "program.pt2")), str(Path(folder, "converted.tflite")), optimise)
        torch.export.save(program, job.program)
        convert(job)
        model = editing.load(Path(job.output))
        name_ends(model, inputs, outputs)
        add_metadata(model, exportable.metadata)
        editing.save(model, path)
    return Written((), (_NARROWED,) if any((inputs | outputs).values()) else ())


def routes() -> list[Route]:
    extras.require_installed("litert_torch", PURPOSE)
    return [
        Route("litert-torch", partial(_by_litert_torch, optimise=True), takes_free_axes=False),
        Route("litert-torch, unfused", partial(_by_litert_torch, optimise=False), takes_free_axes=False),
    ]
