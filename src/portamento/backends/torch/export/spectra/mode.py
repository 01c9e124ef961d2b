"""Catch each call that a model makes on complex values, and make it on their parts."""

from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from portamento.backends.torch.export.spectra.constants import constant, untraced
from portamento.backends.torch.export.spectra.pairs import ComplexPair
from portamento.backends.torch.export.spectra.rules import ALWAYS, ON_COMPLEX

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "matmul", "pow")


class ComplexStandIn(torch.Tensor):
    """What the model holds in place of a complex tensor. It is a tensor to `isinstance`, and has no values itself."""

    pair: ComplexPair

    @staticmethod
    def __new__(cls: Any, pair: ComplexPair) -> "ComplexStandIn":
        stand_in = torch.Tensor._make_wrapper_subclass(cls, (0,), dtype=torch.complex64)
        stand_in.pair = pair
        return stand_in

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("real", "imag"):  # torch tells no mode of these assignments
            getattr(self.pair, name)[...] = value
        else:
            super().__setattr__(name, value)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(f"{function} is given a complex tensor by compiled code, which can't be rewritten")


class RealOperators(TorchFunctionMode):
    """Within it, complex values are computed as pairs of real tensors. `torch.view_as_real` gives a true tensor.

    A call with no rule is made on a true complex tensor, so that it is the converter that takes or refuses it.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the body of a `torch.cond` or a scan
            return function(*args, **kwargs)
        name = _name(function)
        if name not in ALWAYS and not any(map(_is_complex, tree_leaves((args, kwargs)))):
            return function(*args, **kwargs)
        if name in ("tensor", "as_tensor") and not any(map(torch.is_tensor, tree_leaves((args, kwargs)))):
            return _wrap(_constant_pair(lambda: function(*args, **kwargs)))
        args, kwargs = tree_map(_unwrap, (args, kwargs))
        result = NotImplemented if kwargs.get("out") is not None else _by_rule(name, function, args, kwargs)
        if result is NotImplemented:
            result = _natively(name, function, args, kwargs)
        return result if isinstance(result, torch.Size) else tree_map(_wrap, result)


def _name(function: Any) -> str:
    name = getattr(function, "__name__", "")
    if name == "__get__":
        return function.__self__.__name__
    if not name.startswith("__"):
        return name
    name = name.strip("_")
    return f"{name[1:]}_" if name[0] == "i" and name[1:] in _OPERATORS else name


def _by_rule(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    if name.startswith("r") and name[1:] in _OPERATORS:
        name = name[1:]
        function = torch.matmul if name == "matmul" else function
        args = (args[1], args[0])
    if name.endswith("_") and name[:-1] in ON_COMPLEX and isinstance(args[0], ComplexPair):
        return _in_place(name[:-1], args, kwargs)
    rule = ALWAYS.get(name) or ON_COMPLEX.get(name)
    return rule(function, *args, **kwargs) if rule else NotImplemented


def _in_place(name: str, args: Any, kwargs: Any) -> Any:
    target = args[0]
    if name in ("squeeze", "unsqueeze", "transpose", "t", "detach"):
        return target.map(lambda part: getattr(part, f"{name}_")(*args[1:], **kwargs))
    result = ON_COMPLEX[name](getattr(torch.Tensor, name, None), *args, **kwargs)
    if result is NotImplemented:
        return result
    return _overwrite(target, result)


def _overwrite(target: ComplexPair, values: ComplexPair) -> ComplexPair:
    target.real.copy_(values.real)
    target.imag.copy_(values.imag)
    return target


def _natively(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    whole_args, whole_kwargs = tree_map(_join, (args, kwargs))
    result = tree_map(_split, function(*whole_args, **whole_kwargs))
    changed = args[0] if name.endswith("_") else kwargs.get("out")
    return _overwrite(changed, result) if isinstance(changed, ComplexPair) else result


def _is_complex(value: Any) -> bool:
    if isinstance(value, (ComplexStandIn, complex)):
        return True
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    return isinstance(dtype, torch.dtype) and dtype.is_complex


def _constant_pair(compute: Callable[[], torch.Tensor]) -> ComplexPair:
    values = untraced(compute)
    return ComplexPair(values.real, values.imag).map(constant)


def _unwrap(value: Any) -> Any:
    """A true complex tensor is a constant: the graph's inputs are real, and all that is made of them is a stand-in."""
    if isinstance(value, ComplexStandIn):
        return value.pair
    if isinstance(value, complex):
        return ComplexPair(value.real, value.imag)
    if not (torch.is_tensor(value) and value.is_complex()):
        return value
    return _split(value) if is_fake(value) else _constant_pair(lambda: value)


def _wrap(value: Any) -> Any:
    return ComplexStandIn(value) if isinstance(value, ComplexPair) else value


def _split(value: Any) -> Any:
    if not (torch.is_tensor(value) and value.is_complex()):
        return value
    parts = torch.view_as_real(value.resolve_conj())
    return ComplexPair(parts[..., 0], parts[..., 1])


def _join(value: Any) -> Any:
    if not isinstance(value, ComplexPair):
        return value
    if not torch.is_tensor(value.real):
        return complex(value.real, value.imag)
    return torch.view_as_complex(torch.stack([value.real, value.imag], dim=-1))
