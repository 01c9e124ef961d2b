"""One conversion. It takes the steps of `litert_torch.convert`, which itself starts only from a module."""

from typing import Any

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from litert_torch import fx_infra
from litert_torch._convert import core, fx_passes, litert_converter, signature
from torch.export import ExportedProgram

from portamento.backends.litert.converter.blame import Blame
from portamento.backends.litert.converter.builtins import BUILTINS
from portamento.backends.litert.converter.job import ConverterJob, Reply
from portamento.backends.litert.converter.outlining import outline_loops
from portamento.backends.litert.rewrites.convs import CONVS
from portamento.backends.litert.rewrites.folding import fold_constants
from portamento.backends.litert.rewrites.operators import OPERATORS
from portamento.backends.litert.rewrites.pooling import POOLS
from portamento.backends.litert.rewrites.recurrences import RECURRENT
from portamento.backends.litert.rewrites.scatters import SCATTERS
from portamento.errors import first_line, raise_if_out_of_memory


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    table = fx_infra.decomp.pre_convert_decomp()
    table.update(CONVS | POOLS | OPERATORS | RECURRENT | SCATTERS | BUILTINS)
    program = fx_infra.graph_utils.reset_from_node_meta(program)
    program = fx_infra.safe_run_decompositions(program, table, can_skip=False)
    fold_constants(program)
    return program


def _lowered(program: ExportedProgram, optimise: bool) -> Any:
    """As a module of MLIR."""
    torch.manual_seed(0)  # the seeds of the file's noise are drawn from this
    default = signature.Signature("serving_default", torch.nn.Identity(), *program.example_inputs)
    program = _decomposed(program)
    if optimise:
        program = core._run_convert_passes(program)
    else:
        program = fx_infra.run_passes(program, [fx_passes.ReduceViewRankPass(), fx_passes.RemoveNonUserOutputsPass()])
    module = litert_converter.exported_programs_to_flatbuffer([program], [default]).module
    outline_loops(module)
    return module


def _try_out(path: str, example: tuple[torch.Tensor, ...]) -> None:
    """A file on which LiteRT aborts is to end this process, and not the user's."""
    interpreter = Interpreter(model_path=path, num_threads=1)
    interpreter.allocate_tensors()
    for declared, values in zip(interpreter.get_input_details(), example, strict=True):
        interpreter.set_tensor(declared["index"], np.asarray(values.numpy(), declared["dtype"], order="C"))
    interpreter.invoke()


def convert(job: ConverterJob) -> Reply:
    try:
        program = torch.export.load(job.program)
    except RuntimeError as error:  # such as for another library's operator, which isn't imported here
        raise_if_out_of_memory(error)
        return Reply("model", first_line(error.__cause__ or error))
    blame = Blame(program)
    module = None
    try:
        module = _lowered(program, job.optimise)
        litert_converter.LazyModelExporter(module).to_file(job.output)
        _try_out(job.output, program.example_inputs[0])
    except OSError:
        raise
    except Exception as error:  # an exporter may raise anything
        raise_if_out_of_memory(error)
        return blame.stop(error, module)
    return Reply()
