"""One conversion. It takes the steps of `litert_torch.convert`, which itself starts only from a module."""

import re
from traceback import walk_tb

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from litert_torch import fx_infra
from litert_torch._convert import core, fx_passes, litert_converter, signature

from portamento.backends.litert.converter.builtins import BUILTINS
from portamento.backends.litert.converter.job import Job, Reply
from portamento.backends.litert.rewrites.convs import CONVS
from portamento.backends.litert.rewrites.folding import fold_constants
from portamento.backends.litert.rewrites.operators import OPERATORS
from portamento.backends.litert.rewrites.pooling import POOLS
from portamento.backends.litert.rewrites.recurrences import RECURRENT
from portamento.errors import first_line, raise_if_out_of_memory

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')
_NOT_THE_MODEL = re.compile(r"[/\\](torch|portamento[/\\](backends|exporting))[/\\]|^<")
_MLIR_PLACE = re.compile(r'"([^"\n]+\.py)":(\d+)|(\S+\.py):(\d+):\d+')
_MLIR_PROBLEM = re.compile(r"(?:failed to legalize|'[\w.]+' op )[^\n]*")


def _decomposed(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    table = fx_infra.decomp.pre_convert_decomp()
    table.update(CONVS | POOLS | OPERATORS | RECURRENT | BUILTINS)
    program = fx_infra.safe_run_decompositions(program, table, can_skip=False)
    fold_constants(program)
    return program


def _write(program: torch.export.ExportedProgram, job: Job) -> None:
    torch.manual_seed(0)  # the seeds of the file's noise are drawn from this
    default = signature.Signature("serving_default", torch.nn.Identity(), *program.example_inputs)
    program = _decomposed(program)
    if job.optimise:
        program = core._run_convert_passes(program)
    else:
        program = fx_infra.run_passes(program, [fx_passes.ReduceViewRankPass(), fx_passes.RemoveNonUserOutputsPass()])
    litert_converter.exported_programs_to_flatbuffer([program], [default]).to_file(job.output)


def _try_out(path: str, example: tuple[torch.Tensor, ...]) -> None:
    """A file on which LiteRT aborts is to end this process, and not the user's."""
    interpreter = Interpreter(model_path=path, num_threads=1)
    interpreter.allocate_tensors()
    for declared, values in zip(interpreter.get_input_details(), example, strict=True):
        interpreter.set_tensor(declared["index"], np.asarray(values.numpy(), declared["dtype"], order="C"))
    interpreter.invoke()


def _line_of(node: torch.fx.Node) -> tuple[str, int | None]:
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = ((file, int(line)) for file, line in reversed(frames) if not _NOT_THE_MODEL.search(file))
    return next(own, ("", None))


def _failed_node(error: Exception, program: torch.export.ExportedProgram) -> torch.fx.Node | None:
    """The passes in Python have it in a frame. Those in MLIR quote its line."""
    for frame, _ in list(walk_tb(error.__traceback__))[::-1]:
        node = frame.f_locals.get("node", frame.f_locals.get("n"))
        if isinstance(node, torch.fx.Node) and node.meta.get("nn_module_stack"):
            return node
    quoted = {(found[0] or found[2], found[1] or found[3]) for found in _MLIR_PLACE.findall(str(error))}
    frames = ((node, _FRAME.findall(node.meta.get("stack_trace") or "")) for node in program.graph.nodes)
    return next((node for node, lines in frames if lines and lines[-1] in quoted), None)


def _stop(error: Exception, program: torch.export.ExportedProgram) -> Reply:
    in_mlir = _MLIR_PROBLEM.search(str(error))
    problem = in_mlir[0] if in_mlir else first_line(error)
    node = _failed_node(error, program)
    if node is None:
        return Reply("model", problem)
    layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    return Reply("model", problem, layers[-1] if layers else "", *_line_of(node))


def convert(job: Job) -> Reply:
    try:
        program = torch.export.load(job.program)
    except RuntimeError as error:  # such as for another library's operator, which isn't imported here
        raise_if_out_of_memory(error)
        return Reply("model", first_line(error.__cause__ or error))
    try:
        _write(program, job)
        _try_out(job.output, program.example_inputs[0])
    except OSError:
        raise
    except Exception as error:  # an exporter may raise anything
        raise_if_out_of_memory(error)
        return _stop(error, program)
    return Reply()
