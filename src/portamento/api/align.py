"""`align`."""

from dataclasses import dataclass
from pathlib import Path

from portamento import progress
from portamento.errors import MissingExtra, PortamentoError, some
from portamento.model import Artifact, Assumption, LoadOptions
from portamento.sources.adapter_files import find_adapter
from portamento.sources.artifacts import open_artifact
from portamento.sources.named import refuse_class
from portamento.sources.source import Place
from portamento.speech.align import Word, align_words, spell
from portamento.speech.audio import duration
from portamento.speech.listen import Listener
from portamento.tasks import CTC
from portamento.verification.spool import Spool


@dataclass(frozen=True)
class Alignment:
    audio: str
    seconds: float
    words: list[Word]
    assumptions: list[Assumption]
    notes: list[str]


def _writes_token_by_token(artifact: Artifact) -> bool:
    try:
        return artifact.decoder() is not None
    except MissingExtra:  # only such a model has a runtime to miss
        return True


def align(source: Place, audio: Place, text: str, load_options: LoadOptions, adapter: Place | None = None) -> Alignment:
    refuse_class(source, "align")
    seconds = duration(Path(audio))
    artifact = open_artifact(source, load_options, adapter=find_adapter(adapter))
    if _writes_token_by_token(artifact):
        raise PortamentoError(
            f"align needs a score for every frame, and {source} has none: it writes its text token by token",
            "Get the words with `portamento transcribe`, and time them with a CTC model such as wav2vec2 or MMS.",
        )
    model = artifact.listening()
    if model.transducer and model.task is not CTC:
        raise PortamentoError(
            f"align needs a score for every frame, and {source} has none: it is a transducer with no CTC head",
            "Use a model with a CTC head. A hybrid's export has one if it was made with --option head=ctc.",
        )
    listener = Listener(model)
    assert model.vocabulary is not None
    spelled = spell(text, model.vocabulary)
    stretches = []
    with Spool() as spool, progress.task("Aligning", seconds) as advance:
        for part in listener.frames(Path(audio)):
            stretches.append(spool.keep(part["log_probs"]))
            advance(len(part["log_probs"]) * listener.frame_seconds)
        words = align_words(
            lambda: (one.read() for one in stretches), spelled, model.vocabulary.blank, listener.frame_seconds
        )
    notes = []
    if spelled.skipped:
        notes.append(f"The model's labels can't spell {some(spelled.skipped)}, which got no times.")
    if adapter:
        notes += artifact.notes
    return Alignment(str(audio), seconds, words, list(model.assumptions), notes)
