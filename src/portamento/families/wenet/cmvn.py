"""Global CMVN statistics: WeNet's JSON, and Kaldi's text and binary matrices."""

import json
import struct
from pathlib import Path

import numpy as np

from portamento.errors import PortamentoError, first_line
from portamento.formats.text import read_bytes, read_json, read_text
from portamento.tensors import Array

_VARIANCE_FLOOR = 1e-20


def _sums(path: Path) -> Array:
    """(2, bins + 1): the sums and the frame count, then the sums of squares."""
    data = read_bytes(path)
    if data.startswith(b"\0B"):
        kind, rows, columns = struct.unpack_from("<3sxixi", data, 2)
        return np.frombuffer(data, {b"DM ": "<f8", b"FM ": "<f4"}[kind], offset=15).reshape(rows, columns)
    if b"{" in data:
        stats = read_json(path)
        return np.array([[*stats["mean_stat"], stats["frame_num"]], [*stats["var_stat"], 0]], np.float64)
    return np.array(read_text(path).partition("[")[2].partition("]")[0].split(), np.float64).reshape(2, -1)


def read_cmvn(path: Path, mels: int) -> tuple[Array, Array]:
    """The mean and the inverse standard deviation."""
    try:
        sums = _sums(path).astype(np.float64)
        if sums.shape != (2, mels + 1) or not np.isfinite(sums).all() or sums[0, -1] <= 0:
            raise ValueError(f"it has to give finite sums for {mels} bins, and a frame count")
    except (ValueError, KeyError, TypeError, struct.error) as error:
        raise PortamentoError(
            f"{path} is not this model's CMVN file ({first_line(error)})",
            "Give WeNet's JSON, with mean_stat, var_stat and frame_num, or a Kaldi matrix.",
        ) from error
    mean, square = sums[:, :-1] / sums[0, -1]
    return mean.astype(np.float32), (np.maximum(square - mean**2, _VARIANCE_FLOOR) ** -0.5).astype(np.float32)


def cmvn_json(mean: Array, istd: Array) -> str:
    """Statistics of one frame that give these values again."""
    mean, istd = mean.astype(np.float64), istd.astype(np.float64)
    return json.dumps({"mean_stat": mean.tolist(), "var_stat": (istd**-2 + mean**2).tolist(), "frame_num": 1}) + "\n"
