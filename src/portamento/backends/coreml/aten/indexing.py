"""Operators that read or write at given places."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var

from portamento.backends.coreml.aten.moving import cut, permute, squeeze, unsqueeze
from portamento.backends.coreml.aten.values import (
    Converters,
    binary,
    broadcast,
    common_type,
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
    where,
)


def _from_start(index: Any, length: Any) -> Any:
    """Core ML takes no negative index."""
    if not isinstance(index, Var):
        return plus(index, length) if index < 0 else index
    return where(binary("less", index, 0), plus(index, length), index)


def take(x: Var, dim: int, index: Any) -> Var:
    return mb.gather(x=numeric(x), indices=typed(index, "int32"), axis=dim % x.rank)


def select(x: Var, dim: int, index: Any) -> Var:
    if isinstance(index, Var):
        return take(x, dim, _from_start(index, size(x, dim)))
    here = [axis == dim % x.rank for axis in range(x.rank)]
    whole = [not one for one in here]
    begin = [index * one for one in here]
    return mb.slice_by_index(
        x=x, begin=begin, end=[0] * x.rank, begin_mask=whole, end_mask=[True] * x.rank, squeeze_mask=here
    )


def nonzero(x: Var) -> Var:
    return mb.non_zero(x=numeric(x))


def _without_masks(indices: Sequence[Var | None]) -> list[Var | None]:
    plain: list[Var | None] = []
    for one in indices:
        if one is not None and type_of(one) == "bool":
            places = nonzero(one)
            plain += [select(places, 1, column) for column in range(one.rank)]
        else:
            plain.append(one)
    return plain


def index(x: Var, indices: Sequence[Var | None]) -> Var:
    """The indexed axes are merged into one, and so are their indices."""
    given = {dim: one for dim, one in enumerate(_without_masks(indices)) if one is not None}
    dims, lengths = list(given), sizes(x)
    flat = _from_start(given[dims[0]], lengths[dims[0]])
    if len(dims) == 1:
        return take(x, dims[0], flat)
    for dim in dims[1:]:
        flat = plus(times(flat, lengths[dim]), _from_start(given[dim], lengths[dim]))
    others = [dim for dim in range(x.rank) if dim not in given]
    place = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0  # as in NumPy: axes that lie apart go first
    before, after = others[:place], others[place:]
    merged = product([lengths[dim] for dim in dims])
    shape = [*(lengths[dim] for dim in before), merged, *(lengths[dim] for dim in after)]
    return take(reshaped(permute(x, before + dims + after), shape), place, flat)


def diagonal(x: Var, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Var:
    rows, columns = max(-offset, 0), max(offset, 0)
    steps = positions(0, binary("minimum", plus(size(x, dim1), -rows), plus(size(x, dim2), -columns)))
    others = [dim for dim in range(x.rank) if dim not in (dim1 % x.rank, dim2 % x.rank)]
    return index(permute(x, [*others, dim1, dim2]), [*[None] * len(others), plus(steps, rows), plus(steps, columns)])


def _written(kind: str, x: Var, dim: int, places: Var, values: Any, mode: str = "update") -> Var:
    dtype = common_type(x)
    return getattr(mb, kind)(
        data=typed(x, dtype), indices=places, updates=typed(values, dtype), axis=dim % x.rank, mode=mode
    )


def index_put(x: Var, indices: Sequence[Var | None], values: Var, accumulate: bool = False) -> Var:
    mask, *others = indices
    is_one_value = all(length == 1 for length in values.shape)
    if mask is not None and type_of(mask) == "bool" and is_one_value and not others and not accumulate:
        while mask.rank < x.rank:
            mask = unsqueeze(mask, -1)
        return where(mask, squeeze(values), x)
    lengths = sizes(x)
    places = index(reshaped(positions(0, product(lengths)), lengths), indices)
    x, places, values = (reshaped(one, [-1]) for one in (x, places, broadcast(values, sizes(places))))
    return reshaped(_written("scatter", x, 0, places, values, "add" if accumulate else "update"), lengths)


def slice_scatter(x: Var, src: Var, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Var:
    every = positions(0, size(x, dim))
    places = cut(every, 0, start, end, step)
    if 0 in places.shape:
        return x
    return src if places is every else _written("scatter", x, dim, places, src)


def select_scatter(x: Var, src: Var, dim: int, index: Any) -> Var:
    place = typed(_from_start(index, size(x, dim)), "int32")
    return _written("scatter", x, dim, unsqueeze(place, 0), unsqueeze(src, dim))


def _no_longer_than(x: Var, like: Var, but: int | None = None) -> Var:
    for dim in range(x.rank):
        if dim != but and x.shape[dim] != like.shape[dim]:
            x = cut(x, dim, 0, size(like, dim))
    return x


def gather(x: Var, dim: int, index: Var, sparse_grad: bool = False) -> Var:
    axis = dim % x.rank
    return mb.gather_along_axis(x=_no_longer_than(numeric(x), index, axis), indices=index, axis=axis)


def scatter(x: Var, dim: int, index: Var, src: Any, reduce: str = "update") -> Var:
    is_tensor = isinstance(src, Var) and src.rank
    values = _no_longer_than(src, index) if is_tensor else broadcast(numeric(src), sizes(index))
    return _written("scatter_along_axis", x, dim, index, values, reduce.replace("multiply", "mul"))


def repeat_interleave(repeats: Var, output_size: Any = None) -> Var:
    """The index of each value's source: how many sources have ended before it."""
    ends = mb.cumsum(x=repeats, axis=0)
    places = unsqueeze(positions(0, select(ends, 0, -1)), 1)
    return mb.reduce_sum(x=numeric(binary("greater_equal", places, ends)), axes=[1])


CONVERTERS: Converters = {
    **{
        one.__name__: one
        for one in (
            gather,
            index,
            index_put,
            nonzero,
            repeat_interleave,
            scatter,
            select,
            select_scatter,
            slice_scatter,
        )
    },
    "diagonal": diagonal,
    "embedding": lambda weight, indices, *_for_training: take(weight, 0, indices),
    "index_select": lambda x, dim, index: take(x, dim, index if index.rank else unsqueeze(index, 0)),
    "scatter_add": partial(scatter, reduce="add"),
}
