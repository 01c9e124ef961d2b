"""`int`, `float`, `len`, `range` and `math.sqrt` that leave a length free. Python's own fix it to the example's."""

import ast
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from portamento.backends.torch.export.checks import is_the_models, syntax_of


def _int(*args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and isinstance(args[0], torch.Tensor):
        return _int(args[0].item())
    if len(args) == 1 and isinstance(args[0], (torch.SymInt, torch.SymFloat)):
        return torch.sym_int(args[0]) if isinstance(args[0], torch.SymFloat) else args[0]
    return int(*args, **kwargs)


def _float(*args: Any) -> Any:
    if args and isinstance(args[0], (torch.SymInt, torch.SymFloat)):
        return torch.sym_float(args[0])
    return float(*args)


def _len(sized: Any) -> Any:
    return sized.shape[0] if isinstance(sized, torch.Tensor) and sized.ndim else len(sized)


def _range(*args: Any) -> Any:
    """A loop over chunks fixes only how many there are."""
    if len(args) < 3 or not any(isinstance(one, torch.SymInt) for one in args):
        return range(*args)
    start, stop, step = args
    if step <= 0:
        return range(*args)
    starts = []
    while start < stop:
        starts.append(start)
        start = start + step
    return starts


def _root(usual: Callable[[Any], float], number: Any) -> Any:
    return torch.sym_sqrt(number) if isinstance(number, (torch.SymInt, torch.SymFloat)) else usual(number)


def _like(kind: type, make: Callable[..., Any]) -> type:
    """What is called as `make`, and is still `kind` to isinstance."""

    class Like(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, kind)

    return Like(kind.__name__, (), {})


_SYMBOLIC = {"int": _like(int, _int), "float": _like(float, _float), "len": _len, "range": _like(range, _range)}


def _only_called(tree: ast.Module) -> set[str]:
    """The builtins that a file calls, and uses in no way that needs the real one, as `dtype=int` does."""
    called: set[str] = set()
    harmless: set[ast.AST] = set()
    for node in ast.walk(tree):
        parts = [getattr(node, "annotation", None), getattr(node, "returns", None)]
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
            called.add(node.func.id)
            parts += [node.func, *(node.args[1:] if node.func.id == "isinstance" else ())]
        harmless.update(inner for part in parts if part for inner in ast.walk(part))
    needed = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and node not in harmless}
    return (called - needed) & set(_SYMBOLIC)


class SymbolicBuiltins(ExitStack):
    """They are globals of the model's own files, until this is left."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[int] = set()
        self.enter_context(patch.object(math, "sqrt", partial(_root, math.sqrt)))

    def lend(self, namespace: dict[str, Any], file: str) -> None:
        if id(namespace) in self._seen or not is_the_models(namespace):
            return
        self._seen.add(id(namespace))
        for name in _only_called(syntax_of(file)) - set(namespace):
            namespace[name] = _SYMBOLIC[name]
            self.callback(namespace.pop, name)
