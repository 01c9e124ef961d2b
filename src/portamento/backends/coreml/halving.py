"""A program with some of its operations in float16, and which of them can't be."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from portamento.formats.coreml.flow import MOVES
from portamento.formats.coreml.hoisting import renamed
from portamento.formats.coreml.program import Argument, Block, MilOperation, Program, Variable, meant
from portamento.tensors import Computed, Held, Tensor
from portamento.tensors.dtypes import FLOAT16, FLOAT32

LARGEST = float(np.finfo(FLOAT16).max)

_PASS_A_MASK_ON = (*MOVES, "add", "sub", "mul", "select", "tile", "concat", "fill", "fill_like", "pad")
_RECURRENT = ("lstm", "gru", "rnn")  # in float16 since iOS 17
_ONLY_FLOAT32 = ("cast", "range_1d", "cumsum", "upsample_bilinear", "upsample_nearest_neighbor")


def _float_constants(operation: MilOperation, constants: Mapping[str, Tensor]) -> Iterator[Tensor]:
    for one in Block((), [operation], ()).walk():
        for given in one.arguments.values():
            for item in given if isinstance(given, tuple) else (given,):
                tensor = item if isinstance(item, Tensor) else constants.get(item)
                if tensor is not None and tensor.dtype == FLOAT32 and tensor.size:
                    yield tensor


def _is_too_large(tensor: Tensor) -> bool:
    sizes = np.abs(tensor.read())
    return bool(((sizes > LARGEST) & np.isfinite(sizes)).any())


def _is_lost(tensor: Tensor) -> bool:
    """A number such as a tiny epsilon or 2π, which could not be told again from its float16."""
    if tensor.size > 1:
        return False
    value = tensor.read().item()
    return not np.isclose(meant(float(FLOAT16.type(value))), value, rtol=2e-7, atol=0)


def unfit_for_float16(program: Program, constants: Mapping[str, Tensor]) -> set[str]:
    """The operations that stay in float32 whatever they cost, by name."""
    carried = program.carried(*program.inputs)  # the rest is arithmetic on positions, which needs its bits
    logged = {name for one in program.operations if one.kind == "log" for name in one.reads()}
    masks: set[str] = set()
    unfit = set()
    for operation in (one for one in program.operations if not one.is_constant):
        own = list(_float_constants(operation, constants))
        masked = any(map(_is_too_large, own)) or not masks.isdisjoint(operation.reads())
        if masked and operation.kind in _PASS_A_MASK_ON:
            masks.add(operation.name)
        kinds = {one.kind for one in Block((), [operation], ()).walk()}
        barred = kinds.intersection(_ONLY_FLOAT32) or (program.ios < 17 and kinds.intersection(_RECURRENT))
        near_log = operation.kind == "log" or (operation.kind == "softmax" and operation.name in logged)
        if masked or barred or near_log or operation.name not in carried or any(map(_is_lost, own)):
            unfit.add(operation.name)
    return unfit


def half_name(name: str) -> str:
    return f"{name}_to_fp16"


def _half_tensor(tensor: Tensor) -> Tensor:
    if tensor.dtype != FLOAT32:
        return tensor
    return Computed(tensor.shape, FLOAT16, lambda: tensor.read().astype(FLOAT16))


def _half_argument(given: Argument, names: Mapping[str, str]) -> Argument:
    if isinstance(given, tuple):
        return tuple(_half_tensor(item) if isinstance(item, Tensor) else names.get(item, item) for item in given)
    return _half_tensor(given) if isinstance(given, Tensor) else renamed(given, names)


def _half_operation(operation: MilOperation, names: Mapping[str, str]) -> MilOperation:
    """`names` give the float16 twin of each float32 variable of the program's top level."""
    outputs = tuple(
        Variable(names.get(one.name, one.name), "fp16", one.shape) if one.dtype == "fp32" else one
        for one in operation.outputs
    )
    blocks = tuple(
        Block(
            block.inputs,
            [_half_operation(one, names) for one in block.operations],
            tuple(names.get(name, name) for name in block.outputs),
        )
        for block in operation.blocks
    )
    arguments = {key: _half_argument(given, names) for key, given in operation.arguments.items()}
    return MilOperation(operation.kind, arguments, outputs, blocks)


def halved(program: Program, chosen: Collection[str]) -> Program:
    """With the operations so named in float16. Its inputs and outputs keep their types."""
    variables = [given.variable for given in program.inputs.values()]
    variables += [output for one in program.operations for output in one.outputs]
    wide = {one.name: one for one in variables if one.dtype == "fp32"}
    twins = {name: half_name(name) for name in wide}
    constants = {one.name: one for one in program.operations if one.kind == "const"}
    operations: list[MilOperation] = []
    made = set(program.inputs)

    def add(operation: MilOperation) -> None:
        operations.append(operation)
        made.update(output.name for output in operation.outputs)

    def provide(name: str, in_half: bool) -> None:
        """Makes the variable, or its twin, just before it is first read."""
        in_half = in_half and name in wide
        wanted = twins[name] if in_half else name
        if wanted in made:
            return
        if name in constants:
            add(_half_operation(constants[name], twins) if in_half else constants[name])
            return
        dtype, source = ("fp16", name) if in_half else ("fp32", twins[name])
        setting = Variable(f"{wanted}_dtype", "string", ())
        add(MilOperation("const", {"val": Held(np.array(dtype))}, (setting,)))
        add(MilOperation("cast", {"x": source, "dtype": setting.name}, (Variable(wanted, dtype, wide[name].shape),)))

    for operation in (one for one in program.operations if one.kind != "const"):
        in_half = operation.name in chosen
        if operation.kind == "shape":  # either twin tells it
            in_half = made.issuperset(map(half_name, operation.reads()))
        for name in operation.reads():
            provide(name, in_half)
        add(_half_operation(operation, twins) if in_half else operation)
    for name in program.outputs:
        provide(name, False)
    return replace(program, operations=operations)
