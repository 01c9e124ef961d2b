"""Convolutions and pooling. `x` is (batch, channels, *space) throughout."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from portamento.tensors import Array

_COLUMN_BYTES = 16 * 2**20


def _each(given: Any, axes: int) -> Array:
    return np.ones(axes, int) if given is None else np.asarray(given)


def _padding(lengths: Any, reach: Array, strides: Array, pad_type: str, pad: Any) -> Array:
    """(axes, 2): before and after."""
    if pad_type == "custom" and pad is not None:
        return np.reshape(pad, (-1, 2)).copy()
    if pad_type in ("valid", "custom"):
        return np.zeros((len(reach), 2), int)
    total = np.maximum((-(-np.array(lengths) // strides) - 1) * strides + reach - lengths, 0)
    before = {"same": total // 2, "same_lower": total - total // 2}[pad_type]
    return np.stack([before, total - before], axis=1)


def _padded(x: Array, widths: Array, value: float = 0.0) -> Array:
    return np.pad(x, [(0, 0), (0, 0), *widths], constant_values=value) if widths.any() else x


def _windows(x: Array, reach: Array, strides: Array, dilations: Array) -> Array:
    """A view: (batch, channels, *places, *kernel)."""
    steps = [slice(None, None, step) for step in (*strides, *dilations)]
    return np.asarray(sliding_window_view(x, tuple(reach), tuple(range(2, x.ndim)))[:, :, *steps])


def conv(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    strides: Array | None = None,
    pad_type: str = "valid",
    pad: Array | None = None,
    dilations: Array | None = None,
    groups: int = 1,
) -> Array:
    axes, groups = x.ndim - 2, int(groups)
    strides, dilations = _each(strides, axes), _each(dilations, axes)
    reach = (np.array(weight.shape[2:]) - 1) * dilations + 1
    if x.shape[1] != weight.shape[1] * groups:
        raise ValueError(f"a weight of shape {weight.shape} in {groups} groups doesn't fit {x.shape[1]} channels")
    x = _padded(x, _padding(x.shape[2:], reach, strides, pad_type, pad))
    view = _windows(x, reach, strides, dilations)
    places, outputs = view.shape[2 : 2 + axes], len(weight) // groups
    # (batch, groups, *places, channels, *kernel)
    view = np.moveaxis(view.reshape(len(x), groups, -1, *view.shape[2:]), 2, 2 + axes)
    if groups == 1 and x.strides[1] == x.itemsize:  # channels lie together, so copy them together
        view, weight = np.moveaxis(view, 2 + axes, -1), np.moveaxis(weight, 1, -1)
    matrix = weight.reshape(groups, outputs, -1).swapaxes(1, 2)
    result = np.empty((len(x), math.prod(places), groups, outputs), x.dtype)
    width = math.prod(places[1:])
    step = max(_COLUMN_BYTES // (view.nbytes // places[0]), 64)
    for start in range(0, places[0], step):
        columns = np.ascontiguousarray(view[:, :, start : start + step]).reshape(len(x), groups, -1, matrix.shape[1])
        np.matmul(columns, matrix, out=result[:, start * width : (start + step) * width].swapaxes(1, 2))
    result = result.reshape(len(x), *places, -1)
    if bias is not None:
        result += bias
    return np.moveaxis(result, -1, 1)


def conv_transpose(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    pad: Array | None = None,
    output_shape: Array | None = None,
    pad_type: str = "valid",
    strides: Array | None = None,
    dilations: Array | None = None,
    groups: int = 1,
) -> Array:
    axes, groups, lengths = x.ndim - 2, int(groups), np.array(x.shape[2:])
    strides, dilations = _each(strides, axes), _each(dilations, axes)
    reach = (np.array(weight.shape[2:]) - 1) * dilations + 1
    full = (lengths - 1) * strides + reach
    wanted = lengths * strides if output_shape is None else output_shape[2:]
    cut = _padding(wanted, reach, strides, pad_type, pad)
    if output_shape is None and pad_type in ("valid", "custom"):
        wanted = full - cut.sum(axis=1)
    result = np.zeros((len(x), weight.shape[1] * groups, *np.maximum(full, cut[:, 0] + wanted)), x.dtype)
    for tap in np.ndindex(weight.shape[2:]):
        matrix = np.ascontiguousarray(weight[:, :, *tap]).reshape(groups, -1, weight.shape[1]).swapaxes(1, 2)
        part = (matrix @ x.reshape(len(x), groups, matrix.shape[2], -1)).reshape(len(x), -1, *lengths)
        result[:, :, *map(slice, tap * dilations, tap * dilations + (lengths - 1) * strides + 1, strides)] += part
    result = result[:, :, *map(slice, cut[:, 0], cut[:, 0] + wanted)]
    return result if bias is None else result + bias.reshape(-1, *[1] * axes)


def _pooled(
    x: Array, fills: tuple[float, float], kernel: Array, strides: Any, kind: str, pad: Any, ceil: bool
) -> Array:
    """The windows, flat on the last axis. `fills` are for the padding, and for what `ceil_mode` adds beyond it."""
    strides, lengths = _each(strides, len(kernel)), np.array(x.shape[2:])
    widths = _padding(lengths, kernel, strides, kind, pad)
    x, beyond = _padded(x, widths, fills[0]), np.zeros_like(widths)
    if ceil:
        last = -(-(np.array(x.shape[2:]) - kernel) // strides) * strides
        beyond[:, 1] = np.where(last < lengths + widths[:, 0], last + kernel - x.shape[2:], 0)
    view = _windows(_padded(x, beyond, fills[1]), kernel, strides, _each(None, len(kernel)))
    return view.reshape(*view.shape[: x.ndim], -1)


def max_pool(
    x: Array, kernel_sizes: Array, pad_type: str, strides: Any = None, pad: Any = None, ceil_mode: bool = False
) -> Array:
    return np.asarray(_pooled(x, (-np.inf, -np.inf), kernel_sizes, strides, pad_type, pad, ceil_mode).max(-1))


def avg_pool(
    x: Array,
    kernel_sizes: Array,
    pad_type: str,
    strides: Any = None,
    pad: Any = None,
    ceil_mode: bool = False,
    exclude_padding_from_average: bool = False,
) -> Array:
    how = kernel_sizes, strides, pad_type, pad, ceil_mode
    counts = _pooled(np.ones_like(x[:1, :1]), (not exclude_padding_from_average, 0), *how).sum(-1)
    return np.asarray(_pooled(x, (0, 0), *how).sum(-1) / counts)


def l2_pool(
    x: Array, kernel_sizes: Array, pad_type: str, strides: Any = None, pad: Any = None, ceil_mode: bool = False
) -> Array:
    return np.asarray(np.sqrt(_pooled(x * x, (0, 0), kernel_sizes, strides, pad_type, pad, ceil_mode).sum(-1)))


def sliding_windows(x: Array, axis: int, size: int, stride: int = 1) -> Array:
    """Along any axis, which becomes (windows, size)."""
    axis = int(axis) % x.ndim
    view = np.moveaxis(sliding_window_view(x, int(size), axis), -1, axis + 1)
    return view.take(np.arange(0, view.shape[axis], stride), axis)


OPERATORS: dict[str, Callable[..., Array]] = {
    one.__name__: one for one in (avg_pool, conv, conv_transpose, l2_pool, max_pool, sliding_windows)
}
