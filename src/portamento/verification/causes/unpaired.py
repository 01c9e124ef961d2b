"""A fused or missing layer has no pair, so its fault first shows in a later one."""

from portamento.model import Overrides
from portamento.tensors.size import Size
from portamento.verification.pairing import Pair, agree
from portamento.verification.recording import tapped
from portamento.verification.suspect import Suspect


def _within(name: str, layer: str) -> bool:
    return not layer or name == layer or name.startswith((f"{layer}.", f"{layer}#"))


def unproven(suspect: Suspect, layer: str) -> bool:
    """Whether this layer of the reference has run by the time of the victim, and no pair has shown it to be right."""
    victim = suspect.victim.reference
    if _within(victim, layer) or _within(layer, victim.partition("#")[0]):
        return True
    names = list(suspect.failure.reference.values)
    calls = [name for name in names[: names.index(victim)] if name.partition("#")[0] == layer]
    right = {row.name for row in suspect.failure.rows if row.passed}
    return bool(calls) and not any(_within(calls[-1], name) for name in right)


def mends_at(suspect: Suspect, reference: str, port: str, overrides: Overrides) -> bool:
    """As `Suspect.mends`, but judged at two layers that are not the victim's."""
    run = suspect.failure.reference
    found = tapped(suspect.port, suspect.inputs, {port}, overrides).get(port)
    if found is None or not agree(run.values[reference].read(), found, run.noise.get(reference, Size())):
        return False
    suspect.mend_shown_elsewhere = overrides
    return True


def mends(suspect: Suspect, overrides: Overrides) -> bool:
    """An exporter may keep only a recurrent layer's last state. The next layer that is wrong then has to tell."""
    view, rows = suspect.views[-1], suspect.failure.rows
    if view.reference.shape == view.port.shape:
        return suspect.mends(overrides)
    later = next((row for row in rows[rows.index(suspect.row) :] if not row.passed and not row.problem), None)
    return later is not None and mends_at(suspect, later.name, later.port_name, overrides)


def blamed(suspect: Suspect, layer: str) -> Pair | None:
    """Where a finding in this layer of the reference is, unless that is the culprit already."""
    if not layer or _within(suspect.culprit.reference, layer):
        return None
    paired = (pair for pair in (suspect.victim, *suspect.earlier) if pair.reference == layer)
    return next(paired, Pair(layer, suspect.victim.port, "value", False))
