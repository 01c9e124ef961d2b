"""Lists of recordings and their transcripts: tell which kind a file or a folder is, and read it."""

import os
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain
from pathlib import Path, PureWindowsPath

from portamento.errors import PortamentoError, some
from portamento.formats.tables import column_name, table_rows
from portamento.formats.text import read_listing
from portamento.speech.corpora import columns, fairseq, lhotse, librispeech
from portamento.speech.corpora.kaldi import read_kaldi
from portamento.speech.corpora.lines import json_rows, numbered_lines
from portamento.speech.corpora.utterance import AUDIO_FILE, VARIABLE, Utterance

__all__ = ["Utterance", "files_of", "read_manifest"]

_IN_A_FOLDER = ("wav.scp", "metadata.csv", "metadata.jsonl", "metadata.parquet", "metadata.csv.gz", "metadata.jsonl.gz")


def _from_json(path: Path, text: str) -> list[Utterance]:
    rows = json_rows(path, text)
    if (head := next(rows, None)) is None:
        return []
    first, rows = head[1], chain([head], rows)
    if lhotse.is_cut(first):
        return lhotse.read_cuts(path, rows)
    if not set(map(column_name, first)) & set(columns.AUDIO):
        if lhotse.is_supervision(first):
            return lhotse.read_supervisions(path, rows)
        if lhotse.is_recording(first):
            supervisions = lhotse.supervisions_of(path)
            return lhotse.read_supervisions(supervisions, json_rows(supervisions, read_listing(supervisions)))
    return columns.read_rows(path, rows)


def _from_file(path: Path) -> list[Utterance]:
    suffix = path.suffix.lower()
    if suffix in (".parquet", ".arrow", ".xlsx", ".xls", ".ods"):
        raise PortamentoError(
            f"{path} is a {suffix} file, and only manifests in text are read",
            "Save the table as CSV or JSON lines, with the audio in files of its own.",
        )
    if suffix == ".scp":
        return read_kaldi(path)
    if librispeech.is_chapter(path.name):
        return librispeech.read_chapter(path)
    text = read_listing(path)
    lines = numbered_lines(text)
    if not lines:
        return []
    first = next((line for _, line in lines if not line.startswith(("#", "//"))), "")
    if first.startswith("{") or (first.startswith("[") and first[1:].lstrip()[:1] in ("", "{", "]")):
        return _from_json(path, text)
    if first.startswith("utt:"):  # WeNet's older format.data
        fields = ((number, [cell.partition(":") for cell in line.split("\t")]) for number, line in lines)
        return columns.read_rows(path, ((number, {k: v for k, _, v in cells}) for number, cells in fields))
    if fairseq.is_fairseq(lines):
        return fairseq.read_fairseq(path, lines)
    if rows := table_rows(path, text, (columns.AUDIO, (columns.UNNAMED, *columns.TEXT)), AUDIO_FILE.fullmatch):
        return columns.read_rows(path, rows)
    if path.with_name("text").is_file():
        return read_kaldi(path)
    raise PortamentoError(
        f"{path} is not a manifest that can be read: no row names an audio column and a text column",
        "Give JSON lines, Kaldi's wav.scp, or a table with a header such as: path,text",
    )


def _manifests_in(folder: Path) -> list[Path]:
    """A folder's own, or else those of its splits, speakers and chapters."""
    found, seen = [], set()
    for place, below, names in os.walk(folder, followlinks=True):
        if (real := Path(place).resolve()) in seen:
            below.clear()
            continue
        seen.add(real)
        own = [name for name in _IN_A_FOLDER if name in names][:1]
        if own == ["wav.scp"] and Path(place) != folder:  # Kaldi's splits and dumps repeat each other
            raise PortamentoError(f"{folder} has no manifest of its own", f"Give one data folder, such as {place}.")
        own = own or sorted(name for name in names if librispeech.is_chapter(name) and name[0] != ".")
        found += [Path(place, name) for name in own if not (name.endswith(".gz") and name[:-3] in own)]
        below[:] = [] if own else sorted(name for name in below if not name.startswith("."))
    if not found:
        raise PortamentoError(
            f"{folder} has no manifest in it: no {some(_IN_A_FOLDER[:3])} or {librispeech.ENDING}",
            "Give the manifest's file.",
        )
    return found


def _manifests(path: Path) -> list[Path]:
    if path.is_dir():
        return _manifests_in(path)
    if path.name in ("text", "segments"):
        return [path.with_name("wav.scp")]
    return [path.with_suffix(".tsv") if path.suffix in fairseq.LABELS else path]


def _refuse_confused_files(path: Path, utterances: Iterable[Utterance]) -> None:
    """A path from another machine is found by its ending, which two of them may share."""
    first: dict[Path, str] = {}
    for one in utterances:
        stated = PureWindowsPath(one.audio_as_stated)
        if stated.anchor and PureWindowsPath(other := first.setdefault(one.audio, one.audio_as_stated)) != stated:
            raise PortamentoError(
                f"{path} lists {other} and {one.audio_as_stated}, and here both would be {one.audio}",
                "Give each recording's path on this machine.",
            )


def read_manifest(path: Path) -> list[Utterance]:
    utterances = [utterance for manifest in _manifests(path) for utterance in _from_file(manifest)]
    if not utterances:
        raise PortamentoError(f"{path} lists no recordings", "Add a row for each.")
    _refuse_confused_files(path, utterances)
    unfilled = [VARIABLE.search(str(utterance.audio)) for utterance in utterances]
    if (variable := unfilled[0]) and all(unfilled) and not utterances[0].audio.is_file():
        name = variable[1] or variable[2]
        raise PortamentoError(
            f"{path} has its audio under {variable[0]}, and it isn't known where that is",
            f"Put the manifest in that folder, or set the variable: {name}=FOLDER portamento ...",
        )
    return [replace(utterance, text=" ".join(utterance.text.split())) for utterance in utterances]


def files_of(utterances: Iterable[Utterance]) -> list[Path]:
    """Every file that a manifest brings in, which no output may replace."""
    return list(dict.fromkeys(file for one in utterances for file in (*one.listed_in, one.audio)))
