"""Where a program loses precision, and the same program in float32 throughout."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from portamento.formats.coreml.flow import MOVES
from portamento.formats.coreml.program import Argument, CoreMLCheckpoint, MilOperation, Program, Variable, meant
from portamento.model import PLAIN, Artifact, Rounding
from portamento.tensors import Computed, Rounded, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT16, FLOAT32, is_float, is_half

_GRID = ("scale", "zero_point", "axis")


def float_constants(checkpoint: CoreMLCheckpoint) -> Tensors:
    """Those that the program computes with: its weights, and scalars such as an epsilon or a slope."""
    program = checkpoint.program
    used = {name for one in program.operations if not one.is_constant for name in one.reads()} | set(program.outputs)
    constants = checkpoint.constants | checkpoint.tensors
    return {name: tensor for name, tensor in constants.items() if name in used and is_float(tensor.dtype)}


def _computes_in_float16(program: Program) -> bool:
    variables = [output for one in program.body.walk() if not one.is_constant for output in one.outputs]
    variables += [given.variable for given in program.inputs.values()]
    return any(variable.dtype == "fp16" for variable in variables)


class _RoundTrips:
    """Activations that are quantised and then dequantised."""

    def __init__(self, checkpoint: CoreMLCheckpoint) -> None:
        self._checkpoint = checkpoint
        self._readers: dict[str, list[MilOperation]] = defaultdict(list)
        for operation in checkpoint.program.body.walk():
            for name in operation.reads():
                self._readers[name].append(operation)

    def _grid(self, operation: MilOperation) -> list[object]:
        given = (operation.arguments.get(key) for key in _GRID)
        tensors = (one if isinstance(one, Tensor) else self._checkpoint.constants.get(str(one)) for one in given)
        return [0 if tensor is None else tensor.read().tolist() for tensor in tensors]

    def _onward(self, operation: MilOperation) -> Iterator[MilOperation]:
        """All that its codes pass through, up to where they are next computed with."""
        for reader in self._readers[operation.name]:
            yield reader
            if reader.kind in MOVES:
                yield from self._onward(reader)

    def operations(self) -> set[MilOperation]:
        """Codes that come back on another grid, or not at all, are arithmetic of the model's own, and stay."""
        program, found = self._checkpoint.program, set()
        outputs = {name for one in program.body.walk() for block in one.blocks for name in block.outputs}
        outputs.update(program.outputs)
        for start in (one for one in program.body.walk() if one.kind == "quantize"):
            trip = [start, *self._onward(start)]
            ends = [one for one in trip[1:] if one.kind not in MOVES]
            given_out = any(one.name in outputs for one in trip if one not in ends)
            if not given_out and all(one.kind == "dequantize" and self._grid(one) == self._grid(start) for one in ends):
                found.update(trip)
        return found


def _wide_tensor(tensor: Tensor) -> Tensor:
    if not (_is_rounded(tensor) and is_float(tensor.dtype)):
        return tensor
    if tensor.dtype == FLOAT16 and tensor.size == 1:
        return Computed(tensor.shape, FLOAT32, lambda: np.full(tensor.shape, meant(tensor.read().item()), FLOAT32))
    return Computed(tensor.shape, FLOAT32, lambda: tensor.read().astype(FLOAT32, copy=False))


def _is_rounded(tensor: Tensor) -> bool:
    return isinstance(tensor, Rounded) or is_half(tensor.dtype)


def _wide_variable(variable: Variable) -> Variable:
    return replace(variable, dtype="fp32") if variable.dtype == "fp16" else variable


def _wide_argument(given: Argument) -> Argument:
    if isinstance(given, tuple):
        return tuple(_wide_tensor(item) if isinstance(item, Tensor) else item for item in given)
    return _wide_tensor(given) if isinstance(given, Tensor) else given


def _wide_operation(operation: MilOperation, round_trips: set[MilOperation]) -> MilOperation:
    """A cast needs no change: every result takes the type that its variable declares."""
    if operation.is_constant:
        return operation
    arguments = {key: _wide_argument(given) for key, given in operation.arguments.items()}
    if operation not in round_trips:
        blocks = tuple(
            replace(block, operations=[_wide_operation(one, round_trips) for one in block.operations])
            for block in operation.blocks
        )
        return MilOperation(operation.kind, arguments, tuple(map(_wide_variable, operation.outputs)), blocks)
    outputs = tuple(replace(variable, dtype="fp32") for variable in operation.outputs)
    if operation.kind in MOVES:
        return MilOperation(operation.kind, arguments, outputs)
    return MilOperation("identity", {"x": arguments["input"]}, outputs)


def _exact_tensor(exact: Tensor, stored: Tensor) -> Tensor:
    if exact.dtype == FLOAT32 and exact.shape == stored.shape and not isinstance(exact, Rounded):
        return exact
    return Computed(stored.shape, FLOAT32, lambda: exact.read().astype(FLOAT32, copy=False).reshape(stored.shape))


def unrounded(checkpoint: CoreMLCheckpoint, exact: Mapping[str, Tensor]) -> CoreMLCheckpoint:
    """With `exact` in place of the constants so named. Any other float16 scalar is what it was most likely meant as."""
    program, round_trips = checkpoint.program, _RoundTrips(checkpoint).operations()
    constants = {
        name: _exact_tensor(exact[name], stored) if name in exact else _wide_tensor(stored)
        for name, stored in (checkpoint.constants | checkpoint.tensors).items()
    }
    wide = replace(
        program,
        inputs={name: replace(one, variable=_wide_variable(one.variable)) for name, one in program.inputs.items()},
        operations=[_wide_operation(one, round_trips) for one in program.operations],
    )
    weights = {name: constants[name] for name in checkpoint.tensors}
    return replace(checkpoint, tensors=weights, program=wide, constants=constants)


def rounding_of(checkpoint: CoreMLCheckpoint, without: Callable[[Mapping[str, Tensor]], Artifact]) -> Rounding | None:
    program, round_trips = checkpoint.program, _RoundTrips(checkpoint).operations()
    grids = {name for one in round_trips for name in one.reads()}
    grids -= {name for one in program.operations if one not in round_trips for name in one.reads()}
    constants = float_constants(checkpoint).items()
    tensors = {name: tensor for name, tensor in constants if _is_rounded(tensor) and name not in grids}
    half = _computes_in_float16(program)
    if not (tensors or half or round_trips):
        return None
    schemes = Counter(tensor.scheme for tensor in tensors.values() if isinstance(tensor, Rounded))
    plain = "int8" if round_trips else "float16"
    scheme = schemes.most_common(1)[0][0] if schemes else plain
    return Rounding(scheme, without, tensors, in_float16=PLAIN if half else None, calibrated=bool(round_trips))
