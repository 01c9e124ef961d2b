"""The columns of a row that say which stretch of its audio is meant. One that looks like a time is never skipped."""

import math
import re
import unicodedata
from collections.abc import Mapping
from functools import cache
from typing import Any

from portamento.errors import PortamentoError
from portamento.speech.corpora.utterance import Time, Times, Unit

_ROLES = {
    "start": (
        *("start", "begin", "beg", "beginning", "from", "offset", "onset"),
        *("tmin", "xmin", "t0", "st", "stime", "btime"),
    ),
    "end": ("end", "stop", "to", "finish", "tmax", "xmax", "t1", "et", "etime"),
    "duration": ("duration", "dur", "length", "len"),
}
_UNITS: dict[Unit, tuple[str, ...]] = {
    "s": ("s", "sec", "secs", "second", "seconds"),
    "ms": ("ms", "msec", "msecs", "millis", "millisecond", "milliseconds"),
    "samples": ("sample", "samples"),
    "frames": ("frame", "frames"),
}
_ROLE_OF = {word: role for role, words in _ROLES.items() for word in words}
_UNIT_OF = {word: unit for unit, words in _UNITS.items() for word in words}
_FILLERS = {"time", "timestamp", "ts", "t", "at", "in", "num", "n", "audio", "wav", "segment", "seg", "clip", "utt"}
_FILLERS |= {"utterance"}
_RUN_TOGETHER = re.compile(
    r"(t|time|seg|segment|audio|clip|utt|speech|voice|vad|event|chunk|span|region)?"
    r"(start|begin|beg|end|stop|duration|dur|onset|offset|(?:from|to)(?=time))"
    r"(time|timestamp)?(ms|msec|secs?|seconds|samples?|frames?|pos|position|point|idx|index|ed|ing|\d+)?"
)

_TIME_WORDS = {*_ROLE_OF, "time", "times", "timestamp", "timestamps", "timecode", "ts", "starts", "ends", "offsets"}
_TIME_WORDS |= {*_UNITS["s"][1:], *_UNITS["ms"], "minutes", "span", "interval", "segments", "until", "t2"}
_TIME_WORDS |= {"ed", "inpoint", "outpoint", "stopped", "finished"}
_TIME_WORDS |= {"anfang", "beginn", "ende", "dauer", "début", "debut", "fin", "durée", "inicio", "início", "duración"}
_TIME_WORDS |= {"начало", "конец", "开始", "结束", "开始时间", "结束时间", "时长", "開始", "終了", "시작", "종료"}
_SPANS = ("segment", "seg", "clip", "range", "bounds", "boundaries", "region", "window")
"""With two numbers under it, such a column marks a part."""
_EDGES = {"in", "out", "first", "last"}
_EVERYDAY = {"from", "to", "st", "et"}
_OF_SOMETHING_ELSE = {"text", "transcript", "sentence", "token", "tokens", "char", "chars", "word", "words", "label"}

_NUMBER = r"[-+]?(?:\d+[.,]?\d*|[.,]\d+)(?:e[-+]?\d+)?"
_WITH_UNIT = re.compile(rf"({_NUMBER})\s*([a-z]*)")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]\d(?:[.,]\d+)?)")
_PAIR = re.compile(r"[\[(]?\d[\d.:]*\s*(-+>?|[–,;]|\s)\s*\d[\d.:]*[\])]?")
_DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}\b(?![.,]\d)")
_CHANNEL_COLUMNS = ("channel", "channel_selector")


def _words(name: str) -> list[str]:
    if (joined := name.replace("_", "")) in (*_ROLE_OF, "inpoint", "outpoint", "t2"):  # as in t_min
        return [joined]
    words: list[str] = []
    for word in name.split("_"):
        together = _RUN_TOGETHER.fullmatch(word)
        words += filter(None, together.groups()) if together else [word]
    return words


@cache
def _meaning(name: str) -> tuple[str, Unit | None] | None:
    """A column's role and unit, if its name has those and nothing more."""
    words = [word for word in _words(name) if word not in _FILLERS]
    roles = {_ROLE_OF[word] for word in words if word in _ROLE_OF}
    units = [_UNIT_OF[word] for word in words if word in _UNIT_OF]
    if len(roles) > 1 or len(units) > 1 or any(word not in _ROLE_OF and word not in _UNIT_OF for word in words):
        return None
    unit = units[0] if units else None
    if roles:
        role = roles.pop()
        return None if unit == "frames" and role != "duration" else (role, unit)
    is_an_amount = words in (["samples"], ["frames"], ["seconds"], ["secs"]) and "time" not in name
    return ("duration", unit) if is_an_amount else None


@cache
def _sounds_like_a_time(name: str) -> bool:
    *leading, last = _words(name)
    words = (set(leading) - _EVERYDAY) | {last}  # cut_to may be a time, and signal_to_noise is not
    if "per" in words or (words & _OF_SOMETHING_ELSE and words & {"len", "length"}):
        return False
    is_an_edge = bool(words & _EDGES) and words <= {*_EDGES, *_FILLERS, *_UNIT_OF}  # clip_in, first_sample
    return bool(words & _TIME_WORDS) or is_an_edge or name == "t"


