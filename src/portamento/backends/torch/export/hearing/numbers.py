"""Lengths that are ordinary ints and floats to a model, and that say what its code asks of them."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from portamento.backends.paths import Kind

Ear = Callable[[Kind, object, float, float | None], Any]
"""Takes a reading's kind, outcome and value, and a division's divisor. Gives the outcome that the code is told."""

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift")
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


class SymbolicLength:
    formula: int
    """A hash of how it was worked out from the sizes of tensors."""
    ear: Ear


class _Whole(SymbolicLength, int):
    pass


class _Real(SymbolicLength, float):
    pass


def length(value: float, formula: object, ear: Ear) -> Any:
    number = _Whole(value) if isinstance(value, int) else _Real(value)
    number.formula = hash(formula)
    number.ear = ear
    return number


def plain(value: Any) -> Any:
    if isinstance(value, _Whole):
        return int.__int__(value)
    return float.__float__(value) if isinstance(value, _Real) else value


def _number(value: Any) -> Any:
    """None for what has its own arithmetic, such as a tensor."""
    if isinstance(value, (np.integer, np.floating)):
        return value.item()
    return plain(value) if isinstance(value, (int, float)) else None


def _arithmetic(name: str, reflected: bool) -> Callable[..., Any]:
    def method(self: SymbolicLength, other: Any) -> Any:
        if _number(other) is None:
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        left, right = map(_number, operands)
        result = getattr(operator, name)(left, right)
        if name in ("floordiv", "mod", "rshift"):
            self.ear("division", None, left, 1 << right if name == "rshift" else right)
        formula = (name, *(one.formula if isinstance(one, SymbolicLength) else one for one in operands))
        return length(result, formula, self.ear)

    return method


def _comparison(name: str) -> Callable[..., Any]:
    def method(self: SymbolicLength, other: Any) -> Any:
        if _number(other) is None:
            return NotImplemented
        outcome = getattr(operator, name)(plain(self), _number(other))
        return self.ear("comparison", outcome, plain(self) - _number(other), None)

    return method


def _unary(function: Callable[..., Any], rounds: bool) -> Callable[..., Any]:
    def method(self: SymbolicLength, *digits: int) -> Any:
        if rounds and isinstance(self, float):
            self.ear("division", None, plain(self), 1)
        return length(function(plain(self), *digits), (function.__name__, self.formula), self.ear)

    return method


def _conversion(function: Callable[[Any], Any]) -> Callable[..., Any]:
    def method(self: SymbolicLength) -> Any:
        outcome = function(plain(self))
        return self.ear("comparison" if function is bool else "number", outcome, plain(self), None)

    return method


def _methods() -> dict[str, Callable[..., Any]]:
    methods = {name: _arithmetic(name, reflected=False) for name in _ARITHMETIC}
    methods |= {f"r{name}": _arithmetic(name, reflected=True) for name in _ARITHMETIC}
    methods |= {name: _comparison(name) for name in _COMPARISONS}
    methods |= {one.__name__: _unary(one, rounds=True) for one in (math.ceil, math.floor, math.trunc, round)}
    methods |= {one.__name__: _unary(one, rounds=False) for one in (operator.neg, operator.abs)}
    methods |= {one.__name__: _conversion(one) for one in (bool, int, float, hash)}
    return methods | {"divmod": lambda self, other: (self // other, self % other)}


for _name, _method in _methods().items():
    setattr(SymbolicLength, f"__{_name}__", _method)
