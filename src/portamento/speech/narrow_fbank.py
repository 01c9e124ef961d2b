"""A filter bank that Kaldi refuses: one with a filter so narrow that it holds no frequency, as at 128 bins and 16 kHz.

WeNet and PaddleSpeech accept it, and give that filter the floor.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from portamento.model import FrontEnd
from portamento.tensors import Array

_FULL_SCALE = 32_768.0  # Kaldi works on 16-bit values
_PREEMPHASIS = 0.97
_POVEY_POWER = 0.85
_LOWEST_HERTZ = 20
_FLOOR = float(np.finfo(np.float32).eps)
_FRAMES_AT_ONCE = 256  # bounds the memory that a long block takes


def _mel(hertz: Array | float) -> Array:
    return np.asarray(1127 * np.log1p(np.asarray(hertz) / 700))


def _filters(mels: int, fft_size: int, sample_rate: int) -> Array:
    """(frequencies, mels): triangles, evenly spaced in mels up to the Nyquist frequency."""
    edges, step = np.linspace(_mel(_LOWEST_HERTZ), _mel(sample_rate / 2), mels + 2, retstep=True)
    pitches = _mel(np.fft.rfftfreq(fft_size, 1 / sample_rate))
    return np.asarray(np.maximum(1 - np.abs(pitches[:, None] - edges[1:-1]) / step, 0))


def _log_energies(frames: Array, window: Array, filters: Array) -> Array:
    """From (frames, samples) to (frames, mels)."""
    centred = frames - frames.mean(axis=1, keepdims=True)
    previous = np.concatenate([centred[:, :1], centred[:, :-1]], axis=1)
    windowed = (centred - _PREEMPHASIS * previous) * window
    spectrum = np.fft.rfft(windowed, 2 * (len(filters) - 1))
    power = spectrum.real**2 + spectrum.imag**2
    return np.asarray(np.log(np.maximum(power @ filters, _FLOOR)))


def narrow_fbank_blocks(front_end: FrontEnd, blocks: Iterable[Array]) -> Iterator[Array]:
    """(frames, mels) for each block of samples. The frames don't depend on where the blocks are cut."""
    settings, rate = front_end.fbank, front_end.sample_rate
    assert settings is not None
    mels = int(settings["num_mel_bins"])
    length = int(rate * settings["frame_length"] * 0.001)  # samples
    shift = int(rate * settings["frame_shift"] * 0.001)
    window = np.hanning(length) ** _POVEY_POWER
    filters = _filters(mels, 1 << (length - 1).bit_length(), rate)

    pending = np.zeros(0, np.float32)
    start = 0  # of the next frame: past the end of `pending`, where frames have gaps between them
    for block in blocks:
        pending = np.concatenate([pending, block])
        frames = sliding_window_view(pending, length)[start::shift] if len(pending) >= length else pending[:0]
        feats = np.empty((len(frames), mels), np.float32)
        for first in range(0, len(frames), _FRAMES_AT_ONCE):
            some = slice(first, first + _FRAMES_AT_ONCE)
            feats[some] = _log_energies(frames[some].astype(np.float64) * _FULL_SCALE, window, filters)
        yield feats
        start += len(frames) * shift
        done = min(start, len(pending))
        pending, start = pending[done:], start - done
