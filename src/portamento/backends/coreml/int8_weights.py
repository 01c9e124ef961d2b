"""A program with some of its weights stored in int8, with a scale for each channel."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from portamento.backends.coreml.builder import to_int8
from portamento.formats.coreml.program import Argument, MilOperation, Program
from portamento.tensors import Array, Held, Tensor
from portamento.tensors.dtypes import is_float

_LEAST_PER_SCALE = 4  # values; with fewer, the scales take up what the codes save


def _channel_axis(operation: MilOperation, key: str, rank: int, constants: Mapping[str, Tensor]) -> int | None:
    """The axis of an argument along which the operation's outputs lie. None if it is no weight."""
    if key.startswith("weight"):
        return 1 if operation.kind == "conv_transpose" else 0
    if operation.kind == "gather" and key == "x":
        return 0
    if operation.kind != "matmul" or key not in ("x", "y"):
        return None
    setting = operation.arguments.get(f"transpose_{key}")
    flag = setting if isinstance(setting, Tensor) else constants.get(str(setting))
    transposed = flag is not None and bool(flag.read())
    return rank - 1 if (key == "y") != transposed else rank - 2


def channel_axes(program: Program, constants: Mapping[str, Tensor]) -> dict[str, int]:
    """The weights that can be int8, and the axis that has the scales."""
    axes: dict[str, int] = {}
    for operation in program.body.walk():
        for key, name in operation.arguments.items():
            if not isinstance(name, str) or name not in constants:
                continue
            shape = constants[name].shape
            axis = _channel_axis(operation, key, len(shape), constants)
            if axis is None or len(shape) < 2 or not is_float(constants[name].dtype):
                continue
            if constants[name].size >= _LEAST_PER_SCALE * shape[axis]:
                axes.setdefault(name, axis)
    return axes


def codes_and_scales(name: str, weight: Tensor, axis: int) -> tuple[Array, Array]:
    """The scales have the weight's rank and dtype."""
    codes, scales = to_int8(name, Held(np.moveaxis(weight.read(), axis, 0)), weight.dtype)
    return np.ascontiguousarray(np.moveaxis(codes, 0, axis)), np.moveaxis(scales, 0, axis)


def _dequantising(constant: MilOperation, weight: Tensor, axis: int, ios: int) -> MilOperation:
    codes, scales = codes_and_scales(constant.name, weight, axis)
    if ios >= 18:
        newer: dict[str, Argument] = {"data": Held(codes), "scale": Held(scales)}
        return MilOperation("constexpr_blockwise_shift_scale", newer, constant.outputs)
    older: dict[str, Argument] = {
        "quantized_data": Held(codes),
        "scale": Held(scales.ravel()),
        "zero_point": Held(np.zeros(scales.size, np.int8)),
        "axis": Held(np.array(axis, np.int32)),
    }
    return MilOperation("constexpr_affine_dequantize", older, constant.outputs)


def with_int8(program: Program, constants: Mapping[str, Tensor], chosen: Collection[str]) -> Program:
    axes = channel_axes(program, constants)
    operations = [
        _dequantising(one, constants[one.name], axes[one.name], program.ios) if one.name in chosen else one
        for one in program.operations
    ]
    return replace(program, operations=operations)
