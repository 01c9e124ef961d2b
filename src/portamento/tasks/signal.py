"""A model whose outputs are only known to be numbers."""

import math
from collections.abc import Sequence

import numpy as np

from portamento.model import Cost, Task, Vocabulary
from portamento.model.findings import NOT_RUN
from portamento.model.task import Answers, Judgement
from portamento.tensors import Array
from portamento.tensors.size import masked, numeric, size_of

BUDGET = 0.1


def error_ratio(reference: Array, port: Array) -> float:
    """The error's amplitude over the signal's. A masked place is no signal, and no error while it stays far off."""
    if (mask := masked(reference)) is not None:
        still_masked = mask & (np.sign(port) == np.sign(reference)) & (np.abs(port) > size_of(reference[~mask]).peak)
        signal = size_of(reference[~mask]).rms
        reference, port = reference[~still_masked], port[~still_masked]
    else:
        signal = size_of(reference).rms
    with np.errstate(invalid="ignore"):
        error = size_of(port - reference).rms
    if signal and math.isfinite(signal):
        return error / signal
    return math.inf if error else 0.0


def decibels(ratio: float) -> float:
    return -20 * math.log10(ratio) if ratio else math.inf


class Signal(Task):
    name = "signal"

    def judge(
        self, output: str, answers: Sequence[Answers], reference: Vocabulary | None, port: Vocabulary | None
    ) -> Judgement:
        return Judgement(NOT_RUN)

    def cost(self, reference: Sequence[Array], port: Sequence[Array], budget: float | None) -> Cost:
        limit = BUDGET if budget is None else budget
        wanted, found = (np.concatenate([numeric(values).ravel() for values in side]) for side in (reference, port))
        ratio = error_ratio(wanted, found)
        if reference[0].dtype.kind in "biu":  # codes and labels are right or wrong, not near or far
            changed = float(np.mean(wanted != found)) if wanted.size else 0.0
            return Cost("labels", changed, decibels(ratio), limit, changed <= limit)
        return Cost("signal", ratio, decibels(ratio), limit, ratio <= limit)
