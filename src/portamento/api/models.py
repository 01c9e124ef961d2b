"""Verify one model of a family against another: the check inside `convert`, and `verify` on files."""

from dataclasses import replace

from portamento import progress
from portamento.sources.probes import Probe
from portamento.api.programs import as_reference
from portamento.families import FAMILIES
from portamento.model import Arrays, Model, Overrides
from portamento.verification.cases import valid_part
from portamento.verification.lossy import Lossy
from portamento.tensors.size import gap
from portamento.model import Divergence
from portamento.verification.verdict import Verdict
from portamento.verification.compare import Checks, check_outputs
from portamento.tensors import ops
from portamento.tensors.distance import distances
from portamento.tensors.dtypes import FLOAT16, DType, is_half
from portamento.tensors.tensor import leeway

_REFOLDED = 1e-6  # float32's rounding, in a weight that was folded or unfolded


def with_inferred_config(model: Model, probe: Probe) -> Model:
    return FAMILIES[model.family].infer_config(model, probe.known_speech(model.front_end)) if model.front_end else model


def rounded_like(reference: Model, port: Model) -> tuple[Model, DType | None]:
    """The reference with its weights rounded wherever the port's are, and the dtype if there are any."""
    family = FAMILIES[reference.family]
    ours, theirs = family.canonical(reference), family.canonical(port).tensors
    lossy = {
        source: tensor.dtype
        for name, tensor in theirs.items()
        for source in ours.origin(name)
        if is_half(tensor.dtype) and reference.checkpoint[source].dtype != tensor.dtype
    }
    if not lossy:
        return reference, None
    tensors = {name: ops.cast(t, lossy.get(name, t.dtype), name) for name, t in reference.checkpoint.items()}
    rounded = replace(reference, checkpoint=replace(reference.checkpoint, tensors=tensors), as_saved=False)
    return rounded, next(iter(lossy.values()))


def check_weights(verdict: Verdict, reference: Model, port: Model) -> None:
    family = FAMILIES[reference.family]
    ours, theirs = family.comparable(rounded_like(reference, port)[0]), family.comparable(port)
    moved = distances(ours, theirs)
    same = {name for name in moved if moved[name].relative <= _REFOLDED + leeway(ours[name])}
    wrong = [name for name in {**ours, **theirs} if name not in same]
    verdict.levels.weights = "passed"
    if wrong:
        name = wrong[0]
        how = f"differs by {moved[name].relative:.2g} of its size" if name in moved else "has no twin of its shape"
        evidence = (f"{name} {how}.", f"{len(wrong)} of {len(ours)} tensors differ.")
        verdict.fail("weights", Divergence(name.rpartition(".")[0], "different weights", evidence=evidence))


def check_models(
    verdict: Verdict, reference: Model, port: Model, probe: Probe, checks: Checks, budget: float | None
) -> None:
    """Levels 2 and 3. Raises MissingExtra, before anything is run, if a framework is missing."""
    family = FAMILIES[reference.family]
    rounded, dtype = rounded_like(reference, port)
    with progress.task("Loading both models"):
        ours, theirs = (
            family.side(rounded, probe.devices[0]),
            FAMILIES[port.family].side(port, probe.devices[1]),
        )
        ours, theirs = as_reference(verdict, ours, theirs)
        if dtype is not None:
            # Our Flax model computes in float32 whatever is stored. torch computes in the stored dtype.
            narrow = (theirs.runner, Overrides(dtype=dtype)) if dtype == FLOAT16 and port.layout != "flax" else None
            exact = as_reference(Verdict(), family.side(reference, probe.devices[0]), theirs)[0]
            checks = replace(checks, lossy=Lossy(exact.runner, budget, narrow))
            verdict.notes.append(
                f"The port is {dtype}: its layers are held to the reference with the same rounded weights."
            )
    check_outputs(verdict, ours, theirs, probe.cases(ours, theirs), checks)


def movement(model: Model, other: Model, probe: Probe) -> str:
    """How far another config moves each output, on the real frames of the probe."""
    sides = [FAMILIES[model.family].side(one, probe.devices[1]) for one in (model, other)]
    largest: dict[str, float] = {}
    alone: dict[str, Arrays] = {}
    for case in probe.cases(sides[0]):
        ours, theirs = (side.runner.run(case.inputs) for side in sides)
        alone[case.name] = ours
        for name, values in ours.items():
            parts = [
                valid_part(values.shape, alone[item][name].shape, n, len(case.items))
                for n, item in enumerate(case.items)
            ]
            for part in parts or [None]:
                moved = gap(values[part or ...], theirs[name][part or ...]).peak
                largest[name] = max(largest.get(name, 0.0), moved)
    return ", ".join(f"{name} by up to {moved:.2g}" for name, moved in largest.items() if moved) or "nothing"
