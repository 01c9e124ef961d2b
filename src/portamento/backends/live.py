"""A live model as an artifact. It is recognised without importing any framework that the caller hasn't."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from portamento.backends.modules import Harness, ModuleRunner
from portamento.errors import PortamentoError
from portamento.model import Artifact, LoadedModel
from portamento.tasks import SIGNAL
from portamento.tensors import Array, Tensors


def _is(value: Any, module: str, name: str) -> bool:
    return sys.modules.get(module) is not None and isinstance(value, getattr(sys.modules[module], name))


def runner_for(model: Any, harness: Harness) -> ModuleRunner:
    if _is(model, "torch.nn", "Module"):
        from portamento.backends.torch.runner import TorchRunner

        return TorchRunner(model, harness)
    if _is(model, "flax.nnx", "Module"):
        from portamento.backends.flax.runner import JaxRunner

        return JaxRunner(model, harness)
    if _is(model, "paddle.nn", "Layer"):
        from portamento.backends.paddle.runner import PaddleRunner

        return PaddleRunner(model, harness)
    raise PortamentoError(
        f"a {type(model).__name__} is not a model that can be run",
        "Give a torch.nn.Module, a paddle.nn.Layer, a flax.nnx.Module, or a path.",
    )


def as_numpy(value: Any) -> Array | None:
    """A copy of any framework's tensor; None for anything else."""
    if _is(value, "torch", "Tensor"):
        from portamento.backends.torch.runner import from_torch

        return from_torch(value)
    if _is(value, "paddle", "Tensor"):
        from portamento.backends.paddle.runner import from_paddle

        return from_paddle(value)
    return np.array(value) if isinstance(value, np.ndarray) or _is(value, "jax", "Array") else None


class LiveArtifact(Artifact):
    def __init__(self, model: Any, constants: Mapping[str, Any]) -> None:
        self._model, self._constants = model, constants
        self._runner = runner_for(model, Harness(constants=constants))

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        return LoadedModel(runner_for(self._model, Harness(device=device, constants=self._constants)), SIGNAL)

    def native(self) -> Any:
        return self._model

    def weights(self) -> Tensors:
        return self._runner.weights()
