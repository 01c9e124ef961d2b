"""`transcribe`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from portamento import progress
from portamento.api.models import auditioned
from portamento.api.probes import Probe
from portamento.api.sources import Place, read_model
from portamento.errors import PortamentoError
from portamento.families import FAMILIES
from portamento.model import Assumption, CannotRun, Reading
from portamento.speech.audio import read_clip
from portamento.speech.ctc import greedy_text
from portamento.speech.features import network_inputs


@dataclass(frozen=True)
class Said:
    audio: str
    text: str


@dataclass(frozen=True)
class Transcription:
    results: list[Said]
    assumptions: list[Assumption]


def transcribe(source: Place, audio: Sequence[Place], reading: Reading) -> Transcription:
    model = read_model(source, reading)
    if model.vocabulary is None:
        raise PortamentoError(
            f"{source} can't transcribe: it has no head, or its labels are not known",
            "Give its labels with --vocab FILE.",
        )
    model = auditioned(model, Probe())
    side, results = FAMILIES[model.family].side(model), []
    assert model.vocabulary is not None
    with progress.task("Transcribing", len(audio)) as advance:
        for path in audio:
            clip = read_clip(Path(path), model.audio.sample_rate, side.least_samples)
            try:
                scores = next(iter(side.runner.run(network_inputs(model.audio, [clip.samples])).values()))
            except CannotRun as error:
                raise PortamentoError(f"the model failed on {path}: {error}", "Try a shorter recording.") from error
            results.append(Said(str(path), greedy_text(scores[0].argmax(axis=-1), model.vocabulary)))
            advance(1)
    return Transcription(results, list(model.assumptions))
