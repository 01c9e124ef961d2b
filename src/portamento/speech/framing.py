"""Where the frames of a model lie in its audio, found by running it."""

from collections.abc import Callable
from dataclasses import dataclass

from portamento.model import CannotRun

_SPAN_SAMPLES = 2**11 * 15  # a multiple of every usual hop


@dataclass(frozen=True)
class Framing:
    """A clip of n samples gives (n - least_samples) // hop_samples + 1 frames."""

    hop_samples: int
    least_samples: int


def measure_framing(frames: Callable[[int], int], sample_rate: int, exactly: bool) -> Framing:
    """`frames` counts those of a clip of so many samples. Unless it is to be `exactly` so, two runs will do."""
    start = sample_rate // 2
    first = frames(start)
    added = frames(start + _SPAN_SAMPLES) - first
    if added < 1:
        raise CannotRun("a longer clip gives it no more frames")
    hop = max(round(_SPAN_SAMPLES / added), 1)
    low, high = start, start + hop
    while exactly and high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if frames(middle) > first else (middle, high)
    return Framing(hop, high - first * hop if exactly else hop)
