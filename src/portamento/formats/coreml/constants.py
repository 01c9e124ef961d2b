"""A program's constants as lazy tensors: the `constexpr_` operators are ways to compress a weight.

Each gives its dense values, and the bounds of what they can have been made from. One may feed another.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from portamento.errors import PortamentoError, first_line
from portamento.formats.coreml import cells
from portamento.formats.coreml.blobs import Packed, unpack
from portamento.formats.coreml.program import MilOperation, Program, numpy_type
from portamento.formats.storage import valid_shape
from portamento.tensors import Array, Computed, Rounded, Shape, Tensor, ops
from portamento.tensors.dtypes import FLOAT32
from portamento.tensors.tensor import Bounds


@dataclass(frozen=True)
class Expanded:
    values: Callable[[], Array]
    bounds: Callable[[], Bounds]


def _spread(blocks: Array, shape: Shape) -> Array:
    """One value for each block, so that it broadcasts against `shape`."""
    for axis, (count, length) in enumerate(zip(blocks.shape, shape, strict=False)):
        blocks = blocks.repeat(length // count, axis) if 1 < count < length else blocks
    return blocks


def _blockwise_shift_scale(data: Tensor, scale: Tensor, offset: Tensor | None = None) -> Expanded:
    step = _spread(scale.read(), data.shape)
    shift = FLOAT32.type(0) if offset is None else _spread(offset.read().astype(FLOAT32), data.shape)

    def values() -> Array:
        dense = data.read().astype(FLOAT32)
        if offset is not None:
            dense -= shift
        dense *= step.astype(FLOAT32)
        return dense

    def bounds() -> Bounds:
        low, high = cells.of_stored(data)
        return cells.scaled((low - shift, high - shift), data.read() - shift, step)

    return Expanded(values, bounds)


def _affine_dequantize(quantized_data: Tensor, zero_point: Tensor, scale: Tensor, axis: Tensor) -> Expanded:
    rank = len(quantized_data.shape)
    along = int(axis.read()) % rank

    def per_channel(tensor: Tensor) -> Tensor:
        return ops.reshape(tensor, tuple(tensor.size if n == along else 1 for n in range(rank)))

    return _blockwise_shift_scale(quantized_data, per_channel(scale), per_channel(zero_point))


def _lut_to_dense(
    indices: Tensor, lut: Tensor, shape: Tensor | None = None, vector_axis: Tensor | None = None
) -> Expanded:
    chosen, layout = indices.read(), lut.shape
    if shape is not None:  # before iOS 18: one table, and packed indices
        chosen = unpack(chosen, lut.size.bit_length() - 1, tuple(shape.read().tolist()))
        layout = (*[1] * chosen.ndim, lut.size, 1)
    tables = lut.read().reshape(-1, *layout[-2:])  # (tables, entries, components)
    which = _spread(np.arange(len(tables)).reshape(layout[:-2]), chosen.shape)
    axis = 0 if vector_axis is None else int(vector_axis.read()) % chosen.ndim

    def laid_out(entries: Array) -> Array:
        moved = np.moveaxis(entries[which, chosen], -1, axis + 1)
        return moved.reshape(*chosen.shape[:axis], -1, *chosen.shape[axis + 1 :])

    def bounds() -> Bounds:
        low, high = cells.of_palettes(tables, cells.largest_error(lut).reshape(tables.shape))
        return laid_out(low), laid_out(high)

    return Expanded(partial(laid_out, tables), bounds)


def _scattered(values: Array, kept: Array, fill: float = 0) -> Array:
    dense = np.full(kept.shape, fill, values.dtype)
    dense[kept] = values
    return dense


def _sparse_to_dense(nonzero_data: Tensor, mask: Tensor, shape: Tensor | None = None) -> Expanded:
    kept = (mask.read() if shape is None else unpack(mask.read(), 1, tuple(shape.read().tolist()))).astype(bool)

    def bounds() -> Bounds:
        """Pruning by blocks, or n of every m, drops weights of any size."""
        low, high = cells.of_stored(nonzero_data)
        return _scattered(low, kept, -np.inf), _scattered(high, kept, np.inf)

    return Expanded(lambda: _scattered(nonzero_data.read(), kept), bounds)


def _where_kept(expand: Callable[[Tensor], Expanded], codes: Tensor, mask: Tensor) -> Expanded:
    """Only the codes of weights that weren't pruned are stored, but a scale or a table goes by the dense place."""
    kept = mask.read().astype(bool)
    dense = expand(Packed(kept.shape, cells.stored_type(codes), lambda: _scattered(codes.read(), kept)))

    def bounds() -> Bounds:
        low, high = dense.bounds()
        return low[kept], high[kept]

    return Expanded(lambda: dense.values()[kept], bounds)


