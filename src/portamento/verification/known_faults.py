"""What a family knows can go wrong in its ports, without an experiment."""

from collections.abc import Sequence
from dataclasses import replace

from portamento.model import Artifact, Divergence
from portamento.verification.diagnose import UNEXPLAINED
from portamento.verification.verdict import Verdict


def defects_of(port: Artifact, reference: Artifact) -> list[Divergence]:
    """A copy of a defective model is a right port of it."""
    defects = port.defects()
    inherited = reference.defects() if defects else ()
    return [defect for defect in defects if defect not in inherited]


def name_causes(verdict: Verdict, causes: Sequence[Divergence]) -> None:
    """Each of these is why its canonical layer is wrong, if it is."""

    def named(fault: Divergence) -> Divergence:
        known = next((cause for cause in causes if f".{fault.layer}".endswith(f".{cause.layer}")), None)
        if known is None:
            return fault
        measured = (line for line in fault.evidence if line != UNEXPLAINED)
        return replace(fault, cause=known.cause, fix=known.fix, evidence=(*known.evidence, *measured))

    verdict._mends = {named(fault): mend for fault, mend in verdict._mends.items()}
    verdict.divergences = [named(fault) for fault in verdict.divergences]
    verdict.first_divergence = next(iter(verdict.divergences), None)
