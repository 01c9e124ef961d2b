"""Run an `mlx.nn.Module`. MLX has no hooks, so for one run each module is given a subclass that reports."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten

from portamento.backends.mlx import quantised
from portamento.backends.mlx.arrays import dtype_name, dtype_of, from_mlx, to_mlx
from portamento.backends.mlx.intercept import uncompiled, unheard
from portamento.backends.mlx.noise import shared_noise
from portamento.backends.mlx.precision import widening
from portamento.backends.mlx.tape import taping
from portamento.backends.modules import Harness, Hooks, ModuleRunner
from portamento.backends.patches import sources_of
from portamento.backends.recorder import Recorder
from portamento.backends.state import Snapshot
from portamento.errors import PortamentoError, some
from portamento.model import Arrays, CannotRun, Overrides
from portamento.tensors import Array, Computed, Tensors
from portamento.tensors.dtypes import DType, is_float


def find_device(name: str) -> Any:
    kind, _, index = name.partition(":")
    if kind == "cpu":
        return mx.cpu
    if kind not in ("cuda", "gpu") or not (index or "0").isdigit() or int(index or 0) >= mx.device_count(mx.gpu):
        raise PortamentoError(
            f"--device {name} needs a GPU, and mlx {mx.__version__} has no such device",
            "Use --device cpu, or run `portamento trace` on a machine with a GPU and verify against that file.",
        )
    return mx.Device(mx.gpu, int(index or 0))


def _members(model: nn.Module) -> dict[str, Any]:
    """Its modules and arrays by path, in the order that they were made. One that is shared has its first path."""
    found: dict[str, Any] = {}
    seen = {id(model)}

    def walk(holder: Any, prefix: str) -> None:
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if id(value) in seen:
                continue
            if isinstance(value, (nn.Module, mx.array)):
                found[f"{prefix}{key}"] = value
            if isinstance(value, (mx.array, dict, list, tuple)):
                seen.add(id(value))
            if isinstance(value, (dict, list, tuple)):
                walk(value, f"{prefix}{key}.")

    walk(model, "")
    return found


def _inside(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


@cache
def _reporting(kind: type) -> type:
    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        name, hooks = vars(module)["_reports_to"]
        args, kwargs = hooks.before(name, args, kwargs)
        return hooks.after(name, kind.__call__(module, *args, **kwargs))

    return type(kind)(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


class MlxRunner(ModuleRunner):
    framework = "mlx"

    def __init__(self, model: nn.Module, harness: Harness) -> None:
        # Weights are read on other threads, and only the thread that made a lazy array can work it out.
        mx.eval(model.state)
        modules = {"": model} | self.modules(model)
        self._quantised = {path: module for path, module in modules.items() if quantised.is_quantised(module)}
        super().__init__(model, harness, mx.__version__)
        self._device = find_device(harness.device) if harness.device else mx.default_device()
        self._sources = sources_of(modules.values())
        self.training = any(module.training for module in modules.values())

    def modules(self, model: Any) -> dict[str, Any]:
        return {path: member for path, member in _members(model).items() if isinstance(member, nn.Module)}

    def tensors(self, model: Any) -> dict[str, Any]:
        """As MLX has it, an array under a private name is no parameter."""
        parameters = {id(array) for _, array in tree_flatten(model.parameters())}
        return {path: member for path, member in _members(model).items() if id(member) in parameters}

    def weights(self) -> Tensors:
        found = super().weights()
        for path, layer in self._quantised.items():
            found[_inside(path, "weight")] = quantised.weight_of(layer)
            for part in quantised.PACKED[1:]:
                found.pop(_inside(path, part), None)
        return found

    def as_saved(self) -> Tensors:
        return super().weights()

    def float_settings(self) -> Tensors:
        parameters = self.tensors(self.model)
        return super().float_settings() | {
            path: Computed(member.shape, dtype, partial(from_mlx, member))
            for path, member in _members(self.model).items()
            if path not in parameters and (dtype := dtype_of(member)) and is_float(dtype)
        }

    def settings(self, layer: str) -> dict[str, Any]:
        return {key: value for key, value in super().settings(layer).items() if key != "_training"}

    def quantisation_obstacle(self) -> str:
        return quantised.obstacle(self._quantised)

    def dtype_of(self, value: Any) -> DType | None:
        return dtype_of(value)

    def to_numpy(self, tensor: Any) -> Array:
        return from_mlx(tensor)

    def from_numpy(self, values: Array) -> Any:
        return to_mlx(values)

    def assign(self, tensor: Any, values: Array) -> None:
        tensor[...] = to_mlx(values)
        mx.eval(tensor)

    def load(self, weights: Arrays) -> None:
        packed = (_inside(path, "weight") for path in self._quantised)
        if floats := [name for name in packed if name in weights and is_float(weights[name].dtype)]:
            raise PortamentoError(
                f"{some(floats)} is quantised in the model, so can't take float values",
                "Load the weights first, and call mlx.nn.quantize afterwards.",
            )
        super().load(weights)

    def is_module(self, value: Any) -> bool:
        return isinstance(value, nn.Module)

    def signature_of(self, model: Any) -> Callable[..., Any]:
        return model

    def holding(self, tensor: Any, values: Array) -> Any:
        zero_with_its_gradient = mx.where(mx.isfinite(tensor), tensor - mx.stop_gradient(tensor), 0)
        return to_mlx(values) + zero_with_its_gradient

    def deliver(self, hooks: Hooks, layer: str, tensor: Any) -> Any:
        try:
            mx.eval(tensor)
        except ValueError as error:
            if "function transformations" not in str(error):
                raise
            return tensor  # under vmap, a layer has no values yet
        return super().deliver(hooks, layer, tensor)

    def unseen(self) -> AbstractContextManager[Any]:
        return unheard()

    def recording(self, recorder: Recorder) -> AbstractContextManager[Any]:
        return taping(recorder, self._sources)

    @contextmanager
    def intercepted(self, overrides: Overrides) -> Iterator[Callable[[], bool]]:
        with ExitStack() as scope:
            drew_for_itself = scope.enter_context(shared_noise(overrides.precise, self._sources))
            if overrides.dtype and (narrow := self.widened(overrides)):
                scope.enter_context(widening(narrow, overrides.dtype.name, self._sources))
            yield drew_for_itself

    @contextmanager
    def session(self, hooks: Hooks, overrides: Overrides) -> Iterator[Any]:
        """On the caller's own modules, since a compiled or bound method would not follow a copy."""
        model = self.model
        modules = {"": model} | self.modules(model)
        with ExitStack() as undo:
            undo.enter_context(uncompiled())
            undo.enter_context(mx.stream(mx.cpu if overrides.precise else self._device))  # no GPU has float64
            snapshot = Snapshot(undo, self._stand_ins(overrides))
            for module in reversed(modules.values()):
                undo.callback(object.__setattr__, module, "__class__", type(module))
                snapshot.keep(module)
            snapshot.keep_modules(modules.values())
            snapshot.keep(self.harness.constants)
            self._dequantise(overrides)
            if overrides.evaluate:
                model.eval()
            self.apply_settings(model, overrides)
            for path, module in modules.items():
                if hooks.active and path in self.names and callable(module):
                    vars(module)["_reports_to"] = self.names[path], hooks
                    object.__setattr__(module, "__class__", _reporting(module.__class__))
            yield model

    def _stand_ins(self, overrides: Overrides) -> Callable[[Any], Any]:
        """Each array gets another object for the run, since `+=` changes one in place."""
        narrow = self.widened(overrides)
        given = {
            id(tensor): overrides.weights[name]
            for path, tensor in self.tensors(self.model).items()
            if (name := self.public_name(path)) in overrides.weights and tensor.dtype != mx.uint32
        }

        def stand_in(value: Any) -> Any:
            if not isinstance(value, mx.array):
                return None
            widens = overrides.dtype and dtype_name(value.dtype) in narrow
            dtype = getattr(mx, overrides.dtype.name) if overrides.dtype and widens else value.dtype
            return (to_mlx(given[id(value)]) if id(value) in given else value).astype(dtype)

        return stand_in

    def _dequantise(self, overrides: Overrides) -> None:
        names = {path: _inside(path, "weight") for path in self._quantised}
        wanted = [path for path, name in names.items() if overrides.dtype or name in overrides.weights]
        if wanted and (obstacle := self.quantisation_obstacle()):
            raise CannotRun(obstacle)
        for path in wanted:
            layer = self._quantised[path]
            values = overrides.weights.get(names[path])
            values = quantised.weight_of(layer).read() if values is None else values
            quantised.become_float(layer, to_mlx(values).astype(layer.scales.dtype))

    def differentiate(self, model: Any, losses: Callable[[Any], dict[str, Any]]) -> tuple[Arrays, Arrays]:
        def objective() -> tuple[Any, dict[str, Any]]:
            values = losses(model)
            return next(iter(values.values())), values

        (_, values), gradients = nn.value_and_grad(model, objective)()
        found = {path: from_mlx(gradient) for path, gradient in tree_flatten(gradients)}
        return {name: from_mlx(value) for name, value in values.items()}, found
