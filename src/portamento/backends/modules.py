"""What the runners of live PyTorch, Paddle and Flax models have in common."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np

from portamento.backends.structure import call_with, leaves
from portamento.errors import PortamentoError, first_line
from portamento.model import PLAIN, Arrays, CannotRun, Layer, Overrides, Runner, Tap
from portamento.tensors import Array, Computed, Tensors
from portamento.tensors.dtypes import DType, is_float


@dataclass(frozen=True)
class Harness:
    """How to drive a model. The defaults suit one that we know nothing about."""

    description: str = ""
    stand_in: bool = False
    padding_caveat: str = ""
    device: str | None = None
    owned: bool = False
    """The model is ours, so a plain run needs no copy to protect it."""
    forward: Callable[..., Any] | None = None
    """Called with the model and the inputs by name, in place of the model itself."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that aren't arrays."""
    layers: Mapping[str, tuple[str, str]] | None = None
    """The modules to tap, by path: the name to give each, and its role. None taps them all."""
    crop: Callable[[str, Array, Arrays], Array] | None = None
    """Removes what the model itself padded: called with a layer's role, its output and the inputs."""
    auxiliary: Collection[str] = frozenset()
    """Outputs that a port may leave out."""


class _Reached(BaseException):
    """Ends a run at the layer that was asked for. Not an Exception, so that no model catches it."""