def _sparse_blockwise_shift_scale(
    data_mask: Tensor, nonzero_data: Tensor, scale: Tensor, offset: Tensor | None = None
) -> Expanded:
    return _where_kept(partial(_blockwise_shift_scale, scale=scale, offset=offset), nonzero_data, data_mask)


def _lut_to_sparse(indices_mask: Tensor, indices_nonzero_data: Tensor, lut: Tensor) -> Expanded:
    return _where_kept(partial(_lut_to_dense, lut=lut), indices_nonzero_data, indices_mask)


def _cast(source_val: Tensor, output_dtype: Tensor) -> Expanded:
    return Expanded(source_val.read, partial(cells.of_stored, source_val))


EXPANDERS: dict[str, Callable[..., Expanded]] = {
    "constexpr_blockwise_shift_scale": _blockwise_shift_scale,
    "constexpr_affine_dequantize": _affine_dequantize,
    "constexpr_lut_to_dense": _lut_to_dense,
    "constexpr_sparse_to_dense": _sparse_to_dense,
    "constexpr_sparse_blockwise_shift_scale": _sparse_blockwise_shift_scale,
    "constexpr_lut_to_sparse": _lut_to_sparse,
    "constexpr_cast": _cast,
}


def _values(operation: MilOperation, operands: dict[str, Tensor]) -> Array:
    if operation.kind not in EXPANDERS:
        raise PortamentoError(
            f"{operation.name} is stored by the operator {operation.kind}, which can't be read",
            "Give the model from before that compression.",
        )
    output = operation.outputs[-1]
    try:
        values = EXPANDERS[operation.kind](**operands).values()
        if values.shape != output.shape:
            raise ValueError(f"it has the shape {values.shape}, not {output.shape}")
    except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
        raise PortamentoError(
            f"{operation.name} can't be decompressed ({first_line(error)})", "The program is damaged. Copy it again."
        ) from error
    return values.astype(numpy_type(output.dtype), copy=False)


def _bounds(operation: MilOperation, operands: dict[str, Tensor]) -> Bounds:
    values = _values(operation, operands)  # which also refuses what is damaged
    low, high = EXPANDERS[operation.kind](**operands).bounds()
    return np.minimum(low, values), np.maximum(high, values)


def _scheme(operation: MilOperation, operands: dict[str, Tensor]) -> str:
    stored = operands.get("data") or operands.get("quantized_data") or operands.get("source_val")
    if stored is None:
        return "sparse" if "sparse" in operation.kind else "palettised"
    if isinstance(stored, Rounded):
        return stored.scheme
    return stored.kind if isinstance(stored, Packed) else stored.dtype.name


def _compressed(operation: MilOperation, operands: dict[str, Tensor]) -> dict[str, Tensor]:
    *masks, output = operation.outputs
    values, bounds = partial(_values, operation, operands), partial(_bounds, operation, operands)
    dense = Rounded(valid_shape(output.shape), numpy_type(output.dtype), values, _scheme(operation, operands), bounds)
    # An operator on sparse codes hands its mask on, as its first output.
    mask = operands.get("data_mask") or operands.get("indices_mask") or Computed(dense.shape, dense.dtype, values)
    return {one.name: mask for one in masks} | {output.name: dense}


def constants_of(program: Program) -> dict[str, Tensor]:
    found: dict[str, Tensor] = {}
    for operation in (one for one in program.operations if one.is_constant and one.outputs):
        given = operation.arguments.items()
        operands = {key: value if isinstance(value, Tensor) else found[str(value)] for key, value in given}
        if operation.kind != "const":
            found |= _compressed(operation, operands)
        elif "val" in operands:
            found[operation.name] = operands["val"]
    return found
