"""NeMo's features: a log-mel spectrogram of the whole clip, with each bin normalised over time."""

from dataclasses import asdict, dataclass

import numpy as np

from portamento.model import FrontEnd
from portamento.speech.log_mel import slaney_filters
from portamento.tensors import Array

DEVIATION_FLOOR = 1e-5
_FRAMES_AT_ONCE = 2000


@dataclass(frozen=True)
class NemoMel:
    mels: int = 80
    sample_rate: int = 16_000
    window_samples: int = 400
    hop_samples: int = 160
    fft_samples: int = 512
    preemphasis: float = 0.97
    low_hz: float = 0.0
    high_hz: float = 8000.0
    log_guard: float = 2**-24
    normalised: bool = True

    @property
    def least_samples(self) -> int:
        """Two frames, since one has no deviation."""
        return 2 * self.hop_samples

    def window(self) -> Array:
        """Hann's, from float32 angles as torch has it."""
        angles = np.arange(self.window_samples, dtype=np.float32) * np.float32(2 * np.pi / (self.window_samples - 1))
        return np.asarray(0.5 - 0.5 * np.cos(angles, dtype=np.float64), np.float32)

    def filters(self) -> Array:
        return slaney_filters(self.mels, self.sample_rate, self.fft_samples, self.low_hz, self.high_hz)

    def front_end(self) -> FrontEnd:
        return FrontEnd(self.sample_rate, fbank={key: float(value) for key, value in asdict(self).items()})

    @classmethod
    def of(cls, front_end: FrontEnd) -> "NemoMel | None":
        defaults, stated = asdict(cls()), front_end.fbank or {}
        if stated.keys() != defaults.keys():
            return None
        return cls(**{key: type(default)(stated[key]) for key, default in defaults.items()})


def preemphasised(samples: Array, share: float) -> Array:
    """In float32, as NeMo does it. The lowest bins are what is left of a cancellation, and show that rounding."""
    samples = samples.astype(np.float32)
    return np.concatenate([samples[:1], samples[1:] - np.float32(share) * samples[:-1]])


def nemo_mel(samples: Array, settings: NemoMel) -> Array:
    """(frames, mels). NeMo returns one more frame, of zeros, which its encoder masks."""
    size, hop = settings.fft_samples, settings.hop_samples
    padded = np.pad(preemphasised(samples, settings.preemphasis), size // 2)
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::hop][: (len(padded) - size) // hop]
    before = (size - settings.window_samples) // 2
    window = np.pad(settings.window(), (before, size - settings.window_samples - before))
    filters = settings.filters().T
    power = np.empty((len(frames), settings.mels))
    for start in range(0, len(frames), _FRAMES_AT_ONCE):
        part = slice(start, start + _FRAMES_AT_ONCE)
        power[part] = np.abs(np.fft.rfft((frames[part] * window).astype(np.float64))) ** 2 @ filters
    features = np.log(power + settings.log_guard)
    if settings.normalised:
        features = (features - features.mean(axis=0)) / (features.std(axis=0, ddof=1) + DEVIATION_FLOOR)
    return features.astype(np.float32)
