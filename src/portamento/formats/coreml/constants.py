"""A program's constants as lazy tensors: the `constexpr_` operators are ways to compress a weight."""

from collections.abc import Callable
from functools import partial

import numpy as np

from portamento.errors import PortamentoError, first_line
from portamento.formats.coreml.blobs import unpack
from portamento.formats.coreml.program import Operation, Program, numpy_type
from portamento.formats.storage import valid_shape
from portamento.tensors import Array, Rounded, Shape, Tensor
from portamento.tensors.dtypes import FLOAT32, is_float, ulp

Expanded = tuple[Array, Callable[[Array], Array]]
"""The dense values, and for the values that they were made from, how far off each may rightly be."""


def _spread(blocks: Array, shape: Shape) -> Array:
    """One value for each block, so that it broadcasts against `shape`."""
    for axis, (count, length) in enumerate(zip(blocks.shape, shape, strict=False)):
        blocks = blocks.repeat(length // count, axis) if 1 < count < length else blocks
    return blocks


def _blockwise_shift_scale(data: Array, scale: Array, offset: Array | None = None) -> Expanded:
    values, step = data.astype(FLOAT32), _spread(scale.astype(FLOAT32), data.shape)
    if offset is not None:
        values -= _spread(offset.astype(FLOAT32), data.shape)
    values *= step
    # A scale that was itself rounded moves the far end of the grid; one in float16 may even be subnormal.
    drift = _spread(np.spacing(np.abs(scale)).astype(FLOAT32), data.shape) * 255
    return values, lambda exact: np.abs(step) / 2 + drift


def _affine_dequantize(quantized_data: Array, zero_point: Array, scale: Array, axis: Array) -> Expanded:
    along = [-1 if n == axis % quantized_data.ndim else 1 for n in range(quantized_data.ndim)]
    return _blockwise_shift_scale(quantized_data, scale.reshape(along), zero_point.reshape(along))


def _lut_to_dense(indices: Array, lut: Array, shape: Array | None = None, vector_axis: Array | None = None) -> Expanded:
    if shape is not None:  # before iOS 18: one table, and packed indices
        indices = unpack(indices, lut.size.bit_length() - 1, tuple(shape.tolist()))
        lut = lut.reshape(*[1] * indices.ndim, -1, 1)
    tables = lut.reshape(-1, *lut.shape[-2:])
    which = _spread(np.arange(len(tables)).reshape(lut.shape[:-2]), indices.shape)

    def laid_out(entries: Array) -> Array:
        axis = 0 if vector_axis is None else int(vector_axis) % indices.ndim
        moved = np.moveaxis(entries[which, indices], -1, axis + 1)
        return moved.reshape(*indices.shape[:axis], -1, *indices.shape[axis + 1 :])

    def slack(exact: Array) -> Array:
        """Half the table's widest gap, and however far a value is beyond its ends."""
        ordered = np.sort(tables.astype(FLOAT32), axis=1)
        parts = ordered[:, :1], ordered[:, -1:], np.diff(ordered, axis=1).max(axis=1, keepdims=True)
        least, most, gap = (laid_out(np.broadcast_to(part, tables.shape)) for part in parts)
        return np.asarray(gap / 2 + np.abs(exact - exact.clip(least, most)))

    return laid_out(tables), slack


def _sparse_to_dense(nonzero_data: Array, mask: Array, shape: Array | None = None) -> Expanded:
    kept = (mask if shape is None else unpack(mask, 1, tuple(shape.tolist()))).astype(bool)
    values = np.zeros(kept.shape, nonzero_data.dtype)
    values[kept] = nonzero_data
    return values, lambda exact: np.where(kept, 0, np.abs(exact))


def _cast(source_val: Array, output_dtype: Array) -> Expanded:
    return source_val, lambda exact: np.abs(exact) * ulp(source_val.dtype) + 2.0**-24


EXPANDERS: dict[str, Callable[..., Expanded]] = {
    "constexpr_blockwise_shift_scale": _blockwise_shift_scale,
    "constexpr_affine_dequantize": _affine_dequantize,
    "constexpr_lut_to_dense": _lut_to_dense,
    "constexpr_sparse_to_dense": _sparse_to_dense,
    "constexpr_cast": _cast,
}


def _expand(operation: Operation, operands: dict[str, Tensor]) -> Expanded:
    if operation.kind not in EXPANDERS:
        raise PortamentoError(
            f"{operation.name} is stored by the operator {operation.kind}, which can't be read",
            "Give the model from before that compression.",
        )
    try:
        values, slack = EXPANDERS[operation.kind](**{key: tensor.read() for key, tensor in operands.items()})
        if values.shape != operation.outputs[0].shape:
            raise ValueError(f"it has the shape {values.shape}, not {operation.outputs[0].shape}")
    except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
        raise PortamentoError(
            f"{operation.name} can't be decompressed ({first_line(error)})", "The program is damaged. Copy it again."
        ) from error
    return values.astype(numpy_type(operation.outputs[0].dtype), copy=False), slack


def _fits(expand: Callable[[], Expanded], exact: Array) -> bool:
    values, slack = expand()
    rounding = np.spacing(np.abs(values)) if is_float(values.dtype) else 0
    return values.shape == exact.shape and bool((np.abs(exact - values) <= slack(exact) + rounding).all())


def _compressed(operation: Operation, operands: dict[str, Tensor]) -> Rounded:
    stored = operands.get("data") or operands.get("quantized_data") or operands.get("source_val")
    scheme = stored.dtype.name if stored else "sparse" if "sparse" in operation.kind else "palettised"
    output, expand = operation.outputs[0], partial(_expand, operation, operands)
    shape, dtype = valid_shape(output.shape), numpy_type(output.dtype)
    return Rounded(shape, dtype, lambda: expand()[0], scheme, partial(_fits, expand))


def constants_of(program: Program) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for operation in (one for one in program.operations if one.is_constant):
        given = operation.arguments.items()
        operands = {key: value if isinstance(value, Tensor) else found[str(value)] for key, value in given}
        if operation.kind != "const":
            found |= dict.fromkeys((one.name for one in operation.outputs), _compressed(operation, operands))
        elif "val" in operands:
            found[operation.name] = operands["val"]
    return found
