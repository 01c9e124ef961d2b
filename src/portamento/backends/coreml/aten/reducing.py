"""Sums, extremes, norms and orders."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var

from portamento.backends.coreml.aten.arithmetic import power
from portamento.backends.coreml.aten.moving import unsqueeze
from portamento.backends.coreml.aten.values import (
    Converters,
    binary,
    divided,
    minus,
    numeric,
    product,
    reshaped,
    size,
    times,
    typed,
)

Dims = int | Sequence[int] | None


def _axes(x: Var, dim: Dims) -> list[int]:
    named = [dim] if isinstance(dim, int) else dim or range(x.rank)
    return [axis % x.rank for axis in named]


def reduced(kind: str, x: Var, dim: Dims = None, keepdim: bool = False) -> Var:
    if not x.rank:
        return x
    return getattr(mb, f"reduce_{kind}")(x=numeric(x), axes=_axes(x, dim), keep_dims=keepdim)


def _place_of(kind: str, x: Var, dim: int | None = None, keepdim: bool = False) -> Var:
    if dim is None:
        return reshaped(_place_of(kind, reshaped(x, [-1]), 0), [1] * x.rank if keepdim else [])
    return getattr(mb, f"reduce_arg{kind}")(x=numeric(x), axis=dim, keep_dims=keepdim)


def _extreme(kind: str) -> Callable[..., Any]:
    def convert(x: Var, dim: int | None = None, keepdim: bool = False) -> Any:
        values = reduced(kind, x, dim, keepdim)
        return values if dim is None else [values, _place_of(kind, x, dim, keepdim)]

    return convert


def var(x: Var, dim: Dims = None, correction: float | None = None, keepdim: bool = False) -> Var:
    centred = minus(x, reduced("mean", x, dim, True))
    spread = reduced("mean", times(centred, centred), dim, keepdim)
    if correction == 0:
        return spread
    count = product([size(x, axis) for axis in _axes(x, dim)])
    return times(spread, divided(count, minus(count, 1 if correction is None else correction)))


def linalg_vector_norm(x: Var, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Var:
    if ord == 2:
        return reduced("l2_norm", x, dim, keepdim)
    if ord == 0:
        return reduced("sum", binary("not_equal", x, 0), dim, keepdim)
    if math.isinf(ord):
        return reduced("max" if ord > 0 else "min", mb.abs(x=x), dim, keepdim)
    return power(reduced("sum", power(mb.abs(x=x), ord), dim, keepdim), 1 / ord)


def cdist(x1: Var, x2: Var, p: float = 2, compute_mode: int | None = None) -> Var:
    return linalg_vector_norm(minus(unsqueeze(x1, -2), unsqueeze(x2, -3)), p, -1)


def log_softmax(x: Var, dim: int, half_to_float: bool = False) -> Var:
    shifted = minus(x, reduced("max", x, dim, True))
    return minus(shifted, reduced("log_sum_exp", shifted, dim, True))


def topk(x: Var, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    return mb.topk(x=numeric(x), k=k, axis=dim, ascending=not largest)


def sort(x: Var, dim: int = -1, descending: bool = False, stable: bool | None = None) -> list[Var]:
    order = mb.argsort(x=numeric(x), axis=dim, ascending=not descending)
    return [mb.gather_along_axis(x=numeric(x), indices=order, axis=dim), order]


CONVERTERS: Converters = {
    **{kind: partial(reduced, kind) for kind in ("prod", "sum")},
    **{kind: _extreme(kind) for kind in ("max", "min")},
    **{f"a{kind}": partial(reduced, kind) for kind in ("max", "min")},
    **{f"arg{kind}": partial(_place_of, kind) for kind in ("max", "min")},
    **{one.__name__: one for one in (linalg_vector_norm, sort, topk, var)},
    "_cdist_forward": cdist,
    "_log_softmax": log_softmax,
    "_softmax": lambda x, dim, half_to_float=False: mb.softmax(x=x, axis=dim),
    "any": lambda x, dim=None, keepdim=False: reduced("max", typed(x, "bool"), dim, keepdim),
    "cumsum": lambda x, dim: mb.cumsum(x=numeric(x), axis=dim),
    "mean": lambda x, dim=None, keepdim=False: reduced("mean", typed(x, "fp32"), dim, keepdim),
    "var_mean": lambda x, dim=None, correction=None, keepdim=False: [
        var(x, dim, correction, keepdim),
        reduced("mean", x, dim, keepdim),
    ],
}
