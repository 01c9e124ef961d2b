"""Cut a recording of any length at its pauses, into pieces that a model can take whole."""

from collections.abc import Iterable, Iterator

import numpy as np

from portamento.tensors import Array

_FRAME_SECONDS = 0.01
_PAUSE_FRAMES = (5, 41)
"""The gap between two words and that between two phrases. The best place to cut is quiet over both."""
_LAST_BIT = 2**-15
"""Of 16-bit audio."""


def pieces_at_pauses(blocks: Iterable[Array], most_samples: int, sample_rate: int) -> Iterator[Array]:
    """Every sample is in one piece. A recording that fits is not cut, and no cut leaves a scrap."""
    least_samples = most_samples // 6
    pending = np.zeros(0, np.float32)

    def cut() -> list[Array]:
        latest = min(most_samples, len(pending) - least_samples)
        return np.split(pending, [_best_pause(pending, most_samples // 2, latest, sample_rate)])

    for block in blocks:
        pending = np.concatenate([pending, block])
        while len(pending) > most_samples + least_samples:
            piece, pending = cut()
            yield piece
    if len(pending) > most_samples:
        piece, pending = cut()
        yield piece
    if len(pending):
        yield pending


def halves(samples: Array, sample_rate: int) -> list[Array]:
    """Cut at the best pause of the middle third."""
    third = len(samples) // 3
    return np.split(samples, [_best_pause(samples, third, 2 * third, sample_rate)])


def _best_pause(samples: Array, earliest: int, latest: int, sample_rate: int) -> int:
    """The quietest place in that range. There is no threshold, so speech that never stops has one too."""
    hop = round(_FRAME_SECONDS * sample_rate)
    frames = min(len(samples), latest + max(_PAUSE_FRAMES) * hop) // hop
    # The slope leaves out hum and rumble, which would fill a pause, and keeps the hiss of a consonant.
    slope = np.diff(samples[: frames * hop].astype(np.float64), prepend=samples[0])
    power = np.square(slope).reshape(frames, hop).mean(axis=1) + _LAST_BIT**2
    loudness = np.zeros(frames)
    for width in _PAUSE_FRAMES:
        around = np.convolve(np.pad(power, width // 2, "edge"), np.ones(width), "valid")
        loudness += np.log(around)
    last = latest // hop - 1
    # Searched backwards, so that of equal places the last is taken, and a silence ends a piece.
    frame = last - int(loudness[earliest // hop : last + 1][::-1].argmin())
    return frame * hop + hop // 2


def is_silent(samples: Array) -> bool:
    """Digital silence: a constant, with no more than dither on it."""
    return float(np.ptp(samples)) <= 2 * _LAST_BIT
