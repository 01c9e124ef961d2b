"""What a lossy port of a model that generates audio gives up."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from portamento.model import Cost, Outcome, Runner
from portamento.model.findings import failed
from portamento.model.randomness import stilled
from portamento.tasks.audio import GeneratedAudio
from portamento.tensors.size import numeric
from portamento.verification.aligning import Aligned
from portamento.verification.cost import Costed, Results, describe_others, over_budget, over_cases, run_as_they_are
from portamento.verification.generated import generated_audio, with_noise_settled
from portamento.verification.layers import Comparison
from portamento.verification.recording import OUTPUT, outputs_of
from portamento.verification.runs import Replay

_STILLED = "The cost was measured with the model's noise at zero: once a duration moves, no noise is the same in both."


@dataclass(frozen=True)
class AudioOutputs:
    task: GeneratedAudio
    names: list[str]
    """All of the reference's outputs, in the task's order."""


def audio_outputs(comparison: Comparison) -> AudioOutputs | None:
    """None unless the reference generates audio, and the port is held to that."""
    runs = [run for run in comparison.reference_runs.values() if not (run.error or run.case.extreme or run.case.items)]
    if not runs:
        return None
    names = [name for name in outputs_of(runs[0].values) if name in comparison.output_pairs]
    calls = [(run.case.inputs, {name: run.values[name].read() for name in names if name in run.values}) for run in runs]
    task = generated_audio(calls, comparison.reference.input_names(runs[0].case.inputs), names)
    return AudioOutputs(task, names) if task else None


def _cost(audio: AudioOutputs, name: str, budget: float | None, results: list[Aligned]) -> Cost:
    reference = [part for one in results for part in one.reference]
    port = [part for one in results for part in one.port]
    return replace(audio.task.cost_of(audio.names.index(name), reference, port, budget), output=name)


def _is_finite(results: Results) -> bool:
    parts = (part for found in results.values() for _, aligned in found for part in aligned.port)
    return all(np.isfinite(numeric(part)).all() for part in parts)


def _stills(audio: AudioOutputs, results: Results, reference: Runner, port: Runner) -> bool:
    # A trace can't be run again, and what the noise itself ruins must not go unseen.
    if isinstance(reference, Replay) or isinstance(port, Replay) or not _is_finite(results):
        return False
    waveform = audio.names[audio.task.waveforms[0]]
    case, _ = results[waveform][0]
    return with_noise_settled(audio.task, reference, case.inputs, waveform.removeprefix(OUTPUT)).without_noise


def check_audio_cost(
    audio: AudioOutputs, comparison: Comparison, results: Results, runners: tuple[Runner, Runner], budget: float | None
) -> Costed:
    """`runners` are the reference and the port with their rounding in, which gave the `results`."""
    notes: tuple[str, ...] = ()
    if _stills(audio, results, *runners):
        notes = (_STILLED,)
        with stilled():
            results = run_as_they_are(comparison, *runners, anew=True)
    costs = {}
    for name in (name for name in audio.names if name in results):
        measure: Callable[[list[Aligned]], Cost] = partial(_cost, audio, name, budget)
        costs[audio.names.index(name)] = over_cases(measure, results[name])
    counted = [cost for index, cost in costs.items() if audio.task.counts(index, cost)]
    worst = max(counted, key=lambda cost: (not cost.passed, cost.fraction / (cost.budget or 1)))
    notes += describe_others([cost for cost in counted if cost is not worst])
    told = [cost for cost in costs.values() if cost not in counted]
    comparable = [cost for cost in told if np.isfinite(cost.fraction)]
    notes += describe_others(comparable, "the steps on the way to the audio, which are bounded only by how it sounds")
    notes += tuple(f"The port's {cost.output} has another length." for cost in told if cost not in comparable)
    if worst.passed:
        return Costed(Outcome("passed", notes=notes), worst)
    return Costed(failed(over_budget(worst, worst.output), *notes), worst)
