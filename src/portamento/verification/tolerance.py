"""Whether rounding alone can explain how far two arrays are apart."""

import math
from dataclasses import dataclass

import numpy as np

from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32, is_float, ulp
from portamento.tensors.size import Size, masked, numeric, size_of

MULTIPLE = 10
"""A layer may differ by this many times the reference's own noise."""
SUSPICIOUS = 100
"""Times a rough measure of the noise. A right layer may pass that tolerance by chance, but not by this much."""
FLOOR_ULPS = 2
LOOSEST_OUTPUT = 0.01
"""However noisy the reference is, an output may not differ by more than this share of its size."""

_SAME_MASK = 1e-5  # of its size: a mask is often added to a score, and the sum rounded


@dataclass(frozen=True)
class Tolerance:
    noise: Size
    """Measured, and no lower than the floor."""
    scale: Size

    @classmethod
    def of(cls, reference: Array, noise: Size, output: bool = False) -> "Tolerance":
        scale = size_of(reference)
        if not is_float(reference.dtype) or not scale.finite:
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


def signal_of(values: Array) -> Array:
    """With zeros where it holds a mask's values."""
    mask = masked(values)
    return values if mask is None else np.where(mask, 0, numeric(values))


def unmasked(reference: Array, port: Array, same: float = _SAME_MASK) -> tuple[Array, Array]:
    """The reference's masked values taken from both, so that they count only where the port has other ones.

    `same` is the share of its size by which a masked value may differ.
    """
    mask = masked(reference) if reference.shape == port.shape else None
    if mask is None:
        return reference, port
    reference, port = numeric(reference), numeric(port)
    with np.errstate(all="ignore"):
        difference = np.where(np.isclose(port, reference, same, 0), 0, port - reference)
    return np.where(mask, 0, reference), np.where(mask, difference, port)
