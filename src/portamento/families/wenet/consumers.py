"""What the user of an export has to know about the runtime that will load it."""

from collections.abc import Iterator, Mapping
from typing import Any

from portamento.families.wenet.config import Tokenizer
from portamento.families.wenet.onnx_interface import is_outdated
from portamento.model import Assumption, FrontEnd

_SHERPA_FEATURES = (
    "sherpa-onnx's features differ from WeNet's: its filter bank ends 400 Hz below the Nyquist frequency, it "
    "keeps the frames at the edges, and offline it adds dither. Expect a slightly different transcript."
)
_STARTS = (
    "WeNet's runtime and sherpa-onnx start a stream at position {start}, and WeNet's Python at 0, "
    "so this export and its source can transcribe differently at the same --chunk-size and --left-chunks"
)
_FRAME_MS = (25, 10)  # the length and the shift, which no runtime has a flag for


def _first_position(record: Mapping[str, Any]) -> int:
    """Of a stream, as the runtimes count. 0 if the model can't tell."""
    size, left = record["streaming"]["fixed"] or (0, 0)
    return 0 if record["positions"] == "no_pos" else int(size * max(left, 0))


def stream_assumptions(record: Mapping[str, Any]) -> tuple[Assumption, ...]:
    """For those who transcribe with the export."""
    if not (start := _first_position(record)):
        return ()
    return (Assumption("first position", start, _STARTS.format(start=start), "the source in its place"),)


def stream_notes(record: Mapping[str, Any]) -> Iterator[str]:
    if start := _first_position(record):
        yield f"{_STARTS.format(start=start)}. Verification starts both as the runtimes do."


def outdated_notes(record: Mapping[str, Any]) -> Iterator[str]:
    if is_outdated(record) and record["lossy"] and record["target"] == "onnx":
        yield "This export has opset 18, which the onnxruntime 1.13.1 of WeNet's runtime refuses. Export it again."


def tokenizer_notes(tokenizer: Tokenizer) -> Iterator[str]:
    if tokenizer.connect_symbol:
        yield (
            f"The source joins its units with {tokenizer.connect_symbol!r}. So does Portamento for this export, "
            "but the runtimes have no such setting."
        )


def feature_notes(target: str, front_end: FrontEnd) -> Iterator[str]:
    """No runtime reads the front end from the graphs."""
    fbank = front_end.fbank or {}
    mels, rate = int(fbank["num_mel_bins"]), front_end.sample_rate
    if target == "sherpa-onnx":
        yield _SHERPA_FEATURES
    if (mels, rate) != (80, 16_000) and target == "sherpa-onnx":
        yield f"Give sherpa-onnx feature_dim={mels} and sample_rate={rate}: it takes 80 and 16000 otherwise."
    elif (mels, rate) != (80, 16_000):
        yield f"Give WeNet's runtime --num_bins {mels} --sample_rate {rate}: it takes 80 and 16000 otherwise."
    if (fbank["frame_length"], fbank["frame_shift"]) != _FRAME_MS:
        yield (
            f"This model takes frames of {fbank['frame_length']:g} ms every {fbank['frame_shift']:g} ms, and the "
            "runtime makes them 25 ms every 10 ms. Compute its features yourself."
        )
