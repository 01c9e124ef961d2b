"""A model that generates audio. Waveforms can differ in every sample and sound the same, so spectra are compared."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from portamento.model import Cost
from portamento.speech.loudness import spectral_distance
from portamento.tasks.signal import BUDGET as SIGNAL_BUDGET
from portamento.tasks.signal import Signal, decibels
from portamento.tensors import Array
from portamento.tensors.size import numeric

BUDGET = 0.15
"""On a real voice, another phase or a few frames of timing cost up to 0.09. Noise at 20 dB, 3 dB of level, a cut at
4 kHz, and a word that is dropped or changed each cost over 0.16. `benchmarks/piper.py --faults` measures them."""

_BRIEF_SAMPLES = 4096  # a stream's chunks, which are too short to be heard one at a time
_PAUSE = 0.25  # of the amplitude of all the audio; a clip below this is held to that level, and not to its own


def _channels(waveform: Array) -> Array:
    """(items and channels, samples)."""
    axis = int(np.argmax(waveform.shape))
    return np.moveaxis(numeric(waveform), axis, -1).reshape(-1, waveform.shape[axis]).astype(np.float64)


def _distance(reference: Sequence[Array], port: Sequence[Array]) -> float:
    """In the worst clip and channel."""
    if not all(waveform.size for waveform in port):
        return math.inf
    wanted, found = [_channels(one) for one in reference], [_channels(one) for one in port]
    if [len(channels) for channels in wanted] != [len(channels) for channels in found]:
        return math.inf
    sides = [[channel for channels in side for channel in channels] for side in (wanted, found)]
    if all(channel.size < _BRIEF_SAMPLES for channel in sides[0]):
        sides = [[np.concatenate(side)] for side in sides]
    level = _PAUSE * math.sqrt(np.mean(np.square(np.concatenate(sides[0]))))
    return max(spectral_distance(exact, lossy, level) for exact, lossy in zip(*sides, strict=True))


@dataclass(frozen=True)
class GeneratedAudio(Signal):
    """`cost` is that of a waveform, and `cost_of` that of any output."""

    waveforms: tuple[int, ...] = (0,)
    """The outputs that are audio, by position."""
    discrete: bool = False
    """It rounds on its way to the audio, to durations or to codes, and any loss of precision moves some of those."""
    without_noise: bool = False
    """Its cost is measured with its noise stilled: once a duration moves, two models can't be given the same."""

    name = "audio"

    def cost(self, reference: Sequence[Array], port: Sequence[Array], budget: float | None) -> Cost:
        limit = BUDGET if budget is None else budget
        distance = _distance(reference, port)
        return Cost("spectra", distance, decibels(distance), limit, distance <= limit)

    def cost_of(self, output: int, reference: Sequence[Array], port: Sequence[Array], budget: float | None) -> Cost:
        if output in self.waveforms:
            return self.cost(reference, port, budget)
        limit = max(budget or 0, SIGNAL_BUDGET)  # a budget of spectra is not one of amplitude
        if [values.shape for values in reference] == [values.shape for values in port]:
            cost = Signal().cost(reference, port, limit)
        else:
            cost = Cost("signal", math.inf, -math.inf, limit, False)
        if not self.discrete:
            return cost
        # Codes, durations and what follows from them are heard in the audio, and are bounded there.
        return replace(cost, passed=all(np.isfinite(numeric(values)).all() for values in port))

    def counts(self, output: int, cost: Cost) -> bool:
        """Whether an output's cost is held to its budget, and not only told."""
        return output in self.waveforms or not (self.discrete and cost.passed)
