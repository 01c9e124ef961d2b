"""An original with a gain folded in: one number, or one for each channel."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from portamento.tensors import Array, Shape
from portamento.tensors.dtypes import FLOAT32, FLOAT64
from portamento.verification.originals.bounds import ARITHMETIC, RoundedValues
from portamento.verification.originals.layouts import Arranged, Layouts, sampled
from portamento.verification.originals.lines import COINCIDENCE

_TRIED = 3  # candidates that are read whole, for each axis
_LEAST_PER_GAIN = 2  # elements; with fewer, anything fits


@dataclass(frozen=True)
class Scaled:
    """The stored tensor is `base` times some gain within the bounds of `gain`."""

    base: Arranged
    shape: Shape
    axis: int | None
    """Along which the gain varies."""
    gain: RoundedValues

    def times(self, gain: Array) -> Callable[[], Array]:
        base, shape = self.base, self.shape
        spread = gain.astype(FLOAT32).reshape([-1 if axis == self.axis else 1 for axis in range(len(shape))])
        return lambda: base.read().reshape(shape) * spread


def _gains(stored: RoundedValues, base: Array, over: tuple[int, ...], leeway: Array | float) -> RoundedValues:
    """The gains that would make `base` fit, each shared over the axes `over`. None does where `low` passes `high`."""
    with np.errstate(all="ignore"):
        low, high = stored.low / base, stored.high / base
        low, high = np.fmin(low, high), np.fmax(low, high)
        if not base.all():
            idle = (base == 0) & (stored.low <= 0) & (stored.high >= 0)
            low = np.where(base == 0, np.where(idle, -np.inf, np.inf), low)
            high = np.where(base == 0, np.where(idle, np.inf, -np.inf), high)
        low, high = low.max(over), high.min(over)
        spare = ARITHMETIC + leeway
        low, high = low * (1 - np.sign(low) * spare), high * (1 + np.sign(high) * spare)
        fitted = (stored.values * base).sum(over, FLOAT64) / np.square(base).sum(over, FLOAT64)
        middle = np.where(np.isfinite(low + high), (low + high) / 2, np.clip(np.nan_to_num(fitted), low, high))
    return RoundedValues(*(np.atleast_1d(part).astype(FLOAT32) for part in (middle, low, high)))


def _likely(stored: RoundedValues, layouts: Layouts, axis: int | None) -> Iterator[Arranged]:
    """By their samples, the best first."""
    samples = layouts.samples(stored.shape)
    probe = stored.reshape(-1)[sampled(stored.shape)]
    values, leeways = samples.values, samples.leeways[:, 0, 0]
    if axis is None:
        probe, values = probe.reshape(1, -1), values.reshape(len(values), 1, probe.size)
    else:
        probe, values = probe[axis], values[:, axis]
    gains = _gains(probe, values, (2,), leeways)
    passed = np.flatnonzero((gains.low <= gains.high).all(axis=1) & gains.values.any(axis=1))
    with np.errstate(all="ignore"):
        misfit = np.abs(values[passed] * gains.values[passed, :, None] - probe.values).sum((1, 2))
    order = np.lexsort((misfit, samples.ranks[passed]))
    return (samples.candidates[n] for n in passed[order][:_TRIED])


def scalings(stored: RoundedValues, layouts: Layouts) -> Iterator[Scaled]:
    """One gain for all is tried first."""
    count = len(layouts.samples(stored.shape).candidates)
    axes = range(len(stored.shape))
    if not count:
        return
    for axis in (None, *axes) if len(axes) > 1 else (None,):
        free = 1 if axis is None else stored.shape[axis]
        # Each gain can make one element fit, so only the others are evidence.
        evidence = stored.reshape(-1)[1:65] if axis is None else stored[(slice(None),) * axis + (slice(0, 8),)]
        if stored.size < _LEAST_PER_GAIN * free:
            continue
        if stored.size <= 64 and evidence.chance(stored.spread()) * count > COINCIDENCE:
            continue
        for base in _likely(stored, layouts, axis):
            over = tuple(other for other in axes if other != axis)
            gain = _gains(stored, base.read().reshape(stored.shape), over, base.source.leeway)
            if (gain.low <= gain.high).all() and np.isfinite(gain.values).all():
                yield Scaled(base, stored.shape, axis, gain)
