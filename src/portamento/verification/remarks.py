"""What a reader of the verdict should know about how the two were compared."""

from collections.abc import Iterator

from portamento.errors import some
from portamento.verification.cost import padding_notes
from portamento.verification.layers import Comparison
from portamento.verification.networks import PORT, Models, UnroundedRun
from portamento.verification.own_features import what_they_change
from portamento.verification.probe import Probe
from portamento.verification.recording import OUTPUT, outputs_of
from portamento.verification.streaming import step_hint, stream_notes
from portamento.verification.unrounding import Unrounded


def on(models: Models, attempt: UnroundedRun, probe: Probe, costed: bool) -> tuple[str, ...]:
    notes = [*_adjustments(models), *_rounding(attempt, costed)]
    if probe.state:
        notes += stream_notes(attempt.main)
    elif not models.port.front_end:
        notes += step_hint(attempt.main)
    for comparison in attempt.networks.values():
        notes += [*_skipped(comparison), *comparison.notes, *_differences(comparison)]
    if not attempt.wrong:
        notes += padding_notes(models.reference, models.cases[0], probe)
        notes += what_they_change(models.port, probe)
    return tuple(notes)


def _adjustments(models: Models) -> Iterator[str]:
    if models.adjustments[PORT].evaluate:
        yield "The reference was in training mode, so both models were run in evaluation mode."
    if models.adjustments[PORT].channels:
        yield "The port doesn't take the inputs as given, so their channel axis was moved for it."
    for side, model, other in (("reference", models.reference, "port"), ("port", models.port, "reference")):
        for name in (name for name, part in model.parts.items() if part.separate and name not in models.parts):
            yield f"The {side}'s {name} was not compared: the {other} has none that can be run."


def _rounding(attempt: UnroundedRun, costed: bool) -> Iterator[str]:
    if attempt.unbounded:
        yield f"Layers were not compared: {attempt.still_rounded}, so only its cost can be measured."
    elif attempt.still_rounded:
        yield (
            f"Layers were not compared exactly: {attempt.still_rounded}. "
            "They were held only to what that rounding does to them, so a small fault could hide."
        )
    elif attempt.port.rounding and (costed or attempt.wrong):
        scheme = _precision(attempt.port)
        yield f"The port is {scheme}: layers were compared without its rounding, and its cost with it."
    if attempt.port.clipped:
        yield f"The port's grid clips the largest values of {some(attempt.port.clipped)}, which only its cost shows."
    if attempt.reference.rounding and not attempt.still_rounded:
        yield f"The reference is {_precision(attempt.reference)}: it was run in float32, without its rounding."


def _precision(model: Unrounded) -> str:
    assert model.rounding is not None
    rounded, scheme = model.rounding.tensors.values(), model.rounding.scheme
    weights = model.original.weights().values() if rounded and scheme == "float16" else ()
    if 2 * sum(tensor.size for tensor in rounded) < sum(tensor.size for tensor in weights):
        return f"partly {scheme}"
    return scheme


def _skipped(comparison: Comparison) -> Iterator[str]:
    """Those on what the user gave, and on its other lengths and batches. All of them are in `coverage`."""
    for one in comparison.skipped:
        if one.variation in (None, "length", "batch"):
            yield one.note


def _differences(comparison: Comparison) -> Iterator[str]:
    if healed := list(comparison.healing.witnesses):
        yield f"These layers differ, and a later value that depends on each agrees: {some(healed)}."
    if comparison.failure:
        return
    port = outputs_of(next(iter(comparison.port_runs.values())).values)
    unnamed = [pair for pair in comparison.output_pairs.values() if pair.by != "user" and pair.port in port]
    if (places := [port.index(pair.port) for pair in unnamed]) != sorted(places):
        found = some(f"{pair.reference.removeprefix(OUTPUT)} as {pair.port.removeprefix(OUTPUT)}" for pair in unnamed)
        yield f"The port returns its outputs in another order: {found}."
    if extra := [name for name in port if all(pair.port != name for pair in comparison.output_pairs.values())]:
        yield f"Only the port returns {some(extra)}."
    runs = [
        (comparison.reference_runs[name].values, run.values)
        for name, run in comparison.port_runs.items()
        if not (run.case.derived and len(run.case.items) == 1)  # the reference may drop a lone item's padding
    ]
    for pair in comparison.output_pairs.values():
        shapes = [
            (wanted[pair.reference].shape, given[pair.port].shape)
            for wanted, given in runs
            if pair.reference in wanted and pair.port in given
        ]
        other = [
            (wanted, given) for wanted, given in shapes if wanted != given or pair.reference in comparison.reordered
        ]
        if other:
            yield f"The port has {pair.reference} in another layout: {other[0][1]}, for the reference's {other[0][0]}."
