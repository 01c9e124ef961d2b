"""One entry of a manifest, and the stretch of audio that it stands for."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Literal, NamedTuple

from portamento.speech.audio import OVERSHOOT_SECONDS, BadAudio, Span, duration, stored_rate

Unit = Literal["s", "ms", "samples", "frames"]

AUDIO_FILE = re.compile(
    r".*\.(wave?|flac|mp[234]|og[ga]|opus|m4[abv]|aac|webm|mk[av]|mov|avi|wma|aif[fc]?|au|caf|sph|amr|3gp|w64)",
    re.IGNORECASE,
)
VARIABLE = re.compile(r"(?:\$(\w+)|\$?\{(\w+)\})[/\\]")
"""SpeechBrain's `$data_root/` and `{data_root}/`, which its recipes fill in."""

_FEATURE_FRAME_SECONDS = 0.01
_ROUNDING_SECONDS = 0.05


class Time(NamedTuple):
    value: float
    unit: Unit | None = None
    """None if the manifest doesn't say. That means seconds, unless a duration shows otherwise."""

    def seconds(self, rate: int, unstated: Unit = "s") -> float:
        per_second = {"s": 1, "ms": 1000, "samples": rate, "frames": 1 / _FEATURE_FRAME_SECONDS}
        return self.value / per_second[self.unit or unstated]

    def __str__(self) -> str:
        return f"{self.value:.10g} {self.unit or ''}".strip()


@dataclass(frozen=True)
class Times:
    """As the manifest states them. Only the audio can tell what some of them mean."""

    start: Time | None = None
    end: Time | None = None
    durations: tuple[Time, ...] = ()
    duration_cuts: bool = False
    """Whether a duration with no start may be less than the file's, as in NeMo. Elsewhere it describes the file."""
    channels: tuple[int, ...] = ()


@dataclass(frozen=True)
class Utterance:
    key: str
    audio: Path
    text: str
    times: Times = Times()
    listed_in: tuple[Path, ...] = ()
    """The text files that it was read from."""
    audio_as_stated: str = ""

    @property
    def span(self) -> Span:
        """This may open the audio, so that a long manifest is read without opening any."""
        start, end = _bounds(self.audio, self.times)
        return start, end, *self.times.channels


def _bounds(audio: Path, times: Times) -> tuple[float, float | None]:
    start = times.start or Time(0, "s")
    if times.end is not None:
        return _between(audio, start, times.end, times.durations)
    if times.start is None and times.durations:
        return 0.0, _end_of_whole(audio, times)
    rate = _rate(audio, start, *times.durations)
    first = start.seconds(rate)
    return first, first + times.durations[0].seconds(rate) if times.durations else None


def _rate(audio: Path, *times: Time) -> int:
    return stored_rate(audio) if any(time.unit == "samples" for time in times) else 1


def _slack(stated: Time, least: float) -> float:
    is_whole_seconds = stated.unit in (None, "s") and float(stated.value).is_integer()
    return max(least, 1) if is_whole_seconds else least


def _between(audio: Path, start: Time, end: Time, durations: tuple[Time, ...]) -> tuple[float, float]:
    """SpeechBrain's `start` and `stop` are seconds in some recipes and samples in others. Its duration tells which."""
    unit: Unit
    for unit in ("s", "samples"):
        rate = stored_rate(audio) if unit == "samples" else _rate(audio, start, end, *durations)
        first, last = start.seconds(rate, unit), end.seconds(rate, unit)
        if all(abs(last - first - one.seconds(rate)) <= _slack(one, 2 * _ROUNDING_SECONDS) for one in durations):
            return first, last
    raise BadAudio(
        f"the times for {audio} disagree: from {start} to {end} is not a duration of {durations[0]}",
        "Put the unit in each column's name, as in start_ms or end_sample, or remove the duration.",
    )


def _end_of_whole(audio: Path, times: Times) -> float | None:
    """None if the duration is the file's own, in any usual unit."""
    seconds, rate = duration(audio), stored_rate(audio)
    for stated in times.durations:
        if times.duration_cuts and stated.unit in (None, "s") and stated.value < seconds - _ROUNDING_SECONDS:
            return stated.value
        units: tuple[Unit, ...] = ("s", "ms", "samples", "frames") if stated.unit is None else (stated.unit,)
        if stated.unit == "frames":  # fairseq's word for samples too
            units = ("frames", "samples")
        slack = _slack(stated, OVERSHOOT_SECONDS)
        if any(math.isclose(Time(stated.value, unit).seconds(rate), seconds, abs_tol=slack) for unit in units):
            continue
        if times.duration_cuts:
            return stated.seconds(rate)
        raise BadAudio(
            f"{audio} is {seconds:.2f} s long, and the manifest gives it a duration of {stated}",
            "To hear a part of a file, give its start too. Otherwise mend or remove the duration.",
        )
    return None


def locate_audio(manifest: Path, stated: str) -> Path:
    """A relative path is from the manifest's folder, or else from the current one. Common Voice keeps `clips`."""
    given = Path(stated if os.path.exists(stated) else stated.replace("\\", "/"))  # noqa: PTH110, it never raises
    places = [manifest.parent / given, given, manifest.parent / "clips" / given]
    if variable := VARIABLE.match(stated):
        rest = Path(*given.parts[1:])
        if root := os.environ.get(variable[1] or variable[2]):
            return (root / rest).absolute()
        places += [folder / rest for folder in manifest.absolute().parents]
    elif stated.startswith("~/"):
        places.append(given.expanduser())
    elif PureWindowsPath(stated).anchor:  # written on another machine
        parts = PureWindowsPath(stated).parts
        places += [manifest.parent.joinpath(*parts[first:]) for first in range(1, len(parts))]
    return next(filter(os.path.isfile, places), places[0]).absolute()
