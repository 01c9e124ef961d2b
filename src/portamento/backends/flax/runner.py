"""Run a `flax.nnx.Module`. NNX has no hooks, so each module of a clone is given a subclass that reports."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from copy import copy
from functools import partial
from typing import Any

import flax
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import io_callback

from portamento.backends.flax.compiling import compiling_quickly
from portamento.backends.flax.intercept import intercepted
from portamento.backends.flax.tape import taping
from portamento.backends.modules import Harness, Hooks, ModuleRunner, in_precision
from portamento.backends.patches import sources_of
from portamento.backends.recorder import Recorder
from portamento.backends.state import Snapshot
from portamento.backends.structure import leaves, library_of
from portamento.errors import PortamentoError
from portamento.model import Arrays, Overrides
from portamento.tensors import Array
from portamento.tensors.dtypes import DTYPES, HALVES, DType

# What is fed to a layer is compiled in, and an earlier call must not get it.
_UNFED = jax.make_user_context(False)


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


def _dtype_settings(module: Any, *keys: str) -> dict[str, str]:
    """The names of the dtypes in these attributes."""
    found = {}
    for key in keys:
        if (value := vars(module).get(key)) is not None:
            with suppress(TypeError):
                found[key] = jnp.dtype(value).name
    return found


def _variant(hooks: Hooks, overrides: Overrides) -> Hashable:
    """All that a run's hooks put into compiled code. Runs that agree in it share that code."""
    fed = frozenset(
        (layer, values.shape, values.dtype, hashlib.sha256(values.tobytes()).digest())
        for layer, values in overrides.feed.items()
    )
    return hooks.moves, fed, overrides.watch, frozenset(overrides.substitute)


