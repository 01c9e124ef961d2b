"""Read a recording as mono float32 at the model's rate: all that was asked for, or an error."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from portamento.errors import PortamentoError
from portamento.speech.media.parts import Unsound
from portamento.tensors import Array

if TYPE_CHECKING:
    from portamento.speech.media.decoder import Track

Span = tuple[float, float | None, *tuple[int, ...]]
"""Start and end, in seconds; and then the channels to hear, counted from 0, if not all."""
WHOLE: Span = (0.0, None)
OVERSHOOT_SECONDS = 0.5
"""A span may end this long after its file, as in Kaldi: times are rounded, and decoders pad differently."""

BUNDLED = "bundled speech"
PROBE_FILE = Path(__file__).with_name("probe.flac")
PROBE_TEXT = "The young singer glides from one note to the next without a break."

_BLOCK_FRAMES = 2**18


@dataclass(frozen=True)
class Clip:
    name: str
    samples: Array
    """(samples,) float32, in -1 to 1."""
    text: str | None = None


class BadAudio(PortamentoError):
    """A recording that can't be used."""


@contextmanager
def _opened(path: Path) -> Iterator[list["Track"]]:
    import av

    from portamento.speech.media.decoder import tracks_of

    if os.path.isdir(path):  # noqa: PTH112, it never raises
        raise BadAudio(f"{path} is a folder, not an audio file", f"Give the files in it, as in {path / '*.wav'}.")
    if not os.path.isfile(path):  # noqa: PTH113
        if os.path.exists(path):  # noqa: PTH110
            raise BadAudio(f"{path} is a pipe or a device, not an audio file", "Save the audio in a file first.")
        raise BadAudio(f"{path} is not an audio file: no such file exists", "Check the path.")
    try:
        yield tracks_of(path)
    except Unsound as error:
        raise BadAudio(
            f"{path} {error}",
            "Give a whole recording with one audio track. To save what there is of it: ffmpeg -i FILE out.wav",
        ) from error
    except (av.FFmpegError, PermissionError) as error:
        raise BadAudio(
            f"{path} can't be read as audio ({error.strerror})",
            "Give a whole audio or video file, such as WAV, FLAC, MP3, Ogg, M4A, MP4 or WebM.",
        ) from error


def stored_rate(path: Path) -> int:
    with _opened(path) as tracks:
        return tracks[0].rate


def duration(path: Path) -> float:
    """In seconds. The file is decoded, since a header may be missing or wrong."""
    with _opened(path) as tracks:
        return sum(track.count_samples() / track.rate for track in tracks)


def _pieces(path: Path, tracks: list["Track"], span: Span) -> Iterator[tuple[int, Array]]:
    """The span's mono samples, each piece with its rate."""
    start, end, *channels = span
    passed = 0.0  # seconds, in the tracks before this one
    for track in tracks:
        first = max(round((start - passed) * track.rate), 0)
        last = sys.maxsize if end is None else round((end - passed) * track.rate)
        for place, samples in track.frames(first):
            if len(kept := samples[max(first - place, 0) : max(last - place, 0)]):
                yield track.rate, _mono(path, kept, channels)
            if place + len(samples) >= last:
                return
        passed += track.count_samples() / track.rate
    if (start and start >= passed) or (end or 0) > passed + OVERSHOOT_SECONDS:
        wanted = f"from {start:g} s" if end is None else f"from {start:g} to {end:g} s"
        raise BadAudio(
            f"{path} is {passed:.2f} s long, so the span {wanted} goes past its end",
            "Give times in seconds, or put the unit in the column's name, as in start_ms or end_sample.",
        )


def _mono(path: Path, samples: Array, channels: list[int]) -> Array:
    count = samples.shape[1]
    if channels and count > 1:  # a mono file is the channel that was taken out already
        if max(channels) >= count:
            raise BadAudio(f"{path} has {count} channels, and none numbered {max(channels)}", "Count them from 0.")
        samples = samples[:, channels]
    if not np.isfinite(samples).all():
        raise BadAudio(f"{path} holds samples that are NaN or infinite", "Export it again.")
    return samples[:, 0] if count == 1 else samples.mean(axis=1)


def _gathered(pieces: Iterable[Array]) -> Iterator[Array]:
    held, count = [], 0
    for piece in pieces:
        held.append(piece)
        count += len(piece)
        if count >= _BLOCK_FRAMES:
            yield np.concatenate(held)
            held, count = [], 0
    if held:
        yield np.concatenate(held)


def audio_blocks(path: Path, sample_rate: int, span: Span = WHOLE) -> Iterator[Array]:
    import soxr

    nothing = np.zeros(0, np.float32)
    with _opened(path) as tracks:
        for rate, pieces in groupby(_pieces(path, tracks, span), itemgetter(0)):
            blocks = _gathered(samples for _, samples in pieces)
            if rate == sample_rate:
                yield from blocks
            else:
                resampler = soxr.ResampleStream(rate, sample_rate, 1)
                yield from map(resampler.resample_chunk, blocks)
                yield resampler.resample_chunk(nothing, last=True)
    yield nothing


def read_audio(path: Path, sample_rate: int, span: Span = WHOLE) -> Array:
    return np.concatenate(list(audio_blocks(path, sample_rate, span)))


def too_short(path: Path, sample_rate: int, least_samples: int) -> BadAudio:
    needed = f"{least_samples / sample_rate * 1000:.0f} ms"
    return BadAudio(f"{path} is too short: it needs at least {needed} of audio", "Give a longer recording.")


def read_clip(path: Path, sample_rate: int, least_samples: int, text: str | None = None, span: Span = WHOLE) -> Clip:
    samples = read_audio(path, sample_rate, span)
    if samples.size < least_samples:
        raise too_short(path, sample_rate, least_samples)
    return Clip(path.name, samples, text)


def bundled_clip(sample_rate: int) -> Clip:
    return Clip(BUNDLED, read_audio(PROBE_FILE, sample_rate), PROBE_TEXT)


def around_the_peak(samples: Array, size: int) -> Array:
    """So many samples, repeated if need be. A cut from the start could be all silence."""
    return np.resize(np.roll(samples, min(size // 2 - int(np.abs(samples).argmax()), 0)), size)
