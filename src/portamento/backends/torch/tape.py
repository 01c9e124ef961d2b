"""Hear each of a torch model's operations, and do them again with one of them changed."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode, get_testing_overrides

from portamento.backends.recorder import Recorder
from portamento.backends.torch.noise import name_of
from portamento.backends.torch.state import written_by
from portamento.model import CannotRun
from portamento.model.runner import model_errors
from portamento.model.tape import Edits
from portamento.tensors import Array

_ABOUT_A_TENSOR = {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "is_complex", "__len__"}
_VIEWING_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag", "data"}
_UNCHECKED = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
"""Their modules check shapes for them, and a wrong one crashes the process."""
_TENSORS = ("Tensor", "Optional[Tensor]")
_NUMPY = (np.ndarray, np.generic)
_TENSOR = object()
"""Stands for a tensor among a step's arguments."""


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, (tuple, list)):
        items = [_mapped(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return {key: _mapped(function, item) for key, item in value.items()} if isinstance(value, dict) else function(value)


@cache
def _parameters(function: Callable[..., Any]) -> tuple[str, ...]:
    """Those that can be given by position. A builtin has no signature, but torch keeps a stand-in for each."""
    signed = function if inspect.isfunction(function) else get_testing_overrides().get(function)
    try:
        declared = inspect.signature(signed).parameters.values() if signed else ()
    except (TypeError, ValueError):
        return ()
    names = [one.name for one in declared if one.kind is one.POSITIONAL_OR_KEYWORD]
    return ("input", *names[1:]) if names[:1] == ["self"] else tuple(names)


def _declared(name: str, args: tuple[Any, ...]) -> tuple[str, ...]:
    """From the first of an operator's overloads that has tensors just where this call does."""
    operator = getattr(torch.ops.aten, name, None)
    for overload in operator.overloads() if operator is not None and not name.startswith("_") else ():
        declared = [one for one in getattr(operator, overload)._schema.arguments if not one.kwarg_only][: len(args)]
        pairs = zip(declared, args, strict=False)
        fits = all(given is None or torch.is_tensor(given) == (str(one.type) in _TENSORS) for one, given in pairs)
        if len(declared) == len(args) and fits:
            return tuple("input" if one.name == "self" else one.name for one in declared)
    return ()


def _by_name(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    names = _parameters(function)[: len(args)]
    if len(names) < len(args) or function in _UNCHECKED:  # the stand-in is that of another overload
        names = _declared(name_of(function), args)
    if len(names) < len(args) or not kwargs.keys().isdisjoint(names):  # as in `view(2, -1, 4)`
        names = ("input", *(str(position) for position in range(1, len(args))))[: len(args)]
    return dict(zip(names, args, strict=True)) | dict(kwargs)


@dataclass(frozen=True)
class _Made:
    """How a step was called."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    positional: int
    in_place: bool

    def __call__(self, arguments: dict[str, Any], function: str | None = None) -> Any:
        values = list(arguments.values())
        if self.in_place:
            values[0] = _mapped(torch.clone, values[0])
        other = function and (getattr(torch.nn.functional, function, None) or getattr(torch, function))
        named = dict(zip(list(arguments)[self.positional :], values[self.positional :], strict=True))
        result = (other or self.function)(*values[: self.positional], **named)
        return values[0] if result is None else result


class Taping(TorchFunctionMode):
    def __init__(self, recorder: Recorder, to_torch: Callable[[Array], Any], to_numpy: Callable[[Any], Array]) -> None:
        super().__init__()
        self._recorder, self._tape = recorder, recorder.tape
        self._to_torch, self._to_numpy = to_torch, to_numpy
        self._made: dict[int, _Made] = {}
        self._tape.replay = self._replay

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        compute = partial(function, *args, **kwargs)
        if name == "__get__":
            name = getattr(function.__self__, "__name__", "")
            if name not in _VIEWING_PROPERTIES:
                return compute()
        if name in _ABOUT_A_TENSOR or not self._recorder.listening:
            return compute()
        if name == "multi_head_attention_forward" and hasattr(torch.overrides, "redispatch_function"):
            with self:  # its mask and its softmax are where it goes wrong
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        arguments, written = _by_name(function, args, kwargs), written_by(name, args, kwargs)
        index = len(self._tape.steps)
        result = self._recorder.call(name.strip("_"), arguments, compute, written)
        if len(self._tape.steps) > index:
            hollow = _mapped(lambda value: _TENSOR if self._recorder.tensors_in(value) else value, arguments)
            self._made[index] = _Made(function, hollow, len(args), bool(written))
            self._note_writes_through_views(written)
        return result

    def _note_writes_through_views(self, written: list[torch.Tensor]) -> None:
        """`x[..., :4].mul_(2)` changes x, although x is not what it returns."""
        for view in (tensor for tensor in written if tensor._base is not None):
            base = view._base
            self._recorder.call("write through a view", {"input": base, "view": view}, tuple, base)

    def _replay(self, edits: Edits, wanted: Collection[int]) -> dict[int, Array]:
        changed: dict[int, Any] = {}
        last = max(wanted)
        with model_errors(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
            for index, step in enumerate(self._tape.steps):
                if min(step.writes, default=0) > last:
                    break
                if step.sealed or (index not in edits and changed.keys().isdisjoint(step.reads)):
                    continue
                made = self._made[index]
                if made.function in _UNCHECKED and any(self._is_reshaped(key, changed) for key in step.reads):
                    raise CannotRun("a recurrent layer would be given another shape")
                arguments = self._filled(made.arguments, (self._tensor(key, changed) for key in step.reads))
                result = edits[index](_Call(self, made, arguments)) if index in edits else made(arguments)
                changed.update(zip(step.writes, self._recorder.tensors_in(self.as_tensors(result)), strict=True))
        return {key: self._to_numpy(changed[key]) if key in changed else self._tape.values[key] for key in wanted}

    def _is_reshaped(self, key: int, changed: Mapping[int, Any]) -> bool:
        return key in changed and tuple(changed[key].shape) != np.shape(self._tape.values.get(key, ()))

    def _tensor(self, key: int, changed: Mapping[int, Any]) -> Any:
        if key not in changed and key not in self._tape.values:
            raise CannotRun("the run's values were too large to keep")
        return changed[key] if key in changed else self._to_torch(self._tape.values[key])

    @staticmethod
    def _filled(hollow: dict[str, Any], tensors: Iterator[Any]) -> dict[str, Any]:
        filled = _mapped(lambda value: next(tensors) if value is _TENSOR else value, hollow)
        return {key: "cpu" if key == "device" else value for key, value in filled.items()}

    def as_tensors(self, value: Any) -> Any:
        return _mapped(lambda one: self._to_torch(np.asarray(one)) if isinstance(one, _NUMPY) else one, value)

    def as_arrays(self, value: Any) -> Any:
        return _mapped(lambda one: self._to_numpy(one) if isinstance(one, torch.Tensor) else one, value)


class _Call:
    def __init__(self, taping: Taping, made: _Made, arguments: dict[str, Any]) -> None:
        self._taping, self._made, self._tensors = taping, made, arguments
        self.arguments = taping.as_arrays(arguments)

    def __call__(self, function: str | None = None, /, **changed: Any) -> Any:
        return self._taping.as_arrays(self._made(self._tensors | self._taping.as_tensors(changed), function))
