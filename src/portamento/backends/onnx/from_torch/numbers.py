"""Python's arithmetic on lengths, for the torch.export route.

onnxscript rounds `//` towards zero, and computes floats in float32, where int(90 * 0.7) is 63 and not 62.
Either is wrong at a few lengths only, which a verifier may never try.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import onnx_ir as ir
import torch
from onnxscript import opset18 as op

_EXACT = "portamento.exact"  # in a float32 value's `meta`: the float64 that it was rounded from


def _is_float(number: Any) -> bool:
    return number.dtype == ir.DataType.FLOAT if isinstance(number, ir.Value) else isinstance(number, float)


def _exact(number: Any) -> Any:
    if not isinstance(number, ir.Value):
        return op.Constant(value=ir.tensor(float(number), dtype=ir.DataType.DOUBLE))
    return number.meta[_EXACT] if _EXACT in number.meta else op.Cast(number, to=ir.DataType.DOUBLE)


def _rounded(exact: Any) -> Any:
    """The exporter takes each Python float for a float32."""
    value = op.Cast(exact, to=ir.DataType.FLOAT)
    value.meta[_EXACT] = exact
    return value


def _binary(name: str, always_float: bool = False) -> Callable[..., Any]:
    def translate(a: Any, b: Any) -> Any:
        if always_float or _is_float(a) or _is_float(b):
            return _rounded(getattr(op, name)(_exact(a), _exact(b)))
        return getattr(op, name)(a, b)

    return translate


def _whole(exact: Any) -> Any:
    return op.Cast(exact, to=ir.DataType.INT64)


def _floor(number: Any) -> Any:
    exact = _exact(number)
    return op.Sub(_whole(exact), _whole(op.Less(exact, _exact(_whole(exact)))))


def _ceiling(number: Any) -> Any:
    exact = _exact(number)
    return op.Add(_whole(exact), _whole(op.Greater(exact, _exact(_whole(exact)))))


def _floor_divide(a: Any, b: Any) -> Any:
    if _is_float(a) or _is_float(b):
        return _rounded(_exact(_floor(_rounded(op.Div(_exact(a), _exact(b))))))
    return op.Div(op.Sub(a, op.Mod(a, b)), b)


def _truncate(number: Any) -> Any:
    return _whole(_exact(number))


def _round(number: Any, digits: Any = None) -> Any:
    if digits is not None:
        raise NotImplementedError("a length is rounded to decimal places")
    return _whole(op.Round(_exact(number)))


def _float(number: Any) -> Any:
    return _rounded(_exact(number))


def _root(number: Any) -> Any:
    return _rounded(op.Sqrt(_exact(number)))


NUMBERS: dict[Any, Callable[..., Any]] = {
    operator.add: _binary("Add"),
    operator.sub: _binary("Sub"),
    operator.mul: _binary("Mul"),
    operator.pow: _binary("Pow"),
    operator.truediv: _binary("Div", always_float=True),
    operator.floordiv: _floor_divide,
    torch.sym_max: _binary("Max"),
    torch.sym_min: _binary("Min"),
    torch.sym_float: _float,
    torch._sym_sqrt: _root,
    math.floor: _floor,
    math.ceil: _ceiling,
    math.trunc: _truncate,
    round: _round,
}
