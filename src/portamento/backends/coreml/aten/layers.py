"""Products, convs, norms, pools and attention. MIL's own layers take only constant weights."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var

from portamento.backends.coreml.aten.indexing import take
from portamento.backends.coreml.aten.moving import pad, permute, squeeze, unsqueeze
from portamento.backends.coreml.aten.reducing import reduced, var
from portamento.backends.coreml.aten.values import (
    Converters,
    binary,
    divided,
    is_constant,
    plus,
    positions,
    reshaped,
    size,
    sizes,
    times,
    type_of,
    typed,
    where,
)


def matmul(x: Var, y: Var, transpose_y: bool = False) -> Var:
    if y.rank == 1:
        return reduced("sum", times(x, y), -1)
    if x.rank == 1:
        return squeeze(matmul(unsqueeze(x, 0), y, transpose_y), -2)
    return mb.matmul(x=typed(x, "fp32"), y=typed(y, "fp32"), transpose_y=transpose_y)


def linear(x: Var, weight: Var, bias: Var | None = None) -> Var:
    if is_constant(weight, bias) and weight.rank == 2:
        return mb.linear(x=x, weight=weight, bias=bias)
    result = matmul(x, weight, transpose_y=True)
    return result if bias is None else plus(result, bias)


def addmm(bias: Var, x: Var, y: Var, beta: float = 1, alpha: float = 1) -> Var:
    return plus(times(bias, beta), times(matmul(x, y), alpha))


def _by_channel(x: Var, gain: Var | None, shift: Var | None) -> Var:
    shape = [-1] + [1] * (x.rank - 2)
    x = x if gain is None else times(x, reshaped(gain, shape))
    return x if shift is None else plus(x, reshaped(shift, shape))


def _each(setting: int | Sequence[int], axes: int) -> list[int]:
    values = [setting] if isinstance(setting, int) else list(setting)
    return values * axes if len(values) == 1 else values


def convolution(
    x: Var,
    weight: Var,
    bias: Var | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Var:
    axes = x.rank - 2
    before = _each(padding, axes)
    extra = _each(output_padding, axes) if transposed else [0] * axes
    widths = [width for some, more in zip(before, extra, strict=True) for width in (some, max(some - more, 0))]
    beyond = [max(more - some, 0) for some, more in zip(before, extra, strict=True)]
    settings = {"strides": _each(stride, axes), "dilations": _each(dilation, axes), "groups": groups}
    layer = partial(mb.conv_transpose if transposed else mb.conv, x=x, weight=weight, pad_type="custom", pad=widths)
    if is_constant(bias) and not any(beyond):
        return layer(bias=bias, **settings)
    result = pad(layer(**settings), [width for more in beyond[::-1] for width in (0, more)])
    return _by_channel(result, None, bias)


def layer_norm(
    x: Var, shape: Sequence[Any], weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enable: bool = True
) -> Var:
    normed = partial(mb.layer_norm, x=x, axes=list(range(-len(shape), 0)), epsilon=float(eps))
    if is_constant(weight, bias):
        return normed(gamma=weight, beta=bias)
    result = normed() if weight is None else times(normed(), weight)
    return result if bias is None else plus(result, bias)


def group_norm(
    x: Var, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, cudnn_enabled: bool = True
) -> Var:
    if groups == x.shape[1] and x.rank in (3, 4) and is_constant(weight, bias):
        return mb.instance_norm(x=x, gamma=weight, beta=bias, epsilon=float(eps))
    lengths = sizes(x)
    normed = mb.layer_norm(x=reshaped(x, [lengths[0], groups, -1]), axes=[-1], epsilon=float(eps))
    return _by_channel(reshaped(normed, lengths), weight, bias)


def _batch_norm(x: Var, weight: Any, bias: Any, mean: Var, variance: Var, momentum: float, eps: float) -> list[Var]:
    if x.rank == 2:
        return [squeeze(_batch_norm(unsqueeze(x, 2), weight, bias, mean, variance, momentum, eps)[0], 2)]
    if is_constant(weight, bias, mean, variance):
        return [mb.batch_norm(x=x, mean=mean, variance=variance, gamma=weight, beta=bias, epsilon=float(eps))]
    centred = _by_channel(x, None, times(mean, -1))
    normed = _by_channel(centred, mb.rsqrt(x=variance, epsilon=float(eps)), None)
    return [_by_channel(normed, weight, bias)]


def _norm_by_own_statistics(x: Var, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> list[Var]:
    """What an instance norm is decomposed to."""
    axes = [0, *range(2, x.rank)]
    return _batch_norm(x, weight, bias, reduced("mean", x, axes), var(x, axes, 0), momentum, eps)


def _pooled(kind: Any, axes: int, x: Var, kernel: Any, stride: Any, padding: Any, **settings: Any) -> Var:
    if x.rank == axes + 1:
        return squeeze(_pooled(kind, axes, unsqueeze(x, 0), kernel, stride, padding, **settings), 0)
    widths = [width for width in _each(padding, axes) for _ in range(2)]
    strides = _each(stride or kernel, axes)
    return kind(x=x, kernel_sizes=_each(kernel, axes), strides=strides, pad_type="custom", pad=widths, **settings)


def max_pool(
    axes: int, x: Var, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[Var]:
    if set(_each(dilation, axes)) != {1}:
        raise NotImplementedError("Core ML has no dilated pooling")
    return [_pooled(mb.max_pool, axes, x, kernel, stride, padding, ceil_mode=ceil_mode)]


def _avg_pool(
    axes: int, x: Var, kernel: Any, stride: Any = (), padding: Any = 0, ceil_mode: bool = False, with_pad: bool = True
) -> Var:
    settings = {"ceil_mode": ceil_mode, "exclude_padding_from_average": not with_pad}
    return _pooled(mb.avg_pool, axes, x, kernel, stride, padding, **settings)


def _adaptive(kind: str, x: Var, counts: Sequence[Any]) -> Var:
    """Over the last two axes, each in its turn."""
    for count in counts[::-1]:
        if isinstance(count, int) and count == 1:
            x = reduced(kind, x, -1, True)
        else:
            length, windows = size(x, -1), unsqueeze(positions(0, count), 1)
            places = times(positions(0, length), count)
            started = binary("greater", plus(places, count), times(windows, length))
            inside = mb.logical_and(x=started, y=binary("less", places, times(plus(windows, 1), length)))
            if kind == "max":
                x = reduced("max", where(inside, unsqueeze(x, -2), -math.inf), -1)
            else:
                x = matmul(x, divided(inside, reduced("sum", inside, 1, True)), transpose_y=True)
        x = permute(x, [*range(x.rank - 2), -1, -2])
    return x


def scaled_dot_product_attention(
    query: Var,
    key: Var,
    value: Var,
    attn_mask: Var | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Var:
    if dropout_p:
        raise NotImplementedError("this attention drops values at inference")
    if enable_gqa:
        shared = binary("floor_div", positions(0, query.shape[-3]), query.shape[-3] // key.shape[-3])
        key, value = take(key, -3, shared), take(value, -3, shared)
    scores = matmul(times(query, query.shape[-1] ** -0.5 if scale is None else scale), key, transpose_y=True)
    if is_causal:
        earlier = binary("less_equal", positions(0, size(key, -2)), unsqueeze(positions(0, size(query, -2)), 1))
        scores = where(earlier, scores, -math.inf)
    if attn_mask is None:
        return matmul(mb.softmax(x=scores, axis=-1), value)
    scores = where(attn_mask, scores, -math.inf) if type_of(attn_mask) == "bool" else plus(scores, attn_mask)
    sees_nothing = binary("equal", reduced("max", scores, -1, True), -math.inf)  # torch gives zeros there
    weights = mb.softmax(x=where(sees_nothing, 0.0, scores), axis=-1)
    return where(sees_nothing, 0.0, matmul(weights, value))


CONVERTERS: Converters = {
    **dict.fromkeys(("bmm", "matmul", "mm"), matmul),
    **{one.__name__: one for one in (addmm, convolution, group_norm, layer_norm, linear, scaled_dot_product_attention)},
    **{f"avg_pool{axes}d": partial(_avg_pool, axes) for axes in (2, 3)},
    **{f"max_pool{axes}d_with_indices": partial(max_pool, axes) for axes in (2, 3)},
    "_adaptive_avg_pool2d": partial(_adaptive, "mean"),
    "_native_batch_norm_legit": _norm_by_own_statistics,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "adaptive_max_pool2d": lambda x, counts: [_adaptive("max", x, counts)],
}
