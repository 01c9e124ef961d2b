"""Write down each of an MLX model's operations, with its arguments by name."""

import ast
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import cache, partial
from inspect import Parameter, Signature
from typing import Any

from portamento.backends.mlx.intercept import intercepting
from portamento.backends.recorder import Recorder


def _default(written: ast.expr | None) -> Any:
    if written is None:
        return Parameter.empty
    return written.value if isinstance(written, ast.Constant) else None


def _parsed(declaration: str) -> Signature:
    """From a line such as `def pad(a: array, pad_width: int, mode: str = 'constant') -> array`."""
    function = ast.parse(f"{declaration}: ...").body[0]
    assert isinstance(function, ast.FunctionDef)
    declared = function.args
    positional = [*declared.posonlyargs, *declared.args]
    defaults = [None] * (len(positional) - len(declared.defaults)) + list(declared.defaults)
    parameters = [
        Parameter("a" if one.arg == "self" else one.arg, Parameter.POSITIONAL_OR_KEYWORD, default=_default(default))
        for one, default in zip(positional, defaults, strict=True)
    ]
    if declared.vararg:
        parameters.append(Parameter(declared.vararg.arg, Parameter.VAR_POSITIONAL))
    parameters += [
        Parameter(one.arg, Parameter.KEYWORD_ONLY, default=_default(default))
        for one, default in zip(declared.kwonlyargs, declared.kw_defaults, strict=True)
    ]
    return Signature(parameters)


@cache
def _overloads(declarations: tuple[str, ...]) -> list[Signature]:
    found = []
    for declaration in declarations:
        with suppress(SyntaxError, ValueError):  # a few are not valid Python
            found.append(_parsed(declaration))
    return found


def _signatures(function: Any) -> list[Signature]:
    if declared := getattr(function, "__nb_signature__", None):
        return _overloads(tuple(overload[0] for overload in declared))
    with suppress(TypeError, ValueError):
        return [inspect.signature(function)]
    return []


def _by_name(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """With the defaults, since a fault is often an argument that was left out."""
    for signature in _signatures(function):
        with suppress(TypeError):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            if "args" not in bound.arguments:
                return {name: value for name, value in bound.arguments.items() if value is not None}
    return {str(position) if position else "a": value for position, value in enumerate(args)} | kwargs


def taping(recorder: Recorder, sources: list[Any]) -> AbstractContextManager[None]:
    def record(name: str, own: Any, inner: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        compute = partial(inner, *args, **kwargs)
        if not recorder.listening:
            return compute()
        written = args[:1] if name == "__setitem__" else ()
        return recorder.call(name.strip("_"), _by_name(own, args, kwargs), compute, written)

    return intercepting(record, sources)
