"""Run a `flax.nnx.Module`. NNX has no hooks, so each module of a clone is given a subclass that reports."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from portamento.errors import PortamentoError
from portamento.model import Arrays, Overrides
from portamento.backends.modules import Harness, Hooks, ModuleRunner
from portamento.tensors import Array
from portamento.tensors.dtypes import DTYPES, DType, is_float


def find_device(name: str) -> Any:
    kind, _, index = name.partition(":")
    try:
        return jax.devices("gpu" if kind == "cuda" else kind)[int(index or 0)]
    except (RuntimeError, IndexError, ValueError) as error:
        raise PortamentoError(
            f"--device {name} needs a CUDA GPU, and jax {jax.__version__} has no such device",
            "Use --device cpu, or run `portamento trace` on a machine with a GPU and verify against that file.",
        ) from error


def dotted(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


class JaxRunner(ModuleRunner):
    framework = "flax"

    def __init__(self, model: nnx.Module, harness: Harness) -> None:
        super().__init__(model, harness, flax.__version__)
        self._device = find_device(harness.device) if harness.device else None
        self._hooks: Hooks
        self._subclasses: dict[tuple[str, object], type] = {}
        self.training = any(
            getattr(module, flag, None) is False
            for module in self.modules(model).values()
            for flag in ("deterministic", "use_running_average")
        )

    def modules(self, model: Any) -> dict[str, Any]:
        return {dotted(path): module for path, module in nnx.iter_modules(model) if path}

    def _variables(self, model: Any) -> dict[str, Any]:
        found = nnx.iter_graph(model)
        return {dotted(p): v for p, v in found if isinstance(v, nnx.Variable) and not isinstance(v, nnx.RngState)}

    def tensors(self, model: Any) -> dict[str, Any]:
        return {path: variable.get_value() for path, variable in self._variables(model).items()}

    def dtype_of(self, value: Any) -> DType | None:
        return DTYPES.get(str(value.dtype)) if isinstance(value, (jax.Array, np.ndarray)) else None

    def to_numpy(self, tensor: Any) -> Array:
        return np.asarray(tensor)

    def from_numpy(self, values: Array) -> Any:
        return jax.device_put(values)

    def holders(self) -> dict[str, Any]:
        return self._variables(self.model)

    def assign(self, tensor: Any, values: Array) -> None:
        tensor.set_value(jnp.asarray(values))

    def sin(self, tensor: Any) -> Any:
        return jnp.sin(tensor)

    def deliver(self, hooks: Hooks, layer: str, tensor: Any) -> None:
        if isinstance(tensor, jax.core.Tracer):
            jax.debug.callback(partial(self._hear, layer), tensor, ordered=True)
        else:
            jax.effects_barrier()
            super().deliver(hooks, layer, tensor)

    def _hear(self, layer: str, values: Any) -> None:
        # Compiled code outlives a run, so it looks up the hooks of the run in hand.
        self._hooks.hear(layer, np.array(values), may_stop=False)

    def _reporting(self, name: str, kind: type, variant: object) -> type:
        """jit caches by class, so a run that feeds or watches needs classes of its own."""

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = self._hooks.before(name, args, kwargs)
            result = kind.__call__(module, *args, **kwargs)
            self._hooks.after(name, result)
            return result

        if (name, variant) not in self._subclasses:
            self._subclasses[name, variant] = type(kind)(kind.__name__, (kind,), {"__call__": call})
        return self._subclasses[name, variant]

    @contextmanager
    def session(self, hooks: Hooks, overrides: Overrides) -> Iterator[Any]:
        with ExitStack() as scope:
            scope.enter_context(jax.default_matmul_precision("highest"))  # no TF32
            if overrides.precise:
                scope.enter_context(jax.enable_x64(True))
            if self._device:
                scope.enter_context(jax.default_device(self._device))
            model = nnx.clone(self.model)
            for path, variable in self._variables(model).items():
                value = variable.get_value()
                if dtype := self.dtype_of(value):
                    value = overrides.weights.get(self.public_name(path), value)
                    dtype = overrides.dtype if overrides.dtype and is_float(dtype) else dtype
                    if value.dtype != dtype:
                        value = np.asarray(value).astype(dtype)
                    variable.set_value(jax.device_put(value, self._device))
            if overrides.evaluate:
                model.eval()
            self.apply_settings(model, overrides)
            self._hooks = hooks
            variant = object() if overrides.feed or overrides.watch else None
            for path, module in self.modules(model).items():
                if hooks.active and path in self.names and callable(module):
                    object.__setattr__(module, "__class__", self._reporting(self.names[path], type(module), variant))
            yield model
            jax.effects_barrier()

    def differentiate(self, model: Any, losses: Callable[[Any], dict[str, Any]]) -> tuple[Arrays, Arrays]:
        order: list[str] = []

        def objective(model: Any) -> tuple[Any, dict[str, Any]]:
            values = losses(model)
            order[:] = values  # JAX sorts a dict's keys
            return values[order[0]], values

        gradients, values = nnx.grad(objective, has_aux=True)(model)
        found = {dotted(path): leaf.get_value() for path, leaf in nnx.to_flat_state(gradients)}
        return {name: np.asarray(values[name]) for name in order}, {
            path: np.asarray(gradient) for path, gradient in found.items() if gradient is not None
        }
