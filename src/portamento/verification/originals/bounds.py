"""What could have been rounded to a stored value."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from portamento.tensors import Array, Computed, Rounded, Shape, Tensor
from portamento.tensors.dtypes import FLOAT16, FLOAT32, FLOAT64, DType, is_float

ARITHMETIC = 1e-6
"""As a share of a value: the few float32 ulps by which two right computations of it differ."""

SATURATED = (65504.0, 1e4)
"""Where converters to float16 stop large values."""
MASK = 1e8
"""From this size on, a number stands for infinity."""
_RAISED = (2.0**-24, 2.0**-23)  # and where they stop tiny ones, which would become zero: 5.96e-8 and 1e-7
_STEP = 64 * 1024  # elements


def is_narrow(dtype: DType) -> bool:
    return dtype.itemsize <= 2 and is_float(dtype)


@dataclass(frozen=True)
class RoundedValues:
    """Rounded values, each with the least and the most that it can stand for. All three have one shape."""

    values: Array
    low: Array
    high: Array

    @property
    def shape(self) -> Shape:
        return self.values.shape

    @property
    def size(self) -> int:
        return self.values.size

    def __getitem__(self, index: Any) -> "RoundedValues":
        return RoundedValues(self.values[index], self.low[index], self.high[index])

    def reshape(self, *shape: int) -> "RoundedValues":
        return RoundedValues(self.values.reshape(shape), self.low.reshape(shape), self.high.reshape(shape))

    def holds(self, exact: Array, leeway: Array | float = 0.0, margin: Array | float = 0.0) -> Array:
        """Which elements are within their bounds, give or take the share `leeway` and the amount `margin`."""
        with np.errstate(invalid="ignore", over="ignore"):
            reach = np.abs(exact) * (ARITHMETIC + leeway) + margin
            inside = (exact + reach >= self.low) & (exact - reach <= self.high)
            if not np.isfinite(reach).all():
                inside = np.where(np.isinf(exact), (exact >= self.low) & (exact <= self.high), inside)
                inside |= np.isnan(exact) & np.isnan(self.values)
        return np.asarray(inside)

    def fits(self, exact: Array, leeway: float = 0.0, margin: Array | float = 0.0) -> bool:
        flat, exact = self.reshape(-1), exact.reshape(-1)
        margins = np.broadcast_to(np.reshape(margin, -1), exact.shape)
        steps = (slice(start, start + _STEP) for start in range(0, self.size, _STEP))
        for step in steps:
            part, some = flat[step], exact[step]
            outside = ~((some >= part.low) & (some <= part.high))
            if outside.any() and not part[outside].holds(some[outside], leeway, margins[step][outside]).all():
                return False
        return True

    def distance(self, exact: Array) -> float:
        """For choosing among candidates that fit. A mask's size would drown the rest, so each element's is limited."""
        with np.errstate(invalid="ignore", over="ignore"):
            gaps = np.abs(exact.reshape(self.shape) - self.values)
        return float(np.nansum(np.minimum(gaps, SATURATED[0]), dtype=FLOAT64))

    def closed(self) -> "RoundedValues":
        """With each open end as far from the value as the other end is."""
        with np.errstate(invalid="ignore", over="ignore"):
            below, above = self.values - self.low, self.high - self.values
            half_step = np.nan_to_num(np.fmin(below, above), posinf=0.0)
            low = np.where(np.isfinite(below), self.low, self.values - half_step)
            high = np.where(np.isfinite(above), self.high, self.values + half_step)
        return RoundedValues(self.values, low, high)

    def chance(self, spread: float) -> float:
        """Roughly how likely unrelated values of this standard deviation are to fit."""
        closed = self.closed()
        with np.errstate(invalid="ignore", divide="ignore", over="ignore", under="ignore"):
            shares = (closed.high - closed.low).astype(FLOAT64) / (2.5 * spread)
            telling = np.isfinite(shares) & (shares > 0) & (self.values != 0)
            return float(np.minimum(shares[telling], 1).prod())

    def spread(self) -> float:
        values = self.values.reshape(-1)[:: self.size // 4096 | 1]
        values = values[np.abs(values) < min(SATURATED)]
        return float(values.std(dtype=FLOAT64)) if values.size else 0.0


@cache
def _grid(dtype: DType) -> RoundedValues:
    """Every value of a narrow float, by its bits."""
    with np.errstate(invalid="ignore", over="ignore"):
        values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).astype(FLOAT32)
        steps = np.unique(values[np.isfinite(values)]).astype(FLOAT64)
        top = steps[-1] + (steps[-1] - steps[-2]) / 2
        edges = np.concatenate([[-np.inf], (steps[1:] + steps[:-1]) / 2, [np.inf]])
    # The ends are open, since a cast may saturate.
    place = np.searchsorted(steps, np.where(np.isnan(values), 0, values)).clip(max=steps.size - 1)
    low, high = edges[place], edges[place + 1]
    low[values == np.inf] = top
    high[values == -np.inf] = -top
    low[np.isnan(values)] = high[np.isnan(values)] = np.nan
    if dtype == FLOAT16:
        high[np.isin(values, SATURATED)] = np.inf
        low[np.isin(-values, SATURATED)] = -np.inf
        low[np.isin(values, _RAISED)] = np.finfo(FLOAT32).tiny
        high[np.isin(-values, _RAISED)] = -np.finfo(FLOAT32).tiny
    return RoundedValues(values, low.astype(FLOAT32), high.astype(FLOAT32))


def _looked_up(values: Array) -> RoundedValues:
    grid, bits = _grid(values.dtype), values.reshape(-1).view(f"u{values.dtype.itemsize}")
    found = [np.empty(values.size, FLOAT32) for _ in range(3)]
    for start in range(0, values.size, _STEP):
        places = bits[start : start + _STEP].astype(np.intp)
        for table, into in zip((grid.values, grid.low, grid.high), found, strict=True):
            table.take(places, out=into[start : start + _STEP], mode="wrap")  # the mode that checks nothing
    return RoundedValues(*found).reshape(*values.shape)


def _without_idle_steps(stored: RoundedValues) -> RoundedValues:
    """A quantiser gives a block of zeros any step, often 1. Taken at its word, that would let any lost weight fit."""
    zeros = stored.values == 0
    if not zeros.any():
        return stored
    steps = stored.high[zeros] - stored.low[zeros]
    largest = max(stored.values.max(), -stored.values.min())
    idle = (np.isfinite(steps) & (steps > 2 * largest)) | (largest == 0)
    ones = np.abs(steps - 1) < 0.01
    if ones.any() and not (np.abs(stored.high[~zeros] - stored.low[~zeros] - 1) < 0.01).any():
        idle |= ones
    if not idle.any():
        return stored
    zeros[zeros.copy()] = idle
    return RoundedValues(stored.values, np.where(zeros, 0, stored.low), np.where(zeros, 0, stored.high))


def _has_only_ends(stored: RoundedValues) -> bool:
    """A quantised scalar is the end of its own grid. Nothing inside the grid then speaks for a candidate beyond it."""
    for some in (stored.reshape(-1)[:256], stored):
        if (np.isfinite(some.low) & np.isfinite(some.high) & (some.values != 0)).any():
            return False
    distinct = np.unique(stored.values[stored.values != 0]).size
    return not 2 <= distinct <= stored.size // 8  # a palette of one bit is all ends too, but they are shared


def read_stored(tensor: Tensor) -> RoundedValues:
    """With at least one axis."""
    values = np.atleast_1d(tensor.read())
    if isinstance(tensor, Rounded):
        low, high = (np.ascontiguousarray(np.broadcast_to(end, values.shape), FLOAT32) for end in tensor.bounds())
        stored = RoundedValues(values.astype(FLOAT32, copy=False), low, high)
        stored = stored if tensor.knows_its_groups else _without_idle_steps(stored)
        return stored.closed() if _has_only_ends(stored) else stored
    if is_narrow(values.dtype):
        return _looked_up(values)
    return RoundedValues(values, values, values)


def rounds_to(exact: Array, stored: Tensor, leeway: float = 0.0, margin: Array | float = 0.0) -> bool:
    """Whether `stored` is the rounding of `exact`, or of values that differ from it by at most the share `leeway`.

    A float32 tensor has to be equal to a few ulps, and integers exactly. Axes of length 1 don't count.
    """
    exact = np.asarray(exact)
    if exact.squeeze().shape != tuple(length for length in stored.shape if length != 1):
        return False
    if not (is_float(stored.dtype) or isinstance(stored, Rounded)):
        return bool(np.array_equal(exact.reshape(stored.shape), stored.read()))
    exact = exact if exact.dtype == FLOAT64 else exact.astype(FLOAT32, copy=False)
    return read_stored(stored).fits(exact, leeway, margin)


def dithered(stored: Tensor, seed: int) -> Tensor:
    """Float32 values drawn evenly from those that could have been rounded to `stored`. Masks are left as they are."""

    def draw() -> Array:
        closed = read_stored(stored).closed()
        shares = np.random.default_rng(seed).random(closed.shape, FLOAT32)
        with np.errstate(invalid="ignore", over="ignore"):
            drawn = np.clip(closed.low + shares * (closed.high - closed.low), closed.low, closed.high)
        kept = ~np.isfinite(drawn) | np.isin(np.abs(closed.values), SATURATED)
        return np.where(kept, closed.values, drawn).astype(FLOAT32).reshape(stored.shape)

    return Computed(stored.shape, FLOAT32, draw)