def _looks_like_a_time(name: str, cells: Mapping[str, Any]) -> bool:
    value = cells[name]
    if name in _SPANS and _PAIR.fullmatch(str(value).strip()):
        return True
    if _sounds_like_a_time(name) or (name == "e" and ("s" in cells or "b" in cells)):
        shown = str(value).strip()
        is_numeric = re.match(r"[\[({]|[-+.]?\d|PT\d", shown) and re.search(r"\d", shown)
        return bool(is_numeric) and not _DATE.match(shown)
    return isinstance(value, str) and bool(_CLOCK.fullmatch(value.strip()))


def read_time(where: str, name: str, value: Any, unit: Unit | None = None) -> Time:
    """`1.5`, `1,5`, `1500 ms` or `00:00:01.500`."""
    shown = unicodedata.normalize("NFKC", str(value)).strip().lower()
    if clock := _CLOCK.fullmatch(shown):
        hours, minutes, seconds = (float((part or "0").replace(",", ".")) for part in clock.groups())
        return Time(3600 * hours + 60 * minutes + seconds, "s")
    found = _WITH_UNIT.fullmatch(shown)
    if not found or (found[2] and found[2] not in _UNIT_OF) or not math.isfinite(float(found[1].replace(",", "."))):
        raise PortamentoError(f"{where} has {value!r} for {name}, which is not a time", "Give seconds, as in 1.5.")
    unit = _UNIT_OF.get(found[2], unit)
    groups = r"[1-9]\d{0,2}[.,]\d{3}" if unit == "samples" else r"[1-9]\d{0,2},\d{3}"
    if unit not in (None, "s") and re.fullmatch(groups, found[1]):
        raise PortamentoError(
            f"{where} has {value} for {name}, which may be thousands or a fraction", "Leave out the separator."
        )
    return Time(float(found[1].replace(",", ".")), unit)


def _channels(cells: Mapping[str, Any]) -> tuple[int, ...]:
    """A number from 0, a list of them, or a telephone call's A or B. A channel's name says nothing of the file."""
    value = next((cells[name] for name in _CHANNEL_COLUMNS if name in cells), "")
    shown = [str(one).strip().lower() for one in (value if isinstance(value, list) else [value])]
    sides = {"a": "0", "left": "0", "l": "0", "b": "1", "right": "1", "r": "1"}
    # pandas writes 1.0 in a column that has an empty cell.
    numbers = [sides.get(one, one.removesuffix(".0")) for one in shown]
    return tuple(map(int, numbers)) if all(re.fullmatch(r"\d{1,3}", one) for one in numbers) else ()


def times_of(where: str, cells: Mapping[str, Any]) -> Times:
    """`cells` are all of a row's but its audio, text and key, by `column_name`."""
    found: dict[str, dict[str, Time]] = {role: {} for role in _ROLES}
    has_onset = any("onset" in name for name in cells)
    for name, value in cells.items():
        if value is None or value == "" or (name in _EVERYDAY and not re.search(r"\d", str(value))):
            continue
        if meaning := _meaning(name):
            role, unit = meaning
            role = "end" if has_onset and "offset" in name else role
            found[role][name] = read_time(where, name, value, unit)
        elif _looks_like_a_time(name, cells):
            raise PortamentoError(
                f"{where} has {name}, which looks like a time ({str(value)[:40]}), and it isn't known what it means",
                "If it marks the part to hear, call it start, end or duration. If not, remove it.",
            )
    start, end = (_only(where, role, found[role]) for role in ("start", "end"))
    durations = tuple(one for one in found["duration"].values() if one.value not in (0, -1))
    if end and (end.value == -1 or (end.value == 0 and not (start and start.value))):  # Kaldi's "to the end"
        end = None
    if any(one and one.value < 0 for one in (start, end, *durations)):
        raise PortamentoError(f"{where} has a time below zero", "Mend that line, or remove it.")
    if start and end and start.unit == end.unit and end.value < start.value:
        raise PortamentoError(f"{where} ends at {end}, before its start at {start}", "Mend that line, or remove it.")
    if start and not end and any(one.unit == "frames" for one in durations):
        raise PortamentoError(f"{where} has a duration in frames, whose size isn't known", "Give seconds.")
    if start and not end and durations and start.unit not in (None, "s") and durations[0].unit is None:
        raise PortamentoError(
            f"{where} has a start in {start.unit}, and a duration with no unit",
            "Put the unit in that column's name too, as in duration_s or duration_ms.",
        )
    return Times(start, end, durations, channels=_channels(cells))


def _only(where: str, role: str, stated: dict[str, Time]) -> Time | None:
    if len({Time(one.seconds(1), "samples" if one.unit == "samples" else "s") for one in stated.values()}) > 1:
        raise PortamentoError(f"{where} has more than one {role}: {' and '.join(stated)}", "Keep one of them.")
    return next(iter(stated.values()), None)
