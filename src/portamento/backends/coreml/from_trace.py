"""The route by torch.jit.trace, through coremltools' own converters. A few are replaced while it runs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
from coremltools.converters.mil.mil import Var

from portamento.backends.coreml import package
from portamento.backends.coreml.aten.graph import CONVERTERS
from portamento.backends.coreml.aten.layers import max_pool
from portamento.backends.coreml.aten.values import reshaped, typed
from portamento.backends.coreml.options import bounded
from portamento.backends.export import Exportable, Written
from portamento.backends.torch.export.program import example_of
from portamento.backends.torch.export.tracing import NothingCaught, plain_layers

NAME = "TorchScript"


def _number(x: Var, dtype: str) -> Var:
    """coremltools' own fails under NumPy 2.4, on a constant that has an axis."""
    return typed(reshaped(x, ()) if x.val is None else np.asarray(x.val).item(), dtype)


# It lacks these, adds an epsilon to them, or loses their digits.
_OURS = "alias atan2 expm1 log log10 log1p log2 reciprocal rsqrt unfold"
_REPLACED: dict[str, Callable[..., Var]] = {
    **{name: CONVERTERS[name] for name in _OURS.split()},
    "bool": lambda x: _number(x, "bool"),
    "int": lambda x: _number(x, "int32"),
    "log_softmax": lambda x, dim, dtype: CONVERTERS["_log_softmax"](x, dim),
    "max_pool1d": lambda *given: max_pool(1, *given)[0],
    "max_pool2d": lambda *given: max_pool(2, *given)[0],
    "mt": lambda x: CONVERTERS["permute"](x, [*range(x.rank - 2), -1, -2]),
}
_OF_TWO_TENSORS = ("atan2",)


def _setting(value: Any) -> Any:
    return np.asarray(value.val).tolist() if isinstance(value, Var) and value.val is not None else value


def _adapted(name: str, convert: Callable[..., Var]) -> Callable[[Any, Any], None]:
    def add(context: Any, node: Any) -> None:
        x, *others = (context[given] for given in node.inputs)
        context.add(convert(x, *(others if name in _OF_TWO_TENSORS else map(_setting, others))), node.name)

    return add


class _AsCoreMLCallsIt(torch.nn.Module):
    def __init__(self, exportable: Exportable) -> None:
        super().__init__()
        self.model = exportable.module
        self._like = example_of(exportable)

    def example(self) -> tuple[torch.Tensor, ...]:
        return tuple(torch.atleast_1d(one.float() if one.is_floating_point() else one.int()) for one in self._like)

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        pairs = zip(tensors, self._like, strict=True)
        with NothingCaught():
            results = self.model(*((given if like.ndim else given[0]).to(like.dtype) for given, like in pairs))
        # Each is made anew, since coremltools names an output by renaming whatever holds it.
        return tuple((result.int() if result.dtype is torch.bool else result) * 1 for result in results)


def write(exportable: Exportable, path: Path) -> Written:
    axes = bounded(exportable.axes, exportable.options)
    inputs = package.input_types(exportable, axes)
    module = _AsCoreMLCallsIt(exportable).eval()
    with plain_layers():
        traced = torch.jit.trace(module, module.example(), check_trace=False)
    replaced = {name: _adapted(name, convert) for name, convert in _REPLACED.items()}
    with patch.dict(_TORCH_OPS_REGISTRY.name_to_func_mapping, replaced):
        return package.write(traced, inputs, exportable, axes, NAME, path)
