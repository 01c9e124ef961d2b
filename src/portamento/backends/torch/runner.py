"""Run a `torch.nn.Module`."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from portamento.backends.modules import Harness, Hooks, ModuleRunner
from portamento.backends.recorder import Recorder
from portamento.backends.torch import quantised
from portamento.backends.torch.constants import ConstantFinder
from portamento.backends.torch.noise import draws_in_script, shared_noise
from portamento.backends.torch.precision import widening, without_tf32
from portamento.backends.torch.state import swap_tensors
from portamento.backends.torch.tape import Taping
from portamento.errors import PortamentoError, some
from portamento.model import PLAIN, Arrays, CannotRun, Overrides
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import DTYPES, EXTENDED, HALVES, DType

_PLAIN_LAYERS = (torch.nn.Linear, torch.nn.Embedding, torch.nn.MultiheadAttention, torch.nn.modules.conv._ConvNd)
_LARGE_BYTES = 2**20


def to_torch(values: Array) -> torch.Tensor:
    """Shares the array's memory where it can."""
    values = np.require(values, requirements=["C", "W"])
    if values.dtype.name in EXTENDED:
        return torch.from_numpy(values.view(f"u{values.itemsize}")).view(getattr(torch, values.dtype.name))
    return torch.from_numpy(values)


def from_torch(tensor: torch.Tensor) -> Array:
    """A copy."""
    copy = tensor.detach().resolve_conj().resolve_neg().to("cpu", copy=True, memory_format=torch.contiguous_format)
    dtype = DTYPES[str(copy.dtype).removeprefix("torch.")]
    if dtype.name in EXTENDED:
        return copy.view({1: torch.uint8, 2: torch.int16}[dtype.itemsize]).numpy().view(dtype)
    return copy.numpy()


def find_device(name: str) -> torch.device:
    try:
        device = torch.device(name.replace("gpu", "cuda"))
    except RuntimeError as error:
        raise PortamentoError(f"--device {name} is not a device", "Use cpu, cuda or cuda:N.") from error
    if device.type not in ("cpu", "cuda"):
        raise PortamentoError(f"--device {name} is not supported", "Use cpu, cuda or cuda:N.")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise PortamentoError(
            f"--device {name} needs a CUDA GPU, and torch {torch.__version__} sees {torch.cuda.device_count()}",
            "Use --device cpu, or run `portamento trace` on a machine with a GPU and verify against that file.",
        )
    return device


