"""Make a model ready to turn recordings into text, whichever way it decodes."""

from dataclasses import dataclass
from pathlib import Path

from portamento.errors import PortamentoError
from portamento.model import Artifact, Assumption, CannotRun
from portamento.speech.audio import WHOLE, Span
from portamento.speech.dictation import Dictation, HeardText
from portamento.speech.listen import Listener, Search


@dataclass(frozen=True)
class Decoding:
    """What the user said: --search, --chunk-size, --left-chunks and --language."""

    search: Search = "greedy"
    chunk_size: int | None = None
    left_chunks: int | None = None
    language: str | None = None


@dataclass(frozen=True)
class Transcriber:
    listener: Listener | Dictation
    assumptions: tuple[Assumption, ...]
    notes: tuple[str, ...]

    def transcribe(self, path: Path, span: Span = WHOLE) -> HeardText:
        if isinstance(self.listener, Dictation):
            return self.listener.transcribe(path, span)
        return HeardText(self.listener.transcribe(path, span))


def open_transcriber(artifact: Artifact, name: str, decoding: Decoding, threads: int = 0) -> Transcriber:
    if dictation := open_dictation(artifact, name, decoding, threads):
        return Transcriber(dictation, artifact.assumptions, artifact.notes)
    model = artifact.listening(threads)
    listener = Listener(model, decoding.search, decoding.chunk_size, decoding.left_chunks)
    return Transcriber(listener, tuple(model.assumptions), artifact.notes)


def open_dictation(artifact: Artifact, name: str, decoding: Decoding, threads: int) -> Dictation | None:
    """None, with nothing loaded, for a model that doesn't write token by token."""
    try:
        decoder = artifact.decoder(threads)
    except CannotRun as error:
        raise PortamentoError(f"{name} can't be run: {error}", "Check the model with `portamento verify`.") from error
    if decoder is None:
        if decoding.language is not None:
            raise PortamentoError(
                f"{name} takes no --language: it has no way to be told which one is spoken", "Leave --language out."
            )
        return None
    if decoding.search != "greedy":
        raise PortamentoError(
            f"--search {decoding.search} is for CTC models, and {name} writes its text token by token",
            "Leave --search out: such a model is decoded greedily.",
        )
    for flag, value in (("--chunk-size", decoding.chunk_size), ("--left-chunks", decoding.left_chunks)):
        if value is not None:
            seconds = decoder.window_samples / decoder.sample_rate
            raise PortamentoError(
                f"{flag} is for models that stream, and {name} hears {seconds:g} s at a time",
                f"Leave {flag} out: a longer recording is cut at its pauses.",
            )
    try:
        return Dictation(decoder, decoder.language_of(decoding.language))
    except PortamentoError as error:
        raise PortamentoError(f"{name}: {error.problem}", *error.advice) from None
