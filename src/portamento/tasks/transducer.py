"""A transducer, which gives (decisions, labels) along the path that the reference took."""

from collections.abc import Sequence
from dataclasses import replace

from portamento.model import Cost, Task, Vocabulary
from portamento.model.findings import NOT_RUN, failed
from portamento.model.task import Answers, Judgement
from portamento.tasks.ctc import vocabulary_fault
from portamento.tasks.labels import label_cost
from portamento.tensors import Array

BUDGET = 0.1
"""A sentence has few decisions, and one of them may change."""


class Transducing(Task):
    name = "transducer"

    def judge(
        self, output: str, answers: Sequence[Answers], reference: Vocabulary | None, port: Vocabulary | None
    ) -> Judgement:
        """Only the labels. Both models are left to decode, in a stage of their own."""
        fault = vocabulary_fault(reference, port) if reference and port else None
        return Judgement(failed(fault) if fault else NOT_RUN)

    def cost(self, reference: Sequence[Array], port: Sequence[Array], budget: float | None) -> Cost:
        return replace(label_cost(reference, port, budget, BUDGET), labels="forced tokens")
