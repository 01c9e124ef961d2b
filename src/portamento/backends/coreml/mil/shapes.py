"""Operators that move, pick or reduce values."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portamento.tensors import Array


def _listed(values: Array | Sequence[Array]) -> Sequence[Array]:
    return [values] if isinstance(values, np.ndarray) else values


def axes_of(axes: Any) -> tuple[int, ...] | None:
    return None if axes is None else tuple(np.ravel(axes).tolist())


def concat(values: Array | Sequence[Array], axis: int, interleave: bool = False) -> Array:
    parts = [np.atleast_1d(part) for part in _listed(values)]
    if not interleave:
        return np.concatenate(parts, axis)
    axis, shape = axis % parts[0].ndim, parts[0].shape
    return np.stack(parts, axis + 1).reshape(*shape[:axis], -1, *shape[axis + 1 :])


def reshape(x: Array, shape: Array) -> Array:
    """A 0 keeps the length that `x` has there, counting from the right."""
    had = ((1,) * len(shape) + x.shape)[-len(shape) :]
    return x.reshape([length or old for length, old in zip(shape.tolist(), had, strict=False)])


def squeeze(x: Array, axes: Array | None = None) -> Array:
    return x.squeeze(None if axes is None else tuple(axis for axis in axes.tolist() if x.shape[axis] == 1))


def slice_by_index(
    x: Array,
    begin: Array,
    end: Array,
    stride: Array | None = None,
    begin_mask: Array | None = None,
    end_mask: Array | None = None,
    squeeze_mask: Array | None = None,
) -> Array:
    def along(axis: int) -> int | slice:
        from_start, to_end, drop = (mask is not None and mask[axis] for mask in (begin_mask, end_mask, squeeze_mask))
        if drop:
            return 0 if from_start else int(begin[axis])
        step = None if stride is None else stride[axis]
        return slice(None if from_start else begin[axis], None if to_end else end[axis], step)

    return np.asarray(x[tuple(map(along, range(x.ndim)))])


def slice_by_size(x: Array, begin: Array, size: Array) -> Array:
    starts = np.where(begin < 0, begin + x.shape, begin)
    return x[tuple(slice(start, None if n < 0 else start + n) for start, n in zip(starts, size, strict=True))]


def split(x: Array, axis: int, num_splits: int | None = None, split_sizes: Array | None = None) -> list[Array]:
    return np.split(x, int(num_splits or 1) if split_sizes is None else np.cumsum(split_sizes)[:-1], axis)


def pad(x: Array, pad: Array, mode: str = "constant", constant_val: float = 0.0) -> Array:
    widths = [[0, 0]] * (x.ndim - len(pad) // 2) + pad.reshape(-1, 2).tolist()
    if mode == "constant":
        return np.pad(x, widths, constant_values=constant_val)
    return np.pad(x, widths, {"reflect": "reflect", "replicate": "edge"}[mode])  # type: ignore[call-overload]


def gather(x: Array, indices: Array, axis: int = 0, batch_dims: int = 0, validate_indices: bool = False) -> Array:
    if not batch_dims:
        return np.asarray(x.take(indices, axis))
    return np.stack([gather(*item, axis % x.ndim - 1, batch_dims - 1) for item in zip(x, indices, strict=True)])


def gather_nd(x: Array, indices: Array, batch_dims: int = 0, validate_indices: bool = False) -> Array:
    if not batch_dims:
        return np.asarray(x[tuple(np.moveaxis(indices, -1, 0))])
    return np.stack([gather_nd(*item, batch_dims - 1) for item in zip(x, indices, strict=True)])


def topk(
    x: Array,
    k: int = 1,
    axis: int = -1,
    ascending: bool = False,
    sort: bool = True,
    return_indices: bool = True,
    output_indices_dtype: str = "int32",
) -> list[Array]:
    order = np.argsort(x if ascending else -x.astype(np.float64), axis, kind="stable").take(range(k), axis)
    return [np.take_along_axis(x, order, axis), order][: 1 + bool(return_indices)]


def cumsum(x: Array, axis: int = 0, exclusive: bool = False, reverse: bool = False) -> Array:
    total = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    return total - x if exclusive else total


def _reduction(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda x, axes=None, keep_dims=False: function(x, axis=axes_of(axes), keepdims=bool(keep_dims))


def _sum(x: Array, **how: Any) -> Any:
    """NumPy adds along an outer axis one value at a time, and in float32 that drifts."""
    return x.sum(dtype=np.float64, **how)


def _place_of(function: Callable[..., Any]) -> Callable[..., Array]:
    return lambda x, axis=-1, keep_dims=False, output_dtype="int32": function(x, axis, keepdims=bool(keep_dims))


OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        function.__name__: function
        for function in (concat, cumsum, gather, gather_nd, pad, reshape, slice_by_index, slice_by_size, split, squeeze)
    },
    "expand_dims": lambda x, axes: np.expand_dims(x, axes.tolist()),
    "fill": lambda shape, value=0.0: np.full(shape, value),
    "fill_like": lambda ref_tensor, value=0.0: np.full(ref_tensor.shape, value),
    "flatten2d": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "gather_along_axis": lambda x, indices, axis=0, validate_indices=False: np.take_along_axis(x, indices, int(axis)),
    "range_1d": lambda end, start, step: np.arange(start, end, step),
    "reduce_argmax": _place_of(np.argmax),
    "reduce_argmin": _place_of(np.argmin),
    "reduce_l1_norm": _reduction(lambda x, **how: _sum(np.abs(x), **how)),
    "reduce_log_sum": _reduction(lambda x, **how: np.log(_sum(x, **how))),
    "reduce_l2_norm": _reduction(lambda x, **how: np.sqrt(_sum(x * x, **how))),
    "reduce_log_sum_exp": _reduction(np.logaddexp.reduce),
    "reduce_max": _reduction(np.max),
    "reduce_mean": _reduction(lambda x, **how: x.mean(dtype=np.float64, **how)),
    "reduce_min": _reduction(np.min),
    "reduce_prod": _reduction(np.prod),
    "reduce_sum": _reduction(_sum),
    "reduce_sum_square": _reduction(lambda x, **how: _sum(x * x, **how)),
    "reverse": lambda x, axes=None: np.flip(x, axes_of(axes)),
    "shape": lambda x: np.array(x.shape),
    "stack": lambda values, axis: np.stack(_listed(values), axis),
    "tile": lambda x, reps: np.tile(x, reps),
    "topk": topk,
    "transpose": lambda x, perm: x.transpose(perm),
}
