"""What a family knows can go wrong in its ports, without an experiment."""

from dataclasses import replace

from portamento.model import Artifact, Divergence
from portamento.verification.diagnose import UNEXPLAINED
from portamento.verification.verdict import Verdict
from portamento.verification.weights import Accounted


def defects_of(port: Artifact, reference: Artifact) -> list[Divergence]:
    """A copy of a defective model is a right port of it."""
    defects = port.defects()
    inherited = reference.defects() if defects else ()
    return [defect for defect in defects if defect not in inherited]


def name_causes(verdict: Verdict, accounted: Accounted | None) -> None:
    """A known cause is why its canonical layer is wrong. Other weights are, where no experiment found a reason."""
    if accounted is None:
        return
    other_weights = [_other_weights(layer, share) for layer, share in accounted.differing.items()]

    def named(fault: Divergence) -> Divergence:
        causes = [*accounted.known_causes, *(other_weights if fault.cause == "unknown" else ())]
        known = next((cause for cause in causes if f".{fault.layer}".endswith(f".{cause.layer}")), None)
        if known is None:
            return fault
        measured = (line for line in fault.evidence if line != UNEXPLAINED)
        return replace(fault, cause=known.cause, fix=known.fix, evidence=(*known.evidence, *measured))

    verdict._mends = {named(fault): mend for fault, mend in verdict._mends.items()}
    verdict.divergences = [named(fault) for fault in verdict.divergences]
    verdict.first_divergence = next(iter(verdict.divergences), None)


def _other_weights(layer: str, share: float) -> Divergence:
    evidence = f"The port's weights for {layer} differ from the reference's by {share:.2g} of their size."
    return Divergence(layer, "different weights", "Convert it from the same checkpoint as the reference.", (evidence,))
