"""The real numbers that a quantised weight's integers stand for, and those that could have been rounded to them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from portamento.tensors import Array, Rounded, Shape
from portamento.tensors.dtypes import FLOAT32, ulp
from portamento.tensors.tensor import Bounds

_SLACK_ULPS = 2  # of the scale's own type: it was rounded, and so was the division by it
_BIAS_BITS = 32


@dataclass(frozen=True)
class Codes:
    """Integers with their scale and zero point, which broadcast against them. Those that share a scale are a group."""

    values: Array
    scale: Array
    zero: Array


def _reals(codes: Codes) -> Array:
    return np.asarray((codes.values.astype(FLOAT32) - codes.zero.astype(FLOAT32)) * codes.scale.astype(FLOAT32))


def _bounds(codes: Codes, bits: int, signed: bool) -> Bounds:
    scale, zero = codes.scale.astype(FLOAT32), codes.zero.astype(FLOAT32)
    levels = codes.values.astype(FLOAT32) - zero
    reach = 0.5 + (np.abs(levels) + np.abs(zero) + 1) * FLOAT32.type(_SLACK_ULPS * ulp(codes.scale.dtype))
    low, high = levels - reach, levels + reach
    if bits < _BIAS_BITS:  # a bias's step is its layer's, and says nothing about its own range
        shape = (1,) * (levels.ndim - scale.ndim) + scale.shape
        group = tuple(axis for axis, length in enumerate(shape) if length == 1)
        least = -(2 ** (bits - 1)) if signed else 0
        bottom, top = codes.values == least, codes.values == least + 2**bits - 1
        # A scalar is always at its grid's end. Only values in between show that the grid is the original's.
        anchored = (~bottom & ~top & (levels != 0)).any(group, keepdims=True)
        overhang = 0.0 if bits >= 8 else 0.5  # a symmetric grid of few bits is a step short on one side
        low = np.where(bottom, np.where(anchored, -np.inf, low - overhang), low)
        high = np.where(top, np.where(anchored, np.inf, high + overhang), high)
        # A quantiser gives a group of zeros any scale, such as 1, which would let it stand for anything.
        empty = (levels == 0).all(group, keepdims=True) | (scale == 0)
        low, high = np.where(empty, 0, low), np.where(empty, 0, high)
    low, high = low * scale, high * scale
    return np.minimum(low, high).astype(FLOAT32), np.maximum(low, high).astype(FLOAT32)


def rounded(
    shape: Shape, bits: int, signed: bool, read: Callable[[], Codes], arrange: Callable[[Array], Array] = np.asarray
) -> Rounded:
    """`arrange` takes an array that is laid out as the codes are, and lays it out as the weight is."""

    def bounds() -> Bounds:
        low, high = _bounds(read(), bits, signed)
        return arrange(low), arrange(high)

    return Rounded(shape, FLOAT32, lambda: arrange(_reals(read())), f"int{bits}", bounds, knows_its_groups=True)


def rows_scaled(weight: Rounded, factors: Array) -> Rounded:
    """A matrix with each row multiplied by its factor."""
    column = factors.astype(FLOAT32)[:, None]

    def bounds() -> Bounds:
        with np.errstate(invalid="ignore"):
            low, high = (np.where(column == 0, 0, end * column) for end in weight.bounds())
        return np.minimum(low, high), np.maximum(low, high)

    return Rounded(
        weight.shape, FLOAT32, lambda: weight.read() * column, weight.scheme, bounds, weight.knows_its_groups
    )


def in_blocks(codes: Codes, axis: int, block: int) -> Codes:
    """With `axis` split into (blocks, block). A last block that is short is filled with its own last value."""
    values = codes.values
    count = codes.scale.shape[axis]
    filling = [(0, count * block - length if index == axis else 0) for index, length in enumerate(values.shape)]
    values = np.pad(values, filling, "edge").reshape(*values.shape[:axis], count, block, *values.shape[axis + 1 :])
    zero = np.broadcast_to(codes.zero, codes.scale.shape)
    return Codes(values, np.expand_dims(codes.scale, axis + 1), np.expand_dims(zero, axis + 1))


def out_of_blocks(values: Array, axis: int, length: int) -> Array:
    joined = values.reshape(*values.shape[:axis], -1, *values.shape[axis + 2 :])
    return joined[(slice(None),) * axis + (slice(length),)]


def unpacked(packed: Array, bits: int) -> Array:
    """Each byte of the last axis as several values, its lowest bits first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    return np.asarray((packed[..., None] >> shifts) & (2**bits - 1)).reshape(*packed.shape[:-1], -1)
