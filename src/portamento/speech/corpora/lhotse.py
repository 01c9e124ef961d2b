"""lhotse's cuts, or its supervisions with their recordings beside them. Each supervision is an utterance."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError, first_line
from portamento.formats.tables import Rows
from portamento.formats.text import read_listing
from portamento.speech.corpora.lines import json_rows
from portamento.speech.corpora.times import times_of
from portamento.speech.corpora.utterance import Utterance, locate_audio

_Entry = Mapping[str, Any]
_SAVE_AUDIO = "Save the cuts' audio with lhotse's CutSet.save_audios, and give the cuts that it returns."


def is_cut(row: _Entry) -> bool:
    return "supervisions" in row or str(row.get("type")).endswith("Cut")


def is_supervision(row: _Entry) -> bool:
    return {"recording_id", "start", "duration"} <= set(row)


def is_recording(row: _Entry) -> bool:
    return {"sources", "sampling_rate"} <= set(row)


@contextmanager
def _entry(path: Path, number: int) -> Iterator[str]:
    where = f"{path}, line {number},"
    try:
        yield where
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise PortamentoError(
            f"{where} is not as lhotse writes it ({first_line(error)})", "Write the manifest again with lhotse."
        ) from error


def _listed(channels: int | list[int]) -> list[int]:
    return channels if isinstance(channels, list) else [channels]


def _utterance(
    files: tuple[Path, ...], where: str, supervision: _Entry, recording: _Entry, cut: _Entry | None = None
) -> Utterance:
    if changes := [one["name"] for one in recording.get("transforms") or () if one["name"] != "Resample"]:
        raise PortamentoError(f"{where} has its audio changed by {changes[0]}, which isn't applied here", _SAVE_AUDIO)
    if not isinstance(supervision.get("text"), str):
        raise PortamentoError(f"{where} has no transcript for {supervision['id']}", "Mend that line, or remove it.")
    wanted = _listed(supervision.get("channel", 0))
    if cut and "channel" in cut and not set(wanted) <= set(_listed(cut["channel"])):  # a cut plays its own channels
        wanted = _listed(cut["channel"])
    elif cut and "channel" not in supervision:
        wanted = _listed(cut.get("channel", 0))
    source = next((one for one in recording["sources"] if set(wanted) <= set(one["channels"])), None)
    if source is None:
        raise PortamentoError(f"{where} has no one file that holds the channels {wanted}", _SAVE_AUDIO)
    if source["type"] != "file":
        raise PortamentoError(
            f"{where} takes its audio from a source of type {source['type']}: only files are read, and commands are "
            "never run",
            _SAVE_AUDIO,
        )
    start = round((cut["start"] if cut else 0) + supervision["start"], 9)
    cells = {"start_s": start, "end_s": round(start + supervision["duration"], 9)}
    if len(wanted) < len(source["channels"]):
        cells["channel"] = list(map(source["channels"].index, wanted))
    audio = locate_audio(files[-1], source["source"])
    times = times_of(where, cells)
    return Utterance(str(supervision["id"]), audio, supervision["text"], times, files, source["source"])


def _unpadded(where: str, cut: _Entry) -> _Entry:
    if "tracks" not in cut:
        return cut
    heard = [track["cut"] for track in cut["tracks"] if track.get("type", track["cut"].get("type")) != "PaddingCut"]
    if len(heard) != 1:
        raise PortamentoError(f"{where} is a mix of {len(heard)} cuts", _SAVE_AUDIO)
    return _unpadded(where, heard[0])


def read_cuts(path: Path, rows: Rows) -> list[Utterance]:
    utterances: dict[Utterance, None] = {}  # cuts that overlap each list the supervisions that they share
    for number, row in rows:
        with _entry(path, number) as where:
            cut = _unpadded(where, row)
            if not cut.get("recording"):
                raise PortamentoError(f"{where} has no recording", "Give cuts with audio: features alone won't do.")
            if not cut.get("supervisions"):
                raise PortamentoError(
                    f"{where} has no transcript: the cut has no supervisions",
                    "Keep the cuts that have some, as lhotse's CutSet.trim_to_supervisions does.",
                )
            for supervision in cut["supervisions"]:
                utterances[_utterance((path,), where, supervision, cut["recording"], cut)] = None
    return list(utterances)


def _sibling(path: Path, own: str, other: str) -> Path:
    sibling = path.with_name(other.join(path.name.rsplit(own, 1)))
    if sibling == path or not sibling.is_file():
        raise PortamentoError(
            f"{path} has lhotse's {own}, and its {other} are not beside it",
            f"Give cuts, or two files whose names differ only in `{own}` and `{other}`.",
        )
    return sibling


def supervisions_of(recordings: Path) -> Path:
    return _sibling(recordings, "recordings", "supervisions")


def read_supervisions(path: Path, rows: Rows) -> list[Utterance]:
    beside = _sibling(path, "supervisions", "recordings")
    recordings = {str(row.get("id")): row for _, row in json_rows(beside, read_listing(beside))}
    utterances = []
    for number, row in rows:
        with _entry(path, number) as where:
            if (name := str(row["recording_id"])) not in recordings:
                raise PortamentoError(f"{where} names the recording {name}, which {beside.name} lacks", "Add it.")
            utterances.append(_utterance((path, beside), where, row, recordings[name]))
    return utterances
