"""Lazy operations on tensors. Each checks shapes at once, and reads nothing until its result is read."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from portamento.errors import PortamentoError
from portamento.tensors.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, is_float
from portamento.tensors.tensor import Array, Computed, Folded, Shape, Streamed, Tensor, blocks_of

_STEP = 64 * 1024  # elements


def _axis(tensor: Tensor, axis: int) -> int:
    if not -len(tensor.shape) <= axis < len(tensor.shape):
        raise ValueError(f"shape {tensor.shape} has no axis {axis}")
    return axis % len(tensor.shape)


def transpose(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    order = [_axis(tensor, axis) for axis in axes]
    if sorted(order) != list(range(len(tensor.shape))):
        raise ValueError(f"axes {list(axes)} are not an order of the axes of shape {tensor.shape}")
    shape = tuple(tensor.shape[axis] for axis in order)
    return Computed(shape, tensor.dtype, lambda: tensor.read().transpose(order))


def flip(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    flipped = tuple({_axis(tensor, axis) for axis in axes})
    return Computed(tensor.shape, tensor.dtype, lambda: np.flip(tensor.read(), flipped))


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    try:
        resolved: Shape = np.broadcast_to(False, tensor.shape).reshape(shape).shape
    except ValueError:
        raise ValueError(f"shape {tensor.shape} can't be reshaped to {tuple(shape)}") from None
    return Streamed(resolved, tensor.dtype, tensor.blocks, tensor)


def split(tensor: Tensor, axis: int, parts: int, sizes: Sequence[int] | None = None) -> list[Tensor]:
    axis = _axis(tensor, axis)
    length = tensor.shape[axis]
    sizes = sizes or [length // parts] * parts
    if len(sizes) != parts or sum(sizes) != length:
        raise ValueError(f"axis {axis} of shape {tensor.shape} doesn't split into {parts} parts of {list(sizes)}")

    def part(stop: int, size: int) -> Tensor:
        index = (slice(None),) * axis + (slice(stop - size, stop),)
        shape = (*tensor.shape[:axis], size, *tensor.shape[axis + 1 :])
        return Computed(shape, tensor.dtype, lambda: tensor.read()[index])

    return [part(stop, size) for stop, size in zip(accumulate(sizes), sizes, strict=True)]


def join(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis = _axis(first, axis)
    if len({(len(p.shape), p.shape[:axis], p.shape[axis + 1 :], p.dtype) for p in parts}) > 1:
        raise ValueError(f"{', '.join(f'{p.dtype} {p.shape}' for p in parts)} can't be joined on axis {axis}")
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    if axis == 0:
        return Streamed(shape, first.dtype, lambda: (block for p in parts for block in p.blocks()), *parts)
    return Computed(shape, first.dtype, lambda: np.concatenate([part.read() for part in parts], axis))


def _norm(values: Array, kept: Shape) -> Array:
    """The Euclidean norm, over the axes where `kept` is 1, summed in float64."""
    axes = list(range(values.ndim))
    own = [axis for axis in axes if kept[axis] != 1]
    if values.dtype.itemsize < 4:
        return np.sqrt(np.square(values, dtype=FLOAT32).sum(tuple(set(axes) - set(own)), FLOAT64)).reshape(kept)
    return np.sqrt(np.einsum(values, axes, values, axes, own, dtype=FLOAT64)).reshape(kept)


def fold_weight_norm(gain: Tensor, direction: Tensor) -> Tensor:
    """gain * direction / |direction|. The gain's shape says which axes the norm runs over."""
    kept = gain.shape or (1,) * len(direction.shape)
    if len(kept) != len(direction.shape) or any(k not in (1, n) for k, n in zip(kept, direction.shape, strict=True)):
        raise ValueError(f"a gain of shape {gain.shape} doesn't fit a direction of shape {direction.shape}")

    def compute() -> Array:
        values = direction.read()
        working = FLOAT64 if values.dtype == FLOAT64 else FLOAT32
        factor = gain.read().astype(FLOAT64).reshape(kept) / _norm(values, kept)
        return np.multiply(values, factor.astype(working), out=np.empty_like(values), casting="unsafe")

    return Folded(direction.shape, direction.dtype, compute, direction.size // max(gain.size, 1))


def unfold_weight_norm(weight: Tensor, axis: int) -> list[Tensor]:
    """A gain and a direction that fold back into `weight`; `axis` is torch's `dim`."""
    axis = _axis(weight, axis)
    kept = tuple(length if index == axis else 1 for index, length in enumerate(weight.shape))
    # A gain rounded to half precision would no longer cancel the direction's norm.
    dtype = FLOAT64 if weight.dtype == FLOAT64 else FLOAT32
    return [Computed(kept, dtype, lambda: _norm(weight.read(), kept).astype(dtype)), weight]


def even_blocks(tensor: Tensor, length: int = _STEP) -> Iterator[Array]:
    """Blocks of one fixed length, so that tensors from different files can be walked in step."""
    pending = np.empty(min(length, tensor.size), tensor.dtype)
    filled = 0
    for block in tensor.blocks():
        while block.size:
            taken = min(block.size, pending.size - filled)
            pending[filled : filled + taken] = block[:taken]
            block, filled = block[taken:], filled + taken
            if filled == pending.size:
                yield pending
                filled = 0
    if filled:
        yield pending[:filled]


def row_blocks(tensor: Tensor, elements: int = _STEP) -> Iterator[Array]:
    """(rows, the other axes flattened) blocks of about so many elements. Each is valid until the next is taken."""
    row = max(math.prod(tensor.shape[1:]), 1)
    for block in even_blocks(tensor, max(elements // row, 1) * row):
        yield block.reshape(-1, row)


def mean(tensors: Sequence[Tensor]) -> Tensor:
    """The element-wise mean, summed in float64."""
    first = tensors[0]
    working = np.dtype(np.complex128) if first.dtype.kind == "c" else FLOAT64

    def blocks() -> Iterator[Array]:
        for group in zip(*map(even_blocks, tensors), strict=True):
            total = group[0].astype(working)
            for block in group[1:]:
                total += block.astype(working)
            yield (total / len(group)).astype(first.dtype)

    return Streamed(first.shape, first.dtype, blocks, *tensors)


def cast(tensor: Tensor, dtype: DType, name: str) -> Tensor:
    """Round to nearest even, as torch does. `name` is for the message when a value doesn't fit."""
    if tensor.dtype == dtype or not is_float(tensor.dtype):
        return tensor

    def blocks() -> Iterator[Array]:
        for block in tensor.blocks():
            try:
                with np.errstate(over="raise", under="ignore", invalid="ignore"):
                    # torch goes through float32, so float64 is rounded twice.
                    rounded = block.astype(FLOAT32, copy=False).astype(dtype, copy=False)
            except FloatingPointError:
                values = block.astype(FLOAT64)
                raise PortamentoError(
                    f"{name} holds {np.abs(values[np.isfinite(values)]).max():.6g}, beyond the range of {dtype}",
                    "Use --dtype bfloat16, which has the range of float32." if dtype == FLOAT16 else "",
                    "To keep every tensor as it is, leave --dtype out.",
                ) from None
            yield rounded

    return Streamed(tensor.shape, dtype, blocks, tensor)


def constant(shape: Shape, dtype: DType, value: float = 0.0) -> Tensor:
    return Streamed(shape, dtype, lambda: blocks_of(np.broadcast_to(np.array(value, dtype), math.prod(shape))))
