"""From the first case that failed to the layer at fault, and its cause."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np

from portamento import progress
from portamento.model import Divergence, Overrides
from portamento.tensors import Array
from portamento.verification import streaming
from portamento.verification.causes import CAUSES, CAUSES_ON_A_VARIATION, CAUSES_PAST_AN_EXCERPT
from portamento.verification.causes.precision import overflowing_mask
from portamento.verification.causes.returned import wrongly_returned
from portamento.verification.causes.varied import variation_cause, way_out
from portamento.verification.explain import Explainer
from portamento.verification.layers import Comparison, Failure
from portamento.verification.operations.places import operations_of
from portamento.verification.pairing import Pair, kind_of
from portamento.verification.recording import OUTPUT, is_within
from portamento.verification.suspect import Finding, Suspect, View

Pictures = tuple[Array, Array] | None

_CHANNELS_LAST = ("flax", "mlx")
_PICTURE = 1000  # rows and columns at most


UNEXPLAINED = "None of the known causes removes the error."


@dataclass(frozen=True)
class Diagnosis:
    divergence: Divergence
    pictures: Pictures = None
    mend: Overrides | None = None
    """What was shown to make the port right there."""
    last: bool = False
    following: tuple[Divergence, ...] = ()
    """Further faults in the code before the same layer."""


class Inquiry:
    def __init__(self, comparison: Comparison, failure: Failure, unsealed: Collection[str] = ()) -> None:
        self._comparison, self._failure = comparison, failure
        row, self._case = failure.first, failure.reference.case
        self._varied = failure.after_passes and self._case.derived
        self._only_when_padded = failure.after_passes and bool(self._case.items)
        ran = not (failure.port.error or failure.reference.error) and row.port_name in failure.port.values
        with np.errstate(all="ignore"):
            self.suspect = Suspect(comparison, failure, unsealed) if ran and not self._case.earlier else None

    def diagnosis(self) -> Diagnosis:
        failure, suspect = self._failure, self.suspect
        row, case = failure.first, self._case
        measured = row.problem or f"off by {row.error:.2g}, {row.times_noise:.3g} times the reference's own noise"
        evidence = [f"{row.name} on {case.name}: {measured}."]
        with progress.task("Looking for the cause"), np.errstate(all="ignore"):
            finding, refuted = self._finding()
            name, port_name = self._culprit(suspect, finding)
            operation = operations_of(suspect.parting, (name, port_name)) if suspect else None
            if suspect and not self._only_when_padded:
                named = finding is not None and finding.cause != "unknown"
                evidence += suspect.evidence + ([] if named else [*refuted, *_describe(suspect.views[-1])])
            pictures = _pictures(suspect.views[-1], suspect) if suspect and not self._only_when_padded else None
        if name.removeprefix(OUTPUT) in self._comparison.reference.listed:
            name += _first_wrong_element(failure)
        cause, fixes = "unknown", [way_out(case)] if self._varied else []
        if finding:
            cause, fixes = finding.cause, [finding.fix, *fixes]
            evidence.append(finding.evidence)
        divergence = Divergence(name, cause, " ".join(fixes), tuple(evidence), port_name, case.name, operation)
        divergence = streaming.explain(self._comparison, failure, divergence)
        if finding is None:
            return Diagnosis(divergence, pictures)
        return Diagnosis(divergence, pictures, finding.mend, finding.last, tuple(self._following(finding, divergence)))

    def _following(self, finding: Finding, first: Divergence) -> Iterator[Divergence]:
        while finding.following:
            suspect, finding = finding.following
            name, port_name = self._culprit(suspect, finding)
            operation = operations_of(suspect.parting, (name, port_name))
            evidence = (first.evidence[0], finding.evidence)
            yield Divergence(name, finding.cause, finding.fix, evidence, port_name, first.case, operation)

    def _finding(self) -> tuple[Finding | None, list[str]]:
        """And the causes that were ruled out by another case."""
        failure, case = self._failure, self._case
        finding = wrongly_returned(failure)
        if finding and not self._varied:
            return finding, []
        if finding is None and (self._varied or case.items):
            finding = variation_cause(self._comparison, failure)
        if self.suspect is None:
            return finding, []
        if self._only_when_padded:
            return overflowing_mask(self.suspect) or finding, []
        if finding and not finding.general:
            return finding, []
        causes = CAUSES
        if self._varied:
            causes = CAUSES_ON_A_VARIATION
        elif failure.after_passes and case.outputs_only:
            causes = CAUSES_PAST_AN_EXCERPT
        explainer = Explainer(self.suspect, self._comparison.cases)
        found = explainer.explain(causes)
        named = found if found and found.cause != "unknown" else None
        return named or finding or found, list(dict.fromkeys(explainer.refuted))[:2]

    def _culprit(self, suspect: Suspect | None, finding: Finding | None) -> tuple[str, str]:
        """Its name in each model."""
        row = self._failure.first
        if self._only_when_padded:
            parted = suspect and _where_the_operations_part(suspect, suspect.victim)
            name = parted.reference if parted else _first_inside(self._comparison, self._failure)
            return name, row.port_name if name == row.name else ""
        if suspect is None:
            return row.name, row.port_name
        culprit = suspect.culprit
        if finding is None and (caller := _caller_of_another_layer(suspect)):
            culprit = caller
        elif finding and finding.at:
            culprit = finding.at if finding.at.port else _for_a_layer_left_out(finding.at, suspect)
        elif not (finding and finding.mend):
            proven = finding.place if finding and finding.place else culprit
            elsewhere = None if is_within(proven.reference, culprit.reference) else proven
            culprit = _where_the_operations_part(suspect, culprit) or elsewhere or culprit
        return culprit.entrance, culprit.port


def _for_a_layer_left_out(left_out: Pair, suspect: Suspect) -> Pair:
    """If the port has the layer and doesn't call it, the fault is in the code around it."""
    around = suspect.culprit
    uncalled = left_out.reference in suspect.port.layers.keys() - suspect.failure.port.values.keys()
    return around if uncalled and is_within(left_out.reference, around.reference) else left_out


