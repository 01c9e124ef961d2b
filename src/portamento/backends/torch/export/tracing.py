"""How a model's Python is run while an exporter watches."""

import inspect
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch.nn.modules import transformer
from torch.overrides import TorchFunctionMode

from portamento.backends.export import Stopped
from portamento.backends.torch.export.builtins import SymbolicBuiltins
from portamento.backends.torch.export.checks import checks_on_numbers_passed, passing_answer
from portamento.backends.torch.export.rewriting import FOR_FREE_LENGTHS, Rewrites, Rewriting
from portamento.backends.torch.export.scalars import KnownScalars, settings_in
from portamento.errors import first_line


def _causal_if_told(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """torch looks at the mask's values, only to choose a quicker kernel."""
    return is_causal is True


@contextmanager
def plain_layers() -> Iterator[None]:
    """No gradients, no compiled code, and none of attention's fused kernels, which no exporter knows."""
    with ExitStack() as undo:
        undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        undo.enter_context(patch.object(transformer, "_detect_is_causal_mask", _causal_if_told))
        undo.enter_context(torch.no_grad())
        yield


class NothingCaught(TorchFunctionMode):
    """Around a model that TorchScript traces. An operator that raises leaves half a node, on which torch crashes."""

    _raised: Exception | None = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return function(*args, **kwargs or {})
        except (RuntimeError, IndexError) as error:
            self._raised = error
            raise

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if self._raised and not error:
            problem = f"the model catches an operator's error ({first_line(self._raised)}), which can't be traced"
            raise Stopped(problem) from self._raised


class _Lengths(TorchFunctionMode):
    """Answers the questions about values that need no data."""

    def __init__(self, scalars: KnownScalars, builtins: SymbolicBuiltins) -> None:
        super().__init__()
        self._scalars = scalars
        self._builtins = builtins

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the body of a `torch.cond`
            return function(*args, **kwargs)
        caller = sys._getframe(1)
        while caller.f_back and caller.f_code.co_name == "__torch_function__":  # other modes, which passed the call on
            caller = caller.f_back
        self._builtins.lend(caller.f_globals, caller.f_code.co_filename)
        spelled = getattr(function, "__name__", "")
        if spelled == "__bool__" and (known := self._scalars.truth(args[0])) is not None:
            return known
        if spelled in ("__bool__", "equal", "allclose") and (answer := passing_answer(caller)) is not None:
            return answer
        if spelled == "_is_all_true":  # only `torch._check_tensor_all` asks, and raises if it isn't
            return SimpleNamespace(item=lambda: True)
        if spelled in ("item", "__index__", "__int__") and (number := self._scalars.number(args[0])) is not args[0]:
            return number if spelled == "item" else int(number)
        name = spelled[2:-2] if spelled.startswith("__") else spelled
        result = function(*self._scalars.with_sizes(name, args), **kwargs)
        self._scalars.follow(name, args, kwargs, result)
        return result


@contextmanager
def lengths_followed(module: torch.nn.Module, rewrites: Rewrites) -> Iterator[None]:
    """While torch.export calls `module`, what its code works out from lengths stays a formula of them."""
    settings = list(settings_in(module))
    forward = module.forward

    def followed(*tensors: torch.Tensor) -> Any:
        scalars = KnownScalars()
        for layer, name, value in settings:  # torch.export has put its own tensors there by now
            scalars.learn(getattr(layer, name), value)
        with (
            SymbolicBuiltins() as builtins,
            checks_on_numbers_passed(),
            Rewriting({**FOR_FREE_LENGTHS, **rewrites}),
            _Lengths(scalars, builtins),
        ):
            for kind in {type(layer) for layer in module.modules()} | {type(vars(module).get("_model", module))}:
                code = inspect.unwrap(inspect.getattr_static(kind, "forward"))
                if inspect.isfunction(code):
                    builtins.lend(code.__globals__, code.__code__.co_filename)
            return forward(*tensors)

    with patch.dict(vars(module), forward=followed):
        yield
