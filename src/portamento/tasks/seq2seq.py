"""A model that gives (batch, tokens, vocabulary) for tokens that are forced on it."""

from collections.abc import Sequence
from dataclasses import replace

from portamento.model import Cost, Task, Vocabulary
from portamento.model.findings import NOT_RUN
from portamento.model.task import Answers, Judgement
from portamento.tasks.labels import label_cost
from portamento.tensors import Array

BUDGET = 0.1
"""A sentence has few tokens, and one of them may change."""


class Seq2Seq(Task):
    name = "seq2seq"

    def judge(
        self, output: str, answers: Sequence[Answers], reference: Vocabulary | None, port: Vocabulary | None
    ) -> Judgement:
        """Forced scores say nothing of a text. Both models are left to decode, in a stage of their own."""
        return Judgement(NOT_RUN)

    def cost(self, reference: Sequence[Array], port: Sequence[Array], budget: float | None) -> Cost:
        return replace(label_cost(reference, port, budget, BUDGET), labels="forced tokens")
