"""`transcribe`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from portamento import progress
from portamento.errors import MissingExtra, PortamentoError, some, within_memory
from portamento.model import Assumption, CannotRun, LoadOptions
from portamento.sources.adapter_files import find_adapter
from portamento.sources.artifacts import open_artifact
from portamento.sources.hearing import Decoding, Transcriber, open_transcriber
from portamento.sources.named import refuse_class
from portamento.sources.source import Place
from portamento.speech.folders import Listing, list_recordings
from portamento.speech.listen import Search


@dataclass(frozen=True)
class Said:
    audio: str
    text: str


@dataclass(frozen=True)
class Failed:
    audio: str
    error: str
    advice: list[str]


@dataclass(frozen=True)
class Transcription:
    results: list[Said]
    failed: list[Failed]
    assumptions: list[Assumption]
    notes: list[str]
    """About files that were passed over, the adapter, and any text that may be cut short."""
    interrupted: bool = False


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
    """A folder stands for the recordings in it. One that can't be transcribed is listed, and the others go on."""
    refuse_class(source, "transcribe")
    paths, notes = _recordings(audio)
    decoding = Decoding(search, chunk_size, left_chunks, language)
    artifact = open_artifact(source, load_options, adapter=find_adapter(adapter))
    transcriber = open_transcriber(artifact, str(source), decoding)
    if adapter:
        notes += artifact.notes
    heard = Transcription([], [], list(transcriber.assumptions), notes)
    try:
        with progress.task("Transcribing", len(paths)) as advance:
            for path in paths:
                _add(heard, transcriber, path)
                advance(1)
    except KeyboardInterrupt:
        if not heard.results:
            raise
        notes.append(f"Interrupted after {len(heard.results) + len(heard.failed):,} of {len(paths):,} files.")
        return replace(heard, interrupted=True)
    return heard


def _add(heard: Transcription, transcriber: Transcriber, path: Place) -> None:
    try:
        with within_memory():
            _refuse_empty_folder(Path(path))
            written = transcriber.transcribe(Path(path))
    except MissingExtra:
        raise
    except PortamentoError as error:
        heard.failed.append(Failed(str(path), error.problem, list(error.advice)))
    except (CannotRun, OSError) as error:
        heard.failed.append(Failed(str(path), f"{path} can't be transcribed ({error})", ["Check that it plays."]))
    else:
        heard.results.append(Said(str(path), written.text))
        heard.notes.extend(f"{path}: {note}" for note in written.notes)


def _recordings(audio: Sequence[Place]) -> tuple[list[Place], list[str]]:
    """With notes on what else the folders hold. A folder with no recording stays, to be refused in its turn."""
    paths: list[Place] = []
    notes = []
    for given in audio:
        listing = list_recordings(Path(given)) if os.path.isdir(given) else Listing()  # noqa: PTH112, it never raises
        paths += listing.recordings or [given]
        if listing.others:
            names = some((path.relative_to(given) for path in listing.others), 8)
            notes.append(f"Not taken for recordings, in {given}: {names}. Name one to have it transcribed.")
    return paths, notes


def _refuse_empty_folder(path: Path) -> None:
    if os.path.isdir(path):  # noqa: PTH112
        raise PortamentoError(
            f"the folder {path} has no recordings, such as .wav, .flac, .mp3 or .mp4 files",
            "Name the files one by one.",
        )
