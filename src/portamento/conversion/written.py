"""The second half of `convert`: open what was written, as anyone would, and hold it to the source."""

from dataclasses import replace
from pathlib import Path

from portamento import progress
from portamento.api import models, programs
from portamento.sources.probes import NoInputs, Probe
from portamento.errors import MissingExtra
from portamento.families import FAMILIES
from portamento.formats.reading import open_checkpoint
from portamento.model import Model, LoadOptions
from portamento.verification.verdict import Verdict
from portamento.verification.compare import Checks
from portamento.targets.target import Bundle
from portamento.tensors import Checkpoint


def check_written(
    verdict: Verdict,
    place: Path,
    bundle: Bundle,
    model: Model | None,
    reference: Model | None,
    probe: Probe,
    budget: float | None,
) -> None:
    folder, reference = bundle.check or ("", reference)
    checks, why = Checks(gradients=probe.gradients), bundle.unchecked
    why = why or ("" if reference else "without the recipe, the source is not a model to compare with")
    try:
        if bundle.write and model:
            written = open_checkpoint(place)
            check = _check_program if written.format == "coreml" else _check_graphs
            check(verdict, written, model, reference, probe, checks, budget)
        elif reference and not why and verdict.levels.weights == "passed":
            port = FAMILIES[reference.family].read(open_checkpoint(place / folder), LoadOptions())
            models.check_models(verdict, reference, port, probe, checks, budget)
            if bundle.caveat:
                moved = models.movement(port, replace(port, config=bundle.caveat.config), probe)
                verdict.notes[verdict.notes.index(bundle.caveat.text)] += f" On the probe that moves {moved}."
    except (MissingExtra, NoInputs) as error:
        why = f"{error.problem}. {' '.join(error.advice)}"
    if why:
        verdict.notes.append(f"Outputs were not run: {why}" + "." * ("." not in why))


def _check_graphs(
    verdict: Verdict,
    written: Checkpoint,
    model: Model,
    reference: Model | None,
    probe: Probe,
    checks: Checks,
    budget: float | None,
) -> None:
    from portamento.api.exports import check_export, check_files
    from portamento.backends.onnx.export import open_export

    if reference:
        check_export(verdict, reference, open_export(written, LoadOptions()), probe, checks, budget)
    else:
        check_files(verdict, model, open_export(written, LoadOptions()))


def _check_program(
    verdict: Verdict,
    written: Checkpoint,
    model: Model,
    reference: Model | None,
    probe: Probe,
    checks: Checks,
    budget: float | None,
) -> None:
    family = FAMILIES[model.family]
    port = family.read(written, LoadOptions())
    if reference is None:
        programs.check_weights(verdict, model, port)
        return
    try:
        with progress.task("Loading both models"):
            sides = family.side(reference, probe.devices[0]), family.side(port, probe.devices[1])
    except MissingExtra:
        programs.check_weights(verdict, model, port)
        raise
    programs.check_program(verdict, sides, (reference, port), probe, checks, budget)
