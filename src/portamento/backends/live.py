"""A live model as an artifact. It is recognised without importing any framework that the caller hasn't."""

import sys
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from portamento.backends.modules import Harness, ModuleRunner
from portamento.errors import PortamentoError
from portamento.model import PLAIN, Arrays, Artifact, LoadedModel, Overrides, Rounding
from portamento.model.altered import Altered
from portamento.tasks import SIGNAL
from portamento.tensors import Array, Computed, Rounded, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32, is_float


class LiveArtifact(Artifact):
    """`constants` are the call's arguments that aren't arrays. They are read at each run, so may be filled later."""

    def __init__(self, model: Any, constants: Mapping[str, Any]) -> None:
        self._model, self._constants = model, constants
        self._runner = runner_for(model, Harness(constants=constants))

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        return LoadedModel(runner_for(self._model, Harness(device=device, constants=self._constants)), SIGNAL)

    def native(self) -> Any:
        return self._model

    def weights(self) -> Tensors:
        return self._runner.weights()

    def rounding(self) -> Rounding | None:
        rounded = {name: tensor for name, tensor in self.weights().items() if _is_rounded(tensor)}
        halves = self._runner.halves()
        schemes = halves | {one.scheme if isinstance(one, Rounded) else one.dtype.name for one in rounded.values()}
        scheme = " and ".join(sorted(schemes))
        if obstacle := self._runner.quantisation_obstacle():
            return Rounding(scheme or "int8", None, rounded, obstacle)
        if not schemes:
            return None
        model = cache(self._runner.dequantised() or self.native)
        without = partial(_Unrounded, model, self._constants)
        return Rounding(scheme, without, rounded, in_float16=PLAIN if "float16" in halves else None)


class _Unrounded(Artifact):
    def __init__(self, model: Callable[[], Any], constants: Mapping[str, Any], exact: Mapping[str, Tensor]) -> None:
        self._model, self._constants = model, constants
        values = {name: _in_float32(tensor) for name, tensor in exact.items()}
        self._overrides = Overrides(dtype=FLOAT32, weights=values)

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        runner = runner_for(self._model(), Harness(device=device, constants=self._constants))
        return LoadedModel(_InFloat32(runner, self._overrides), SIGNAL)

    def native(self) -> Any:
        """Its exact weights are put in for each run, so this object doesn't hold them."""
        return self._model()

    def weights(self) -> Tensors:
        return self.load().runner.weights()


class _InFloat32(Altered):
    def __init__(self, inner: ModuleRunner, always: Overrides) -> None:
        super().__init__(inner, always)
        self._constants = partial(inner.constants, overrides=always)

    def weights(self) -> Tensors:
        return {
            name: Computed(tensor.shape, FLOAT32, partial(_in_float32, tensor)) if _is_rounded(tensor) else tensor
            for name, tensor in super().weights().items()
        }

    def constants(self, inputs: Arrays) -> Tensors:
        return self._constants(inputs)


def _is_rounded(tensor: Tensor) -> bool:
    return isinstance(tensor, Rounded) or (is_float(tensor.dtype) and tensor.dtype.itemsize < FLOAT32.itemsize)


def _in_float32(tensor: Tensor) -> Array:
    return tensor.read().astype(FLOAT32, copy=False)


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
    if _is(model, "mlx.nn", "Module"):
        from portamento.backends.mlx.runner import MlxRunner

        return MlxRunner(model, harness)
    raise PortamentoError(
        f"a {type(model).__name__} is not a model that can be run",
        "Give a torch.nn.Module, a paddle.nn.Layer, a flax.nnx.Module, an mlx.nn.Module, or a path.",
    )


def as_numpy(value: Any) -> Array | None:
    """A copy of any framework's tensor; None for anything else."""
    if _is(value, "torch", "Tensor"):
        from portamento.backends.torch.runner import from_torch

        return from_torch(value)
    if _is(value, "paddle", "Tensor"):
        from portamento.backends.paddle.runner import from_paddle

        return from_paddle(value)
    if _is(value, "mlx.core", "array"):
        from portamento.backends.mlx.arrays import from_mlx

        return from_mlx(value)
    return np.array(value) if isinstance(value, np.ndarray) or _is(value, "jax", "Array") else None
