"""A live model at rest: its layers, weights and settings, under the names that a verdict uses."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np

from portamento.backends.harness import Harness
from portamento.model import Arrays, Layer, Overrides, Runner
from portamento.model.residency import make_room
from portamento.tensors import Array, Computed, Held, Tensors
from portamento.tensors.dtypes import FLOAT32, DType, is_float, is_half


class ModuleTree(Runner):
    def __init__(self, model: Any, harness: Harness, version: str) -> None:
        self._model, self.harness = model, harness
        self.description = harness.description or f"{self.framework} {version} {type(model).__name__}"
        self.stand_in, self.padding_caveat = harness.stand_in, harness.padding_caveat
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
        if harness.load:
            self._nbytes = sum(tensor.nbytes for tensor in self._described(model).values())
            make_room(self._nbytes, self)

    @property
    def model(self) -> Any:
        if self.harness.load:
            make_room(self._nbytes, self)
            if self._model is None:
                self._model = self.harness.load()
        return self._model

    def unload(self) -> None:
        self._model = None
        for cached in ("_modules", "_tensors"):
            vars(self).pop(cached, None)

    @cached_property
    def _modules(self) -> dict[str, Any]:
        modules = self.modules(self.model)
        return {name: modules[path] for path, name in self.names.items()} | {"": self.model}

    @cached_property
    def _tensors(self) -> dict[str, Any]:
        return self.tensors(self.model)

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
    def assign(self, tensor: Any, values: Array) -> None:
        """Overwrite one of `holders` in place."""

    def float_dtypes(self) -> list[DType]:
        """Those of its tensors, in the order in which they first come."""
        dtypes = map(self.dtype_of, self.tensors(self.model).values())
        return list(dict.fromkeys(dtype for dtype in dtypes if dtype and is_float(dtype)))

    def halves(self) -> set[str]:
        """The half-precision dtypes that the model is meant to compute in."""
        return {dtype.name for dtype in self.float_dtypes() if is_half(dtype)}

    def quantisation_obstacle(self) -> str:
        """Why `dequantised` can't be had."""
        return ""

    def dequantised(self) -> Callable[[], Any] | None:
        """Makes a model with float layers in place of the quantised ones. None if it has none of those."""
        return None

    def public_name(self, path: str) -> str:
        """A tensor's name, below the name that the harness gives its nearest tapped module."""
        owner = path
        while owner and owner not in self.names:
            owner = owner.rpartition(".")[0]
        return self.names[owner] + path[len(owner) :] if owner else path

    def weights(self) -> Tensors:
        return self._described(self.model)

    def as_saved(self) -> Tensors:
        """Its weights in the form that `load` takes, which for a quantised layer may be packed."""
        return self.weights()

    def _described(self, model: Any) -> Tensors:
        def reader(path: str, tensor: Any) -> Callable[[], Array]:
            if self.harness.load:  # to hold on to the tensor would keep it from being unloaded
                return lambda: self.to_numpy(self._tensors[path])
            return partial(self.to_numpy, tensor)

        return {
            self.public_name(path): Computed(tuple(tensor.shape), dtype, reader(path, tensor))
            for path, tensor in self.tensors(model).items()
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
        layer = _module_name(layer)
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
        layer = _module_name(layer)
        attributes = vars(self._modules[layer]) if layer in self._modules else {}
        return {key: value for key, value in attributes.items() if type(value) in (int, float, bool, str)}

    def apply_settings(self, model: Any, overrides: Overrides) -> None:
        modules = {self.names.get(path): module for path, module in self.modules(model).items()} | {"": model}
        for layer, changes in overrides.settings.items():
            vars(modules[_module_name(layer)]).update(changes)

    def float_settings(self) -> Tensors:
        """The layers' float attributes, and the float arrays that they hold outside their weights."""
        found: Tensors = {}
        for layer, module in self._modules.items():
            attributes: Mapping[str, Any] = vars(module)
            for key, value in attributes.items():
                name = f"{layer}.{key}" if layer else key
                dtype = value.dtype if isinstance(value, np.ndarray) else self.dtype_of(value)
                if isinstance(value, (float, np.floating)):
                    found[name] = scalar(float(value))
                elif dtype and is_float(dtype):
                    read: Any = np.array if isinstance(value, np.ndarray) else self.to_numpy
                    found[name] = Computed(tuple(value.shape), dtype, partial(read, value))
        return found


def scalar(value: float) -> Held:
    """A Python number, as a float32 model computes with it."""
    with np.errstate(over="ignore"):
        return Held(np.array(value, FLOAT32))


def _module_name(layer: str) -> str:
    return "" if layer.startswith("output/") else layer.partition("#")[0]
