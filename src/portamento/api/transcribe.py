"""`transcribe`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from portamento import progress
from portamento.model import Assumption, LoadOptions
from portamento.sources.artifacts import open_artifact
from portamento.sources.hearing import Decoding, open_transcriber
from portamento.sources.named import refuse_class
from portamento.sources.source import Place
from portamento.speech.listen import Search


@dataclass(frozen=True)
class Said:
    audio: str
    text: str


@dataclass(frozen=True)
class Transcription:
    results: list[Said]
    assumptions: list[Assumption]


def transcribe(
    source: Place,
    audio: Sequence[Place],
    load_options: LoadOptions,
    search: Search = "greedy",
    chunk_size: int | None = None,
    left_chunks: int | None = None,
    language: str | None = None,
) -> Transcription:
    refuse_class(source, "transcribe")
    decoding = Decoding(search, chunk_size, left_chunks, language)
    transcriber = open_transcriber(open_artifact(source, load_options), str(source), decoding)
    results = []
    with progress.task("Transcribing", len(audio)) as advance:
        for path in audio:
            results.append(Said(str(path), transcriber.listener.transcribe(Path(path))))
            advance(1)
    return Transcription(results, list(transcriber.assumptions))
