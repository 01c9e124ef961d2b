"""`transcribe`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from portamento import progress
from portamento.model import Assumption, LoadOptions
from portamento.sources.adapter_files import find_adapter
from portamento.sources.artifacts import open_artifact
from portamento.sources.hearing import Decoding, open_transcriber
from portamento.sources.named import refuse_class
from portamento.sources.source import Place
from portamento.speech.audio import stored_rate
from portamento.speech.listen import Search


@dataclass(frozen=True)
class Said:
    audio: str
    text: str


@dataclass(frozen=True)
class Transcription:
    results: list[Said]
    assumptions: list[Assumption]
    notes: list[str]
    """About the adapter, if one was given, and about any text that may be cut short."""


def transcribe(
    source: Place,
    audio: Sequence[Place],
    load_options: LoadOptions,
    search: Search = "greedy",
    chunk_size: int | None = None,
    left_chunks: int | None = None,
    language: str | None = None,
    adapter: Place | None = None,
) -> Transcription:
    refuse_class(source, "transcribe")
    decoding = Decoding(search, chunk_size, left_chunks, language)
    artifact = open_artifact(source, load_options, adapter=find_adapter(adapter))
    transcriber = open_transcriber(artifact, str(source), decoding)
    for path in audio:
        stored_rate(Path(path))  # a wrong path is refused now, and not after the hours that the others take
    results = []
    notes = list(artifact.notes) if adapter else []
    with progress.task("Transcribing", len(audio)) as advance:
        for path in audio:
            written = transcriber.transcribe(Path(path))
            results.append(Said(str(path), written.text))
            notes += [f"{path}: {note}" for note in written.notes]
            advance(1)
    return Transcription(results, list(transcriber.assumptions), notes)
