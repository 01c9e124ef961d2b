"""Start the port's runtime, take it through each window, and say what was found."""

from collections.abc import Sequence
from dataclasses import replace

from portamento import progress
from portamento.errors import MissingExtra
from portamento.model import CannotRun, Cost, Decoder, Divergence, FrontEnd, Outcome, Task
from portamento.model.findings import NOT_RUN, failed
from portamento.model.residency import make_room
from portamento.tensors import Array
from portamento.tensors.size import Size
from portamento.verification.cost import over_budget
from portamento.verification.decoding.logits import (
    DECODING,
    LogitNoise,
)
from portamento.verification.decoding.windows import Checks, Decoders
from portamento.verification.in_use import InUse
from portamento.verification.networks import PORT, REFERENCE, Models, UnroundedRun, loaded_bytes
from portamento.verification.probe import Probe
from portamento.verification.probe.tokens import pieces_for
from portamento.verification.task import main_row

_FEW_TOKENS = 100


def check_decoding(
    models: Models, attempt: UnroundedRun, probe: Probe, budget: float | None, settings: Outcome
) -> InUse | None:
    """After the layers have agreed, and the `settings` were compared. None unless the port writes token by token."""
    stored = models.port.decoder
    unrounded = models.load(PORT, attempt.port.artifact).decoder
    row = main_row(attempt.main)
    if stored is None or unrounded is None or row is None:
        return None
    # A trace or a live model can't decode. The port's layers are the same, so they take its place.
    reference = models.load(REFERENCE, attempt.reference.artifact).decoder or unrounded
    rounded = bool(attempt.port.rounding or attempt.still_rounded)
    noise = _noise(attempt, row.name)
    try:
        runtime, notes = _runtime(attempt, stored)
        checks = Checks(Decoders(reference, unrounded, stored, runtime), noise, rounded, not attempt.still_rounded)
        pieces = pieces_for(reference, probe.clips(FrontEnd(reference.sample_rate)))
        with progress.task(f"Decoding in {runtime.description}", len(pieces)) as advance:
            for number, piece in enumerate(pieces):
                checks.window(piece.clip, first=not number, long="length" in probe.vary)
                advance(1)
    except CannotRun as error:
        fix = "Its layers are right on a whole text, so check the rest of its files."
        return InUse(failed(Divergence(DECODING, "the runtime fails", fix, (f"It raises: {error}",))))
    found = _concluded(checks, models.port.task, budget, notes)
    if settings.fault:
        return replace(found, words=NOT_RUN)  # that setting is why it writes another text
    return found if models.reference.decoder or found.words.fault else _without_a_text_to_match(found, settings)


def _without_a_text_to_match(found: InUse, settings: Outcome) -> InUse:
    """The port's texts were held only to its own layers. So only equal settings show that they are the reference's."""
    note = "The reference can't decode, so no transcripts were compared. For those, give its folder."
    status = settings.status if found.words.status == "passed" else found.words.status
    return replace(found, words=Outcome(status, notes=(*found.words.notes, note)), transcripts=())


def _noise(attempt: UnroundedRun, output: str) -> LogitNoise:
    main = attempt.main
    known = Size()
    for run in main.reference_runs.values():
        if not run.case.extreme:
            known |= run.noise.get(output, Size())
    return LogitNoise(main.reference, known, main.spool)


def _runtime(attempt: UnroundedRun, stored: Decoder) -> tuple[Decoder, tuple[str, ...]]:
    """With a note if it isn't installed."""
    if not stored.stand_in:
        return stored, ()
    port = attempt.port.original
    make_room(loaded_bytes(port))
    try:
        return port.decoder() or stored, ()
    except MissingExtra as missing:
        return stored, (f"Only a stand-in ran the port: {missing.problem}. {' '.join(missing.advice)}",)


def _concluded(checks: Checks, task: Task, budget: float | None, notes: tuple[str, ...]) -> InUse:
    runtime = checks.decoders.runtime
    real = "" if runtime is checks.decoders.stored else runtime.description
    found = InUse(transcripts=tuple(checks.transcripts), runtime=real)
    if checks.logit_faults:
        return replace(found, own_runtime=failed(checks.logit_faults[0]))
    notes += tuple(note for outcome in checks.outcomes for note in outcome.notes)
    fault = next((outcome.fault for outcome in checks.outcomes if outcome.fault), None)
    found = replace(found, words=Outcome("failed" if fault else "passed", fault, notes))
    if not checks.lossy:
        return found
    cost = _cost(task, checks.forced, budget)
    notes = _on_the_cost(checks, task)
    costed = Outcome("passed", notes=notes) if cost.passed else failed(over_budget(cost, DECODING), *notes)
    return replace(found, costed=costed, cost=cost)


def _cost(task: Task, forced: Sequence[tuple[Array, Array]], budget: float | None) -> Cost:
    reference_logits, port_logits = zip(*forced, strict=True)
    return task.cost(reference_logits, port_logits, budget)


def _on_the_cost(checks: Checks, task: Task) -> tuple[str, ...]:
    runtime = checks.decoders.runtime
    notes = []
    if runtime.approximation and checks.approximated:
        notes.append(
            f"{runtime.description} approximates ({runtime.approximation}). That moves its logits by "
            f"{checks.approximated:.2%} of their spread, and is part of the cost."
        )
    # The model is unsure of a language that it isn't hearing, so these change easily. They are told, and not bounded.
    if checks.forced_otherwise and (otherwise := _cost(task, checks.forced_otherwise, None)).measure == "labels":
        notes.append(f"With its other prompts, which are harder, {otherwise.fraction:.0%} of the forced tokens change.")
    if (tokens := sum(len(wanted) for wanted, _ in checks.forced)) < _FEW_TOKENS:
        notes.append(f"The cost is of only {tokens} tokens. For a firmer figure, give more speech with --manifest.")
    return tuple(notes)
