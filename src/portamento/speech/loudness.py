"""How loud a waveform is in each band and frame, and how far two waveforms are apart in that.

The sample rate is seldom known. Sizes are in samples, chosen for 22,050 Hz, and serve from 16 to 48 kHz.
"""

from functools import cache

import numpy as np

from portamento.speech.warping import warping_path
from portamento.tensors import Array

_WINDOW_SAMPLES = 1024
_HOP_SAMPLES = 128
_BANDS = 40
_MEL_KNEE = 700 / 11_025  # of the highest frequency
_LOUDNESS_EXPONENT = 0.25  # of power: loudness doubles with about 12 dB
_FLOOR = 1e-4  # of the reference's mean power in a band; what is 40 dB below that is hardly heard beside it
_BLOCK_FRAMES = 4096  # transformed at once

_STRETCH_FRAMES = 172  # a second
_WARP_PENALTY = 0.1  # squared error, for a frame that has to be repeated or skipped
_MOST_RESIZED = 1.5  # times as long; past this the two are not aligned, as they don't say the same


@cache
def _mel_bands() -> Array:
    """(frequency bins, bands) triangles, from 0 Hz up to the highest frequency."""
    mels = np.log1p(np.linspace(0, 1, _WINDOW_SAMPLES // 2 + 1) / _MEL_KNEE)
    places = mels / mels[-1] * (_BANDS - 1)
    return np.asarray((1 - np.abs(places[:, None] - np.arange(_BANDS))).clip(0))


def _band_power(samples: Array) -> Array:
    """(frames, bands), from (samples,)."""
    padded = np.pad(samples.astype(np.float64), _WINDOW_SAMPLES // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW_SAMPLES)[::_HOP_SAMPLES]
    window = np.hanning(_WINDOW_SAMPLES)
    blocks = (frames[start : start + _BLOCK_FRAMES] for start in range(0, len(frames), _BLOCK_FRAMES))
    return np.concatenate([np.abs(np.fft.rfft(block * window)) ** 2 @ _mel_bands() for block in blocks])


def spectral_distance(reference: Array, port: Array, level: float = 0.0) -> float:
    """The error in loudness over the reference's loudness, in the worst second, with the two aligned in time.

    Both are (samples,), of any lengths. Phase is not heard. A reference that is quieter than `level`, a root mean
    square, is taken to be that loud: it is a pause in something louder.
    """
    if not (np.isfinite(reference).all() and np.isfinite(port).all()):
        return np.inf
    if np.array_equal(reference, port):
        return 0.0
    if not reference.any():
        return float(np.sqrt(np.abs(port).max(initial=0) / level)) if level else np.inf
    wanted, found = _band_power(reference), _band_power(port)
    if max(len(wanted), len(found)) > _MOST_RESIZED * min(len(wanted), len(found)) + 1:
        return 1.0
    gain = max(level**2 / np.mean(np.square(reference, dtype=np.float64)), 1.0)
    floor = _FLOOR * wanted.mean() * gain
    usual = np.sqrt(((wanted * gain) ** (2 * _LOUDNESS_EXPONENT)).sum(axis=1).mean())
    wanted, found = ((power + floor) ** _LOUDNESS_EXPONENT / usual for power in (wanted, found))

    rows, columns = warping_path(wanted, found, _WARP_PENALTY)
    errors = np.square(wanted[rows] - found[columns]).sum(axis=1)
    errors[1:] += _WARP_PENALTY * (np.diff(rows) != np.diff(columns))
    stretch = min(_STRETCH_FRAMES, len(errors))
    return float(np.sqrt(np.convolve(errors, np.full(stretch, 1 / stretch), "valid").max()))
