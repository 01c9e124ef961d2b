"""The tables that a converter makes of a short-time Fourier transform, where its target has none."""

from collections.abc import Iterator, Sequence

import numpy as np

from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32
from portamento.verification.originals.bounds import RoundedValues
from portamento.verification.originals.match import Match, WeightSource

_SHORTEST = 8  # samples


def _windows(length: int, sources: Sequence[WeightSource]) -> Iterator[tuple[tuple[str, ...], Array]]:
    yield (), np.ones(length, FLOAT32)
    for source in sources:
        if source.is_vector and length // 4 <= source.size <= length:
            before = (length - source.size) // 2
            yield source.names, np.pad(source.read(), (before, length - source.size - before))


def fourier_table(stored: RoundedValues, sources: Sequence[WeightSource]) -> Match | None:
    """The cosines or the sines, as (bin, sample) or (sample, bin), times any window."""
    if len(stored.shape) != 2:
        return None
    bins, length = sorted(stored.shape)
    if length < _SHORTEST or bins not in (length, length // 2 + 1):
        return None
    turned = stored.shape[0] > stored.shape[1]
    table = RoundedValues(stored.values.T, stored.low.T, stored.high.T) if turned else stored
    first = 2 * np.pi * np.arange(length) / length
    # Bin 0 of the sines is zeros, and of the cosines it is the window: a cheap way to rule most matrices out.
    sines = not table.values[0].any()
    waves = (np.sin, lambda angles: -np.sin(angles)) if sines else (np.cos,)
    if np.abs(table.values[0] * np.cos(first) - table.values[1]).max() > np.abs(table.values[0]).max() / 2 > 0:
        return None
    for names, window in _windows(length, sources):
        # A converter takes the angles in float32, unreduced, so its own table is off by their rounding.
        margin = (first * 2.0**-22 + 2.0**-22) * np.abs(window)
        for wave in waves:
            if table[1].holds(wave(first) * window, margin=margin).all():
                count = np.arange(bins)[:, None]
                values = wave(count * first) * window
                if table.holds(values, margin=margin * np.maximum(count, 1)).all():
                    values = values.clip(table.low, table.high)
                    return Match.of(values.T if turned else values, names)
    return None
