"""How large an array is, and how far two arrays are apart."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from portamento.tensors.dtypes import is_float
from portamento.tensors.tensor import Array

_STEP = 2**16
_SQUARES_FIT = (1e-12, 1e12)  # beyond these, squares of float32 may vanish or overflow
_HUGE = 5e3  # half of the smallest mask in use, -1e4
_APART = 20  # a mask is at least this many times the largest value beside it
_BEYOND_SIGNAL = 1e29


@dataclass(frozen=True)
class Size:
    """The largest magnitude in an array, and its root mean square."""

    peak: float = 0.0
    rms: float = 0.0

    def __or__(self, other: "Size") -> "Size":
        return Size(max(self.peak, other.peak), max(self.rms, other.rms))

    def __and__(self, other: "Size") -> "Size":
        return Size(min(self.peak, other.peak), min(self.rms, other.rms))

    def __mul__(self, factor: float) -> "Size":
        return Size(self.peak * factor, self.rms * factor)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.peak)


def _size(blocks: Iterable[Array]) -> Size:
    peak, energy, count = 0.0, 0.0, 0
    with np.errstate(all="ignore"):
        for block in blocks:
            real = np.abs(block) if block.dtype.kind == "c" else block
            highest = abs(max(float(real.max()), -float(real.min())))
            if not math.isfinite(highest):
                return Size(math.inf, math.inf)
            if _SQUARES_FIT[0] < highest < _SQUARES_FIT[1]:
                energy += float(np.einsum("i,i", real, real))
            elif highest:
                scaled = real / highest
                energy += float(np.einsum("i,i", scaled, scaled)) * highest * highest
            peak, count = max(peak, highest), count + block.size
    return Size(peak, math.sqrt(energy / count) if count else 0.0)


def numeric(values: Array) -> Array:
    """In a dtype that NumPy computes in without loss."""
    if values.dtype.kind == "c" or (values.dtype.kind == "f" and values.itemsize >= 4):
        return values
    return values.astype(np.float32 if is_float(values.dtype) else np.float64)


def size_of(values: Array) -> Size:
    flat = values.ravel("K")
    return _size(numeric(flat[start : start + _STEP]) for start in range(0, flat.size, _STEP))


def gap(a: Array, b: Array) -> Size:
    left, right = a.reshape(-1), b.reshape(-1)
    steps = range(0, left.size, _STEP)
    return _size(numeric(left[n : n + _STEP]) - numeric(right[n : n + _STEP]) for n in steps)


def masked(values: Array) -> Array | None:
    """Where an array holds a mask's values, such as -1e9 or -inf, and not signal. None if it holds none."""
    if not is_float(values.dtype) or not values.size:
        return None
    values = numeric(values)
    if values.min() > -_HUGE and values.max() < _HUGE:
        return None
    magnitude = np.abs(values)
    huge = magnitude >= _HUGE
    rest = magnitude[magnitude < _HUGE]
    if rest.size and huge.any() and magnitude[huge].min() >= _APART * rest.max():
        return np.asarray(huge)
    # Signal can be large too, as a power spectrum is. Then only what no signal reaches is a mask.
    beyond = magnitude >= _BEYOND_SIGNAL
    return np.asarray(beyond) if beyond.any() else None
