"""Read a recording as mono float32 at the model's rate."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from portamento.errors import PortamentoError
from portamento.tensors import Array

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


def audio_blocks(path: Path, sample_rate: int) -> Iterator[Array]:
    import soundfile
    import soxr

    if not path.is_file():
        raise PortamentoError(f"{path} is not an audio file: no such file exists", "Check the path.")
    try:
        # Opened here so that the content decides the format: libsndfile also goes by a name's ending.
        with path.open("rb") as raw, soundfile.SoundFile(os.dup(raw.fileno())) as file:
            resampler = soxr.ResampleStream(file.samplerate, sample_rate, 1)
            convert = resampler.resample_chunk if file.samplerate != sample_rate else lambda block, last: block
            while len(block := file.read(_BLOCK_FRAMES, "float32", always_2d=True)):
                if not np.isfinite(block).all():
                    raise PortamentoError(f"{path} holds samples that are NaN or infinite", "Export it again.")
                yield convert(block.mean(axis=1), False)
            yield convert(np.zeros(0, np.float32), True)
    except soundfile.LibsndfileError as error:
        raise PortamentoError(
            f"{path} can't be read as audio ({error.error_string.rstrip('.')})",
            "Give a whole WAV, FLAC, MP3 or OGG file. To convert another kind: ffmpeg -i FILE out.wav",
        ) from error


def read_audio(path: Path, sample_rate: int) -> Array:
    return np.concatenate(list(audio_blocks(path, sample_rate)))


def too_short(path: Path, sample_rate: int, least_samples: int) -> PortamentoError:
    needed = f"{least_samples / sample_rate * 1000:.0f} ms"
    return PortamentoError(f"{path} is too short: one frame needs {needed} of audio", "Give a longer recording.")


def read_clip(path: Path, sample_rate: int, least_samples: int, text: str | None = None) -> Clip:
    samples = read_audio(path, sample_rate)
    if samples.size < least_samples:
        raise too_short(path, sample_rate, least_samples)
    return Clip(path.name, samples, text)


def bundled_clip(sample_rate: int) -> Clip:
    return Clip(BUNDLED, read_audio(PROBE_FILE, sample_rate), PROBE_TEXT)
