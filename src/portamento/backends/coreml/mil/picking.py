"""Operators that mark, order or replace some of a tensor's values."""

from collections.abc import Callable
from typing import Any

import numpy as np

from portamento.backends.coreml.mil.shapes import slice_by_index, topk
from portamento.tensors import Array


def argsort(x: Array, axis: int = -1, ascending: bool = False) -> Array:
    return topk(x, x.shape[axis], axis, ascending)[1]


def band_part(x: Array, lower: int = -1, upper: int = -1) -> Array:
    rows, columns = np.indices(x.shape[-2:], sparse=True)
    inside = ((lower < 0) | (rows - columns <= lower)) & ((upper < 0) | (columns - rows <= upper))
    return np.asarray(x * inside)


def non_zero(x: Array) -> Array:
    return np.argwhere(x)


def one_hot(indices: Array, one_hot_vector_size: int, axis: int = -1, on_value: Any = 1, off_value: Any = 0) -> Array:
    marked = indices[..., None] == np.arange(one_hot_vector_size)
    return np.moveaxis(np.where(marked, on_value, off_value), -1, int(axis))


def reverse_sequence(x: Array, lengths: Array, seq_axis: int = 0, batch_axis: int = 0) -> Array:
    result = x.copy()
    for item, length in zip(np.moveaxis(result, (int(batch_axis), int(seq_axis)), (0, 1)), lengths, strict=True):
        item[:length] = item[:length][::-1].copy()
    return result


def slice_update(
    x: Array,
    update: Array,
    begin: Array,
    end: Array,
    stride: Array | None = None,
    begin_mask: Array | None = None,
    end_mask: Array | None = None,
    squeeze_mask: Array | None = None,
) -> Array:
    result = x.copy()
    slice_by_index(result, begin, end, stride, begin_mask, end_mask, squeeze_mask)[...] = update
    return result


OPERATORS: dict[str, Callable[..., Any]] = {
    one.__name__: one for one in (argsort, band_part, non_zero, one_hot, reverse_sequence, slice_update)
}
