"""The features that sherpa-onnx and parakeet-mlx compute, which are not NeMo's. The tests hold these to both."""

from functools import partial

import numpy as np

from portamento.model.loaded import OwnFeatures
from portamento.speech.nemo_mel import DEVIATION_FLOOR, NemoMel, preemphasised
from portamento.tensors import Array

_MLX_LOG_GUARD = 1e-5
_SHERPA_MARGIN_HZ = 400  # a transducer's filters end so far below half the sample rate


def _normalised(features: Array, axis: int | None = 0) -> Array:
    normalised = (features - features.mean(axis)) / (features.std(axis) + DEVIATION_FLOOR)
    return np.asarray(normalised, np.float32)


def _as_sherpa(settings: NemoMel, transducer: bool, samples: Array) -> Array:
    import kaldi_native_fbank as kaldi

    options = kaldi.FbankOptions()
    frames, filters = options.frame_opts, options.mel_opts
    frames.samp_freq, frames.dither = settings.sample_rate, 0
    frames.remove_dc_offset = frames.snip_edges = False
    frames.window_type = "povey" if transducer else "hann"
    filters.num_bins, filters.is_librosa = settings.mels, True
    filters.low_freq, filters.high_freq = 0, -_SHERPA_MARGIN_HZ if transducer else 0
    options.use_log_fbank = not settings.normalised  # with per_feature, it takes the logarithm as NeMo does
    bank = kaldi.OnlineFbank(options)
    bank.accept_waveform(settings.sample_rate, samples.tolist())
    bank.input_finished()
    features = np.array([bank.get_frame(index) for index in range(bank.num_frames_ready)], np.float32)
    return _normalised(np.log(features + settings.log_guard)) if settings.normalised else features


def of_sherpa(settings: NemoMel, transducer: bool) -> OwnFeatures:
    difference = "a Povey window and filters that end at 7.6 kHz" if transducer else "a periodic window"
    return OwnFeatures("sherpa-onnx", f"Kaldi's framing, {difference}", partial(_as_sherpa, settings, transducer))


def _as_mlx(settings: NemoMel, samples: Array) -> Array:
    size, window_samples = settings.fft_samples, settings.window_samples
    padded = np.pad(preemphasised(samples, settings.preemphasis), size // 2, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, window_samples)[:: settings.hop_samples]
    spectrum = np.fft.rfft(frames * np.hanning(window_samples + 1)[:-1], size)
    power = (np.abs(spectrum.real) + np.abs(spectrum.imag)) ** 2
    return _normalised(np.log(power @ settings.filters().T + _MLX_LOG_GUARD), 0 if settings.normalised else None)


def of_mlx(settings: NemoMel) -> OwnFeatures:
    difference = "reflected edges, a window that is off centre, and another measure of power"
    return OwnFeatures("parakeet-mlx", difference, partial(_as_mlx, settings))
