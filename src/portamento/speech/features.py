"""From samples to what a network is fed."""

from collections.abc import Sequence

import numpy as np

from portamento.model import Arrays, FrontEnd, Lengths
from portamento.speech.fbank import fbank_blocks
from portamento.speech.nemo_mel import NemoMel, nemo_mel
from portamento.tensors import Array


def normalize(samples: Array, eps: float) -> Array:
    mean, variance = samples.mean(dtype=np.float64), samples.var(dtype=np.float64)
    return np.asarray((samples - np.float32(mean)) / np.float32(np.sqrt(variance + eps)))


def pad(items: Sequence[Array], value: float = 0) -> tuple[Array, Array]:
    """Items of shape (time, ...) as one (batch, time, ...) array, and their lengths."""
    lengths = np.array([len(item) for item in items], np.int64)
    batch = np.full((len(items), lengths.max(), *items[0].shape[1:]), value, items[0].dtype)
    for row, item in zip(batch, items, strict=True):
        row[: len(item)] = item
    return batch, lengths


def _features(front_end: FrontEnd, clip: Array) -> Array:
    if settings := NemoMel.of(front_end):
        return nemo_mel(clip, settings)
    return np.concatenate(list(fbank_blocks(front_end, [clip])))


def network_inputs(front_end: FrontEnd, clips: Sequence[Array]) -> Arrays:
    """One batch. Each clip is prepared by itself, so that padding stays out of its statistics."""
    if front_end.fbank:
        feats, lengths = pad([_features(front_end, clip) for clip in clips])
        return {"feats": feats, "feats_lengths": lengths}
    prepared = [normalize(clip, front_end.normalize_eps) if front_end.normalize else clip for clip in clips]
    audio, lengths = pad(prepared)
    return {"audio": audio, "lengths": lengths} if len(clips) > 1 else {"audio": audio}


def fitted(front_end: FrontEnd, clip: Array, lengths: Lengths) -> Array:
    """(1, samples) audio of a length that the model takes: cut, or prepared and then padded with zeros."""
    size = lengths.nearest(clip.size)
    return np.pad(network_inputs(front_end, [clip[:size]])["audio"], ((0, 0), (0, max(size - clip.size, 0))))