class TorchRunner(ModuleRunner):
    framework = "torch"
    _differentiating = False

    def __init__(self, model: torch.nn.Module, harness: Harness) -> None:
        self._quantised = quantised.quantised_layers(model)
        super().__init__(model, harness, torch.__version__)
        own = next((tensor.device for tensor in model.parameters()), torch.device("cpu"))
        self._device = find_device(harness.device) if harness.device else own
        self.training = any(module.training for module in model.modules())
        if self._device.type != "cpu":
            self.description += f" on {self._device}"

    def modules(self, model: Any) -> dict[str, Any]:
        packed = {id(inner) for layer in self._quantised.values() for inner in layer.modules() if inner is not layer}
        return {
            path: module
            for path, module in model.named_modules()
            if path and "parametrizations" not in path.split(".") and id(module) not in packed
        }

    def tensors(self, model: Any) -> dict[str, Any]:
        return dict(model.named_parameters()) | dict(model.named_buffers())

    def dtype_of(self, value: Any) -> DType | None:
        plain = isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested
        return DTYPES.get(str(value.dtype).removeprefix("torch.")) if plain else None

    def to_numpy(self, tensor: Any) -> Array:
        return from_torch(tensor)

    def from_numpy(self, values: Array) -> Any:
        return to_torch(values.copy()).to(self._device)

    def assign(self, tensor: Any, values: Array) -> None:
        with torch.no_grad():
            tensor.copy_(to_torch(values))

    def inference(self) -> AbstractContextManager[Any]:
        return torch.no_grad()

    def unseen(self) -> AbstractContextManager[Any]:
        return torch._C.DisableTorchFunction()

    def recording(self, recorder: Recorder) -> AbstractContextManager[Any]:
        return Taping(recorder, to_torch, from_torch)

    def holding(self, tensor: Any, values: Array) -> Any:
        twin = tensor.clone()  # with the same strides, on which a later `view` depends
        twin.data.copy_(to_torch(values))
        return twin

    def is_module(self, value: Any) -> bool:
        return isinstance(value, torch.nn.Module)

    def as_tensor(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return None
        if value.is_nested:
            value = torch.nested.to_padded_tensor(value, 0.0)
        if value.is_quantized:
            return value.dequantize()
        return value.to(torch.complex64) if value.dtype == torch.complex32 else value.to_dense()

    def signature_of(self, model: Any) -> Callable[..., Any]:
        if not isinstance(model, torch.jit.ScriptModule) or not model._c._has_method("forward"):
            return super().signature_of(model)
        declared = model._c._get_method("forward").schema.arguments[1:]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        stub: Any = partial(model)
        stub.__signature__ = inspect.Signature([inspect.Parameter(one.name, kind, default=None) for one in declared])
        return stub

    def halves(self) -> set[str]:
        """A float32 model doesn't become a half one by keeping a table in half."""
        learned = {str(one.dtype).removeprefix("torch.") for one in self.model.parameters() if one.is_floating_point()}
        return learned.intersection(HALVES) if learned else super().halves()

    def weights(self) -> Tensors:
        return super().weights() | self._packed_weights

    @cached_property
    def _packed_weights(self) -> Tensors:
        return {self.public_name(path): tensor for path, tensor in quantised.weights_of(self._quantised).items()}

    def quantisation_obstacle(self) -> str:
        return quantised.obstacle(self._quantised)

    def dequantised(self) -> Callable[[], Any] | None:
        return partial(quantised.dequantised, self.model) if self._quantised else None

    def constants(self, inputs: Arrays, overrides: Overrides = PLAIN) -> Tensors:
        dtype = overrides.dtype or self._input_dtype(inputs)
        hooks = Hooks(self, inputs, None, overrides)
        with self._prepared(hooks, overrides, dtype, protect=True) as model, self.inference():
            fed = self._fed(inputs, dtype)
            finder = ConstantFinder(fed.values(), self.tensors(model).values(), from_torch)
            self._call(model, fed, overrides, within=finder)
        return self.float_settings() | finder.found()

    @cached_property
    def _draws_in_script(self) -> bool:
        return draws_in_script(self.model)

    @contextmanager
    def intercepted(self, overrides: Overrides) -> Iterator[Callable[[], bool]]:
        with ExitStack() as scope:
            if "torch._dynamo" in sys.modules:  # or a compiled model would compile our hooks and modes into itself
                scope.enter_context(torch.compiler.set_stance("force_eager"))
            drew_for_itself = scope.enter_context(shared_noise(self._device, self._draws_in_script))
            if overrides.dtype and (narrow := self.widened(overrides)):
                scope.enter_context(widening(narrow, overrides.dtype.name))
            yield drew_for_itself

    @contextmanager
    def session(self, hooks: Hooks, overrides: Overrides) -> Iterator[Any]:
        if packed := [name for name in overrides.weights if name in self._packed_weights]:
            raise CannotRun(f"{some(packed)} is packed, and can't be replaced")
        edits = {
            id(tensor): to_torch(overrides.weights[name])
            for path, tensor in self.tensors(self.model).items()
            if (name := self.public_name(path)) in overrides.weights
        }
        with ExitStack() as undo:
            if self._device.type == "cuda":
                undo.enter_context(without_tf32())
            changed = edits or overrides.dtype or overrides.settings or overrides.evaluate or self.harness.device
            if changed or self.training or not self.harness.owned:
                place = partial(self._place, overrides, self._widened_in_use() if overrides.precise else set())
                swap_tensors(self.model, self.harness.constants, edits, place, undo)
            if overrides.evaluate:
                self.model.eval()
            self.apply_settings(self.model, overrides)
            for path, module in self.modules(self.model).items():
                if hooks.active and path in self.names and not isinstance(module, torch.jit.ScriptModule):
                    self._hook(module, self.names[path], hooks, undo)
            yield self.model

    def _widened_in_use(self) -> set[int]:
        """Large weights, by id, that only their own layer reads. `widening` makes each float64 for that one call."""
        layers = (module for module in self.model.modules() if isinstance(module, _PLAIN_LAYERS))
        weights = (weight for layer in layers for weight in layer.parameters(recurse=False))
        large = {id(weight) for weight in weights if weight.dtype == torch.float32 and weight.nbytes > _LARGE_BYTES}
        # A gradient is rounded to the dtype of its weight.
        return set() if self._differentiating else large

    def gradients(self, inputs: Arrays, overrides: Overrides = PLAIN) -> tuple[Arrays, Arrays]:
        self._differentiating = True
        try:
            return super().gradients(inputs, overrides)
        finally:
            self._differentiating = False

    def _place(self, overrides: Overrides, as_it_is: set[int], tensor: Any) -> tuple[torch.device, torch.dtype]:
        device = self._device if self.harness.device else tensor.device
        if overrides.dtype and tensor.is_floating_point() and id(tensor) not in as_it_is:
            return device, getattr(torch, overrides.dtype.name)
        return device, torch.complex128 if overrides.precise and tensor.is_complex() else tensor.dtype

    @staticmethod
    def _hook(module: Any, name: str, hooks: Hooks, undo: ExitStack) -> None:
        before = module.register_forward_pre_hook(lambda _, a, k: hooks.before(name, a, k), with_kwargs=True)
        after = module.register_forward_hook(lambda _, args, result: hooks.after(name, result))
        undo.callback(before.remove)
        undo.callback(after.remove)

    def differentiate(self, model: Any, losses: Callable[[Any], dict[str, Any]]) -> tuple[Arrays, Arrays]:
        learned = {path: tensor for path, tensor in model.named_parameters() if tensor.requires_grad}
        # cuDNN's recurrent layers have no backward pass outside training mode.
        with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
            values = losses(model)
            found = torch.autograd.grad(next(iter(values.values())), list(learned.values()), allow_unused=True)
        gradients = dict(zip(learned, found, strict=True))
        return {name: self.to_numpy(value) for name, value in values.items()}, {
            path: self.to_numpy(torch.zeros_like(tensor) if gradients.get(path) is None else gradients[path].to_dense())
            for path, tensor in model.named_parameters()
        }
