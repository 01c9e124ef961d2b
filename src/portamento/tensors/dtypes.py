"""The element types that a tensor can have. Their names are NumPy's, which torch and JAX share."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

DType = np.dtype[Any]

_NATIVE: tuple[str, ...] = ("bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)))
_NATIVE += ("float16", "float32", "float64", "complex64", "complex128")
EXTENDED = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu")
HALVES = ("float16", "bfloat16")


class _ByName(Mapping[str, DType]):
    """ml_dtypes 0.7.0 takes most of a second to import, so that waits until one of its types is met."""

    def __getitem__(self, name: str) -> DType:
        if name in _NATIVE:
            return np.dtype(name)
        if name not in EXTENDED:
            raise KeyError(name)
        import ml_dtypes

        return np.dtype(getattr(ml_dtypes, name))

    def __iter__(self) -> Iterator[str]:
        return iter((*_NATIVE, *EXTENDED))

    def __len__(self) -> int:
        return len(_NATIVE) + len(EXTENDED)


DTYPES = _ByName()
FLOAT16, FLOAT32, FLOAT64 = (DTYPES[f"float{bits}"] for bits in (16, 32, 64))


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.type.__name__ in EXTENDED


def is_inexact(dtype: DType) -> bool:
    """Float or complex, as a signal is."""
    return dtype.kind == "c" or is_float(dtype)


def as_real(values: np.ndarray) -> np.ndarray:
    """Complex values get a last axis of (real, imaginary), which is how a graph has to take and return them."""
    return np.stack([values.real, values.imag], axis=-1) if values.dtype.kind == "c" else values


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def ulp(dtype: DType) -> float:
    """The gap between 1 and the next number."""
    return float(np.nextafter(dtype.type(1), dtype.type(2))) - 1
