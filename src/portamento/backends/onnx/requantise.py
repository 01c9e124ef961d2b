"""Put other values on the grid of a weight that onnxruntime has quantised to 8 bits."""

from typing import Any

import numpy as np

from portamento.tensors import Array, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32

_PARTS = ("_quantized", "_scale", "_zero_point")


def requantised(tensors: Tensors, name: str, old: Tensor, values: Array) -> dict[str, Array] | None:
    """Its new codes, scale and zero point, by name. `old` is what they stand for now. None for any other scheme."""
    names = [name + part for part in _PARTS]
    if not tensors.keys() >= set(names) or tensors[names[0]].shape != old.shape:
        return None
    codes, scale, zero = (tensors[one].read() for one in names)
    if codes.dtype.itemsize != 1 or scale.size != zero.size:
        return None
    # The scale is one number, or one for each channel along an axis that only its readers state.
    along = [tuple(n if axis == kept else 1 for axis, n in enumerate(codes.shape)) for kept in range(codes.ndim)]
    for shape in (shape for shape in ((1,) * codes.ndim, *along) if np.prod(shape) == scale.size):
        real = (codes.astype(FLOAT32) - zero.reshape(shape)) * scale.reshape(shape)
        if np.allclose(real, old.read(), 1e-3, 0):
            parts = _on_a_grid(values.reshape(codes.shape).astype(FLOAT32), shape, codes, zero)
            return dict(zip(names, parts, strict=True))
    return None


def _on_a_grid(values: Array, shape: tuple[int, ...], old_codes: Array, old_zero: Array) -> tuple[Array, Array, Array]:
    """With as many levels as before: some CPUs overflow on the full range."""
    over: Any = {"axis": tuple(axis for axis, n in enumerate(shape) if n == 1), "keepdims": True, "initial": 0}
    least, most = int(old_codes.min()), int(old_codes.max())
    if most - least < 2:  # zeros, which show nothing of the grid
        least, most = (-127, 127) if old_codes.dtype.kind == "i" else (0, 255)
    if old_codes.dtype.kind == "i" and not old_zero.any():
        most = max(most, -least)
        least = -most
        scale, zero = np.abs(values).max(**over) / most, np.zeros(shape)
        scale = np.where(scale > 0, scale, 1)
    else:
        scale = (values.max(**over) - values.min(**over)) / (most - least)
        scale = np.where(scale > 0, scale, 1)
        zero = np.rint(least - values.min(**over) / scale)
    return np.clip(np.rint(values / scale) + zero, least, most), scale, zero
