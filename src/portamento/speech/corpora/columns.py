"""Manifests with a row of named cells for each utterance: WeNet's, NeMo's, SpeechBrain's, Hugging Face's, tables."""

import ast
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from typing import Any

from portamento.errors import PortamentoError, some
from portamento.formats.tables import Rows, column_name, is_number
from portamento.speech.corpora.times import times_of
from portamento.speech.corpora.utterance import Utterance, locate_audio

AUDIO = (
    *("audio_filepath", "wav", "audio", "path", "file", "filename", "file_name", "wav_filename", "audio_path"),
    *("filepath", "feat", "file_path", "audio_file_path", "audio_file", "audio_file_name", "wav_file", "wav_path"),
)
TEXT = (
    *("text", "txt", "transcript", "transcription", "sentence", "wrd", "normalized_text", "reference", "words"),
    *("raw_transcription", "raw_text"),
)
UNNAMED = "unnamed"
"""Stands for the header of a table's second column, where there is none."""
_KEY = ("key", "id", "utt", "utt_id", "utterance_id", "uttid")
_MAY_BE_NUMBERS = (UNNAMED, "sentence", "reference", "words")
"""Under these, a corpus may as well keep a length, a count or an index."""
_NAMED = {*AUDIO, *TEXT, *_KEY, UNNAMED}
_DEPTH = 2
_TEXT_FILE = re.compile(r".*\.(txt|lab|trn|wrd|phn|stm|srt|vtt|json|xml|textgrid)", re.IGNORECASE)

_name = lru_cache(1024)(column_name)


def _as_object(cell: str) -> Any:
    """A cell of a table may hold JSON, or a dict as pandas writes it."""
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        if cell.startswith("{'"):
            return ast.literal_eval(cell)
        if cell.startswith('{"'):
            return json.loads(cell)
    return cell


def _flattened(row: Mapping[str, Any], prefix: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    """`{"audio": {"path": ...}}` is `audio_path`."""
    for given, value in row.items():
        name = prefix + _name(given)
        if name not in (*TEXT, UNNAMED) and isinstance(value, str):
            value = _as_object(value)
        if isinstance(value, dict) and depth < _DEPTH and name not in TEXT:
            yield from _flattened(value, f"{name}_", depth + 1)
        else:
            yield name, value


def _cells(row: Mapping[str, Any]) -> dict[str, Any]:
    cells = dict(_flattened(row))
    if "wav_file" in cells:  # SpeechBrain's {"file", "start", "stop"} counts samples, and so did its wav_opts
        cells = {f"{name}_sample" if name in ("wav_start", "wav_stop") else name: one for name, one in cells.items()}
    for role, samples in re.findall(r"(start|stop):(\S+)", str(cells.pop("wav_opts", ""))):
        cells[f"{role}_sample"] = samples
    cells.pop("feat_shape", None)
    return cells


def _located(path: Path, audio: str, cells: dict[str, Any]) -> Path:
    """Hugging Face's rows name one file in several columns, of which some are stale or only its last part."""
    others = [cells[name] for name in AUDIO if isinstance(cells.get(name), str) and cells[name].strip() != audio]
    same = [other for other in others if PureWindowsPath(other).name == PureWindowsPath(audio).name]
    places = [locate_audio(path, stated) for stated in (audio, *same)]
    return next(filter(os.path.isfile, places), places[0]) if same else places[0]


def _utterance(path: Path, number: int, cells: dict[str, Any], text_column: str | None) -> Utterance:
    where = f"{path}, line {number},"
    audio = next((cells[name] for name in AUDIO if cells.get(name) not in (None, "")), None)
    if cells and not any(name in cells for name in AUDIO):
        raise PortamentoError(
            f"{where} has no audio file: its keys are {some(cells, 6)}",
            'Give each recording an object of its own, as in {"path": "a.wav", "text": "hello"}.',
        )
    if not isinstance(audio, str) or not audio.strip():
        raise PortamentoError(f"{where} has no audio file", "Mend that line, or remove it.")
    if text_column is None:
        raise PortamentoError(f"{where} has no transcript", "Mend that line, or remove it.")
    if not isinstance(text := cells[text_column], str):
        raise PortamentoError(
            f"{where} has {str(text)[:40]} for its transcript, which is not a text", "Give the words, in quotes."
        )
    others = {name: value for name, value in cells.items() if name not in _NAMED}
    audio = audio.strip()
    if cut := re.fullmatch(r"(.*),([\d.]+),([\d.]+)", audio):  # format.data's form
        audio, others["start"], others["end"] = cut.groups()
    times = replace(times_of(where, others), duration_cuts="audio_filepath" in cells)
    key = next((cells[name] for name in _KEY if cells.get(name) not in (None, "")), PureWindowsPath(audio).stem)
    return Utterance(str(key).strip(), _located(path, audio, cells), text, times, (path,), audio)


def _text_column(cells: Mapping[str, Any]) -> str | None:
    """An empty transcript is silence, unless the words are in another column, as in tables that were joined."""
    present = [name for name in (*TEXT, UNNAMED) if cells.get(name) is not None]
    if present and cells[present[0]] == "":
        texts = (name for name in present if isinstance(cells[name], str))
        return next((name for name in texts if cells[name] and not is_number(cells[name])), present[0])
    return next(iter(present), None)


def read_rows(path: Path, rows: Rows) -> list[Utterance]:
    utterances, text_columns = [], set()
    for number, row in rows:
        cells = _cells(row)
        text_column = _text_column(cells)
        text_columns.add(text_column)
        utterances.append(_utterance(path, number, cells, text_column))
    if utterances and text_columns <= set(_MAY_BE_NUMBERS) and all(is_number(one.text) for one in utterances):
        raise PortamentoError(
            f"{path} has only numbers, such as {utterances[0].text}, where the transcripts should be",
            "Add a column of transcripts. If these are what is said, give the table the header: path,text",
        )
    if utterances and all(_TEXT_FILE.fullmatch(one.text.strip()) for one in utterances):
        raise PortamentoError(
            f"{path} has names of files, such as {utterances[0].text}, where the transcripts should be",
            "Put the words themselves in that column.",
        )
    return utterances
