"""A classifier, which scores its labels once for a clip or for each frame: do both choose the same?"""

from collections.abc import Sequence

from portamento.model import Cost, Divergence, Task, Vocabulary
from portamento.model.findings import NOT_RUN, PASSED, failed
from portamento.model.task import Answers, Judgement
from portamento.tasks.labels import label_cost, lead
from portamento.tasks.signal import Signal
from portamento.tensors import Array
from portamento.tensors.size import numeric

BUDGET = 0.05


class Classes(Task):
    name = "classes"

    def judge(
        self, output: str, answers: Sequence[Answers], reference: Vocabulary | None, port: Vocabulary | None
    ) -> Judgement:
        for one in answers:
            wanted, found = (numeric(scores).reshape(-1, scores.shape[-1]) for scores in (one.reference, one.port))
            changed = lead(wanted, found.argmax(axis=-1)) > one.tie
            if changed.any():
                row = int(changed.argmax())
                evidence = (
                    f"On {one.case.name}, the top label is {wanted[row].argmax()} in the reference "
                    f"and {found[row].argmax()} in the port."
                )
                return Judgement(failed(Divergence(output, evidence=(evidence,))))
        return Judgement(PASSED if answers else NOT_RUN)

    def cost(self, reference: Sequence[Array], port: Sequence[Array], budget: float | None) -> Cost:
        """A few clips give too few labels to vouch for a port, so where those are kept its scores are measured."""
        in_labels = label_cost(reference, port, budget, BUDGET)
        if in_labels.measure == "labels" and not in_labels.passed:
            return in_labels
        return Signal().cost(reference, port, budget)
