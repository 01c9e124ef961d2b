"""Interpolation over the last two axes. A 1-D signal comes with one of them of length 1."""

from collections.abc import Callable
from typing import Any

import numpy as np

from portamento.tensors import Array


def _scaled(length: int, factor: Any) -> int:
    """In the factor's own precision: in float64, a stored 0.7 times 10 falls short of 7."""
    return int(np.floor(np.asarray(factor) * length))


def _linear(x: Array, axis: int, count: int, align_corners: bool, half_pixel_centers: bool) -> Array:
    length = x.shape[axis]
    spacing = (length - 1) / max(count - 1, 1) if align_corners else length / count
    shift = 0.5 if half_pixel_centers else 0.0
    places = np.clip((np.arange(count) + shift) * spacing - shift, 0, length - 1)
    before = places.astype(int)
    share = (places - before).astype(x.dtype).reshape(-1, *[1] * (-1 - axis))
    return np.asarray(x.take(before, axis) * (1 - share) + x.take(before + 1, axis, mode="clip") * share)


def upsample_bilinear(
    x: Array,
    scale_factor_height: Any = 1,
    scale_factor_width: Any = 1,
    align_corners: bool = True,
    half_pixel_centers: bool | None = None,
) -> Array:
    centred = not align_corners if half_pixel_centers is None else half_pixel_centers
    for axis, factor in ((-2, scale_factor_height), (-1, scale_factor_width)):
        x = _linear(x, axis, _scaled(x.shape[axis], factor), align_corners, centred)
    return x


def upsample_nearest_neighbor(x: Array, scale_factor_height: Any = 1, scale_factor_width: Any = 1) -> Array:
    for axis, factor in ((-2, scale_factor_height), (-1, scale_factor_width)):
        count = _scaled(x.shape[axis], factor)
        x = x.take(np.arange(count) * x.shape[axis] // count, axis)
    return x


OPERATORS: dict[str, Callable[..., Array]] = {
    one.__name__: one for one in (upsample_bilinear, upsample_nearest_neighbor)
}
