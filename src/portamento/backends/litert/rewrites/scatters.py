"""Every write at given indices, as LiteRT's SCATTER_ND. The converter's own scatters have no kernel that runs them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten


@torch.library.custom_op("portamento::litert_sum_at", mutates_args=())
def sum_at(places: Tensor, values: Tensor, size: int) -> Tensor:
    """Zeros, with each value added at its place. `places` are (values, 1)."""
    return values.new_zeros(size).index_add(0, places[:, 0], values)


@sum_at.register_fake
def _shape(places: Tensor, values: Tensor, size: int) -> Tensor:
    return values.new_empty(size)


def _places(x: Tensor) -> Tensor:
    """Each element's, when it is flat."""
    return torch.arange(x.numel(), dtype=torch.int32).reshape(x.shape)


def _written(x: Tensor, places: Tensor, values: Tensor, accumulate: bool) -> Tensor:
    dtype = x.dtype if x.is_floating_point() else torch.int32
    values = values.to(dtype).expand(places.shape).flatten()
    places = places.reshape(-1, 1)
    sums = sum_at(places, values, x.numel()).reshape(x.shape)
    if accumulate:
        return x + sums.to(x.dtype)
    # torch leaves it open which of several writes to one place is kept, so they can only be equal ones.
    writes = sum_at(places, torch.ones(values.shape, dtype=dtype), x.numel()).reshape(x.shape)
    means = torch.div(sums, writes.clamp(min=1), rounding_mode=None if x.is_floating_point() else "floor")
    return torch.where(writes > 0, means.to(x.dtype), x)


def _put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    if not any(one is not None and one.dtype == torch.bool for one in indices):
        return _written(x, aten.index(_places(x), indices), values, accumulate)
    *whole, mask = indices
    if mask is None or values.numel() != 1 or any(one is not None for one in whole):
        return NotImplemented
    # As in `x[x < 0] = 0`.
    mask = mask.reshape(*mask.shape, *[1] * (x.ndim - len(whole) - mask.ndim))
    value = values.reshape(()).to(x.dtype)
    return torch.where(mask, x + value if accumulate else value, x)


def _scatter(x: Tensor, axis: int, indices: Tensor, source: Any, accumulate: bool) -> Tensor:
    if isinstance(source, Tensor):
        values = source[tuple(slice(length) for length in indices.shape)]
    else:
        values = torch.full((), source, dtype=x.dtype)
    return _written(x, _places(x).gather(axis, indices), values, accumulate)


SCATTERS = {
    aten.index_put.default: _put,
    aten._unsafe_index_put.default: _put,
    aten.scatter.src: partial(_scatter, accumulate=False),
    aten.scatter.value: partial(_scatter, accumulate=False),
    aten.scatter_add.default: partial(_scatter, accumulate=True),
}
