"""The element types that a tensor can have. Their names are NumPy's, which torch and JAX share."""

from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]

_NATIVE = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
_EXTENDED = "bfloat16 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"

EXTENDED: dict[str, DType] = {name: np.dtype(getattr(ml_dtypes, name)) for name in _EXTENDED.split()}
DTYPES: dict[str, DType] = {name: np.dtype(name) for name in _NATIVE.split()} | EXTENDED

BFLOAT16, FLOAT16, FLOAT32, FLOAT64 = (DTYPES[name] for name in ("bfloat16", "float16", "float32", "float64"))
HALVES = (FLOAT16, BFLOAT16)


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype in EXTENDED.values()


def ulp(dtype: DType) -> float:
    """The gap between 1 and the next number."""
    return float(ml_dtypes.finfo(dtype).eps)
