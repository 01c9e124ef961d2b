"""The feature extractor's settings."""

from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.companions import find_preprocessor
from portamento.families.whisper.transformers.remarks import Remarks
from portamento.model.facts import typed
from portamento.model.model import Use
from portamento.speech.log_mel import LogMel

_SIZES = {"feature_size": 80, "sampling_rate": 16_000, "n_fft": 400, "hop_length": 160}
_FIXED = {"feature_extractor_type": "WhisperFeatureExtractor", "padding_value": 0.0, "padding_side": "right"}
"""Any other value of these gives features that only transformers makes."""
# The extractor works out the first three afresh, and normalises only if the call itself asks it to.
_INERT = ("n_samples", "nb_max_frames", "mel_filters", "do_normalize", "return_attention_mask", "processor_class")
_LARGEST = 2**20


def _use(key: str, value: Any) -> Use:
    if key in (*_SIZES, *_FIXED, "chunk_length"):
        return "read"
    if key == "dither":
        return "surrounding" if value else "inert"
    return "inert" if key in _INERT or key.startswith("_") else "unknown"


def read_features(folder: Path | None, mels: int, positions: int, remarks: Remarks) -> tuple[LogMel, bool]:
    """And whether the files state them. If they don't, the window is what the encoder's positions take."""
    fitting = LogMel(mels, window_samples=2 * positions * LogMel.hop_samples)
    found = find_preprocessor(folder) if folder else None
    if found is None:
        return fitting, False
    path, stated = found
    remarks.read(path, stated, _use)
    fix = "Give it the feature extractor that it was trained with."
    try:
        size = {key: _size(path, key, stated.get(key, default), int) for key, default in _SIZES.items()}
        seconds = _size(path, "chunk_length", stated.get("chunk_length", 30), float)
    except PortamentoError as error:
        remarks.defect("input", "a damaged preprocessor", error.problem, fix)
        return fitting, False
    for key, usual in _FIXED.items():
        if stated.get(key, usual) != usual:
            remarks.obstacle(
                f"{path.name} has {key} = {stated[key]!r}, which changes the features in a way that only "
                "transformers follows",
                f"If the model does as well with {usual!r}, set that.",
            )
    rate = size["sampling_rate"]
    features = LogMel(mels, rate, size["n_fft"], size["hop_length"], round(seconds * rate))
    if size["feature_size"] != mels:
        problem = f"{path.name} has feature_size = {size['feature_size']}, and the weights take {mels} mel bins"
        remarks.defect("input", "another front end", problem, fix)
    elif features.frames != fitting.frames:
        remarks.obstacle(
            f"{path.name} has chunk_length = {seconds:g} and hop_length = {size['hop_length']}, which give "
            f"{features.frames} frames, and the encoder takes {fitting.frames}",
            fix,
        )
    return features, True


def _size(path: Path, key: str, value: Any, kind: type) -> Any:
    size = typed(value, kind, f"{key} in {path.name}")
    if not 0 < size <= _LARGEST:
        raise PortamentoError(f"{key} in {path.name} can't be {size}")
    return size
