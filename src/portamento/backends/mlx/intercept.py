"""Hear each call of an MLX function or array method.

MLX has no means to intercept a call, so its functions are replaced while the model runs.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from portamento.backends.patches import patched

Handler = Callable[[str, Any, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Takes the operation's name, MLX's own function for it, what to call to do it, and the call's arguments."""

# These take a function, or are about an array and don't compute with it.
_TRANSFORMS = {"compile", "grad", "value_and_grad", "vjp", "jvp", "vmap", "checkpoint", "eval", "async_eval"}
_BOOKKEEPING = {"item", "tolist", "issubdtype", "result_type", "can_cast", "isdtype"}
_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "matmul", "pow", "and", "or", "xor")
_SPECIAL_METHODS = {f"__{side}{name}__" for name in _OPERATORS for side in ("", "r", "i")}
_SPECIAL_METHODS |= {f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert")}
_SPECIAL_METHODS |= {"__getitem__", "__setitem__"}
_PROPERTIES = ("T", "mT", "real", "imag")


def _operations(owner: Any) -> dict[str, Any]:
    return {
        name: function
        for name, function in vars(owner).items()
        if hasattr(function, "__nb_signature__")
        and name not in _TRANSFORMS | _BOOKKEEPING
        and (name in _SPECIAL_METHODS or not name.startswith("_"))
    }


_OWN = {owner: _operations(owner) for owner in (mx, mx.fast, mx.fft, mx.linalg, mx.array)}
_OWN[nn] = {
    name: function
    for name, function in vars(nn.layers.activations).items()
    if name.islower() and callable(function) and vars(nn).get(name) is function
}


class _Listening(threading.local):
    depth = 0
    """How many interceptions of this thread's are on. Other threads' calls go straight through."""


_listening = _Listening()


@contextmanager
def unheard() -> Iterator[None]:
    before, _listening.depth = _listening.depth, 0
    try:
        yield
    finally:
        _listening.depth = before


class _At:
    """`x.at[index].add(y)` as one call, since MLX's own object for it doesn't show `x`."""

    def __init__(self, handler: Handler, own: Callable[[Any], Any], array: Any, index: Any = None) -> None:
        self._handler, self._own, self._array, self._index = handler, own, array, index

    def __getitem__(self, index: Any) -> "_At":
        return _At(self._handler, self._own, self._array, index)

    def __getattr__(self, name: str) -> Callable[[Any], Any]:
        def update(a: Any, index: Any, value: Any) -> Any:
            return getattr(self._own(a)[index], name)(value)

        return partial(_heard(self._handler, f"at.{name}", update, update), self._array, self._index)


def _heard(handler: Handler, name: str, own: Any, inner: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return handler(name, own, inner, args, kwargs) if _listening.depth else inner(*args, **kwargs)

    return call


def _rows(array: Any) -> Iterator[Any]:
    return (array[row] for row in range(len(array)))


@contextmanager
def intercepting(handler: Handler, sources: list[Any]) -> Iterator[None]:
    """`sources` are the model's own Python modules. One interception may be inside another."""
    with ExitStack() as undo:
        for owner, functions in _OWN.items():
            heard = {name: _heard(handler, name, own, getattr(owner, name)) for name, own in functions.items()}
            undo.enter_context(patched(owner, heard, sources))
        getters = {name: getattr(mx.array, name).fget for name in _PROPERTIES}
        members: dict[str, Any] = {name: property(_heard(handler, name, None, get)) for name, get in getters.items()}
        members |= {"at": property(partial(_At, handler, mx.array.at.fget)), "__iter__": _rows}
        undo.enter_context(patched(mx.array, members))
        undo.callback(setattr, _listening, "depth", _listening.depth)
        _listening.depth += 1
        yield


@contextmanager
def uncompiled() -> Iterator[None]:
    """Compiled code can't be looked into, and would keep what we put in it for the caller's own calls."""
    calls = []

    @mx.compile
    def count(x: Any) -> Any:
        calls.append(x)
        return x

    # MLX doesn't say whether it compiles. If it does, it runs a function's Python only once.
    count(mx.array(0))
    count(mx.array(0))
    mx.disable_compile()
    try:
        yield
    finally:
        if len(calls) == 1:
            mx.enable_compile()
