"""The cost of a model that chooses among labels, for each frame or for each token."""

import math
from collections.abc import Sequence

import numpy as np

from portamento.model import Cost
from portamento.tasks.signal import Signal
from portamento.tensors import Array
from portamento.tensors.size import numeric

NEAR_TIE = 0.1
"""In log-probability: a label that the reference itself rates this close to its best is no real change."""

_LEAST_DECIDED = 0.25  # of the rows


def lead(scores: Array, labels: Array) -> Array:
    """How far each row's best score is ahead of the score of `labels`. `scores` is (rows, labels)."""
    return np.asarray(scores.max(axis=-1) - np.take_along_axis(scores, labels[:, None], axis=-1)[:, 0])


def centred(scores: Sequence[Array]) -> Array:
    """(rows, labels). What all labels share says nothing, and would hide the error."""
    rows = np.concatenate([numeric(one).reshape(-1, one.shape[-1]) for one in scores])
    with np.errstate(invalid="ignore"):
        return np.asarray(rows - rows.mean(axis=1, keepdims=True))


def label_cost(reference: Sequence[Array], port: Sequence[Array], budget: float | None, default: float) -> Cost:
    """The share of rows whose label changes. `default` is the budget for that."""
    if reference[0].shape[-1] < 2:
        return Signal().cost(reference, port, budget)
    wanted, found = centred(reference), centred(port)
    as_signal = Signal().cost([wanted], [found], budget)
    # Where nearly every row is a near-tie, as with untrained weights, labels can't show any damage.
    best = np.partition(wanted, -2, axis=-1)
    if not math.isfinite(as_signal.fraction) or np.mean(best[:, -1] - best[:, -2] > NEAR_TIE) <= _LEAST_DECIDED:
        return as_signal
    changed = float(np.mean(lead(wanted, found.argmax(axis=-1)) > NEAR_TIE))
    limit = default if budget is None else budget
    return Cost("labels", changed, as_signal.snr_db, limit, changed <= limit)
