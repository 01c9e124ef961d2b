"""`align`."""

from dataclasses import dataclass
from pathlib import Path

from portamento import progress
from portamento.errors import some
from portamento.model import Assumption, LoadOptions
from portamento.sources.artifacts import open_artifact
from portamento.sources.named import refuse_class
from portamento.sources.source import Place
from portamento.speech.align import Word, align_words, spell
from portamento.speech.audio import duration
from portamento.speech.listen import Listener
from portamento.verification.spool import Spool


@dataclass(frozen=True)
class Alignment:
    audio: str
    seconds: float
    words: list[Word]
    assumptions: list[Assumption]
    notes: list[str]


def align(source: Place, audio: Place, text: str, load_options: LoadOptions) -> Alignment:
    refuse_class(source, "align")
    seconds = duration(Path(audio))
    model = open_artifact(source, load_options).load()
    listener = Listener(model)
    assert model.vocabulary is not None
    spelled, stretches = spell(text, model.vocabulary), []
    with Spool() as spool, progress.task("Aligning", seconds) as advance:
        for part in listener.frames(Path(audio)):
            stretches.append(spool.keep(part["log_probs"]))
            advance(len(part["log_probs"]) * listener.frame_seconds)
        words = align_words(
            lambda: (one.read() for one in stretches), spelled, model.vocabulary.blank, listener.frame_seconds
        )
    notes = [f"The model's labels can't spell {some(spelled.skipped)}, which got no times."] * bool(spelled.skipped)
    return Alignment(str(audio), seconds, words, list(model.assumptions), notes)
