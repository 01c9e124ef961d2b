"""What the port's users will get: its words, what its rounding costs, and what its own runtime does."""

from dataclasses import dataclass, replace

from portamento.model import Cost, Outcome, Transcript
from portamento.model.findings import NOT_RUN
from portamento.model.task import Judgement
from portamento.tasks import SIGNAL
from portamento.verification import cost, streaming
from portamento.verification.audio_cost import AudioOutputs, audio_outputs, check_audio_cost
from portamento.verification.networks import MAIN, REFERENCE, Models, UnroundedRun, network
from portamento.verification.task import check_task, main_row
from portamento.verification.tolerance import LOOSEST_OUTPUT

_SAME_ROUNDING_DB = 80  # two models that are this close have rounded alike, and neither costs anything


@dataclass(frozen=True)
class InUse:
    words: Outcome = NOT_RUN
    costed: Outcome = NOT_RUN
    own_runtime: Outcome = NOT_RUN
    transcripts: tuple[Transcript, ...] = ()
    cost: Cost | None = None
    runtime: str = ""
    """The real one, if it wrote the transcripts where a stand-in showed the layers."""


def generated(models: Models, attempt: UnroundedRun) -> AudioOutputs | None:
    """For a model that generates audio."""
    return audio_outputs(attempt.main) if models.reference.task is SIGNAL else None


def check_in_use(models: Models, attempt: UnroundedRun, budget: float | None, overflow: Outcome) -> InUse:
    """For a model whose outputs say what it heard."""
    row = main_row(attempt.main)
    task = check_task(attempt.main, row, models.reference, models.port) if row else Judgement(NOT_RUN)
    if attempt.wrong:
        return InUse(task.outcome, transcripts=task.transcripts)
    costed = _cost(models, attempt, budget, overflow)
    if costed.cost and attempt.still_rounded and not all(said.equal for said in task.transcripts):
        # Rounding that is still in changes words, which is what the cost measures. The labels must still agree.
        task = models.reference.task.judge("", [], models.reference.vocabulary, models.port.vocabulary)
    aligned = {said.audio: said.aligned_within for said in task.transcripts}
    as_it_is = tuple(replace(said, aligned_within=aligned.get(said.audio)) for said in costed.transcripts)
    own_runtime = _own_runtime(models, attempt, budget)
    return InUse(task.outcome, costed.outcome, own_runtime, as_it_is or task.transcripts, costed.cost)


def _cost(models: Models, attempt: UnroundedRun, budget: float | None, overflow: Outcome) -> cost.Costed:
    reference, port = attempt.reference, attempt.port
    if not (port.rounding or attempt.still_rounded) or (overflow.fault and "raises" in overflow.fault.evidence[0]):
        return cost.Costed(NOT_RUN)
    baseline = models.load(REFERENCE, reference.original)
    results = {
        part: cost.run_as_they_are(comparison, network(baseline, part), network(models.port, part))
        for part, comparison in attempt.networks.items()
    }
    if audio := generated(models, attempt):
        runners = baseline.runner, models.port.runner
        costed = check_audio_cost(audio, attempt.main, results.pop(MAIN), runners, budget)
    else:
        costed = cost.check_cost(attempt.main, results.pop(MAIN), models.reference, budget)
    alike = reference.rounding and port.rounding and reference.rounding.scheme == port.rounding.scheme
    if alike and not attempt.still_rounded and costed.cost and costed.cost.snr_db > _SAME_ROUNDING_DB:
        return cost.Costed(NOT_RUN)
    notes = [
        note for part, found in results.items() for note in cost.describe_others(cost.costs_of_a_part(found), part)
    ]
    return replace(costed, outcome=replace(costed.outcome, notes=(*costed.outcome.notes, *notes)))


def _own_runtime(models: Models, attempt: UnroundedRun, budget: float | None) -> Outcome:
    cases = streaming.single_steps(attempt.main.port, [run.case for run in attempt.main.port_runs.values()])
    port = attempt.port
    audio = generated(models, attempt) if port.rounding else None
    task = audio.task if audio and 0 in audio.task.waveforms else models.port.task
    return port.original.check_own_runtime(cases, task, budget if port.rounding else LOOSEST_OUTPUT)
