"""Say what stopped a conversion, and at which of the model's nodes."""

import re
from traceback import walk_tb
from typing import Any

import torch
from litert_converter.mlir import ir
from torch.export import ExportedProgram

from portamento.backends.litert.converter.job import Reply
from portamento.backends.torch.export.places import is_the_models
from portamento.errors import first_line

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')
_NODE_IN_MLIR = re.compile(r';"\("(\w+)"')
_MLIR_PROBLEM = re.compile(r"failed to legalize operation '[\w.]+'|'[\w.]+' op [^\n]*")
_NO_KERNEL = re.compile(r"STABLEHLO_(\w+)")


def _foreign_operations(module: Any) -> dict[str, str]:
    """What the converter found no operator of LiteRT's for, each with its place as MLIR writes that."""
    found: dict[str, str] = {}

    def visit(operation: Any) -> Any:
        dialect, _, name = operation.name.partition(".")
        if dialect not in ("tfl", "arith", "func", "builtin") or name == "custom":
            found.setdefault(re.sub(r"_v\d+$", "", name), str(operation.location))
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def _failed_node(error: Exception, place: str, program: ExportedProgram) -> torch.fx.Node | None:
    """The passes in Python have it in a frame. Those in MLIR give its name."""
    for frame, _ in list(walk_tb(error.__traceback__))[::-1]:
        node = frame.f_locals.get("node", frame.f_locals.get("n"))
        if isinstance(node, torch.fx.Node) and node.meta.get("nn_module_stack"):
            return node
    names = _NODE_IN_MLIR.findall(place)
    return next((node for node in program.graph.nodes if node.name in names), None)


def stop(error: Exception, program: ExportedProgram, module: Any) -> Reply:
    """`module` is the MLIR, if it came that far."""
    in_mlir = _MLIR_PROBLEM.search(str(error))
    problem, place = in_mlir[0] if in_mlir else first_line(error), str(error)
    if foreign := _foreign_operations(module) if module else {}:
        named = map(str.lower, _NO_KERNEL.findall(str(error)))
        name = next((name for name in named if name in foreign), next(iter(foreign)))
        problem, place = f"LiteRT has no operator for the {name} that this becomes", foreign[name]
    node = _failed_node(error, place, program)
    if node is None:
        return Reply("model", problem)
    layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    own = ((file, int(line)) for file, line in reversed(frames) if is_the_models(file))
    return Reply("model", problem, layers[-1] if layers else "", *next(own, ("", None)))
