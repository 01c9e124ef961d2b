"""Kaldi's data folder: `wav.scp`, `text`, and perhaps `segments`."""

from pathlib import Path

from portamento.errors import PortamentoError, some
from portamento.formats.text import read_listing
from portamento.speech.corpora.lines import numbered_lines
from portamento.speech.corpora.times import times_of
from portamento.speech.corpora.utterance import Times, Utterance, locate_audio


def keyed_lines(path: Path) -> dict[str, tuple[int, str]]:
    """Each line's number, and what follows its key."""
    table: dict[str, tuple[int, str]] = {}
    for number, line in numbered_lines(read_listing(path)):
        key, *rest = line.split(None, 1)
        if key in table:
            raise PortamentoError(f"{path}, line {number}, has {key} again", "Each key may appear once.")
        table[key] = number, "".join(rest)
    return table


def _segments(path: Path) -> dict[str, tuple[str, Times]]:
    segments = {}
    for key, (number, rest) in keyed_lines(path).items():
        where, cells = f"{path}, line {number},", rest.split()
        if len(cells) not in (3, 4):
            raise PortamentoError(f"{where} is not a segment", "Each line is: KEY RECORDING START END")
        segments[key] = cells[0], times_of(where, dict(zip(("start", "end", "channel"), cells[1:], strict=False)))
    return segments


def read_kaldi(path: Path) -> list[Utterance]:
    recordings = keyed_lines(path)
    for number, entry in recordings.values():
        if entry.endswith("|"):
            raise PortamentoError(
                f"{path}, line {number}, is a piped command, and commands in a manifest are never run",
                "Run it yourself, save the audio, and list that file.",
            )
        if not entry:
            raise PortamentoError(f"{path}, line {number}, has no audio file", "Each line is: KEY FILE")
    text_file, segments_file = path.with_name("text"), path.with_name("segments")
    if not text_file.is_file():
        raise PortamentoError(
            f"{path} has no transcripts: there is no file `text` beside it", "Put Kaldi's `text` there."
        )
    texts = keyed_lines(text_file)
    files = tuple(filter(Path.is_file, (path, text_file, segments_file)))
    parts = _segments(segments_file) if segments_file in files else {key: (key, Times()) for key in recordings}
    if unknown := {recording for recording, _ in parts.values()} - set(recordings):
        raise PortamentoError(f"{segments_file} names {some(sorted(unknown))}, which {path.name} lacks", "Add each.")
    if odd := set(texts) ^ set(parts):
        listing = "segments" if segments_file in files else path.name
        raise PortamentoError(
            f"{listing} and text don't list the same keys: see {some(sorted(odd))}", "List each in both."
        )
    stated = {recording: audio for recording, (_, audio) in recordings.items()}
    return [
        Utterance(key, locate_audio(path, stated[recording]), texts[key][1], times, files, stated[recording])
        for key, (recording, times) in parts.items()
    ]
