"""How far two arrays are apart, and whether rounding alone can explain it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32, DType, is_float, ulp

MULTIPLE = 10
"""A layer may differ by this many times the reference's own noise."""
FLOOR_ULPS = 2
LOOSEST_OUTPUT = 0.01
"""However noisy the reference is, an output may not differ by more than this share of its size."""

_STEP = 2**16


@dataclass(frozen=True)
class Size:
    """The largest magnitude in an array, and its root mean square."""

    peak: float = 0.0
    rms: float = 0.0

    def __or__(self, other: "Size") -> "Size":
        return Size(max(self.peak, other.peak), max(self.rms, other.rms))

    def __mul__(self, factor: float) -> "Size":
        return Size(self.peak * factor, self.rms * factor)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.peak)


def _size(blocks: Iterable[Array]) -> Size:
    peak, energy, count = 0.0, 0.0, 0
    with np.errstate(all="ignore"):
        for block in blocks:
            magnitude = np.abs(block)
            highest = float(magnitude.max())
            if not math.isfinite(highest):
                return Size(math.inf, math.inf)
            if highest:
                magnitude /= highest  # squares of float32 would overflow or vanish
                energy += float(np.einsum("i,i", magnitude, magnitude)) * highest * highest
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


@dataclass(frozen=True)
class Tolerance:
    noise: Size
    """Measured, and no lower than the floor."""
    scale: Size

    @classmethod
    def of(cls, reference: Array, noise: Size, output: bool = False) -> "Tolerance":
        scale = size_of(reference)
        if not (is_float(reference.dtype) or reference.dtype.kind == "c") or not scale.finite:
            return cls(Size(), scale)
        # Even a float64 reference is held to float32: the port may well be one.
        floored = noise | scale * (FLOOR_ULPS * ulp(FLOAT32))
        if output and floored.rms * MULTIPLE > LOOSEST_OUTPUT * scale.rms > 0:
            floored *= LOOSEST_OUTPUT * scale.rms / (floored.rms * MULTIPLE)
        return cls(floored, scale)

    def times_noise(self, error: Size) -> float:
        if not error.finite or not self.scale.finite:
            return math.inf
        if not error.peak:
            return 0.0
        return max(error.peak / self.noise.peak, error.rms / self.noise.rms) if self.noise.rms else math.inf

    def relative(self, error: Size) -> float:
        if not error.finite:
            return math.inf
        return error.rms / self.scale.rms if self.scale.rms else math.inf if error.rms else 0.0

    def allows(self, error: Size) -> bool:
        return self.times_noise(error) <= MULTIPLE


def one_ulp_away(values: Array, random: np.random.Generator) -> Array:
    """Zeros stay, since padding is often recognised by them."""
    if not is_float(values.dtype):
        return values
    dtype: DType = values.dtype if values.itemsize <= 4 else FLOAT32
    return np.asarray(numeric(values) * (1 + random.choice([-1, 1], values.shape) * ulp(dtype)), values.dtype)
