"""Resizing of the last two axes. A 1-D signal comes with one of them of length 1."""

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
    return _sampled(x, axis, (np.arange(count) + shift) * spacing - shift)


def _sampled(x: Array, axis: int, grid: Array) -> Array:
    places = np.clip(grid, 0, x.shape[axis] - 1)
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


def _grid(length: int, count: int, sampling_mode: str) -> Array:
    steps = np.arange(count)
    corners = steps * (length - 1) / max(count - 1, 1)
    grids = {
        "STRICT_ALIGN_CORNERS": corners,
        "ALIGN_CORNERS": corners if count > 1 else np.array([(length - 1) / 2]),
        "DEFAULT": steps * length / count,
        "OFFSET_CORNERS": (steps + 0.5) * max(length - 1, 1) / count,
        "UNALIGN_CORNERS": (steps + 0.5) * length / count - 0.5,
    }
    return np.asarray(grids[sampling_mode])


def resize_bilinear(
    x: Array, target_size_height: int = 1, target_size_width: int = 1, sampling_mode: str = "DEFAULT"
) -> Array:
    for axis, count in ((-2, target_size_height), (-1, target_size_width)):
        x = _sampled(x, axis, _grid(x.shape[axis], int(count), sampling_mode))
    return x


def resize_nearest_neighbor(x: Array, target_size_height: int, target_size_width: int) -> Array:
    for axis, count in ((-2, target_size_height), (-1, target_size_width)):
        x = x.take(np.arange(count) * x.shape[axis] // count, axis)
    return x


def upsample_nearest_neighbor(x: Array, scale_factor_height: Any = 1, scale_factor_width: Any = 1) -> Array:
    height, width = _scaled(x.shape[-2], scale_factor_height), _scaled(x.shape[-1], scale_factor_width)
    return resize_nearest_neighbor(x, height, width)


def crop(x: Array, crop_height: Array, crop_width: Array) -> Array:
    (top, bottom), (left, right) = crop_height, crop_width
    return x[..., top : x.shape[-2] - bottom, left : x.shape[-1] - right]


def pixel_shuffle(x: Array, upscale_factor: int) -> Array:
    (batch, _, height, width), by = x.shape, int(upscale_factor)
    spread = x.reshape(batch, -1, by, by, height, width).transpose(0, 1, 4, 2, 5, 3)
    return spread.reshape(batch, -1, height * by, width * by)


def pixel_unshuffle(x: Array, downscale_factor: int) -> Array:
    (batch, channels, height, width), by = x.shape, int(downscale_factor)
    gathered = x.reshape(batch, channels, height // by, by, width // by, by).transpose(0, 1, 3, 5, 2, 4)
    return gathered.reshape(batch, -1, height // by, width // by)


_UPSAMPLING = (upsample_bilinear, upsample_nearest_neighbor, resize_bilinear, resize_nearest_neighbor)
OPERATORS: dict[str, Callable[..., Array]] = {
    one.__name__: one for one in (*_UPSAMPLING, crop, pixel_shuffle, pixel_unshuffle)
}
