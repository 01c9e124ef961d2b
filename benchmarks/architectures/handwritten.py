"""The models that belong to no library, with their inputs."""

import numpy as np

from benchmarks.architectures import listeners, makers
from benchmarks.architectures.architecture import Architecture, features, waveform

FRAMES = features("features", 24, 16)
MELS = features("mel", 24, 16, time_last=True)


def _frames_and_lengths(rng: np.random.Generator, scale: float) -> dict[str, np.ndarray]:
    inputs = features("features", 40, 16)(rng, scale)
    return inputs | {"lengths": np.array([inputs["features"].shape[1]], np.int64)}


HANDWRITTEN = {
    "gru-wake-word": Architecture("wake word", listeners.WakeWord, FRAMES),
    "bilstm": Architecture("CTC", listeners.BiLstm, FRAMES),
    "log-mel-cnn": Architecture("tagger", listeners.LogMelCnn, waveform("audio", 1600)),
    "ecapa": Architecture("speaker embedder", listeners.Ecapa, FRAMES),
    "top-k-tagger": Architecture("tagger", listeners.TopKTagger, FRAMES),
    "masked-transformer": Architecture("encoder", listeners.MaskedTransformer, _frames_and_lengths),
    "stft-enhancer": Architecture("enhancer", makers.MaskEnhancer, waveform("noisy", 640)),
    "conv-tasnet": Architecture("separator", makers.ConvTasNet, waveform("mixture", 640)),
    "melgan": Architecture("vocoder", makers.MelGan, MELS),
    "vocos": Architecture("vocoder", makers.Vocos, MELS),
    "wave-u-net": Architecture("enhancer", makers.WaveUNet, waveform("audio", 200, channel=True)),
    "vq-codec": Architecture("codec", makers.VqCodec, waveform("audio", 480, channel=True)),
}
