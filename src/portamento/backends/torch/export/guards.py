"""What torch.export assumed of the free lengths. No runtime's file checks any of it."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from portamento.backends.export import Exportable, FreeAxis

_NEAR = 2048  # so many lengths are tried one by one, at the shortest and on each side of the example
_LONGEST = 2**27  # over two hours of samples


@dataclass(frozen=True)
class Guard:
    holds: Callable[[int], bool]
    """At a length of one axis, while the others are as in the example."""
    file: str
    line: int | None


def _inputs_of(program: ExportedProgram) -> list[Any]:
    given = set(program.graph_signature.user_inputs)
    return [node.meta["val"] for node in program.graph.nodes if node.op == "placeholder" and node.name in given]


def shape_env_of(program: ExportedProgram) -> Any:
    return _inputs_of(program)[0].fake_mode.shape_env


def _conditions(shape_env: Any) -> Iterator[tuple[Any, str, int | None]]:
    for guard in shape_env.guards:
        frame = guard.sloc.framework_loc
        yield guard.expr, getattr(frame, "filename", ""), getattr(frame, "lineno", None)
    for assertions in shape_env.deferred_runtime_asserts.values():
        for assertion in assertions:
            yield assertion.expr, "", None
    for symbol, limits in shape_env.var_to_range.items():
        if limits.is_int and limits.lower.is_Integer:
            yield sympy.Ge(symbol, limits.lower, evaluate=False), "", None
        if limits.is_int and limits.upper.is_Integer:
            yield sympy.Le(symbol, limits.upper, evaluate=False), "", None


def _compiled(formula: str, values: dict[str, int], varied: Sequence[str]) -> Callable[[int], bool]:
    """The formula is sympy's own printing of a condition on whole numbers."""
    test = eval(f"lambda {', '.join(varied)}: {formula}", {**SYMPY_INTERP, "math": math, **values})

    @cache
    def holds(length: int) -> bool:
        try:
            return bool(test(*[length] * len(varied)))
        except (ZeroDivisionError, ValueError):
            return False

    return holds


def guards_on(axis: FreeAxis, program: ExportedProgram, exportable: Exportable) -> list[Guard]:
    values, varied = {}, set()
    for name, tensor in zip(exportable.inputs, _inputs_of(program), strict=True):
        for at, size in enumerate(tensor.shape):
            if isinstance(size, torch.SymInt):
                values[str(size.node._expr)] = int(size.node.hint)
                if axis.places.get(name) == at:
                    varied.add(str(size.node._expr))
    shape_env = shape_env_of(program)
    # torch writes one symbol for two that it has found equal, and earlier guards still have the other.
    for symbol, equal in shape_env.replacements.items():
        if equal.is_Symbol and str(equal) in values and str(symbol) not in values:
            values[str(symbol)] = values[str(equal)]
            if str(equal) in varied:
                varied.add(str(symbol))
    guards = {}
    for condition, file, line in _conditions(shape_env):
        symbols = {str(symbol) for symbol in condition.free_symbols}
        if symbols & varied and symbols <= set(values) and condition not in guards:
            formula = PythonPrinter().doprint(condition)
            guards[condition] = Guard(_compiled(formula, values, sorted(varied)), file, line)
    return list(guards.values())


def lengths_to_try(axis: FreeAxis, example: int) -> list[int]:
    """In order. They are dense where a rule on divisibility would show, and then ever further apart."""
    step = axis.multiple
    first = axis.least + (example - axis.least) % step
    near = {*range(first, first + _NEAR * step, step), *range(example - _NEAR * step, example + _NEAR * step, step)}
    far = {example + sign * step * round(1.05**power) for power in range(400) for sign in (1, -1)}
    return sorted(length for length in near | far if first <= length <= (axis.most or _LONGEST))


def nearest_breach(guard: Guard, lengths: Sequence[int], step: int) -> int | None:
    """The first length at which it fails, going away from the example, with which `lengths` begins."""
    for index, length in enumerate(lengths):
        if index and not guard.holds(length):
            good = lengths[index - 1]
            while abs(length - good) > step:
                middle = good + (length - good) // step // 2 * step
                good, length = (middle, length) if guard.holds(middle) else (good, middle)
            return length
    return None