def _caller_of_another_layer(suspect: Suspect) -> Pair | None:
    """The port has the victim and never calls it, and calls one of its other layers a second time."""
    layer = suspect.victim.reference
    if "#" not in suspect.victim.port or layer not in suspect.port.layers.keys() - suspect.failure.port.values.keys():
        return None
    return next((pair for pair in suspect.pairs if pair.reference == layer.rpartition(".")[0]), None)


def _where_the_operations_part(suspect: Suspect, culprit: Pair) -> Pair | None:
    """A mask, a table or a state comes into a layer beside its input, so its maker shows only in the operations."""
    reference, port = suspect.parting.first_steps()
    pairs = [pair for pair in suspect.pairs if not is_within(pair.reference, culprit.reference)]
    in_reference = next((pair for pair in pairs if reference and pair.reference == reference.layer), None)
    in_port = next((pair for pair in pairs if port and pair.port == port.layer), None)
    if in_reference and in_reference == in_port:
        return in_reference
    if suspect.at_entrance and (maker := _maker_around(suspect)):
        return maker
    # A step that one model lacks. Across frameworks that may be no more than another way to build a mask.
    around = (pair for pair in (in_reference, in_port) if pair and is_within(culprit.reference, pair.reference))
    return next(around, None) if suspect.reference.framework == suspect.port.framework else None


def _maker_around(suspect: Suspect) -> Pair | None:
    """A module around the victim, whose own code the port parts from. A graph may have no layer for it."""
    branch, victim = suspect.parting.reference, suspect.victim.reference
    if branch is None or branch.first is None or not branch.varies(branch.first):
        return None
    layer = branch.steps[branch.first].layer
    sharper = suspect.culprit == suspect.victim or is_within(layer, suspect.culprit.reference)
    if layer in ("", victim) or not (sharper and is_within(victim, layer)):
        return None
    return next((pair for pair in suspect.pairs if pair.reference == layer), Pair(layer, "", "name", False))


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
    return [*lines, UNEXPLAINED]


def _pictures(view: View, suspect: Suspect) -> Pictures:
    if view.reference.shape != view.port.shape or not view.reference.size:
        return None

    # Convolutions put time last, except in those. Nearly everything else puts channels last.
    layer = kind_of(suspect.reference.layer(suspect.row.name).kind)
    time_last = ("conv" in layer or layer == "batch norm") and suspect.reference.framework not in _CHANNELS_LAST

    def picture(values: Array) -> Array:
        item = np.atleast_2d(values[0] if values.ndim > 2 else values)
        flat = item.reshape(-1, item.shape[-1])
        flat = flat if time_last else flat.T
        return np.array(flat[:: -(-len(flat) // _PICTURE), :: -(-flat.shape[1] // _PICTURE)], np.float32)

    return picture(view.reference), picture(view.port)
