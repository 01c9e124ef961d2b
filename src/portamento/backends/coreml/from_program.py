"""The route by torch.export."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, Program
from torch.export import ExportedProgram

from portamento.backends.coreml import package
from portamento.backends.coreml.aten.graph import decompositions, translated
from portamento.backends.coreml.aten.values import numeric, typed
from portamento.backends.coreml.options import bounded
from portamento.backends.export import Exportable, Written
from portamento.backends.torch.export.bounds import bounded_program, right_within
from portamento.backends.torch.export.program import decomposed

NAME = "torch.export"


def _in_mil(program: ExportedProgram, exportable: Exportable, inputs: Sequence[Any]) -> Program:
    placeholders = {one.name: mb.placeholder(tuple(one.shape.symbolic_shape), one.dtype) for one in inputs}
    with Function(placeholders, package.target_of(exportable)) as function:
        given = []
        for name, values in exportable.inputs.items():
            variable = function.inputs[name] if values.ndim else mb.squeeze(x=function.inputs[name])
            given.append(typed(variable, "bool") if values.dtype == bool else variable)
        results = translated(program, given, [*exportable.inputs, *exportable.outputs])
        named = zip(results, exportable.outputs, strict=True)
        function.set_outputs([mb.identity(x=numeric(result), name=name) for result, name in named])
    mil = Program()
    mil.add_function("main", function)
    return mil


def write(exportable: Exportable, path: Path) -> Written:
    package.target_of(exportable)  # bad options are told before the long work
    bounded(exportable.axes, exportable.options)
    program, exportable = bounded_program(exportable)
    program = decomposed(program, decompositions())  # which may assume more of the lengths
    axes = bounded(right_within(program, exportable), exportable.options)
    inputs = package.input_types(exportable, axes)
    return package.write(_in_mil(program, exportable, inputs), inputs, exportable, axes, NAME, path)
