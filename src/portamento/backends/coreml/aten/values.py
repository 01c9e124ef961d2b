"""Types, lengths and broadcasting. A length is an int, or a variable if it depends on the input."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var, types
from coremltools.converters.mil.mil.types.symbolic import is_symbolic

Converters = dict[str, Callable[..., Any]]
"""By the name of the operator, whichever overload it is."""

INT32 = np.iinfo(np.int32)
_NUMPY = {"fp32": np.float32, "int32": np.int32, "bool": np.bool_}


def type_of(value: Any) -> str:
    """The one of MIL's `fp32`, `int32` and `bool` that holds a variable, a tensor, a number or a torch dtype."""
    if isinstance(value, Var):
        return str(types.builtin_to_string(value.dtype))
    dtype = value.dtype if isinstance(value, torch.Tensor) else value
    if dtype is torch.bool or isinstance(value, (bool, torch.SymBool)):
        return "bool"
    if isinstance(value, complex) or getattr(dtype, "is_complex", False):
        raise NotImplementedError("Core ML has no complex numbers")
    if isinstance(value, (float, torch.SymFloat)) or getattr(dtype, "is_floating_point", False):
        return "fp32"
    return "int32"


def array(values: Any, dtype: str) -> Any:
    """An integer beyond 32 bits is a bound or a marker, and becomes the largest that there is."""
    if dtype == "int32":
        values = np.clip(np.asarray(values, np.float64), INT32.min, INT32.max)
    return np.asarray(values, _NUMPY[dtype])[()]


def typed(value: Any, dtype: str) -> Var:
    if not isinstance(value, Var):
        return mb.const(val=array(value, dtype))
    return value if type_of(value) == dtype else mb.cast(x=value, dtype=dtype)


def common_type(*values: Any) -> str:
    """That in which they are computed with. MIL has no arithmetic on bool."""
    return "fp32" if "fp32" in map(type_of, values) else "int32"


def numeric(x: Any) -> Var:
    return typed(x, common_type(x))


def binary(kind: str, x: Any, y: Any) -> Var:
    dtype = common_type(x, y)
    return getattr(mb, kind)(x=typed(x, dtype), y=typed(y, dtype))


def plus(x: Any, y: Any) -> Any:
    return binary("add", x, y) if isinstance(x, Var) or isinstance(y, Var) else x + y


def minus(x: Any, y: Any) -> Any:
    return binary("sub", x, y) if isinstance(x, Var) or isinstance(y, Var) else x - y


def times(x: Any, y: Any) -> Any:
    return binary("mul", x, y) if isinstance(x, Var) or isinstance(y, Var) else x * y


def divided(x: Any, y: Any) -> Var:
    return mb.real_div(x=typed(x, "fp32"), y=typed(y, "fp32"))


def where(condition: Any, a: Any, b: Any) -> Var:
    dtype = common_type(a, b)
    condition, a, b = typed(condition, "bool"), typed(a, dtype), typed(b, dtype)
    spanned = {-at for one in (a, b) for at, length in enumerate(one.shape[::-1], 1) if length != 1}
    longer = any(length != 1 and -at not in spanned for at, length in enumerate(condition.shape[::-1], 1))
    if longer or condition.rank > max(a.rank, b.rank):  # MIL takes the result's shape from the two values alone
        a = plus(a, times(typed(condition, dtype), 0))
    return mb.select(cond=condition, a=a, b=b)


def is_number(value: Any, number: float) -> bool:
    return not isinstance(value, Var) and value == number


def is_constant(*values: Var | None) -> bool:
    return all(value is None or value.val is not None for value in values)


def size(x: Var, dim: int) -> Any:
    if not is_symbolic(x.shape[dim]):
        return int(x.shape[dim])
    return mb.gather(x=mb.shape(x=x), indices=dim % x.rank)


def sizes(x: Var) -> list[Any]:
    return [size(x, dim) for dim in range(x.rank)]


def product(lengths: Sequence[Any]) -> Any:
    total = 1
    for length in lengths:
        total = length if is_number(total, 1) else times(total, length)
    return total


def vector(lengths: Sequence[Any]) -> Any:
    if not any(isinstance(length, Var) for length in lengths):
        return array(lengths, "int32")
    return mb.concat(values=[typed(length, "int32") for length in lengths], axis=0)


def positions(start: Any, end: Any) -> Var:
    return mb.range_1d(start=typed(start, "int32"), end=typed(end, "int32"), step=1)


def reshaped(x: Var, shape: Sequence[Any]) -> Var:
    if not shape:
        return mb.squeeze(x=x) if x.rank else x
    free = [dim for dim, length in enumerate(shape) if isinstance(length, Var) or length == -1]
    if len(free) == 1:  # then the shape is a constant, which Core ML plans better
        shape = [-1 if dim in free else length for dim, length in enumerate(shape)]
    return mb.reshape(x=x if x.rank else mb.expand_dims(x=x, axes=[0]), shape=vector(shape))


def broadcast(x: Var, shape: Sequence[Any]) -> Var:
    """A length of -1 stays as it is."""
    if x.rank < len(shape):
        x = mb.expand_dims(x=x, axes=list(range(len(shape) - x.rank)))
    while x.rank > len(shape):
        x = mb.squeeze(x=x, axes=[0])
    repeats = [
        wanted if has == 1 and not is_number(wanted, -1) else 1 for has, wanted in zip(x.shape, shape, strict=True)
    ]
    return x if all(is_number(count, 1) for count in repeats) else mb.tile(x=x, reps=vector(repeats))


def conformed(x: Any, like: Any) -> Var:
    """With the type of torch's result, and with each length known that torch knows to be fixed."""
    x = typed(x, type_of(like))
    shape = like.shape if isinstance(like, torch.Tensor) else ()
    if x.rank != len(shape):
        raise ValueError(f"its result has {x.rank} axes in Core ML, and {len(shape)} in torch")
    if not any(isinstance(length, int) and is_symbolic(has) for length, has in zip(shape, x.shape, strict=True)):
        return x
    return reshaped(x, [length if isinstance(length, int) else size(x, dim) for dim, length in enumerate(shape)])
