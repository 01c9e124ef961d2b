"""Convs and padding. The converter fills a transposed conv's `output_padding` with zeros, which is wrong."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

FIRST_SPATIAL_AXIS = 2


def per_axis(setting: int | Sequence[int], axes: int) -> list[int]:
    """One number stands for all the axes."""
    numbers = [setting] if isinstance(setting, int) else list(setting)
    return numbers * axes if len(numbers) == 1 else numbers


def padded(x: Tensor, margins: Sequence[tuple[int, int]], value: float = 0) -> Tensor:
    """`margins` are those of its last axes, in order. A negative one crops."""
    for axis, (before, after) in enumerate(margins, x.ndim - len(margins)):
        if before < 0 or after < 0:
            x = aten.slice(x, axis, max(-before, 0), x.shape[axis] + min(after, 0))
    widths = [max(width, 0) for margin in reversed(margins) for width in margin]
    return aten.constant_pad_nd(x, widths, value) if any(widths) else x


def _spread(x: Tensor, axis: int, stride: int) -> Tensor:
    """With `stride - 1` zeros after each value."""
    if stride == 1:
        return x
    apart = x.unsqueeze(axis + 1)
    margins = [(0, stride - 1), *[(0, 0)] * (x.ndim - axis - 1)]
    return padded(apart, margins).flatten(axis, axis + 1)


def _as_forward_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    crops: list[tuple[int, int]],
    dilation: list[int],
    groups: int,
) -> Tensor:
    """LiteRT's TRANSPOSE_CONV has neither groups nor dilation."""
    axes = range(FIRST_SPATIAL_AXIS, x.ndim)
    margins = []
    for axis, step, (before, after), gap in zip(axes, stride, crops, dilation, strict=True):
        x = _spread(x, axis, step)
        reach = gap * (weight.shape[axis] - 1)
        margins.append((reach + before, reach + after - (step - 1)))
    by_output = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(axes))
    ones, zeros = [1] * len(axes), [0] * len(axes)
    return aten.convolution(padded(x, margins), by_output, bias, ones, zeros, dilation, False, zeros, groups)


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Any:
    axes = x.ndim - FIRST_SPATIAL_AXIS
    stride, padding, dilation, extra = (per_axis(one, axes) for one in (stride, padding, dilation, output_padding))
    crops = [(-width, more - width) for width, more in zip(padding, extra, strict=True)]
    if transposed and (groups > 1 or max(dilation) > 1):
        return _as_forward_conv(x, weight, bias, stride, crops, dilation, groups)
    if axes == 1:
        settings = [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra], groups
        return aten.convolution(x.unsqueeze(2), weight.unsqueeze(2), bias, *settings).squeeze(2)
    if not transposed or not any((*padding, *extra)):
        return NotImplemented
    zeros = [0] * axes
    if bias is None or all(after <= 0 for _, after in crops):
        return padded(aten.convolution(x, weight, bias, stride, zeros, dilation, True, zeros, 1), crops)
    # Past the kernel's reach, the output is the bias alone.
    whole = aten.convolution(x, weight, None, stride, zeros, dilation, True, zeros, 1)
    return padded(whole, crops) + bias.reshape(-1, *[1] * axes)


def padded_by_name(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: str = "valid",
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """A conv with the padding "same" or "valid"."""
    if x.ndim < weight.ndim:
        return padded_by_name(x[None], weight, bias, stride, padding, dilation, groups)[0]
    kernel = weight.shape[FIRST_SPATIAL_AXIS:]
    stride, dilation, zeros = (per_axis(one, len(kernel)) for one in (stride, dilation, 0))
    if padding == "same":
        reaches = [gap * (size - 1) for gap, size in zip(dilation, kernel, strict=True)]
        x = padded(x, [(reach // 2, reach - reach // 2) for reach in reaches])
    return aten.convolution(x, weight, bias, stride, zeros, dilation, False, zeros, groups)


def constant_pad(x: Tensor, widths: list[int], value: float = 0) -> Any:
    if min(widths, default=0) >= 0:
        return NotImplemented
    return padded(x, list(zip(widths[::2], widths[1::2], strict=True))[::-1], value)


CONVS = {
    aten.convolution.default: convolution,
    aten.conv1d.padding: padded_by_name,
    aten.conv2d.padding: padded_by_name,
    aten.constant_pad_nd.default: constant_pad,
}
