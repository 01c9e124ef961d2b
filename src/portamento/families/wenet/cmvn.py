"""Global CMVN statistics: WeNet's JSON, Kaldi's text and binary matrices, and PaddleSpeech's npz."""

import json
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from portamento.errors import PortamentoError, first_line
from portamento.formats.reading import read_file
from portamento.formats.text import read_bytes, read_json, read_text
from portamento.tensors import Array

_VARIANCE_FLOOR = 1e-20


Statistics = tuple[Array, Array]
"""The mean and the inverse standard deviation."""


def _listed(stats: Any) -> Array:
    return np.array([[*stats["mean_stat"], stats["frame_num"]], [*stats["var_stat"], 0]], np.float64)


def _sums(path: Path) -> Array:
    """(2, bins + 1): the sums and the frame count, then the sums of squares."""
    data = read_bytes(path)
    if data.startswith(b"\0B"):
        kind, rows, columns = struct.unpack_from("<3sxixi", data, 2)
        return np.frombuffer(data, {b"DM ": "<f8", b"FM ": "<f4"}[kind], offset=15).reshape(rows, columns)
    if data.startswith(b"PK"):
        arrays = read_file(path)
        mean, std = (arrays[name].read().astype(np.float64).reshape(-1) for name in ("mean", "std"))
        return np.array([[*mean, 1], [*(std**2 + mean**2), 0]])
    if b"{" in data:
        return _listed(read_json(path))
    return np.array(read_text(path).partition("[")[2].partition("]")[0].split(), np.float64).reshape(2, -1)


def read_cmvn(source: Path | Mapping[str, Any], mels: int, least_variance: float = _VARIANCE_FLOOR) -> Statistics:
    """`source` is a file, or what a JSON file would hold."""
    try:
        sums = (_sums(source) if isinstance(source, Path) else _listed(source)).astype(np.float64)
        if sums.shape != (2, mels + 1) or not np.isfinite(sums).all() or sums[0, -1] <= 0:
            raise ValueError(f"it has to give finite sums for {mels} bins, and a frame count")
    except (ValueError, KeyError, TypeError, struct.error) as error:
        name = source if isinstance(source, Path) else "cmvn_path"
        raise PortamentoError(
            f"{name} is not this model's CMVN file ({first_line(error)})",
            "Give WeNet's JSON, with mean_stat, var_stat and frame_num, or a Kaldi matrix.",
        ) from error
    mean, square = sums[:, :-1] / sums[0, -1]
    return mean.astype(np.float32), (np.maximum(square - mean**2, least_variance) ** -0.5).astype(np.float32)


def cmvn_json(mean: Array, istd: Array) -> str:
    """Statistics of one frame that give these values again."""
    mean, istd = mean.astype(np.float64), istd.astype(np.float64)
    return json.dumps({"mean_stat": mean.tolist(), "var_stat": (istd**-2 + mean**2).tolist(), "frame_num": 1}) + "\n"
