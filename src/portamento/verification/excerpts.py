"""An excerpt is shorter than what the user gave, and a port may be wrong on it for that reason alone."""

from collections.abc import Sequence

from portamento.model import Case
from portamento.tensors.size import Size
from portamento.verification.judging import judge
from portamento.verification.layers import Comparison
from portamento.verification.recording import NO_LAYERS, is_output
from portamento.verification.runs import refusal, run_case

_FAR_CLOSER = 30


def misled_by_the_excerpt(comparison: Comparison, cases: Sequence[Case]) -> bool:
    """Whether an output that is wrong on the excerpt is far closer on the whole. It is then a fault of length."""
    failure = comparison.failure
    if not failure or not failure.reference.case.excerpt:
        return False
    wrong = next((row for row in failure.rows if is_output(row.name) and not row.passed), None)
    whole = cases[1]
    if wrong is None or refusal(comparison.port, whole):
        return False
    reference = run_case(comparison.reference, whole, comparison.spool, NO_LAYERS)
    port = run_case(comparison.port, whole, comparison.spool, NO_LAYERS)
    pair = comparison.output_pairs[wrong.name]
    if pair.reference not in reference.values or pair.port not in port.values:
        return False
    aligned = comparison.meeting(reference, port, {}).aligned(pair)
    return bool(aligned and judge(pair, whole.name, *aligned.joined(), Size()).relative * _FAR_CLOSER < wrong.relative)
