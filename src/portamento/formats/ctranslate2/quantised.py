"""CTranslate2's integers. A code is its weight times a scale: one for each row in int8, and for all in int16."""

from collections.abc import Iterator

import numpy as np

from portamento.tensors import Array, Held, Rounded, Tensor, Tensors, ops
from portamento.tensors.dtypes import FLOAT16, FLOAT32, is_float
from portamento.tensors.tensor import Bounds

SCALE = "_scale"
"""Follows a weight's name."""

_LARGEST_CODE = np.float32(127)
_LEAST_PEAK = _LARGEST_CODE / np.finfo(np.float32).max  # below it, the scale would be infinite
_UNSTATED_INT16_SCALE = 1000.0
_FLOAT32_ERROR = 2.0**-22  # of multiplying by the scale, and dividing by it again
_FLOAT16_ERROR = 2.0**-11
_FLOAT16_FLOOR = 2.0**-25


class ScaledRows(Rounded):
    """Unlike other rounded tensors it streams, since an embedding in float32 can be larger than all else in memory."""

    def __init__(self, codes: Tensor, scales: Tensor, truncated: bool, through_float16: bool) -> None:
        super().__init__(codes.shape, FLOAT32, self.read, codes.dtype.name, self._bounds, knows_its_groups=True)
        self._codes = codes
        self._scales = scales
        self._reach_in_steps = 1.0 if truncated else 0.5
        self._through_float16 = through_float16

    @property
    def streams(self) -> bool:
        return True

    def _row_scales(self) -> Array:
        return np.broadcast_to(self._scales.read().astype(FLOAT32).reshape(-1, 1), (self.shape[0], 1))

    def blocks(self) -> Iterator[Array]:
        scales = self._row_scales()
        start = 0
        for codes in ops.row_blocks(self._codes):
            with np.errstate(all="ignore"):  # a damaged scale gives values that aren't finite, as in the runtime
                values = np.divide(codes, scales[start : start + len(codes)], dtype=FLOAT32)
            start += len(codes)
            yield values.reshape(-1)

    def read(self) -> Array:
        return Tensor.read(self)

    def _bounds(self) -> Bounds:
        values = self.read().reshape(self.shape[0], -1)
        # Zeros alone get the scale 1, and stand for nothing but zeros.
        has_values = values.any(axis=1 if self._scales.size > 1 else None, keepdims=True)
        with np.errstate(all="ignore"):
            reach = has_values * np.abs(np.float32(self._reach_in_steps) / self._row_scales())
            share = _FLOAT32_ERROR + (_FLOAT16_ERROR if self._through_float16 else 0)
            reach = reach + share * (np.abs(values) + reach)
            if self._through_float16:
                reach += _FLOAT16_FLOOR
            return (values - reach).reshape(self.shape), (values + reach).reshape(self.shape)


def with_scales_applied(variables: Tensors, truncated: bool) -> Tensors:
    """Each weight of codes becomes one tensor with its scales. `truncated`: they were rounded toward zero."""
    # For int8_float16, the converter's command rounds the model to float16 first.
    through_float16 = any(tensor.dtype == FLOAT16 for tensor in variables.values())
    applied = dict(variables)
    for name, codes in variables.items():
        if not name.endswith("weight") or codes.dtype.name not in ("int8", "int16") or not codes.shape:
            continue
        scales = variables.get(name + SCALE)
        if scales is None and codes.dtype.name == "int16":
            scales = Held(np.array(_UNSTATED_INT16_SCALE, FLOAT32))
        if scales is None or not codes.size:
            continue
        if not is_float(scales.dtype) or scales.shape not in ((), codes.shape[:1]):
            raise ValueError(f"{name}, of shape {codes.shape}, has {scales.dtype} scales of shape {scales.shape}")
        applied[name] = ScaledRows(codes, scales, truncated, through_float16)
        applied.pop(name + SCALE, None)
    return applied


def int8_rows(rows: Array) -> tuple[Array, Array]:
    """Codes, and each row's scale. In float32 throughout, to give the same bits as CTranslate2's converter.

    Raises FloatingPointError if a value is not finite.
    """
    rows = rows.astype(FLOAT32, copy=False)
    work = np.abs(rows)
    peaks = work.max(axis=1)
    if not np.isfinite(peaks).all():
        raise FloatingPointError
    scales = _LARGEST_CODE / np.where(peaks == 0, _LARGEST_CODE, np.maximum(peaks, _LEAST_PEAK))
    np.multiply(rows, scales[:, None], out=work)
    return np.rint(work, out=work).astype(np.int8), scales
