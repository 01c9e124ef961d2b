"""MLX's affine quantisation, without MLX: each group of a row is `code * scale + bias`."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from portamento.errors import PortamentoError
from portamento.tensors import Array, Rounded, Streamed, Tensor, ops
from portamento.tensors.dtypes import DTYPES, FLOAT16, FLOAT32, DType, ulp
from portamento.tensors.tensor import Bounds

BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (32, 64, 128)
WORD = DTYPES["uint32"]
WORD_BITS = 32

_LEAST_SCALE = np.float32(1e-7)
_HALF_A_STEP = 0.5001


def _grid(low: Array, high: Array, bits: int) -> tuple[Array, Array]:
    """Each group's scale and bias. The grid starts at the end that is further from zero, and has zero on it."""
    from_below = np.abs(low) > np.abs(high)
    start = np.where(from_below, low, high)
    size = np.maximum((high - low) / np.float32(2**bits - 1), _LEAST_SCALE)
    scale = np.where(from_below, size, -size)
    steps_from_zero = np.rint(start / scale)
    at_zero = steps_from_zero == 0
    np.divide(start, steps_from_zero, out=scale, where=~at_zero)
    return scale, np.where(at_zero, np.float32(0), start)


def quantised(weight: Tensor, dtype: DType, bits: int, group_size: int, name: str) -> tuple[Tensor, Tensor, Tensor]:
    """The words, scales and biases that `mx.quantize` gives for a matrix that is cast to `dtype`. `bits` is 4 or 8."""
    rows, columns = weight.shape

    def groups() -> Iterator[Array]:
        return (block.astype(FLOAT32, copy=False).reshape(-1, group_size) for block in ops.row_blocks(weight))

    def rounded(values: Array) -> Array:
        with np.errstate(over="ignore", under="ignore"):
            return values if dtype == weight.dtype else values.astype(dtype).astype(FLOAT32)

    def grid_of(block: Array) -> tuple[Array, Array]:
        # Rounding is slow and keeps the order, so only the extremes need it here.
        low = rounded(block.min(axis=1, keepdims=True))
        high = rounded(block.max(axis=1, keepdims=True))
        if not (np.isfinite(low).all() and np.isfinite(high).all()):
            raise PortamentoError(
                f"{name} holds NaN or values beyond the range of {dtype}, which can't be quantised",
                "Check the source. If its values are only large, add --dtype float32.",
            )
        return _grid(low, high, bits)

    def words() -> Iterator[Array]:
        for block in groups():
            scale, bias = grid_of(block)
            codes = np.rint((rounded(block) - bias) / scale).clip(0, 2**bits - 1).astype(np.uint8).reshape(-1)
            if bits == 4:
                codes = codes[::2] | codes[1::2] << 4
            yield codes.view(WORD)

    def of_the_grid(part: int) -> Iterator[Array]:
        return (grid_of(block)[part].astype(dtype).reshape(-1) for block in groups())

    grid_shape = (rows, columns // group_size)
    return (
        Streamed((rows, columns * bits // WORD_BITS), WORD, words, weight),
        Streamed(grid_shape, dtype, partial(of_the_grid, 0), weight),
        Streamed(grid_shape, dtype, partial(of_the_grid, 1), weight),
    )


def _codes(words: Tensor, bits: int) -> Array:
    """Flat. They follow each other from the low bits up, so that every `bits` bytes hold eight."""
    packed = words.read().view(np.uint8).reshape(-1, bits)
    codes = np.empty((len(packed), 8), np.uint8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        code = packed[:, byte] >> shift
        if shift + bits > 8:
            code |= packed[:, byte + 1] << (8 - shift)
        codes[:, place] = code & (2**bits - 1)
    return codes.reshape(-1)


def _rounding(magnitudes: Array, dtype: DType) -> Array:
    """Twice what storing them may have cost: a half model's weights are rounded before its grids are."""
    least = np.finfo(FLOAT16).smallest_subnormal if dtype == FLOAT16 else 0
    return np.asarray(np.maximum(ulp(dtype) * magnitudes, least), FLOAT32)


def dequantised(words: Tensor, scales: Tensor, biases: Tensor, bits: int) -> Rounded:
    shape = (words.shape[0], words.shape[1] * WORD_BITS // bits)

    def by_group() -> tuple[Array, Array, Array]:
        scale, bias = (tensor.read().astype(FLOAT32).reshape(-1, 1) for tensor in (scales, biases))
        return _codes(words, bits).reshape(scales.size, -1), scale, bias

    def values() -> Array:
        codes, scale, bias = by_group()
        product = codes * scale
        product += bias
        return product.reshape(shape)

    def bounds() -> Bounds:
        codes, scale, bias = by_group()
        step = np.abs(scale)
        scale_error = _rounding(step, scales.dtype)
        reach = (codes + np.float32(1)) * scale_error
        reach += _HALF_A_STEP * step + _rounding(np.abs(bias), biases.dtype)
        if scales.dtype != FLOAT32:
            reach += _LEAST_SCALE
        # Putting zero on a grid can pull its far end in by one step, and what lies beyond that end is clipped.
        clipped = codes == 2**bits - 1
        middle = codes * scale + bias
        low = middle - reach - (clipped & (scale < 0)) * step / 2
        high = middle + reach + (clipped & (scale > 0)) * step / 2
        return low.reshape(shape), high.reshape(shape)

    return Rounded(shape, FLOAT32, values, f"int{bits}", bounds, knows_its_groups=True)
