"""Operations on shapes alone, so that an hour of audio costs what a second does.

The model isn't told: its tensors say that they are on the CPU, and small ones that hold no signal keep their values.
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from portamento.backends.torch.state import tensors_in

MOST_REAL_VALUES = 2**21

_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_ISTFT_ARGUMENTS = ("n_fft", "hop_length", "win_length", "window", "center", "normalized", "onesided", "length")
_ABOUT_VALUES = re.compile(r"meta|data.dependent|Expected all tensors|device", re.IGNORECASE)


class NeedsValues(BaseException):
    """The run can't go on with shapes alone. No `except` in a model is meant for this."""


class Sketch:
    def __init__(self) -> None:
        self._stale = WeakIdKeyDictionary()
        """Real tensors into which something with no values was written."""

    def has_values(self, tensor: torch.Tensor) -> bool:
        return not tensor.is_meta and _whole(tensor) not in self._stale

    def call(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any, written: list[torch.Tensor]) -> Any:
        has_values = all(map(self.has_values, tensors_in((args, tuple(kwargs.values())))))
        if has_values and (written or name == "__get__"):
            return function(*args, **kwargs)
        if name == "embedding" and self.has_values(args[0]) and (args[0] >= len(args[1])).any():
            raise IndexError("index out of range")
        try:
            result = _on_shapes(name, function, self._emptied(args), self._emptied(kwargs))
        except Exception as error:
            if has_values:
                return function(*args, **kwargs)
            if isinstance(error, NotImplementedError) or _ABOUT_VALUES.search(str(error)):
                raise NeedsValues from error
            raise
        if written:
            for tensor in written:
                self._stale[_whole(tensor)] = True
            return written[0] if isinstance(result, torch.Tensor) else result
        is_small = sum(tensor.numel() for tensor in tensors_in(result)) <= MOST_REAL_VALUES
        return function(*args, **kwargs) if has_values and is_small else result

    def _emptied(self, value: Any) -> Any:
        """A single number keeps its value, since it may stand for a size."""
        if type(value) in (tuple, list):
            return type(value)(map(self._emptied, value))
        if isinstance(value, dict):
            return {key: self._emptied(item) for key, item in value.items()}
        if isinstance(value, torch.Tensor):
            if value.is_meta or (not value.ndim and self.has_values(value)):
                return value
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
        is_device = isinstance(value, torch.device) or (isinstance(value, str) and value == "cpu")
        return torch.device("meta") if is_device else value


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def _on_shapes(name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if name == "cpu":
        return args[0]
    if name in _RECURRENT and isinstance(args[-1], bool) and isinstance(args[3], bool):
        # torch would take every step, even with no values.
        axis = int(args[-1])
        frames, *states = function(args[0].narrow(axis, 0, 1), *args[1:])
        shape = [args[0].shape[axis] if at == axis else size for at, size in enumerate(frames.shape)]
        return (frames.new_empty(shape), *states)
    if name == "istft":  # torch looks at its window's values
        return _inverse_stft(*args, **kwargs)
    if any(tensor.is_meta for tensor in tensors_in(args)):
        return function(*args, **kwargs)
    with torch.device("meta"):
        return function(*args, **kwargs)


def _inverse_stft(spectrum: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    given = dict(zip(_ISTFT_ARGUMENTS, args, strict=False)) | kwargs
    hop = given.get("hop_length") or given["n_fft"] // 4
    edges = given["n_fft"] % 2 if given.get("center", True) else given["n_fft"]
    samples = given.get("length") or hop * (spectrum.shape[-1] - 1) + edges
    return torch.empty((*spectrum.shape[:-2], int(samples)), dtype=spectrum.dtype.to_real(), device="meta")
