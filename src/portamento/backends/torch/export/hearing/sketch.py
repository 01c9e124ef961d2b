"""Operations on shapes alone, so that an hour of audio costs what a second does.

The model isn't told: its tensors say that they are on the CPU, and small ones that hold no signal keep their values.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

MOST_REAL_VALUES = 2**21

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ABOUT_VALUES = re.compile(r"meta|data.dependent|Expected all tensors|device", re.IGNORECASE)


class NeedsValues(BaseException):
    """The run can't go on with shapes alone. No `except` in a model is meant for this."""


def sketched(name: str, function: Callable[..., Any], args: Any, kwargs: Any, writes: bool) -> Any:
    tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
    has_values = not any(tensor.is_meta for tensor in tensors)
    if has_values and (writes or name == "__get__"):
        return function(*args, **kwargs)
    if name == "embedding" and not args[0].is_meta and args[0].numel() and args[0].max() >= len(args[1]):
        raise IndexError("index out of range")
    try:
        result = _on_shapes(name, function, *tree_map(_without_values, (args, kwargs)))
    except Exception as error:
        if has_values:
            return function(*args, **kwargs)
        if isinstance(error, NotImplementedError) or _ABOUT_VALUES.search(str(error)):
            raise NeedsValues from error
        raise
    if writes:
        return args[0] if args and isinstance(result, torch.Tensor) else result
    sizes = (one.numel() for one in tree_leaves(result) if isinstance(one, torch.Tensor))
    return function(*args, **kwargs) if has_values and sum(sizes) <= MOST_REAL_VALUES else result


def _without_values(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value if value.is_meta else torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    is_device = isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu")
    return torch.device("meta") if is_device else value


def _on_shapes(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if name == "cpu":
        return args[0]
    if name in _RECURRENT and isinstance(args[-1], bool) and isinstance(args[3], bool):
        # torch would take every step, even with no values.
        axis = int(args[-1])
        frames, *states = function(args[0].narrow(axis, 0, 1), *args[1:])
        shape = [args[0].shape[axis] if at == axis else size for at, size in enumerate(frames.shape)]
        return (frames.new_empty(shape), *states)
    with torch.device("meta"):
        return function(*args, **kwargs)
