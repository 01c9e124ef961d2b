"""What a model with no known front end is run on when there are no --inputs: speech, or inputs made for a graph."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from portamento.errors import PortamentoError, some
from portamento.model import Arrays, CannotRun, FrontEnd, Lengths, LoadedModel, Runner, Variation
from portamento.speech.audio import BUNDLED, Clip
from portamento.verification.probe.arrays import from_inputs
from portamento.verification.probe.fed import Fed, from_recordings
from portamento.verification.probe.made import made_inputs, signature_of
from portamento.verification.probe.waveforms import declared_samples, find_feed, trial_inputs

_GIVE_INPUTS = "Give the network's own inputs: --inputs FILE, or inputs=(x, ...) in Python."
_GIVE_SAMPLES = "If it does take a waveform, of one length, say which: --set samples=N"


class NoInputs(PortamentoError):
    """Nothing was given to run the model on, and nothing could be made."""


@dataclass(frozen=True)
class Speech:
    clips: Sequence[Clip]
    sample_rate: int
    samples: int | None
    """The one length that the model takes, if the user says so."""

    @property
    def given(self) -> bool:
        return any(clip.name != BUNDLED for clip in self.clips)


def unprompted(
    models: list[LoadedModel], speech: Speech, vary: Collection[Variation], both: list[Runner] | None
) -> tuple[Fed, bool]:
    """The cases, and whether they are of speech."""
    runners, signature = [model.runner for model in models], signature_of(models)
    reference, rate, samples = runners[0], speech.sample_rate, speech.clips[0].samples
    # A state at rest is varied later. If that is not wanted, zeros would hide a state that is ignored.
    at_rest = "state" in vary
    if feed := find_feed(runners, signature, samples, rate, speech.samples, at_rest):
        return from_recordings(speech.clips, feed, rate, reference, vary, both), True
    if signature and not speech.given and (inputs := made_inputs(signature, reference, rate, at_rest)):
        shapes = some((f"{name} {inputs[signature.key(name)].shape}" for name in signature.inputs), 6)
        if why := _refusal(reference, inputs):
            raise NoInputs(f"the reference can't be run on the graph's shapes, {shapes}: {why}", _GIVE_INPUTS)
        note = f"No inputs were given, so some were made for the graph's shapes: {shapes}."
        return Fed(from_inputs(inputs, reference, vary, both), [note]), False

    problem = f"it isn't known what to feed {reference.description}"
    if speech.given:
        problem = f"--audio is for a model that takes a waveform, and {reference.description} doesn't seem to"
    trial = trial_inputs(runners, signature, samples, rate, speech.samples)
    if trial and (why := _refusal(reference, trial)):
        problem += f": on {some(values.shape for values in trial.values())} of speech it raised {why}"
    elif signature:
        shape = ", ".join(str(length or "any") for length in signature.inputs[signature.main].shape)
        problem += f": the graph's input {signature.main} is ({shape})"
    raise NoInputs(problem, _GIVE_INPUTS, _GIVE_SAMPLES)


def _refusal(runner: Runner, inputs: Arrays) -> str:
    try:
        runner.run(inputs)
    except CannotRun as error:
        return str(error)
    return ""


def fixed_lengths(models: list[LoadedModel], front_end: FrontEnd) -> Lengths | None:
    """Those of anyone's graph, beside a model whose front end is known."""
    signature = signature_of([model for model in models if not model.front_end])
    if signature is None or front_end.fbank:
        return None
    _, samples = declared_samples(signature, [], insist=True) or (0, 0)
    return Lengths(samples, samples, samples) if samples else None
