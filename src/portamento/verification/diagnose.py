"""From the first case that failed to the layer at fault, and its cause."""

import numpy as np

from portamento import progress
from portamento.model import Divergence, Overrides
from portamento.tensors import Array
from portamento.verification.causes import CAUSES, CAUSES_ON_A_VARIATION, CAUSES_PAST_AN_EXCERPT
from portamento.verification.causes.returned import wrongly_returned
from portamento.verification.causes.varied import variation_cause, way_out
from portamento.verification.layers import Comparison, Failure
from portamento.verification.pairing import kind_of
from portamento.verification.recording import OUTPUT
from portamento.verification.suspect import Finding, Suspect, View

Pictures = tuple[Array, Array] | None

_PICTURE = 1000  # rows and columns at most


def diagnose(comparison: Comparison, failure: Failure) -> tuple[Divergence, Pictures, Overrides | None]:
    row, case = failure.first, failure.reference.case
    measured = row.problem or f"off by {row.error:.2g}, {row.times_noise:.3g} times the reference's own noise"
    evidence = [f"{row.name} on {case.name}: {measured}."]
    name, port_name, pictures = row.name, row.port_name, None
    mend = None
    varied = failure.after_passes and case.derived
    finding = wrongly_returned(failure)
    if finding is None and (varied or case.items):
        finding = variation_cause(comparison, failure)
    if case.items:
        name = _first_inside(comparison, failure)
        port_name = row.port_name if name == row.name else ""
    elif row.port_name in failure.port.values and not failure.port.error and not case.earlier:
        with progress.task("Looking for the cause"), np.errstate(all="ignore"):
            suspect = Suspect(comparison, failure)
            causes = CAUSES
            if varied:
                causes = CAUSES_ON_A_VARIATION
            elif failure.after_passes and case.outputs_only:
                causes = CAUSES_PAST_AN_EXCERPT
            found: Finding | None = (
                None if finding and not varied else next(filter(None, (cause(suspect) for cause in causes)), None)
            )
            finding = found or finding
            mend = suspect.mended_by if found else None
            culprit = finding.at if finding and finding.at else suspect.culprit
            name, port_name = culprit.reference, culprit.port
            evidence += suspect.evidence + ([] if finding else _describe(suspect.views[-1]))
            pictures = _pictures(suspect.views[-1], suspect)
    if name.removeprefix(OUTPUT) in comparison.reference.listed:
        name += _first_wrong_element(failure)
    cause, fixes = "unknown", [way_out(case)] if varied else []
    if finding:
        cause, fixes = finding.cause, [finding.fix, *fixes]
        evidence.append(finding.evidence)
    return Divergence(name, cause, " ".join(fixes), tuple(evidence), port_name, case.name), pictures, mend


def _first_wrong_element(failure: Failure) -> str:
    """Of an output that is a list of Python numbers."""
    row = failure.first
    if row.problem:
        return ""
    reference, port = failure.reference.values[row.name].read(), failure.port.values[row.port_name].read()
    return f".{np.argmax(np.abs(reference.ravel().astype(float) - port.ravel()) > row.tolerance)}"


def _first_inside(comparison: Comparison, failure: Failure) -> str:
    """A layer that works frame by frame can't leak padding, so it is its parent's code that did."""
    name = failure.first.name
    parent = name.rpartition(".")[0]
    framewise = kind_of(comparison.reference.layer(name).kind) in ("linear", "activation", "identity")
    return parent if framewise and parent in failure.reference.values else name


def _describe(view: View) -> list[str]:
    """What can be said about an error that nothing explains."""
    if view.reference.shape != view.port.shape or not view.error.finite or view.reference.size < 2:
        return []
    wrong = np.abs(view.reference - view.port) > view.error.peak / 100
    correlation = np.corrcoef(view.reference.ravel(), view.port.ravel())[0, 1]
    lines = [f"{wrong.mean():.0%} of the values are off, and the two sides correlate by {correlation:.4f}."]
    for axis, length in enumerate(wrong.shape):
        places = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(length, -1).any(axis=1))
        if 0 < places.size <= length // 3:
            lines.append(
                f"On axis {axis} only {places.size} of {length} places are off, from {places[0]} to {places[-1]}."
            )
    return [*lines, "None of the known causes removes the error."]


def _pictures(view: View, suspect: Suspect) -> Pictures:
    if view.reference.shape != view.port.shape or not view.reference.size:
        return None

    # Convolutions put time last, except in Flax. Nearly everything else puts channels last.
    layer = kind_of(suspect.reference.layer(suspect.row.name).kind)
    time_last = ("conv" in layer or layer == "batch norm") and suspect.reference.framework != "flax"

    def picture(values: Array) -> Array:
        item = np.atleast_2d(values[0] if values.ndim > 2 else values)
        flat = item.reshape(-1, item.shape[-1])
        flat = flat if time_last else flat.T
        return np.array(flat[:: -(-len(flat) // _PICTURE), :: -(-flat.shape[1] // _PICTURE)], np.float32)

    return picture(view.reference), picture(view.port)
