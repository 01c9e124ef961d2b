"""Recordings that are too long to be run in one piece, or for all their layers to be kept."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from portamento.speech.audio import Clip

ALWAYS_WHOLE_SECONDS = 4
"""Up to this length, every layer is compared on all of a clip, however large the model."""

# The longest that is run in one piece, and the longest window. Attention's memory grows with the square of it.
_SMALL_MODEL_SECONDS = 40, 40
_LARGE_MODEL_SECONDS = 30, 20


@dataclass(frozen=True)
class Piece:
    clip: Clip
    window_of: str = ""


def pieces(clip: Clip, sample_rate: int, most_kept: int) -> Iterator[Piece]:
    """The clip, or windows of one length that cover it. Layers can be kept on `most_kept` samples."""
    small = most_kept >= _SMALL_MODEL_SECONDS[0] * sample_rate
    whole, window = _SMALL_MODEL_SECONDS if small else _LARGE_MODEL_SECONDS
    if clip.samples.size <= whole * sample_rate:
        yield Piece(clip)
        return
    start = 0
    for samples in np.array_split(clip.samples, math.ceil(clip.samples.size / (window * sample_rate))):
        name = f"{clip.name}, {start / sample_rate:.0f} to {(start + samples.size) / sample_rate:.0f} s"
        yield Piece(replace(clip, name=name, samples=samples, text=None), clip.name)
        start += samples.size
