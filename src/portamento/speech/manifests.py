"""Lists of recordings and their transcripts: WeNet's two kinds, Kaldi's, NeMo's, and spreadsheets."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from portamento.errors import PortamentoError, some
from portamento.formats.tables import Rows, column_name, table_rows
from portamento.formats.text import read_text
from portamento.speech.audio import WHOLE, Span

_COLUMNS = {
    "audio": (
        "audio_filepath",
        "wav",
        "audio",
        "path",
        "file",
        "filename",
        "file_name",
        "wav_filename",
        "audio_path",
        "filepath",
        "feat",
    ),
    "text": ("text", "txt", "transcript", "transcription", "sentence", "wrd", "normalized_text", "reference"),
    "key": ("key", "id", "utt", "utt_id", "utterance_id", "uttid"),
}
_AUDIO = re.compile(r".*\.(wav|flac|mp3|ogg|opus)", re.IGNORECASE)
_REMARKS = ("#", "//", "```")


@dataclass(frozen=True)
class Utterance:
    key: str
    audio: Path
    text: str
    span: Span = WHOLE


def _lines(text: str) -> list[tuple[int, str]]:
    numbered = enumerate(re.split(r"\r\n|\r|\n", text), 1)
    return [
        (number, line.strip()) for number, line in numbered if line.strip() and not line.lstrip().startswith(_REMARKS)
    ]


def _json_rows(path: Path, text: str) -> Rows:
    whole = text.lstrip().startswith("[")
    for number, line in [(1, text)] if whole else _lines(text):
        try:
            found = json.loads(line.rstrip(","))
        except (ValueError, RecursionError) as error:
            raise PortamentoError(
                f"{path}, line {number}, is not JSON ({error})", "Each line is one object."
            ) from error
        for place, row in enumerate(found if isinstance(found, list) else [found], number):
            yield place, row if isinstance(row, dict) else {}


def _kaldi_table(path: Path) -> dict[str, tuple[int, str]]:
    table: dict[str, tuple[int, str]] = {}
    for number, line in _lines(read_text(path)):
        key, *rest = line.split(None, 1)
        if key in table:
            raise PortamentoError(f"{path}, line {number}, has {key} again", "Each key may appear once.")
        table[key] = number, "".join(rest)
    return table


def _kaldi_rows(path: Path) -> Rows:
    recordings, beside = _kaldi_table(path), {name: path.with_name(name) for name in ("text", "segments")}
    for number, entry in recordings.values():
        if entry.endswith("|"):
            raise PortamentoError(
                f"{path}, line {number}, is a piped command, and commands in a manifest are never run",
                "Run it yourself, save the audio, and list that file.",
            )
    if not beside["text"].is_file():
        raise PortamentoError(
            f"{path} has no transcripts: there is no file `text` beside it", "Put Kaldi's `text` there."
        )
    texts = _kaldi_table(beside["text"])
    parts = {key: [key, None, None] for key in recordings}
    if beside["segments"].is_file():
        parts = {
            key: [*rest.split(), None, None, None][:3] for key, (_, rest) in _kaldi_table(beside["segments"]).items()
        }
    if odd := set(texts) ^ {key for key, part in parts.items() if part[0] in recordings}:
        raise PortamentoError(
            f"{path.name} and text don't list the same keys: see {some(sorted(odd))}", "List each in both."
        )
    for key, (recording, start, end) in parts.items():
        number, audio = recordings[str(recording)]
        yield number, {"key": key, "wav": audio, "text": texts[key][1], "start": start, "end": end}


def _rows(path: Path) -> Rows:
    text = read_text(path)
    first = next((line for _, line in _lines(text)), "")
    if first.startswith(("{", "[")):
        return _json_rows(path, text)
    if first.startswith("utt:"):  # WeNet's older format.data
        fields = ((number, (cell.partition(":") for cell in line.split("\t"))) for number, line in _lines(text))
        return ((number, {name: value for name, _, value in cells}) for number, cells in fields)
    needed = _COLUMNS["audio"], _COLUMNS["text"]
    if path.suffix.lower() != ".scp" and (rows := table_rows(path, text, needed, _AUDIO.fullmatch)):
        return rows
    if path.suffix.lower() == ".scp" or path.with_name("text").is_file():
        return _kaldi_rows(path)
    raise PortamentoError(
        f"{path} is not a manifest that can be read: no row names an audio column and a text column",
        "Give JSON lines, Kaldi's wav.scp, or a table with a header such as: path,text",
    )


def _place(manifest: Path, stated: str) -> Path:
    """A relative path is from the manifest's folder, or else from the current one. Common Voice keeps `clips`."""
    given = Path(stated if Path(stated).exists() else stated.replace("\\", "/"))
    places = [manifest.parent / given, given, manifest.parent / "clips" / given]
    places += [manifest.parent / PureWindowsPath(stated).name] * bool(PureWindowsPath(stated).anchor)
    return next((place for place in places if place.is_file()), places[0]).absolute()


def _span(cells: dict[str, Any], audio: str) -> tuple[str, Span]:
    if cut := re.fullmatch(r"(.*),([\d.]+),([\d.]+)", audio):  # format.data's form
        return cut[1], (float(cut[2]), float(cut[3]))
    start, end = (
        None if cells.get(key) in (None, "") else float(str(cells[key]).replace(",", ".")) for key in ("start", "end")
    )
    if cells.get("offset") not in (None, ""):
        start = float(cells["offset"])
        end = start + float(cells["duration"]) if cells.get("duration") else None
    return audio, (start or 0.0, end if end is None or end > 0 else None)


def read_manifest(path: Path) -> list[Utterance]:
    path = path / "wav.scp" if path.is_dir() else path.with_name("wav.scp") if path.name == "text" else path
    utterances = []
    for number, row in _rows(path):
        cells = {column_name(name): value for name, value in row.items()}
        audio, text, key = (
            next((cells[n] for n in names if cells.get(n) is not None), None) for names in _COLUMNS.values()
        )
        if not isinstance(audio, str) or not audio.strip() or text is None:
            lacking = "transcript" if audio else "audio file"
            raise PortamentoError(f"{path}, line {number}, has no {lacking}", "Mend that line, or remove it.")
        try:
            audio, span = _span(cells, audio.strip())
        except (ValueError, TypeError) as error:
            raise PortamentoError(f"{path}, line {number}, has a time that is not a number", "Give seconds.") from error
        utterances.append(
            Utterance(
                str(key or PureWindowsPath(audio).stem).strip(), _place(path, audio), " ".join(str(text).split()), span
            )
        )
    if not utterances:
        raise PortamentoError(f"{path} lists no recordings", "Add a row for each.")
    return utterances
