"""Between MLX's arrays and NumPy's."""

from typing import Any

import mlx.core as mx
import numpy as np

from portamento.tensors import Array
from portamento.tensors.dtypes import DTYPES, DType


def dtype_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def dtype_of(value: Any) -> DType | None:
    return DTYPES[dtype_name(value.dtype)] if isinstance(value, mx.array) else None


def from_mlx(tensor: mx.array) -> Array:
    mx.eval(tensor)  # an error here can be caught, and one inside NumPy's conversion can't
    if tensor.dtype == mx.bfloat16:
        return np.array(tensor.astype(mx.float32)).astype(DTYPES["bfloat16"])
    return np.array(tensor)


def to_mlx(values: Array) -> mx.array:
    """MLX would narrow float64 unless it is told not to."""
    return mx.array(np.asarray(values, order="C"), dtype=mx.float64 if values.dtype == np.float64 else None)
