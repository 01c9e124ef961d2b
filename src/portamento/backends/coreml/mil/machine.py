"""Step through a program. Floats are held in float32, and rounded to float16 wherever the program says so."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from portamento.backends.coreml.mil import (
    activations,
    control,
    layers,
    noise,
    picking,
    recurrent,
    resizing,
    shapes,
    windows,
)
from portamento.errors import PortamentoError, some
from portamento.formats.coreml.constants import EXPANDERS
from portamento.formats.coreml.program import (
    NARROW_BITS,
    Argument,
    Block,
    MilOperation,
    Program,
    Variable,
    meant,
    numpy_type,
)
from portamento.model import Arrays, CannotRun, Overrides
from portamento.model.randomness import Draws
from portamento.model.runner import model_errors
from portamento.tensors import Array, Tensor
from portamento.tensors.dtypes import FLOAT16, FLOAT32, DType, is_float

OPERATORS: dict[str, Callable[..., Any]] = (
    activations.OPERATORS
    | control.OPERATORS
    | layers.OPERATORS
    | picking.OPERATORS
    | recurrent.OPERATORS
    | resizing.OPERATORS
    | shapes.OPERATORS
    | windows.OPERATORS
)

# One loop and the loops inside it may run this many blocks, and more for each value that is in memory when it starts.
_MOST_BLOCKS, _BLOCKS_PER_VALUE = 100_000, 16

Changes = Mapping[int, Mapping[str, Any]]
"""Arguments to replace, by the operation's place in the program."""


def _unknown(program: Program) -> Iterator[str]:
    known = OPERATORS | noise.OPERATORS | control.WITH_BLOCKS | EXPANDERS
    variables = [given.variable for given in program.inputs.values()]
    for variable in variables + [output for one in program.body.walk() for output in one.outputs]:
        if (
            not re.fullmatch(r"bool|string|list|fp(16|32|64)|u?int(8|16|32|64)", variable.dtype)
            and variable.dtype not in NARROW_BITS
        ):
            yield f"the type {variable.dtype}"
    for operation in (one for one in program.body.walk() if one.kind != "const"):
        function = known.get(operation.kind)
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
        if variable.dtype == "list":
            return values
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
        self,
        operation: MilOperation,
        values: Arrays,
        overrides: Overrides,
        changed: Mapping[str, Any],
        draws: Draws,
        turns: Iterator[int] | None = None,
    ) -> None:
        """`turns` has an item for each block that may still run, inside a loop or a branch."""
        arguments = {key: self._argument(given, values, overrides) for key, given in operation.arguments.items()}
        if operation.kind in noise.OPERATORS:
            results: Any = noise.OPERATORS[operation.kind](draws, **arguments | dict(changed))
        elif operation.kind in control.WITH_BLOCKS:
            if turns is None:
                turns = iter(range(_MOST_BLOCKS + _BLOCKS_PER_VALUE * sum(one.size for one in values.values())))
            bodies = [partial(self._block, block, values, overrides, draws, turns) for block in operation.blocks]
            results = control.WITH_BLOCKS[operation.kind](*bodies, **arguments | dict(changed))
        else:
            results = OPERATORS[operation.kind](**arguments | dict(changed))
        for variable, result in zip(
            operation.outputs, results if isinstance(results, list) else [results], strict=True
        ):
            values[variable.name] = self.stored(result, variable, overrides.dtype)

    def _block(
        self,
        block: Block,
        outer: Arrays,
        overrides: Overrides,
        draws: Draws,
        turns: Iterator[int],
        given: Sequence[Array],
    ) -> list[Array]:
        if next(turns, None) is None:
            raise ValueError("the loop doesn't end: it has taken far more turns than its inputs have values")
        values = outer | dict(zip(block.inputs, given, strict=True))
        for operation in block.operations:
            self._step(operation, values, overrides, {}, draws, turns)
        return [self._argument(name, values, overrides) for name in block.outputs]

    def run(
        self, values: Arrays, overrides: Overrides, changes: Changes, start: int = 0
    ) -> Iterator[tuple[int, MilOperation]]:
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
