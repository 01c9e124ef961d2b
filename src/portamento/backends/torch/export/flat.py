"""A model with flat inputs and outputs, whatever its `forward` takes and returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from portamento.backends.outputs import Outputs
from portamento.backends.torch.export.spectra import RealOperators, demote_complex_weights

Call = Callable[[torch.nn.Module, Mapping[str, torch.Tensor]], Any]
"""Calls the model with its inputs, by the names that its runner knows them by."""


class Flat(torch.nn.Module):
    """It holds the model's layers as its own, so a graph's scopes are the paths that the user knows."""

    def __init__(self, model: torch.nn.Module, call: Call, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        super().__init__()
        demote_complex_weights(model)
        for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            self.__dict__[table] = getattr(model, table)
        self.__dict__.update(_model=model, _call=call, _inputs=tuple(inputs), _outputs=tuple(outputs))
        self.training = False

    def forward(self, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with RealOperators():
            result = self._call(self._model, dict(zip(self._inputs, tensors, strict=True)))
            values = Outputs(result, _as_tensor, lambda value: isinstance(value, torch.nn.Module)).values
            return tuple(_real(values[name]) for name in self._outputs)


def _as_tensor(value: Any) -> torch.Tensor | None:
    if isinstance(value, torch.SymInt):
        return torch.scalar_tensor(value, dtype=torch.int64)
    if isinstance(value, torch.SymFloat):
        return torch.scalar_tensor(value, dtype=torch.float32)
    return value if isinstance(value, torch.Tensor) else None


def _real(value: Any) -> torch.Tensor:
    tensor = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor
