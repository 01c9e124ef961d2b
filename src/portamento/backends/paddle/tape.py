"""Hear each of a Paddle model's operations. Its Python functions are listened to, and its compiled ones replaced."""

import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import paddle
from paddle import _C_ops, _legacy_C_ops

from portamento.backends.listening import listening
from portamento.backends.patches import patched
from portamento.backends.recorder import Recorder

_PACKAGES = tuple(f"paddle.{name}." for name in ("tensor", "nn.functional", "signal", "fft", "audio.functional"))
_ONLY_PASSING_ON = "generated_tensor_methods_patch"
"""Its functions hand their arguments to the compiled function of the same name."""
_METHODS = {
    "clone": "clone",
    "detach": "detach",
    "contiguous": "contiguous",
    "copy_": "copy_",
    "_copy_to": "to",
    "_getitem_dygraph": "getitem",
    "_getitem_from_offset": "getitem",
    "_setitem_dygraph": "setitem_",
}
_AS_WRITTEN = {"truediv": "div", "rtruediv": "rdiv"}


def _is_operation(module: str, name: str) -> bool:
    """Those that work in place are heard further in, where their argument can be read before it changes."""
    return f"{module}.".startswith(_PACKAGES) and name.isidentifier() and name == name.strip("_")


def _describe(name: str, arguments: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    if arguments.get("inplace") or "out" in arguments or "output" in arguments:
        return None
    return name, arguments


def _parameters(name: str) -> Sequence[str]:
    public = getattr(paddle.nn.functional, name, None) or getattr(paddle, name, None)
    if not getattr(public, "__module__", "").endswith(_ONLY_PASSING_ON):
        return ("x",)
    return list(inspect.signature(public).parameters)  # type: ignore[arg-type]


def _heard(recorder: Recorder, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not recorder.listening:
            return function(*args, **kwargs)
        names = _parameters(name)
        arguments = {names[place] if place < len(names) else str(place): one for place, one in enumerate(args)} | kwargs
        changed = args[-1] if name == "assign_out_" else args[0] if name.endswith("_") else kwargs.get("out")
        results = []
        if changed is None:
            results.append(function(*args, **kwargs))
            recorder.note(name, arguments, results[0])
        else:
            # What it returns may be another handle on the tensor that it changed.
            def compute() -> list[Any]:
                results.append(function(*args, **kwargs))
                return [changed] if results[0] is changed else [changed, results[0]]

            recorder.call(name.rstrip("_"), arguments, compute)
        return results[0]

    return call


def _methods() -> dict[str, str]:
    """The tensor's compiled methods that compute, and the names of their steps."""
    compiled = [name for name, one in vars(paddle.Tensor).items() if inspect.ismethoddescriptor(one)]
    operators = {name: name.strip("_") for name in compiled if name.startswith("__")}
    named = {name: _METHODS[name] for name in compiled if name in _METHODS}
    return named | {name: _AS_WRITTEN.get(step, step) for name, step in operators.items()}


@contextmanager
def taping(recorder: Recorder, sources: list[Any]) -> Iterator[None]:
    """`sources` are the model's own Python modules."""

    def functions(module: Any) -> dict[str, Any]:
        return {name: _heard(recorder, name, one) for name, one in vars(module).items() if inspect.isbuiltin(one)}

    library = [
        module for name, module in list(sys.modules.items()) if name.startswith("paddle.") and module is not _C_ops
    ]
    methods: dict[str, Any] = {
        name: _heard(recorder, step, getattr(paddle.Tensor, name)) for name, step in _methods().items()
    }
    data = vars(paddle.Tensor)["data"]
    methods["data"] = property(_heard(recorder, "data", data.__get__), data.__set__)
    with (
        patched(paddle.Tensor, methods),
        patched(_C_ops, functions(_C_ops), [*library, *sources]),
        patched(_legacy_C_ops, functions(_legacy_C_ops)),
        listening(recorder, _is_operation, _describe),
    ):
        yield
