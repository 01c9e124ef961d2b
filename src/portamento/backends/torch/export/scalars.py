"""Tensors of one number that follows from lengths and settings alone, as a codec's padding does.

To torch.export they are data, on which no shape or branch may depend. Here their values are worked out beside them.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch

_FINEST = 1024  # the largest denominator of a float that is taken for a ratio


@dataclass(frozen=True)
class Ratio:
    top: Any
    """An int, or torch's symbol for one."""
    bottom: int = 1


def _ratio(number: Any) -> Ratio | None:
    if isinstance(number, (int, torch.SymInt)):
        return Ratio(number if isinstance(number, torch.SymInt) else int(number))
    if isinstance(number, float) and abs(number) < 2**24 and Fraction(number).denominator <= _FINEST:
        return Ratio(*number.as_integer_ratio())
    return None


def _aligned(combine: Callable[[Any, Any], Any]) -> Callable[[Ratio, Ratio], Ratio]:
    return lambda a, b: Ratio(combine(a.top * b.bottom, b.top * a.bottom), a.bottom * b.bottom)


def _compared(compare: Callable[[Any, Any], Any]) -> Callable[[Ratio, Ratio], Any]:
    return lambda a, b: compare(a.top * b.bottom, b.top * a.bottom)


def _divided(a: Ratio, b: Ratio) -> Ratio | None:
    return Ratio(a.top * b.bottom, a.bottom * b.top) if isinstance(b.top, int) and b.top > 0 else None


def _floor(a: Ratio | None) -> Ratio | None:
    return a and Ratio(a.top // a.bottom)


def _ceiling(a: Ratio) -> Ratio:
    return Ratio((a.top + a.bottom - 1) // a.bottom)


def _truncated(a: Ratio | None) -> Ratio | None:
    if a is None or a.bottom == 1:
        return a
    return _floor(a) if a.top >= 0 else _ceiling(a)


def _clamped(a: Ratio, min: Ratio | None = None, max: Ratio | None = None) -> Ratio:
    a = a if min is None else _aligned(torch.sym_max)(a, min)
    return a if max is None else _aligned(torch.sym_min)(a, max)


_BINARY: dict[str, Callable[[Ratio, Ratio], Any]] = {
    "add": _aligned(operator.add),
    "sub": _aligned(operator.sub),
    "rsub": _aligned(lambda a, b: b - a),
    "mul": lambda a, b: Ratio(a.top * b.top, a.bottom * b.bottom),
    "div": _divided,
    "rdiv": lambda a, b: _divided(b, a),
    "floordiv": lambda a, b: _floor(_divided(a, b)),
    "floor_divide": lambda a, b: _floor(_divided(a, b)),
    "rfloordiv": lambda a, b: _floor(_divided(b, a)),
    "remainder": _aligned(operator.mod),
    "rmod": _aligned(lambda a, b: b % a),
    "maximum": _aligned(torch.sym_max),
    "minimum": _aligned(torch.sym_min),
    **{name: _compared(getattr(operator, name)) for name in ("lt", "le", "gt", "ge", "eq", "ne")},
}
_UNARY: dict[str, Callable[[Ratio], Any]] = {
    "floor": _floor,
    "ceil": _ceiling,
    "neg": lambda a: Ratio(-a.top, a.bottom),
}
_ROUNDINGS: dict[str, Callable[[Ratio | None], Ratio | None]] = {"floor": _floor, "trunc": _truncated}
_COPIES = {"tensor", "as_tensor", "scalar_tensor", "to", "long", "int", "float", "cpu", "clone", "detach", "squeeze"}
_TAKE_SIZES = {"pad", "view", "reshape", "expand", "repeat", "narrow", "unfold", "split", "arange"}
_TAKE_SIZES |= {"zeros", "ones", "empty", "new_zeros", "new_ones", "new_empty"}


def settings_in(module: torch.nn.Module) -> Iterator[tuple[torch.nn.Module, str, Ratio]]:
    """Buffers and attributes of one number, while they still have their values."""
    for layer in module.modules():
        for name, tensor in (*vars(layer).items(), *layer._buffers.items()):
            is_number = isinstance(tensor, torch.Tensor) and tensor.numel() == 1 and not tensor.is_meta
            if is_number and (value := _ratio(tensor.item())):
                yield layer, name, value


class KnownScalars:
    def __init__(self) -> None:
        # Each tensor is held, so that no other gets its id. Its version tells if it has been written to since.
        self._known: dict[int, tuple[torch.Tensor, int, Any]] = {}

    def learn(self, tensor: torch.Tensor, value: Any) -> None:
        self._known[id(tensor)] = (tensor, tensor._version, value)

    def _value(self, given: Any) -> Any:
        """A Ratio, a truth value, or None."""
        if id(given) not in self._known:
            return _ratio(given)
        tensor, version, value = self._known[id(given)]
        return value if tensor._version == version else None

    def truth(self, tensor: torch.Tensor) -> bool | None:
        value = self._value(tensor)
        if value is None:
            return None
        return bool(value.top != 0 if isinstance(value, Ratio) else value)

    def number(self, given: Any) -> Any:
        """A whole number in place of a tensor that is known to hold it, also inside lists and slices."""
        if type(given) in (list, tuple):
            return type(given)(map(self.number, given))
        if isinstance(given, slice):
            return slice(*self.number((given.start, given.stop, given.step)))
        if id(given) not in self._known or given.is_floating_point() or given.dtype == torch.bool:
            return given
        value = self._value(given)
        return value.top if isinstance(value, Ratio) else given

    def with_sizes(self, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        """A call's arguments, with numbers where it takes sizes."""
        if name in ("getitem", "setitem"):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(one, slice) for one in index):
                return args[0], tuple(self.number(one) if isinstance(one, slice) else one for one in index), *args[2:]
        if name in ("zeros", "ones", "empty", "arange"):
            return self.number(args)
        return (*args[:1], *self.number(args[1:])) if name in _TAKE_SIZES else args

    def follow(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> None:
        """Learn a call's result, if its arguments are known."""
        if args and isinstance(result, torch.Tensor) and isinstance(first := self._value(args[0]), Ratio):
            value = self._computed(name, first, args[1:], kwargs, result)
            if value is not None and all(isinstance(size, int) and size == 1 for size in result.shape):
                self.learn(result, value)

    def _computed(
        self, name: str, first: Ratio, rest: tuple[Any, ...], kwargs: Mapping[str, Any], result: torch.Tensor
    ) -> Any:
        if name in _COPIES:
            if result.dtype in (torch.int64, torch.int32):
                return _truncated(first)
            return first if result.dtype in (torch.float32, torch.float64) else None
        others = [self._value(one) for one in rest]
        if not all(isinstance(one, Ratio) for one in others):
            return None
        if name == "clamp":
            limits = {key: self._value(one) for key, one in kwargs.items()}
            known = all(isinstance(one, Ratio) for one in limits.values())
            return _clamped(first, *others, **limits) if known else None
        if name == "div" and others and kwargs.get("rounding_mode"):
            return _ROUNDINGS[kwargs["rounding_mode"]](_divided(first, others[0]))
        if kwargs:
            return None
        if name in _BINARY and len(others) == 1:
            return _BINARY[name](first, others[0])
        return _UNARY[name](first) if name in _UNARY and not others else None
