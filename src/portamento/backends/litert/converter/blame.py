"""Say what stopped a conversion, and at which of the model's nodes."""

import re
from dataclasses import replace
from traceback import walk_tb
from typing import Any

import torch
from litert_converter.mlir import ir
from torch.export import ExportedProgram

from portamento.backends.litert.converter.job import Reply
from portamento.backends.torch.export.places import is_the_models
from portamento.errors import first_line

_FRAME = re.compile(r'File "([^"\n]+)", line (\d+)')
_NODE = re.compile(r"node:(\w+)")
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


class Blame:
    def __init__(self, program: ExportedProgram) -> None:
        """Each node's name takes the place of its source file, which is all that MLIR's errors quote of it."""
        self._places: dict[str, Reply] = {}
        for node in program.graph.nodes:
            if trace := node.meta.get("stack_trace"):
                layers = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
                own = ((file, int(line)) for file, line in _FRAME.findall(trace)[::-1] if is_the_models(file))
                self._places[node.name] = Reply("model", "", layers[-1] if layers else "", *next(own, ("", None)))
                node.meta["stack_trace"] = f'  File "node:{node.name}", line 1, in forward\n    pass\n'

    def stop(self, error: Exception, module: Any) -> Reply:
        """`module` is the MLIR, if it came that far."""
        in_mlir = _MLIR_PROBLEM.search(str(error))
        problem, place = in_mlir[0] if in_mlir else first_line(error), str(error)
        if foreign := _foreign_operations(module) if module else {}:
            named = map(str.lower, _NO_KERNEL.findall(str(error)))
            name = next((name for name in named if name in foreign), next(iter(foreign)))
            problem, place = f"LiteRT has no operator for the {name} that this becomes", foreign[name]
        # A pass in Python may not quote its node, but has it in a frame.
        held = (frame.f_locals.get("node") for frame, _ in list(walk_tb(error.__traceback__))[::-1])
        traces = [node.stack_trace or "" for node in held if isinstance(node, torch.fx.Node)]
        names = _NODE.findall(" ".join((place, *traces)))
        found = next((self._places[name] for name in names if name in self._places), Reply("model"))
        return replace(found, problem=problem)
