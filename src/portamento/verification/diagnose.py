"""From the first case that failed to the layer at fault, and its cause."""

import numpy as np

from portamento import progress
from portamento.model import Overrides
from portamento.verification.causes import CAUSES
from portamento.verification.layers import Comparison, Failure
from portamento.verification.layout import aligned
from portamento.verification.pairing import kind_of
from portamento.verification.suspect import Finding, Suspect, View, tapped
from portamento.tensors.size import Size, gap
from portamento.verification.tolerance import Tolerance
from portamento.model import Divergence
from portamento.tensors import Array

Pictures = tuple[Array, Array] | None

_PICTURE = 1000  # rows and columns at most


def diagnose(comparison: Comparison, failure: Failure) -> tuple[Divergence, Pictures]:
    row, case = failure.first, failure.ours.case
    measured = row.problem or f"off by {row.error:.2g}, {row.times_noise:.3g} times the reference's own noise"
    evidence = [f"{row.name} on {case.name}: {measured}."]
    name, port_name, finding, pictures = row.name, row.port_name, None, None
    if case.items:
        finding = _padding(comparison, failure)
        name = _first_inside(comparison, failure)
        port_name = row.port_name if name == row.name else ""
    elif row.port_name in failure.theirs.values and not failure.theirs.error:
        with progress.task("Looking for the cause"), np.errstate(all="ignore"):
            suspect = Suspect(comparison, failure)
            finding = next(filter(None, (cause(suspect) for cause in CAUSES)), None)
            culprit = finding.at if finding and finding.at else suspect.culprit
            name, port_name, view = culprit.reference, culprit.port, suspect.views[-1]
            evidence += suspect.evidence + ([] if finding else _describe(view))
            pictures = _pictures(view, suspect)
    if finding is None and failure.after_passes and case.derived and not case.items:
        shapes = ", ".join(str(values.shape) for values in case.inputs.values())
        finding = Finding(
            "holds only at one length",
            "Look for a length, a batch size or a mask that was fixed when the port was traced.",
            f"The port is right on {next(iter(comparison.theirs))}, and wrong on inputs of shape {shapes}.",
        )
    if finding is None:
        return Divergence(name, "unknown", "", tuple(evidence), port_name, case.name), pictures
    return Divergence(name, finding.cause, finding.fix, (*evidence, finding.evidence), port_name, case.name), pictures


def _padding(comparison: Comparison, failure: Failure) -> Finding | None:
    """Every item was right alone. A batch with no padding in it tells padding from batching."""
    row, item = failure.first, comparison.ours[failure.ours.case.items[0]]
    if failure.theirs.error or row.name not in item.values:
        return None
    twice = {name: np.concatenate([a, a]) if a.shape[:1] == (1,) else a for name, a in item.case.inputs.items()}
    found = tapped(comparison.port, twice, {row.port_name}, Overrides(until=row.port_name)).get(row.port_name)
    wanted = item.values[row.name].read()
    second = aligned(found[1:], wanted) if found is not None and found.shape[:1] == (2,) else None
    if second is not None and not Tolerance.of(wanted, item.noise.get(row.name, Size())).allows(gap(wanted, second)):
        return None
    return Finding(
        "padding that leaks",
        "Mask the padded frames there: in attention, in statistics over time, and before a convolution.",
        "Each item is right by itself, and wrong on its own frames once it is padded.",
    )


def _first_inside(comparison: Comparison, failure: Failure) -> str:
    """A layer that works frame by frame can't leak padding, so it is its parent's code that did."""
    name = failure.first.name
    parent = name.rpartition(".")[0]
    framewise = kind_of(comparison.reference.layer(name).kind) in ("linear", "activation", "identity")
    return parent if framewise and parent in failure.ours.values else name


def _describe(view: View) -> list[str]:
    """What can be said about an error that nothing explains."""
    if view.ours.shape != view.theirs.shape or not view.error.finite or view.ours.size < 2:
        return []
    wrong = np.abs(view.ours - view.theirs) > view.error.peak / 100
    correlation = np.corrcoef(view.ours.ravel(), view.theirs.ravel())[0, 1]
    lines = [f"{wrong.mean():.0%} of the values are off, and the two sides correlate by {correlation:.4f}."]
    for axis, length in enumerate(wrong.shape):
        places = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(length, -1).any(axis=1))
        if 0 < places.size <= length // 3:
            lines.append(
                f"On axis {axis} only {places.size} of {length} places are off, from {places[0]} to {places[-1]}."
            )
    return [*lines, "None of the known causes removes the error."]


def _pictures(view: View, suspect: Suspect) -> Pictures:
    if view.ours.shape != view.theirs.shape or not view.ours.size:
        return None

    # Convolutions put time last, except in Flax. Nearly everything else puts channels last.
    layer = kind_of(suspect.reference.layer(suspect.row.name).kind)
    time_last = ("conv" in layer or layer == "batch norm") and suspect.reference.framework != "flax"

    def picture(values: Array) -> Array:
        item = np.atleast_2d(values[0] if values.ndim > 2 else values)
        flat = item.reshape(-1, item.shape[-1])
        flat = flat if time_last else flat.T
        return np.array(flat[:: -(-len(flat) // _PICTURE), :: -(-flat.shape[1] // _PICTURE)], np.float32)

    return picture(view.ours), picture(view.theirs)
