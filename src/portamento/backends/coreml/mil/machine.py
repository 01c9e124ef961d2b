"""Step through a program. Floats are held in float32, and rounded to float16 wherever the program says so."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import numpy as np

from portamento.backends.coreml.mil import activations, layers, noise, shapes, windows
from portamento.errors import PortamentoError, some
from portamento.formats.coreml.constants import EXPANDERS
from portamento.formats.coreml.program import NARROW_BITS, Argument, Operation, Program, Variable, meant, numpy_type
from portamento.model import Arrays, CannotRun, Overrides
from portamento.model.randomness import Draws
from portamento.model.runner import model_errors
from portamento.tensors import Array, Tensor
from portamento.tensors.dtypes import FLOAT16, FLOAT32, DType, is_float

OPERATORS: dict[str, Callable[..., Any]] = (
    activations.OPERATORS | layers.OPERATORS | shapes.OPERATORS | windows.OPERATORS
)

Changes = Mapping[int, Mapping[str, Any]]
"""Arguments to replace, by the operation's place in the program."""


def _unknown(program: Program) -> Iterator[str]:
    variables = [given.variable for given in program.inputs.values()]
    for variable in variables + [output for one in program.operations for output in one.outputs]:
        if (
            not re.fullmatch(r"bool|string|fp(16|32|64)|u?int(8|16|32|64)", variable.dtype)
            and variable.dtype not in NARROW_BITS
        ):
            yield f"the type {variable.dtype}"
    for operation in (one for one in program.operations if one.kind != "const"):
        function = OPERATORS.get(operation.kind) or noise.OPERATORS.get(operation.kind) or EXPANDERS.get(operation.kind)
        if function is None:
            yield f"the operator {operation.kind}"
        else:
            yield from (f"{operation.kind} with {key}" for key in operation.arguments if key not in _takes(function))


@cache
def _takes(function: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


class Machine:
    """Where the overrides name a dtype, every float has that type and nothing is rounded."""

    def __init__(self, program: Program, constants: Mapping[str, Tensor], name: str) -> None:
        if unknown := dict.fromkeys(_unknown(program)):
            raise PortamentoError(
                f"{name} uses {some(unknown)}, which Portamento's Core ML interpreter doesn't have",
                "Nothing was run. Its weights can still be inspected, compared and converted.",
            )
        self.program, self._constants = program, constants
        self.steps = [operation for operation in program.operations if not operation.is_constant]
        self._last_use = {name: index for index, operation in enumerate(self.steps) for name in operation.reads()}
        self._last_use |= dict.fromkeys(program.outputs, len(self.steps))
        self._loaded: Arrays = {}

    def constant(self, name: str, overrides: Overrides) -> Array:
        if name in overrides.weights:
            return np.asarray(overrides.weights[name], overrides.dtype or FLOAT32)
        if name not in self._loaded:
            self._loaded[name] = _held(self._constants[name].read())
        return _widened(self._loaded[name], self._constants[name].dtype, overrides.dtype)

    def stored(self, values: Array, variable: Variable, dtype: DType | None) -> Array:
        declared, values = numpy_type(variable.dtype), np.asarray(values)
        if len(variable.shape) != values.ndim or any(
            length not in (None, found) for length, found in zip(variable.shape, values.shape, strict=True)
        ):
            raise ValueError(f"it has the shape {values.shape}, and the program says {variable.shape}")
        if not is_float(declared):
            return values.astype(declared, copy=False)
        return values.astype(dtype, copy=False) if dtype else _held(values.astype(declared, copy=False))

    def _argument(self, given: Argument, values: Arrays, overrides: Overrides) -> Any:
        if isinstance(given, tuple):
            return [self._argument(item, values, overrides) for item in given]
        if isinstance(given, Tensor):
            found = _widened(_held(given.read()), given.dtype, overrides.dtype)
        else:
            found = values[given] if given in values else self.constant(given, overrides)
        return found.item() if found.dtype.kind == "U" else found

    def _step(
        self, operation: Operation, values: Arrays, overrides: Overrides, changed: Mapping[str, Any], draws: Draws
    ) -> None:
        arguments = {key: self._argument(given, values, overrides) for key, given in operation.arguments.items()}
        if operation.kind in noise.OPERATORS:
            results: Any = noise.OPERATORS[operation.kind](draws, **arguments | dict(changed))
        else:
            results = OPERATORS[operation.kind](**arguments | dict(changed))
        for variable, result in zip(
            operation.outputs, results if isinstance(results, list) else [results], strict=True
        ):
            values[variable.name] = self.stored(result, variable, overrides.dtype)

    def run(
        self, values: Arrays, overrides: Overrides, changes: Changes, start: int = 0
    ) -> Iterator[tuple[int, Operation]]:
        """Works on `values` in place, pausing after each operation. Whatever is no longer needed is then dropped."""
        draws = Draws()
        for index, operation in enumerate(self.steps[start:], start):
            try:
                with model_errors(), np.errstate(all="ignore"):
                    self._step(operation, values, overrides, changes.get(index, {}), draws)
            except CannotRun as error:
                raise CannotRun(f"{operation.kind} failed at {operation.name} ({error})") from error
            yield index, operation
            for name in (*operation.reads(), *(variable.name for variable in operation.outputs)):
                if self._last_use.get(name, index) <= index:
                    values.pop(name, None)


def _held(values: Array) -> Array:
    return values.astype(FLOAT32, copy=False) if is_float(values.dtype) else values


def _widened(values: Array, declared: DType, dtype: DType | None) -> Array:
    if dtype is None or not is_float(declared):
        return values
    return np.asarray(meant(float(values)) if declared == FLOAT16 and not values.shape else values, dtype)
