"""Whisper's features: a log-mel spectrogram of one fixed window."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from portamento.tensors import Array

_HIGHEST_HZ = 8000.0
_RANGE_DECADES = 8.0  # what is quieter than the window's peak by more than this is raised to that level

# Slaney's mel scale is linear up to a knee, and logarithmic above it.
_KNEE_HZ = 1000.0
_KNEE_MELS = 15.0
_MELS_PER_LOG = 27 / np.log(6.4)


@dataclass(frozen=True)
class LogMel:
    mels: int = 80
    sample_rate: int = 16_000
    fft_samples: int = 400
    hop_samples: int = 160
    window_samples: int = 480_000

    @property
    def frames(self) -> int:
        return self.window_samples // self.hop_samples


def _in_mels(hz: float) -> float:
    return hz * _KNEE_MELS / _KNEE_HZ if hz < _KNEE_HZ else float(_KNEE_MELS + np.log(hz / _KNEE_HZ) * _MELS_PER_LOG)


@cache
def slaney_filters(count: int, sample_rate: int, fft_samples: int, low_hz: float, high_hz: float) -> Array:
    """(mels, frequency bins) triangles of equal area."""
    mels = np.linspace(_in_mels(low_hz), _in_mels(high_hz), count + 2)
    edges_hz = np.where(
        mels < _KNEE_MELS, mels * _KNEE_HZ / _KNEE_MELS, _KNEE_HZ * np.exp((mels - _KNEE_MELS) / _MELS_PER_LOG)
    )
    bins_hz = np.linspace(0, sample_rate / fft_samples * (fft_samples // 2), fft_samples // 2 + 1)
    low, middle, high = edges_hz[:-2, None], edges_hz[1:-1, None], edges_hz[2:, None]
    triangles = np.minimum((bins_hz - low) / (middle - low), (high - bins_hz) / (high - middle)).clip(0)
    return np.asarray(triangles * 2 / (high - low), np.float32)


def mel_filters(settings: LogMel) -> Array:
    return slaney_filters(settings.mels, settings.sample_rate, settings.fft_samples, 0.0, _HIGHEST_HZ)


def log_mel(samples: Array, settings: LogMel) -> Array:
    """(mels, frames). The samples are cut to the window, or padded to it with silence."""
    size, hop = settings.fft_samples, settings.hop_samples
    samples = samples[: settings.window_samples]
    padded = np.pad(np.pad(samples, (0, settings.window_samples - samples.size)), size // 2, "reflect")
    heard = min((samples.size + size // 2) // hop + 1, settings.frames)  # the later frames hold only padding
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::hop][:heard]
    spectrum = np.fft.rfft(frames * np.hanning(size + 1)[:-1])
    power = np.zeros((settings.mels, settings.frames), np.float32)
    power[:, :heard] = mel_filters(settings) @ (spectrum.real**2 + spectrum.imag**2).T
    decades = np.log10(np.maximum(power, 1e-10))
    return np.asarray((np.maximum(decades, decades.max() - _RANGE_DECADES) + 4) / 4, np.float32)
