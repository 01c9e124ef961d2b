"""A model that gives (batch, tokens, vocabulary) for tokens that are forced on it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from portamento.model import Cost, Task, Vocabulary
from portamento.model.findings import NOT_RUN
from portamento.model.task import Answers, Judgement
from portamento.speech.ctc import log_softmax
from portamento.tasks.labels import centred, label_cost
from portamento.tasks.signal import Signal
from portamento.tensors import Array

BUDGET = 0.1
"""A sentence has few tokens, and one of them may change."""
LOGITS_BUDGET = 0.3
"""For an untrained model. q5_0 moves whisper-tiny's logits by about this much, and is within the budget of tokens."""

# Below this, as with untrained weights, a model's best token is an accident, and a change of it shows nothing.
_LEAST_CONFIDENCE = 0.05


def _confidence(logits: Sequence[Array]) -> float:
    """The mean probability of the best token."""
    return float(np.exp(log_softmax(centred(logits)).max(axis=-1)).mean())


class Seq2Seq(Task):
    name = "seq2seq"

    def judge(
        self, output: str, answers: Sequence[Answers], reference: Vocabulary | None, port: Vocabulary | None
    ) -> Judgement:
        """Forced scores say nothing of a text. Both models are left to decode, in a stage of their own."""
        return Judgement(NOT_RUN)

    def cost(self, reference: Sequence[Array], port: Sequence[Array], budget: float | None) -> Cost:
        if _confidence(reference) < _LEAST_CONFIDENCE:
            return Signal().cost([centred(reference)], [centred(port)], LOGITS_BUDGET if budget is None else budget)
        return replace(label_cost(reference, port, budget, BUDGET), labels="forced tokens")
