"""Recordings that are too long to be run in one piece, or for all their layers to be kept."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from portamento.speech.audio import Clip

ALWAYS_WHOLE_SECONDS = 4
"""Up to this length, every layer is compared on all of a clip, however large the model."""

# The most that is run in one piece. Attention's memory grows with the square of it.
_SMALL_MODEL_SECONDS, _LARGE_MODEL_SECONDS = 40, 30


@dataclass(frozen=True)
class ClipWindow:
    clip: Clip
    window_of: str = ""


def pieces(clip: Clip, sample_rate: int, most_kept: int) -> Iterator[ClipWindow]:
    """The clip, or windows that cover it. Layers can be kept on `most_kept` samples."""
    small = most_kept >= _SMALL_MODEL_SECONDS * sample_rate
    return windows(clip, sample_rate, (_SMALL_MODEL_SECONDS if small else _LARGE_MODEL_SECONDS) * sample_rate)


def windows(clip: Clip, sample_rate: int, window: int) -> Iterator[ClipWindow]:
    """The clip, or pieces of `window` samples that cover it."""
    size = clip.samples.size
    if size <= window:
        yield ClipWindow(clip)
        return
    latest = size - min(ALWAYS_WHOLE_SECONDS * sample_rate, window)  # what is left over may be too short to run
    for start in (min(start, latest) for start in range(0, size, window)):
        samples = clip.samples[start : start + window]
        name = f"{clip.name}, {start / sample_rate:.0f} to {(start + samples.size) / sample_rate:.0f} s"
        yield ClipWindow(replace(clip, name=name, samples=samples, text=None), clip.name)
