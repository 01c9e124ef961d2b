"""Arithmetic, indexing and noise."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


def _scaled(operator: Callable[..., Tensor], x: Tensor, other: Any, alpha: float = 1) -> Any:
    return NotImplemented if alpha == 1 else operator(x, other * alpha)


def _cat(tensors: Sequence[Tensor], axis: int = 0) -> Any:
    dtype = reduce(torch.promote_types, (one.dtype for one in tensors))
    if all(one.dtype == dtype for one in tensors):
        return NotImplemented
    return torch.cat([one.to(dtype) for one in tensors], axis)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    return source.to(target.dtype).expand(target.shape).clone()


def _embedding(table: Tensor, indices: Tensor, padding_idx: int = -1, *training: Any) -> Any:
    """The converter would zero the padding's row, which only training leaves alone."""
    return NotImplemented if padding_idx == -1 else aten.embedding(table, indices)


def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    """Along one axis it is a plain gather, as in reflected padding and in upsampling."""
    given = [(axis, places) for axis, places in enumerate(indices) if places is not None]
    if len(given) != 1 or given[0][1].dtype not in (torch.int64, torch.int32):
        return NotImplemented
    axis, places = given[0]
    picked = x.index_select(axis, torch.where(places < 0, places + x.shape[axis], places).flatten())
    return picked.reshape(*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])


def _unfold(x: Tensor, axis: int, size: int, step: int) -> Tensor:
    """torch's own decomposition stores an index for every element of the result."""
    axis %= x.ndim
    places = torch.arange(0, x.shape[axis] - size + 1, step)[:, None] + torch.arange(size)
    return x.index_select(axis, places.flatten()).unflatten(axis, places.shape).movedim(axis + 1, -1)


def _place_of_extreme(x: Tensor, axis: int | None = None, keepdim: bool = False) -> Any:
    """The converter fails on a choice among one."""
    if axis is None or not x.ndim or x.shape[axis] > 1:
        return NotImplemented
    return torch.zeros(x.shape if keepdim else x.squeeze(axis).shape, dtype=torch.int64)


def _extreme(x: Tensor, axis: int, keepdim: bool = False) -> Any:
    place = _place_of_extreme(x, axis, keepdim)
    return place if place is NotImplemented else (x.reshape(place.shape).clone(), place)


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    """LiteRT's top-k keeps equal values in their order."""
    return tuple(x.topk(x.shape[dim], dim, largest=descending))


def _kth_value(x: Tensor, k: int, axis: int = -1, keepdim: bool = False) -> Any:
    smallest = x.topk(k, axis, largest=False)
    return tuple(one.narrow(axis, k - 1, 1) if keepdim else one.select(axis, k - 1) for one in smallest)


def _median(x: Tensor, axis: int, keepdim: bool = False) -> Any:
    return _kth_value(x, (x.shape[axis] + 1) // 2, axis, keepdim)


def _bucketize(x: Tensor, boundaries: Tensor, out_int32: bool = False, right: bool = False) -> Tensor:
    passed = x[..., None] >= boundaries if right else x[..., None] > boundaries
    return passed.sum(-1).to(torch.int32 if out_int32 else torch.int64)


def _running(combine: Callable[..., Tensor], x: Tensor, axis: int, dtype: torch.dtype | None = None) -> Tensor:
    """Each pass doubles the number of terms in every value."""
    length, reach = x.shape[axis], 1
    while reach < length:
        later = combine(x.narrow(axis, reach, length - reach), x.narrow(axis, 0, length - reach))
        x = torch.cat([x.narrow(axis, 0, reach), later], axis)
        reach *= 2
    return x.to(dtype or x.dtype).clone()


def _running_extreme(combine: Callable[..., Tensor], x: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    values = _running(combine, x, axis)
    places = torch.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim))
    return values, _running(torch.maximum, torch.where(x == values, places, 0), axis)


def _like(draw: Callable[..., Tensor], x: Tensor, dtype: torch.dtype | None = None, **placing: Any) -> Tensor:
    return draw(x.shape, dtype=dtype or x.dtype)


def _normal_like(x: Tensor, mean: float = 0, std: float = 1, generator: None = None) -> Tensor:
    return mean + std * _like(torch.randn, x)


def _normal(mean: Any, std: Any = 1, size: Sequence[int] = (), **placing: Any) -> Tensor:
    shape = torch.broadcast_shapes(size, *(one.shape for one in (mean, std) if isinstance(one, Tensor)))
    return mean + std * torch.randn(shape)


def _uniform_like(x: Tensor, low: float = 0, high: float = 1, generator: None = None) -> Tensor:
    return low + (high - low) * _like(torch.rand, x)


def _bernoulli(x: Tensor, chance: Any = None, generator: None = None) -> Tensor:
    return (torch.rand(x.shape) < (x if chance is None else chance)).to(x.dtype)


OPERATORS = {
    aten.add.Tensor: partial(_scaled, aten.add),
    aten.sub.Tensor: partial(_scaled, aten.sub),
    aten.cat.default: _cat,
    aten.copy.default: _copy,
    aten.embedding.default: _embedding,
    aten.index.Tensor: _index,
    aten._unsafe_index.Tensor: _index,
    aten.unfold.default: _unfold,
    aten.argmax.default: _place_of_extreme,
    aten.argmin.default: _place_of_extreme,
    aten.max.dim: _extreme,
    aten.min.dim: _extreme,
    aten.sort.default: _sort,
    aten.sort.stable: _sort,
    aten.kthvalue.default: _kth_value,
    aten.median.dim: _median,
    aten.median.default: lambda x: _median(x.flatten(), 0)[0],
    aten.bucketize.Tensor: _bucketize,
    aten.cumprod.default: partial(_running, torch.mul),
    aten.logcumsumexp.default: partial(_running, torch.logaddexp),
    aten.cummax.default: partial(_running_extreme, torch.maximum),
    aten.cummin.default: partial(_running_extreme, torch.minimum),
    aten.randn_like.default: partial(_like, torch.randn),
    aten.rand_like.default: partial(_like, torch.rand),
    aten.normal_functional.default: _normal_like,
    aten.normal.Tensor_Tensor: _normal,
    aten.normal.Tensor_float: _normal,
    aten.normal.float_Tensor: _normal,
    aten.normal.float_float: _normal,
    aten.uniform.default: _uniform_like,
    aten.bernoulli.default: _bernoulli,
    aten.bernoulli.p: _bernoulli,
}
