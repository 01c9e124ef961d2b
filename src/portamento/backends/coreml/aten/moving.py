"""Operators that make tensors, or move their values about."""

from collections.abc import Sequence
from typing import Any

from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var

from portamento.backends.coreml.aten.arithmetic import clamp, remainder
from portamento.backends.coreml.aten.values import (
    INT32,
    Converters,
    array,
    binary,
    broadcast,
    common_type,
    is_number,
    minus,
    numeric,
    plus,
    positions,
    product,
    reshaped,
    size,
    sizes,
    times,
    type_of,
    typed,
    vector,
)


def cut(x: Var, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Var:
    from_start = start is None or is_number(start, 0)
    to_end = end is None or (not isinstance(end, Var) and end >= INT32.max)
    if from_start and to_end and step == 1:
        return x

    def along(value: Any, elsewhere: Any) -> list[Any]:
        return [value if axis == dim % x.rank else elsewhere for axis in range(x.rank)]

    return mb.slice_by_index(
        x=x,
        begin=vector(along(0 if from_start else start, 0)),
        end=vector(along(0 if to_end else end, 0)),
        stride=along(step, 1),
        begin_mask=along(from_start, True),
        end_mask=along(to_end, True),
    )


def split_with_sizes(x: Var, split_sizes: Sequence[Any], dim: int = 0) -> list[Var]:
    parts, start = [], 0
    for length in split_sizes:
        end = plus(start, length)
        parts.append(cut(x, dim, start, end))
        start = end
    return parts


def cat(tensors: Sequence[Var], dim: int = 0) -> Var:
    dtype = common_type(*tensors)
    filled = [typed(one, dtype) for one in tensors if 0 not in one.shape] or tensors[:1]
    return mb.concat(values=filled, axis=dim % filled[0].rank) if len(filled) > 1 else filled[0]


def squeeze(x: Var, dim: int | Sequence[int] | None = None) -> Var:
    named = range(x.rank) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = [axis % x.rank for axis in named if x.rank and x.shape[axis] == 1]
    return mb.squeeze(x=x, axes=axes) if axes else x


def unsqueeze(x: Var, dim: int) -> Var:
    return mb.expand_dims(x=x, axes=[dim % (x.rank + 1)])


def permute(x: Var, dims: Sequence[int]) -> Var:
    order = [dim % x.rank for dim in dims]
    return x if order == sorted(order) else mb.transpose(x=x, perm=order)


def repeat(x: Var, repeats: Sequence[Any]) -> Var:
    return mb.tile(x=broadcast(x, [-1] * len(repeats)), reps=vector(repeats))


def unfold(x: Var, dimension: int, size: int, step: int) -> Var:
    axis = dimension % x.rank
    windows = mb.sliding_windows(x=numeric(x), axis=axis, size=size, stride=step)
    return permute(windows, [*range(axis + 1), *range(axis + 2, x.rank + 1), axis + 1])


def full(shape: Sequence[Any], fill_value: Any) -> Var:
    if isinstance(fill_value, Var) or not shape:
        return broadcast(typed(fill_value, type_of(fill_value)), shape)
    return mb.fill(shape=vector(shape), value=array(fill_value, type_of(fill_value)))


def arange(*bounds: Any) -> Var:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    dtype = common_type(start, end, step)
    return mb.range_1d(start=typed(start, dtype), end=typed(end, dtype), step=typed(step, dtype))


def _with_constant(x: Var, widths: Sequence[tuple[Any, Any]], value: float) -> Var:
    def added(width: Any) -> Any:
        return binary("maximum", width, 0) if isinstance(width, Var) else max(width, 0)

    flat = [added(width) for pair in widths for width in pair]
    if not all(is_number(width, 0) for width in flat):
        x = mb.pad(x=typed(x, "fp32"), pad=vector(flat), mode="constant", constant_val=float(value))
    for dim, (before, after) in enumerate(widths):  # a negative width cuts
        start = minus(flat[2 * dim], before)
        fewer = minus(flat[2 * dim + 1], after)
        x = cut(x, dim, start, None if is_number(fewer, 0) else minus(size(x, dim), fewer))
    return x


def _with_own_values(x: Var, dim: int, before: Any, after: Any, mode: str) -> Var:
    length = size(x, dim)
    last = minus(length, 1)
    places = positions(times(before, -1), plus(length, after))
    if mode == "reflect":
        places = minus(last, mb.abs(x=minus(last, mb.abs(x=places))))
    else:
        places = clamp(places, 0, last) if mode == "replicate" else remainder(places, length)
    return mb.gather(x=numeric(x), indices=places, axis=dim)


def pad(x: Var, pad: Sequence[Any], mode: str = "constant", value: float | None = None) -> Var:
    """torch lists the widths from the last axis back."""
    given = list(zip(pad[::2], pad[1::2], strict=True))[::-1]
    widths = [(0, 0)] * (x.rank - len(given)) + given
    if mode == "constant":
        return _with_constant(x, widths, value or 0.0)
    if mode != "circular" and len(given) <= 2 and all(isinstance(width, int) and width >= 0 for width in pad):
        return mb.pad(x=typed(x, "fp32"), pad=[width for pair in given for width in pair], mode=mode)
    for dim, (before, after) in enumerate(widths):
        if not (is_number(before, 0) and is_number(after, 0)):
            x = _with_own_values(x, dim, before, after, mode)
    return x


def normal(shape: Sequence[Any], mean: float = 0.0, std: float = 1.0) -> Var:
    return reshaped(mb.random_normal(shape=vector(shape or [1]), mean=float(mean), stddev=float(std)), shape)


def uniform(shape: Sequence[Any], low: float = 0.0, high: float = 1.0) -> Var:
    return reshaped(mb.random_uniform(shape=vector(shape or [1]), low=float(low), high=float(high)), shape)


_UNCHANGED = "alias clone contiguous detach lift_fresh_copy _to_copy"

CONVERTERS: Converters = {
    **dict.fromkeys(_UNCHANGED.split(), lambda x: x),
    **{one.__name__: one for one in (arange, cat, full, pad, permute, repeat, split_with_sizes, squeeze, unfold)},
    "_local_scalar_dense": lambda x: reshaped(x, ()),
    "constant_pad_nd": lambda x, widths, value=0.0: pad(x, widths, value=value),
    "copy": lambda x, src, non_blocking=False: broadcast(src, sizes(x)),
    "empty": lambda shape: full(shape, 0),
    "empty_permuted": lambda shape, physical_layout: full(shape, 0),
    "empty_strided": lambda shape, stride: full(shape, 0),
    "expand": lambda x, shape, implicit=False: broadcast(x, shape),
    "flip": lambda x, dims: mb.reverse(x=numeric(x), axes=[dim % x.rank for dim in dims]),
    "full_like": lambda x, fill_value: full(sizes(x), fill_value),
    "item": lambda x: reshaped(x, ()),
    "normal_functional": lambda x, mean=0.0, std=1.0: normal(sizes(x), mean, std),
    "rand": uniform,
    "rand_like": lambda x: uniform(sizes(x)),
    "randn": normal,
    "randn_like": lambda x: normal(sizes(x)),
    "scalar_tensor": lambda value: value,
    "slice": cut,
    "sym_numel": lambda x: product(sizes(x)),
    "sym_size": size,
    "uniform": lambda x, low=0.0, high=1.0: uniform(sizes(x), low, high),
    "unsqueeze": unsqueeze,
    "view": reshaped,
}
