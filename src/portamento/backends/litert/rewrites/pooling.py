"""Pools. LiteRT's have no dilation or padding of their own choosing, and the converter gives zeros for indices."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from portamento.backends.litert.rewrites.convs import padded, per_axis

aten = torch.ops.aten

Setting = int | Sequence[int]


@dataclass(frozen=True)
class _Windows:
    """Along one axis."""

    length: int
    size: int
    stride: int
    padding: int
    dilation: int
    ceil_mode: bool

    @property
    def span(self) -> int:
        return self.dilation * (self.size - 1) + 1

    @property
    def count(self) -> int:
        room = self.length + 2 * self.padding - self.span
        if not self.ceil_mode:
            return room // self.stride + 1
        # A window may not start in the padding at the end.
        return min(math.ceil(room / self.stride) + 1, math.ceil((self.length + self.padding) / self.stride))

    @property
    def margins(self) -> tuple[int, int]:
        """The padding with which whole windows alone give `count` results."""
        return self.padding, max((self.count - 1) * self.stride + self.span - self.length - self.padding, 0)

    def starts(self) -> Tensor:
        return torch.arange(self.count) * self.stride - self.padding

    def places(self) -> Tensor:
        """As (window, member). A member in the padding repeats one that isn't."""
        starts = self.starts()[:, None]
        first = (-(starts // self.dilation)).clamp(min=0)
        last = (self.length - 1 - starts) // self.dilation
        return starts + self.dilation * torch.arange(self.size).maximum(first).minimum(last)

    def divisors(self, with_padding: bool) -> Tensor:
        outside = self.padding if with_padding else 0
        return (self.starts() + self.size).clamp(max=self.length + outside) - self.starts().clamp(min=-outside)


def _windows(x: Tensor, size: Setting, stride: Setting, padding: Setting, dilation: Setting, ceil: bool) -> Any:
    sizes, strides, paddings, dilations = (per_axis(one, 2) for one in (size, stride or size, padding, dilation))
    return [_Windows(*one, ceil) for one in zip(x.shape[-2:], sizes, strides, paddings, dilations, strict=True)]


def _adaptive_bounds(length: int, count: int) -> tuple[Tensor, Tensor]:
    """Where each window starts and ends, as (window, 1)."""
    windows = torch.arange(count)[:, None]
    return windows * length // count, ((windows + 1) * length + count - 1) // count


def _largest(x: Tensor, axis: int, places: Tensor) -> tuple[Tensor, Tensor]:
    """In each window of `places`, and its place along the axis, which is counted from the end."""
    members = x.index_select(axis, places.flatten()).unflatten(axis, places.shape)
    firsts = torch.arange(len(places)).reshape(-1, *[1] * (-axis - 1)) * places.shape[1]
    chosen = firsts + members.argmax(axis)
    return members.amax(axis), places.flatten().index_select(0, chosen.flatten()).reshape(chosen.shape)


def _largest_in_plane(x: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    in_rows, column = _largest(x, -1, columns)
    values, row = _largest(in_rows, -2, rows)
    return values, row * x.shape[-1] + column.gather(-2, row)


def max_pool_with_indices(
    x: Tensor, size: Setting, stride: Setting = (), padding: Setting = 0, dilation: Setting = 1, ceil_mode: bool = False
) -> tuple[Tensor, Tensor]:
    rows, columns = _windows(x, size, stride, padding, dilation, ceil_mode)
    return _largest_in_plane(x, rows.places(), columns.places())


def max_pool(
    x: Tensor, size: Setting, stride: Setting = (), padding: Setting = 0, dilation: Setting = 1, ceil_mode: bool = False
) -> Any:
    if x.ndim == 3:
        return aten.max_pool2d(x[None], size, stride, padding, dilation, ceil_mode)[0]
    windows = _windows(x, size, stride, padding, dilation, ceil_mode)
    if any(one.dilation > 1 for one in windows):
        return max_pool_with_indices(x, size, stride, padding, dilation, ceil_mode)[0]
    if not ceil_mode and not any(one.padding for one in windows):
        return NotImplemented
    whole = padded(x, [one.margins for one in windows], torch.finfo(x.dtype).min)
    return aten.max_pool2d(whole, [one.size for one in windows], [one.stride for one in windows])


def max_pool_in_time(
    x: Tensor, size: Setting, stride: Setting = (), padding: Setting = 0, dilation: Setting = 1, ceil_mode: bool = False
) -> Tensor:
    """torch's own decomposition asks for the indices too."""
    pairs = ((1, size), (1, stride or size), (0, padding), (1, dilation))
    settings = ([across, *per_axis(along, 1)] for across, along in pairs)
    return aten.max_pool2d(x.unsqueeze(-2), *settings, ceil_mode).squeeze(-2)


def adaptive_max_pool(x: Tensor, counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    def places(length: int, count: int) -> Tensor:
        starts, ends = _adaptive_bounds(length, count)
        longest = min(math.ceil(length / count) + 1, length) if length % count else length // count
        return (starts + torch.arange(longest)).minimum(ends - 1)

    return _largest_in_plane(x, *map(places, x.shape[-2:], counts))


def average_pool(
    x: Tensor,
    size: Setting,
    stride: Setting = (),
    padding: Setting = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    if x.ndim == 3:
        return aten.avg_pool2d(x[None], size, stride, padding, ceil_mode, count_include_pad, divisor_override)[0]
    rows, columns = _windows(x, size, stride, padding, 1, ceil_mode)
    sizes, strides = [rows.size, columns.size], [rows.stride, columns.stride]
    if not (ceil_mode or divisor_override or rows.padding or columns.padding):
        return NotImplemented
    means = aten.avg_pool2d(padded(x, [rows.margins, columns.margins]), sizes, strides)
    divisors = divisor_override or rows.divisors(count_include_pad)[:, None] * columns.divisors(count_include_pad)
    return means * (math.prod(sizes) / divisors)


def adaptive_average_pool(x: Tensor, counts: Sequence[int]) -> Tensor:
    def shares(length: int, count: int) -> Tensor:
        starts, ends = _adaptive_bounds(length, count)
        places = torch.arange(length)
        return ((places >= starts) & (places < ends)).to(x.dtype) / (ends - starts)

    (height, width), (rows, columns) = x.shape[-2:], counts
    if not height % rows and not width % columns:
        return aten.avg_pool2d(x, [height // rows, width // columns])
    x = x @ shares(width, columns).T
    return x if height == rows else (x.mT @ shares(height, rows).T).mT


POOLS = {
    aten.max_pool1d.default: max_pool_in_time,
    aten.max_pool2d.default: max_pool,
    aten.max_pool2d_with_indices.default: max_pool_with_indices,
    aten.adaptive_max_pool2d.default: adaptive_max_pool,
    aten.avg_pool2d.default: average_pool,
    aten._adaptive_avg_pool2d.default: adaptive_average_pool,
}
