"""The audio that quantisation listens to."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from portamento.speech.audio import BUNDLED, Clip
from portamento.tensors import Array

SECONDS = 16
"""At most. The search runs the model on all of it about twice for each layer."""

_Item = TypeVar("_Item")


def spread(items: Sequence[_Item], most: int) -> list[_Item]:
    """So many of them, evenly from start to end."""
    number = min(most, len(items))
    return [items[index * len(items) // number] for index in range(number)]


def calibration_clips(clips: Sequence[Clip], sample_rate: int) -> list[Array]:
    if clips[0].name != BUNDLED:
        chosen = clips[: SECONDS // 2]
        return [clip.samples[: min(SECONDS // len(chosen), 10) * sample_rate] for clip in chosen]
    # One clean voice leaves a model so sure that no damage shows. Add a deeper one, in a noisy room.
    import soxr

    random = np.random.default_rng(0)
    deeper = soxr.resample(clips[0].samples, sample_rate, sample_rate * 5 // 4)
    echoes = random.standard_normal(sample_rate // 5) * np.exp(-np.arange(sample_rate // 5) / (sample_rate / 25)) * 0.03
    room = deeper + np.convolve(deeper, echoes)[: len(deeper)]
    return [clips[0].samples, (room + random.standard_normal(len(room)) * room.std() / 8).astype(np.float32)]
