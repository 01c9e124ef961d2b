"""A weight that is near its source and is no rounding of it: a fine-tune's, or one that both models have rounded."""

import numpy as np

from portamento.tensors import Array, Tensor
from portamento.verification.originals.bounds import RoundedValues, read_stored
from portamento.verification.originals.match import ESTIMATE, Match, WeightSource

_NEAR = 0.5  # of a weight's size. An unrelated one is 1.4 away.
_ALONG = 0.5  # the cosine between a weight and its change


def is_moved(stored: RoundedValues, source: WeightSource) -> bool:
    """Not if it is a multiple of the source, which a search can find."""
    wanted = source.read().reshape(stored.shape)
    with np.errstate(invalid="ignore", over="ignore"):
        change = stored.values - wanted
        size, distance = np.linalg.norm(wanted), np.linalg.norm(change)
        return bool(distance < _NEAR * size and abs(np.vdot(change, wanted)) <= _ALONG * distance * size)


def nearest_to(source: WeightSource, rounded: Tensor) -> Match:
    """If the source is itself rounded, and the two can have one original, this is such an original."""

    def compute() -> Array:
        stored = read_stored(rounded).reshape(-1)
        return np.clip(source.read().reshape(-1), stored.low, stored.high)

    return Match(compute, (), unknown=ESTIMATE)