class Hooks:
    """One run's taps and feeds."""

    def __init__(self, runner: "ModuleRunner", inputs: Arrays, tap: Tap | None, overrides: Overrides) -> None:
        self._runner, self._inputs, self._tap, self._trial = runner, inputs, tap, overrides
        self._entered: Counter[str] = Counter()
        self._heard: Counter[str] = Counter()
        self.active = tap is not None or bool(overrides.feed)

    def before(self, layer: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        self._entered[layer] += 1
        name = _nth(layer, self._entered[layer])
        if name not in self._trial.feed and name not in self._trial.watch:
            return args, kwargs
        first = self._runner.first_float((args, kwargs))
        if first is None:
            return args, kwargs
        fed = self._runner.like(self._trial.feed[name], first) if name in self._trial.feed else first
        if name in self._trial.watch:
            self._runner.deliver(self, f"{name}<", fed)
        # Self-attention is handed one tensor three times.
        return (
            tuple(fed if arg is first else arg for arg in args),
            {key: fed if arg is first else arg for key, arg in kwargs.items()},
        )

    def after(self, layer: str, result: Any) -> None:
        if self._tap and (first := self._runner.first_float(result)) is not None:
            self._runner.deliver(self, layer, first)

    def hear(self, layer: str, values: Array, may_stop: bool = True) -> None:
        self._heard[layer] += 1
        name = _nth(layer, self._heard[layer])
        if crop := self._runner.harness.crop:
            values = crop(self._runner.layer(layer.removesuffix("<")).role or "", values, self._inputs)
        if self._tap:
            self._tap(name, values)
        if may_stop and name == self._trial.until:
            raise _Reached


def _nth(layer: str, call: int) -> str:
    return layer if call == 1 else f"{layer}#{call}"


class ModuleRunner(Runner):
    def __init__(self, model: Any, harness: Harness, version: str) -> None:
        self.model, self.harness = model, harness
        self.description = harness.description or f"{self.framework} {version} {type(model).__name__}"
        self.stand_in, self.padding_caveat = harness.stand_in, harness.padding_caveat
        self.auxiliary = set(harness.auxiliary)
        modules = self.modules(model)
        parents = {path[:end] for path in modules for end, char in enumerate(path) if char == "."}
        known = harness.layers
        self.names = {
            path: path if known is None else known[path][0] for path in modules if known is None or path in known
        }
        self.layers = {
            name: Layer(type(modules[path]).__name__, path not in parents, known[path][1] if known else None)
            for path, name in self.names.items()
        }
        self._modules = {name: modules[path] for path, name in self.names.items()} | {"": model}

    @abstractmethod
    def modules(self, model: Any) -> dict[str, Any]:
        """Every submodule by path, without the model itself."""

    @abstractmethod
    def tensors(self, model: Any) -> dict[str, Any]:
        """Parameters and buffers by path."""

    @abstractmethod
    def dtype_of(self, value: Any) -> DType | None:
        """None if the value is not a tensor of this framework."""

    @abstractmethod
    def to_numpy(self, tensor: Any) -> Array:
        """A copy that later in-place operations can't reach."""

    @abstractmethod
    def from_numpy(self, values: Array) -> Any: ...

    @abstractmethod
    def assign(self, tensor: Any, values: Array) -> None:
        """Overwrite one of `holders` in place."""

    @abstractmethod
    def session(self, hooks: Hooks, overrides: Overrides) -> AbstractContextManager[Any]:
        """The model as the trial has it, with the hooks on. Afterwards the caller's model is as it was."""

    @abstractmethod
    def differentiate(self, model: Any, losses: Callable[[Any], dict[str, Any]]) -> tuple[Arrays, Arrays]:
        """The losses' values, and the first one's gradients by parameter path."""

    def inference(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def sin(self, tensor: Any) -> Any:
        return tensor.sin()

    def deliver(self, hooks: Hooks, layer: str, tensor: Any) -> None:
        hooks.hear(layer, self.to_numpy(tensor))

    def like(self, values: Array, tensor: Any) -> Any:
        return self.from_numpy(values.astype(self.dtype_of(tensor)))

    def first_float(self, value: Any) -> Any:
        return next((leaf for _, leaf in leaves(value) if (dtype := self.dtype_of(leaf)) and is_float(dtype)), None)

    def public_name(self, path: str) -> str:
        """A tensor's name, below the name that the harness gives its nearest tapped module."""
        owner = path
        while owner and owner not in self.names:
            owner = owner.rpartition(".")[0]
        return self.names[owner] + path[len(owner) :] if owner else path

    def weights(self) -> Tensors:
        return {
            self.public_name(path): Computed(tuple(tensor.shape), dtype, partial(self.to_numpy, tensor))
            for path, tensor in self.tensors(self.model).items()
            if (dtype := self.dtype_of(tensor))
        }

    def holders(self) -> dict[str, Any]:
        return self.tensors(self.model)

    def load(self, weights: Arrays) -> None:
        """The one call that changes the caller's model."""
        tensors = self.tensors(self.model)
        for path, holder in self.holders().items():
            if path in weights:
                self.assign(holder, weights[path].astype(self.dtype_of(tensors[path])))

    def weights_of(self, layer: str) -> list[str]:
        layer = layer.partition("#")[0]
        layer = "" if layer.startswith("output/") else layer
        # torch's attention uses its out_proj's weights without calling it.
        packed = self.layer(layer).kind == "MultiheadAttention"
        owners = {layer, f"{layer}.out_proj"} if packed else {layer}
        return [name for name, owner in self._owners.items() if owner in owners]

    @cached_property
    def _owners(self) -> dict[str, str]:
        """The innermost tapped layer around each float tensor."""
        found = {}
        for name in (name for name, tensor in self.weights().items() if is_float(tensor.dtype)):
            owner = name.rpartition(".")[0]
            while owner and owner not in self.layers:
                owner = owner.rpartition(".")[0]
            found[name] = owner
        return found

    def settings(self, layer: str) -> dict[str, Any]:
        layer = "" if layer.startswith("output/") else layer.partition("#")[0]
        attributes = vars(self._modules[layer]) if layer in self._modules else {}
        return {key: value for key, value in attributes.items() if type(value) in (int, float, bool, str)}

    def apply_settings(self, model: Any, overrides: Overrides) -> None:
        modules = {self.names.get(path): module for path, module in self.modules(model).items()} | {"": model}
        for layer, changes in overrides.settings.items():
            vars(modules["" if layer.startswith("output/") else layer.partition("#")[0]]).update(changes)

    def _outputs(self, model: Any, inputs: Arrays, overrides: Overrides) -> dict[str, Any]:
        fed = {
            name: self.from_numpy(
                values.astype(overrides.dtype) if overrides.dtype and is_float(values.dtype) else values
            )
            for name, values in inputs.items()
        }
        if self.harness.forward:
            result = self.harness.forward(model, **fed)
        else:
            result = call_with(model, getattr(model, "forward", model), {**fed, **self.harness.constants})
        return {name or "output": leaf for name, leaf in leaves(result) if self.dtype_of(leaf)}

    @contextmanager
    def _guarded(self, hooks: Hooks, overrides: Overrides, guarded: bool = False) -> Iterator[Any]:
        try:
            plain = self.harness.owned and not (hooks.active or overrides.alters or self.harness.device or guarded)
            with nullcontext(self.model) if plain else self.session(hooks, overrides) as model:
                yield model
        except (PortamentoError, CannotRun, OSError, MemoryError):
            raise
        except Exception as error:  # the model is the user's code, and may raise anything
            raise CannotRun(first_line(error)) from error

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        try:
            with self._guarded(Hooks(self, inputs, tap, overrides), overrides) as model, self.inference():
                return {name: self.to_numpy(leaf) for name, leaf in self._outputs(model, inputs, overrides).items()}
        except _Reached:
            return {}

    def gradients(self, inputs: Arrays, overrides: Overrides = PLAIN) -> tuple[Arrays, Arrays]:
        def losses(model: Any) -> dict[str, Any]:
            outputs = self._outputs(model, inputs, overrides)
            floats = {name: leaf for name, leaf in outputs.items() if self.first_float(leaf) is not None}
            if own := [name for name, leaf in floats.items() if is_loss(name, tuple(leaf.shape))]:
                return {name: floats[name].sum() for name in sorted(own, key=lambda name: name != "loss")}
            # No layout changes this, and unlike a sum or a sum of squares, no final norm makes it constant.
            return {"loss": self.sin(next(iter(floats.values())) + 1).mean()}

        with self._guarded(Hooks(self, inputs, None, overrides), overrides, guarded=True) as model:
            values, gradients = self.differentiate(model, losses)
        return values, {self.public_name(path): np.asarray(gradient) for path, gradient in gradients.items()}


def is_loss(name: str, shape: tuple[int, ...]) -> bool:
    return "acc" not in name and (not shape or (shape == (1,) and "loss" in name))
