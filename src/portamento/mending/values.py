"""Mended values, as a file would store them."""

import numpy as np

from portamento.mending.edits import Unwritable
from portamento.tensors import Array, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32, is_float, ulp
from portamento.tensors.size import gap, numeric, size_of
from portamento.tensors.tensor import leeway

_REFOLDED = 1e-6  # float32's rounding, in a weight that was folded or unfolded


def as_stored(name: str, values: Array, stored: Tensor) -> Array:
    if values.size != stored.size:
        raise Unwritable(f"{name} needs another shape")
    with np.errstate(over="ignore"):
        cast = np.array(values.reshape(stored.shape), stored.dtype, order="C")
    if is_float(cast.dtype) and (np.isinf(numeric(cast)) & np.isfinite(numeric(values)).reshape(cast.shape)).any():
        raise Unwritable(f"{name} needs values beyond the range of {stored.dtype}")
    return cast


def same_bits(a: Array, b: Array) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and a.tobytes() == b.tobytes()


def differing(stored: Tensors, wanted: Tensors) -> dict[str, Array]:
    """The wanted values of those that differ by more than their rounding."""
    found = {}
    for name, tensor in stored.items():
        if name not in wanted or wanted[name].size != tensor.size or not is_float(tensor.dtype):
            continue
        right = wanted[name].read().reshape(tensor.shape)
        rounding = max(ulp(one.dtype) if is_float(one.dtype) else 0.0 for one in (tensor, wanted[name]))
        allowed = max(rounding, _REFOLDED + leeway(tensor) + leeway(wanted[name])) * size_of(right).peak
        error = gap(right.astype(FLOAT32), tensor.read().astype(FLOAT32))
        if not error.finite or error.peak > allowed:
            found[name] = right
    return found
