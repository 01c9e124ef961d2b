"""Tensors of more than five axes, which Core ML doesn't have. Each operator merges the axes that it leaves alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var

from portamento.backends.coreml.aten import indexing, moving
from portamento.backends.coreml.aten.values import (
    Converters,
    binary,
    broadcast,
    is_number,
    numeric,
    product,
    reshaped,
    size,
    sizes,
)

MOST_AXES = 5


@dataclass(frozen=True)
class Wide:
    values: Var
    """In the tensor's order, and in any shape."""
    lengths: Sequence[Any]

    def around(self, dim: int) -> Var:
        """(all before, that axis, all after)."""
        return reshaped(self.values, [product(self.lengths[:dim]), self.lengths[dim], product(self.lengths[dim + 1 :])])


def widened(value: Any) -> Any:
    return Wide(value, sizes(value)) if isinstance(value, Var) else value


def settled(x: Wide, shape: Sequence[Any]) -> Wide | Var:
    """`shape` is torch's, which knows more lengths to be fixed. With few enough axes, it is a variable again."""
    lengths = [known if isinstance(known, int) else length for known, length in zip(shape, x.lengths, strict=True)]
    return Wide(x.values, lengths) if len(lengths) > MOST_AXES else reshaped(x.values, lengths)


def _view(x: Wide, shape: Sequence[Any]) -> Wide:
    if not any(is_number(length, -1) for length in shape):
        return Wide(x.values, shape)
    given = product([length for length in shape if not is_number(length, -1)])
    rest = binary("floor_div", product(x.lengths), given)
    return Wide(x.values, [rest if is_number(length, -1) else length for length in shape])


def _unsqueeze(x: Wide, dim: int) -> Wide:
    dim %= len(x.lengths) + 1
    return Wide(x.values, [*x.lengths[:dim], 1, *x.lengths[dim:]])


def _squeeze(x: Wide, dims: Sequence[int]) -> Wide:
    named = {dim % len(x.lengths) for dim in dims}
    return Wide(x.values, [one for dim, one in enumerate(x.lengths) if dim not in named or not is_number(one, 1)])


def _permute(x: Wide, dims: Sequence[int]) -> Wide:
    """Each axis in turn is brought forward to its place."""
    wanted = [dim % len(dims) for dim in dims]
    order = [dim for dim, length in enumerate(x.lengths) if not is_number(length, 1)]
    values = x.values
    for place, dim in enumerate([dim for dim in wanted if dim in order]):
        if (now := order.index(dim)) != place:
            groups = (order[:place], order[place:now], [dim], order[now + 1 :])
            merged = reshaped(values, [product([x.lengths[one] for one in group]) for group in groups])
            values = mb.transpose(x=merged, perm=[0, 2, 1, 3])
            order.insert(place, order.pop(now))
    return Wide(values, [x.lengths[dim] for dim in wanted])


def _along(convert: Callable[..., Var], x: Wide, dim: int = 0, *settings: Any) -> Wide:
    """`convert` may change the axis's length, drop it, or make two of it."""
    dim %= len(x.lengths)
    result = convert(x.around(dim), 1, *settings)
    own = [size(result, axis) for axis in range(1, result.rank - 1)]
    return Wide(result, [*x.lengths[:dim], *own, *x.lengths[dim + 1 :]])


def _unfold(x: Wide, dim: int, length: int, step: int) -> Wide:
    rank = len(x.lengths)
    dim %= rank
    windows = _along(
        lambda merged, axis: mb.sliding_windows(x=numeric(merged), axis=axis, size=length, stride=step), x, dim
    )
    return _permute(windows, [*range(dim + 1), *range(dim + 2, rank + 1), dim + 1])


def _expand(x: Wide, shape: Sequence[Any], implicit: bool = False) -> Wide:
    x = Wide(x.values, [*[1] * (len(shape) - len(x.lengths)), *x.lengths])
    for dim, length in enumerate(shape):
        if is_number(x.lengths[dim], 1) and not (is_number(length, 1) or is_number(length, -1)):
            x = _along(lambda merged, _, count: broadcast(merged, [-1, count, -1]), x, dim, length)
    return x


CONVERTERS: Converters = {
    **dict.fromkeys(("alias", "clone"), lambda x: x),
    "expand": _expand,
    "permute": _permute,
    "select": partial(_along, indexing.select),
    "slice": partial(_along, moving.cut),
    "squeeze": _squeeze,
    "unfold": _unfold,
    "unsqueeze": _unsqueeze,
    "view": _view,
}
