"""Read a recording as mono float32 at the model's rate."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from portamento.errors import PortamentoError
from portamento.tensors import Array

Span = tuple[float, float | None]
"""Start and end, in seconds."""
WHOLE: Span = (0.0, None)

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
def _opened(path: Path) -> Iterator[Any]:
    import soundfile

    if not path.is_file():
        raise BadAudio(f"{path} is not an audio file: no such file exists", "Check the path.")
    try:
        # Opened here so that the content decides the format: libsndfile also goes by a name's ending.
        with path.open("rb") as raw, soundfile.SoundFile(os.dup(raw.fileno())) as file:
            yield file
    except (soundfile.LibsndfileError, PermissionError) as error:
        raise BadAudio(
            f"{path} can't be read as audio ({str(getattr(error, 'error_string', error)).rstrip('.')})",
            "Give a whole WAV, FLAC, MP3 or OGG file. To convert another kind: ffmpeg -i FILE out.wav",
        ) from error


def duration(path: Path) -> float:
    """In seconds."""
    with _opened(path) as file:
        return float(file.frames / file.samplerate)


def audio_blocks(path: Path, sample_rate: int, span: Span = WHOLE) -> Iterator[Array]:
    import soxr

    with _opened(path) as file:
        resampler = soxr.ResampleStream(file.samplerate, sample_rate, 1)
        convert = resampler.resample_chunk if file.samplerate != sample_rate else lambda block, last: block
        start = file.seek(min(round(span[0] * file.samplerate), file.frames)) if span[0] else 0
        left = 2**62 if span[1] is None else round(span[1] * file.samplerate) - start
        while left > 0 and len(block := file.read(min(_BLOCK_FRAMES, left), "float32", always_2d=True)):
            if not np.isfinite(block).all():
                raise BadAudio(f"{path} holds samples that are NaN or infinite", "Export it again.")
            left -= len(block)
            yield convert(block.mean(axis=1), False)
        yield convert(np.zeros(0, np.float32), True)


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
