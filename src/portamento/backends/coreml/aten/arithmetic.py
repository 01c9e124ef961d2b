"""Functions of one value at a time, on tensors and on lengths. The caller casts each result to torch's type."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var

from portamento.backends.coreml.aten.values import (
    Converters,
    binary,
    common_type,
    divided,
    is_number,
    minus,
    numeric,
    plus,
    times,
    type_of,
    typed,
    where,
)


def _of_floats(kind: str, **settings: Any) -> Callable[[Any], Var]:
    return lambda x: getattr(mb, kind)(x=typed(x, "fp32"), **settings)


def _rounding(kind: str) -> Callable[[Var], Var]:
    return lambda x: getattr(mb, kind)(x=x) if type_of(x) == "fp32" else x


def _logical(kind: str) -> Callable[..., Var]:
    return lambda x, y: getattr(mb, f"logical_{kind}")(x=typed(x, "bool"), y=typed(y, "bool"))


def _bitwise(logical: Callable[..., Var]) -> Callable[..., Var]:
    def convert(*operands: Any) -> Var:
        if any(type_of(operand) != "bool" for operand in operands):
            raise NotImplementedError("Core ML has no operators on the bits of integers")
        return logical(*operands)

    return convert


def _scaled(y: Any, alpha: Any) -> Any:
    return y if is_number(alpha, 1) else times(y, alpha)


log = _of_floats("log", epsilon=0.0)
exp = _of_floats("exp")
_floor = _rounding("floor")


def logical_not(x: Var) -> Var:
    return mb.logical_not(x=typed(x, "bool"))


def trunc(x: Var) -> Var:
    return times(mb.sign(x=x), mb.floor(x=mb.abs(x=x))) if type_of(x) == "fp32" else x


def div(x: Any, y: Any, rounding_mode: str | None = None) -> Var:
    if rounding_mode == "floor":
        return binary("floor_div", x, y)
    if rounding_mode is None:
        return divided(x, y)
    if common_type(x, y) == "fp32":
        return trunc(divided(x, y))
    x, y = numeric(x), numeric(y)
    return times(times(mb.sign(x=x), mb.sign(x=y)), binary("floor_div", mb.abs(x=x), mb.abs(x=y)))


def remainder(x: Any, y: Any, rounding_mode: str = "floor") -> Var:
    """MIL doesn't say which sign its own `mod` has."""
    return minus(x, times(div(x, y, rounding_mode), y))


def power(x: Any, exponent: Any) -> Var:
    if is_number(exponent, 2):
        return times(x, x)
    return mb.sqrt(x=typed(x, "fp32")) if is_number(exponent, 0.5) else binary("pow", x, exponent)


def log1p(x: Var) -> Var:
    """What the sum rounds away is given back, or a quiet signal would lose its digits."""
    total = plus(x, 1.0)
    kept = minus(total, 1.0)
    vanished = binary("equal", kept, 0.0)
    return where(vanished, x, times(log(total), divided(x, where(vanished, 1.0, kept))))


def atan2(y: Var, x: Var) -> Var:
    at_origin = mb.logical_and(x=binary("equal", x, 0.0), y=binary("equal", y, 0.0))
    angle = mb.atan(x=divided(y, where(at_origin, 1.0, x)))
    turn = where(binary("less", y, 0.0), -math.pi, math.pi)
    return where(binary("less", x, 0.0), plus(angle, turn), angle)


def clamp(x: Var, min: Any = None, max: Any = None) -> Var:
    x = x if min is None else binary("maximum", x, min)
    return x if max is None else binary("minimum", x, max)


def elu(x: Var, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Var:
    result = mb.elu(x=_scaled(x, input_scale), alpha=float(alpha))
    if input_scale != 1:
        result = where(binary("greater", x, 0.0), x, result)
    return _scaled(result, scale)


def softplus(x: Var, beta: float = 1.0, threshold: float = 20.0) -> Var:
    steep = _scaled(x, beta)
    result = _scaled(mb.softplus(x=steep), 1 / beta)
    # From 17 on, the two sides are the same in float32.
    return result if threshold >= 17 else where(binary("greater", steep, threshold), x, result)


def gelu(x: Var, approximate: str = "none") -> Var:
    return mb.gelu(x=x, mode={"none": "EXACT", "tanh": "TANH_APPROXIMATION"}[approximate])


def _round(x: Var, decimals: int = 0) -> Var:
    return divided(mb.round(x=times(x, 10.0**decimals)), 10.0**decimals) if decimals else _rounding("round")(x)


_SAME_NAME = "acos asin atan atanh cos cosh erf exp exp2 sigmoid silu sin sinh sqrt tan tanh"
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater"}
_BINARY = _COMPARISONS | {"ge": "greater_equal", "maximum": "maximum", "minimum": "minimum", "mul": "mul"}
_OF_LENGTHS = {"sym_max": "maximum", "sym_min": "minimum", "floordiv": "floor_div"}

CONVERTERS: Converters = {
    **{name: _of_floats(name) for name in _SAME_NAME.split()},
    **{name: partial(binary, kind) for name, kind in (_BINARY | _OF_LENGTHS).items()},
    **{f"logical_{kind}": _logical(kind) for kind in ("and", "or", "xor")},
    **{f"bitwise_{kind}": _bitwise(_logical(kind)) for kind in ("and", "or", "xor")},
    **{one.__name__: one for one in (atan2, clamp, div, elu, gelu, log1p, logical_not, remainder, softplus, trunc)},
    "abs": lambda x: mb.abs(x=numeric(x)),
    "add": lambda x, y, alpha=1: plus(x, _scaled(y, alpha)),
    "and_": _logical("and"),
    "bitwise_not": _bitwise(logical_not),
    "ceil": _rounding("ceil"),
    "expm1": lambda x: times(mb.tanh(x=times(x, 0.5)), plus(exp(x), 1.0)),
    "floor": _floor,
    "fmod": partial(remainder, rounding_mode="trunc"),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: clamp(x, min_val, max_val),
    "isinf": lambda x: binary("equal", mb.abs(x=numeric(x)), math.inf),
    "isnan": lambda x: binary("not_equal", x, x),
    "leaky_relu": lambda x, negative_slope=0.01: mb.leaky_relu(x=x, alpha=float(negative_slope)),
    "log": log,
    "log10": lambda x: divided(log(x), math.log(10)),
    "log2": lambda x: divided(log(x), math.log(2)),
    "mod": remainder,
    "neg": lambda x: times(x, -1),
    "or_": _logical("or"),
    "pow": power,
    "reciprocal": lambda x: divided(1.0, x),
    "relu": lambda x: mb.relu(x=x) if type_of(x) == "fp32" else clamp(x, 0),
    "round": _round,
    "rsqrt": _of_floats("rsqrt", epsilon=0.0),
    "sign": lambda x: mb.sign(x=numeric(x)),
    "sub": lambda x, y, alpha=1: minus(x, _scaled(y, alpha)),
    "sym_float": lambda x: x,
    "sym_int": lambda x: x,
    "sym_ite": where,
    "sym_not": logical_not,
    "sym_sum": lambda terms: reduce(plus, terms),
    "truediv": divided,
    "where": where,
}
