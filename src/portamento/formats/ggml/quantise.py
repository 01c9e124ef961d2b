"""Pack values into blocks of 32, to the same bytes as ggml's reference quantisers."""

from collections.abc import Callable
from functools import partial

import numpy as np

from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32

_EXPONENT_BITS = 0x7F800000
_SMALLEST_NORMAL = 2.0**-14  # of float16, below which its spacing stays the same
_SHIFT = 1.5 * 2**13  # float32 has 13 bits more than float16
_UNDER_A_HALF = np.nextafter(FLOAT32.type(0.5), FLOAT32.type(0))


def on_float16_grid(values: Array) -> Array:
    """Float32 values within float16's range, rounded as a cast there and back would, which NumPy is slow at.

    Adding a number whose spacing is float16's, and taking it away again, leaves the rounding to the processor.
    """
    carrier = (values.view(np.int32) & _EXPONENT_BITS).view(FLOAT32)
    np.maximum(carrier, _SMALLEST_NORMAL, out=carrier)
    carrier *= _SHIFT
    rounded = values + carrier
    rounded -= carrier
    return rounded


def _extremes(values: Array) -> Array:
    """Each block's first value of the largest magnitude, with its sign."""
    places = np.abs(values).view(np.int32).argmax(axis=1)  # which orders them alike, and is quicker
    return values[np.arange(len(values)), places][:, None]


def _in_steps(values: Array, steps: Array) -> Array:
    """ggml multiplies by the reciprocal, which doesn't always round as dividing does."""
    return values * np.divide(1, steps, out=np.zeros_like(steps), where=steps != 0)


def _block(steps: Array, *codes: Array) -> Array:
    return np.hstack([steps.astype("<f2").view(np.uint8), *codes])


def _q8_0(values: Array) -> Array:
    steps = np.abs(_extremes(values)) / 127
    scaled = _in_steps(values, steps)
    scaled += np.copysign(_UNDER_A_HALF, scaled)  # with the cast, this rounds halves away from zero
    return _block(steps, scaled.astype(np.int8).view(np.uint8))


def _symmetric(values: Array, bits: int) -> Array:
    middle = 2 ** (bits - 1)
    steps = _extremes(values) / -middle
    scaled = _in_steps(values, steps)
    scaled += middle + 0.5
    codes = np.minimum(scaled, 2**bits - 1, out=scaled).astype(np.uint8)
    # Eight codes at a time: a nibble that is shifted by four bits stays in its own byte.
    words = (codes & 15).view(np.uint64)
    nibbles = (words[:, :2] | words[:, 2:] << 4).view(np.uint8)
    if bits == 4:
        return _block(steps, nibbles)
    return _block(steps, np.packbits(codes > 15, bitorder="little").reshape(-1, 4), nibbles)


QUANTISERS: dict[str, Callable[[Array], Array]] = {
    "q8_0": _q8_0,
    "q5_0": partial(_symmetric, bits=5),
    "q4_0": partial(_symmetric, bits=4),
}
"""Each takes finite float32 values of shape (blocks, 32), and gives (blocks, bytes of a block)."""
