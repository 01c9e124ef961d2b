"""Inputs to try on a library's model when the user gives none. The first that it accepts is used."""

import inspect
from typing import Any

import numpy as np

from portamento.model import Arrays
from portamento.speech.audio import bundled_clip
from portamento.speech.features import normalize


def examples(network: Any) -> tuple[Arrays, ...]:
    random = np.random.default_rng(0)
    parameters = inspect.signature(network.forward).parameters
    main = getattr(network, "main_input_name", None) or next(iter(parameters))
    speech = normalize(bundled_clip(16_000).samples[:32_768], 1e-7)

    def setting(*names: str, default: int) -> int:
        found = (getattr(network.config, name, None) for name in names)
        return next((value for value in found if isinstance(value, int)), default)

    def noise(*shape: int) -> np.ndarray[Any, Any]:
        return random.standard_normal(shape, np.float32)

    channels = setting("in_channels", "audio_channels", "num_channels", default=1)
    mels, side = setting("num_mel_bins", "model_in_dim", "feature_size", default=80), setting("image_size", default=64)
    waves = [speech[None], np.tile(speech, (1, channels, 1))]
    pictures = [noise(1, channels, side, side), noise(1, channels, 256, 256)]
    arrays = {
        "input_ids": [random.integers(min(setting("vocab_size", default=2), 1000), size=(1, 24))],
        "input_values": waves,
        "input_features": [noise(1, mels, 2 * setting("max_source_positions", default=100)), noise(1, 200, mels)],
        "spectrogram": [noise(1, 64, mels)],
        "pixel_values": pictures,
    }.get(main, [pictures[0], *waves[::-1], pictures[1]])
    decodes = getattr(network.config, "is_encoder_decoder", False) and "decoder_input_ids" in parameters
    decoder = {"decoder_input_ids": np.array([[0, 1, 1]])} if decodes else {}
    return tuple({main: array} | decoder for array in arrays)
