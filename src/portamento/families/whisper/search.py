"""Which tokens may come next in a text."""

from collections.abc import Sequence

import numpy as np

from portamento.families.whisper.config import Generation
from portamento.families.whisper.ids import TIMESTAMPS, SpecialIds
from portamento.tensors import Array

_LATEST_START = 50  # timestamps: a text starts within the first second


def allowed_scores(
    logits: Array, written: Sequence[int], timestamps: bool, ids: SpecialIds, generation: Generation
) -> Array:
    """A copy of one row of logits, with -inf for each token that can't follow those `written` after the opening."""
    scores = logits.astype(np.float32)
    suppressed = [*(generation.suppressed or ()), *(() if written else generation.suppressed_first or ())]
    scores[[token for token in suppressed if 0 <= token < scores.size]] = -np.inf
    if timestamps:
        _keep_times_in_order(scores, written, ids)
    return scores


def _keep_times_in_order(scores: Array, written: Sequence[int], ids: SpecialIds) -> None:
    """Each segment is a time, some text, and a later time."""
    first, beyond = ids.first_timestamp, ids.first_timestamp + TIMESTAMPS
    scores[ids.no_timestamps] = -np.inf
    if not written:
        scores[:first] = -np.inf
        scores[first + _LATEST_START + 1 :] = -np.inf
        return
    is_time = [first <= token < beyond for token in written]
    times = [token for token, timed in zip(written, is_time, strict=True) if timed]
    closed_a_segment = is_time[-1] and len(written) > 1 and not is_time[-2]
    if closed_a_segment:
        scores[: ids.end] = -np.inf
        scores[first : times[-1]] = -np.inf
    elif is_time[-1]:
        scores[first:beyond] = -np.inf
    elif times:
        scores[first : times[-1] + 1] = -np.inf
    # The times share their probability, so they compete with the text together.
    if np.logaddexp.reduce(scores[first:beyond]) > scores[:first].max():
        scores[:first] = -np.inf