class JaxRunner(ModuleRunner):
    framework = "flax"

    def __init__(self, model: nnx.Module, harness: Harness) -> None:
        super().__init__(model, harness, flax.__version__)
        self._device = find_device(harness.device) if harness.device else None
        self._hooks: Hooks
        self._feeding = False
        self._subclasses: dict[tuple[str, Hashable], type] = {}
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

    def is_module(self, value: Any) -> bool:
        return isinstance(value, nnx.Module)

    def as_tensor(self, value: Any) -> Any:
        value = value.get_value() if isinstance(value, nnx.Variable) else value
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return jax.random.key_data(value)
        return super().as_tensor(value)

    def halves(self) -> set[str]:
        """A layer may keep float32 weights, and be told to compute in half."""
        asked = {name for module in self._modules.values() for name in _dtype_settings(module, "dtype").values()}
        return super().halves() | asked.intersection(HALVES)

    def recording(self, recorder: Recorder) -> AbstractContextManager[Any]:
        return taping(recorder)

    def is_traced(self, value: Any) -> bool:
        return any(isinstance(leaf, jax.core.Tracer) for _, leaf in leaves(value))

    def holding(self, tensor: Any, values: Any) -> Any:
        if not isinstance(tensor, jax.core.Tracer):
            return jnp.asarray(values)
        zero_with_its_gradient = jnp.where(jnp.isfinite(tensor), tensor - jax.lax.stop_gradient(tensor), 0)
        return values + zero_with_its_gradient

    def deliver(self, hooks: Hooks, layer: str, tensor: Any) -> Any:
        if not isinstance(tensor, jax.core.Tracer):
            jax.effects_barrier()
            return super().deliver(hooks, layer, tensor)
        if not hooks.may_move(layer):
            jax.debug.callback(partial(self._hear, layer), tensor, ordered=True)
            return tensor
        result = jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)
        moved = io_callback(partial(self._hear, layer), result, jax.lax.stop_gradient(tensor), ordered=True)
        return self.holding(tensor, moved)

    def _hear(self, layer: str, values: Any) -> Array:
        # Compiled code outlives a run, so it looks up the hooks of the run in hand.
        values = np.array(values)
        moved = None if self._hooks.muted else self._hooks.hear(layer, values, may_stop=False)
        return values if moved is None else moved

    def intercepted(self, overrides: Overrides) -> AbstractContextManager[Callable[[], bool]]:
        return intercepted(overrides, self.widened(overrides), sources_of(self._modules.values()))

    @contextmanager
    def inference(self) -> Iterator[None]:
        with _UNFED(self._feeding and self._hooks.muted):
            yield
        jax.effects_barrier()  # an earlier call's taps must be over before the next call's are heard

    def _after(self, layer: str, result: Any) -> Any:
        if self._hooks.muted and isinstance(self.first_float(result), jax.core.Tracer):
            # What is compiled for an earlier call serves the one that counts too, so it needs its taps.
            unmuted = copy(self._hooks)
            unmuted.muted = False
            return unmuted.after(layer, result)
        return self._hooks.after(layer, result)

    def _reporting(self, name: str, kind: type, variant: Hashable) -> type:
        """jit caches by class, so a run that feeds, watches or moves values needs classes of its own."""

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            args, kwargs = self._hooks.before(name, args, kwargs)
            return self._after(name, kind.__call__(module, *args, **kwargs))

        if (name, variant) not in self._subclasses:
            self._subclasses[name, variant] = type(kind)(kind.__name__, (kind,), {"__call__": call})
        return self._subclasses[name, variant]

    @contextmanager
    def session(self, hooks: Hooks, overrides: Overrides) -> Iterator[Any]:
        with ExitStack() as scope:
            scope.enter_context(jax.default_matmul_precision("highest"))  # no TF32
            if hooks.active or overrides.alters or not self.harness.owned:  # else it may be run on a whole corpus
                scope.enter_context(compiling_quickly())
            if overrides.precise:
                scope.enter_context(jax.enable_x64(True))
            if overrides.substitute:  # which may have another shape than compiled code has room for
                scope.enter_context(jax.disable_jit())
            if self._device:
                scope.enter_context(jax.default_device(self._device))
            # A clone shares the plain lists, dicts and arrays that its modules hold.
            snapshot = Snapshot(scope, lambda value: value if isinstance(value, jax.Array) else None)
            if library_of(type(self.model)) != "portamento":  # our own networks keep nothing of a run
                snapshot.keep_modules([self.model, *self.modules(self.model).values()])
            snapshot.keep(self.harness.constants)
            model = nnx.clone(self.model)
            self._put_weights(model, overrides)
            self._widen_layers(model, overrides)
            if overrides.evaluate:
                model.eval()
            self.apply_settings(model, overrides)
            self._hooks = hooks
            self._feeding = bool(overrides.feed or overrides.watch)
            scope.callback(setattr, self, "_feeding", False)
            variant = _variant(hooks, overrides)
            for path, module in self.modules(model).items():
                if hooks.active and path in self.names and callable(module):
                    object.__setattr__(module, "__class__", self._reporting(self.names[path], type(module), variant))
            yield model
            jax.effects_barrier()

    def _put_weights(self, model: Any, overrides: Overrides) -> None:
        for path, variable in self._variables(model).items():
            value = variable.get_value()
            if dtype := self.dtype_of(value):
                wanted = in_precision(np.zeros((), dtype), overrides.dtype).dtype
                value = overrides.weights.get(self.public_name(path), value)
                if value.dtype != wanted:
                    value = np.asarray(value).astype(wanted)
                variable.set_value(jax.device_put(value, self._device))

    def _widen_layers(self, model: Any, overrides: Overrides) -> None:
        if overrides.dtype and (narrow := self.widened(overrides)):
            for module in (model, *self.modules(model).values()):
                named = _dtype_settings(module, "dtype", "param_dtype", "preferred_element_type")
                wider = {key: getattr(jnp, overrides.dtype.name) for key, name in named.items() if name in narrow}
                vars(module).update(wider)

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
