"""Run a `torch.nn.Module`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from portamento.errors import PortamentoError
from portamento.model import Arrays, Overrides
from portamento.backends.modules import Harness, Hooks, ModuleRunner
from portamento.tensors import Array
from portamento.tensors.dtypes import DTYPES, EXTENDED, DType


def to_torch(values: Array) -> torch.Tensor:
    """Shares the array's memory where it can."""
    values = np.require(values, requirements=["C", "W"])
    if values.dtype.name in EXTENDED:
        return torch.from_numpy(values.view(f"u{values.itemsize}")).view(getattr(torch, values.dtype.name))
    return torch.from_numpy(values)


def from_torch(tensor: torch.Tensor) -> Array:
    """A copy."""
    copy = tensor.detach().resolve_conj().to("cpu", copy=True, memory_format=torch.contiguous_format)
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


@contextmanager
def _full_precision() -> Iterator[None]:
    """TF32 keeps 10 bits of each factor, a thousand times the noise that we measure."""
    backends = torch.backends
    switches = [backends.cuda.matmul, backends.cudnn]
    key, off = ("allow_tf32", False)
    if hasattr(backends.cudnn, "conv"):
        switches = [backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn]
        key, off = ("fp32_precision", "ieee")  # type: ignore[assignment]
    with ExitStack() as undo:
        for switch in switches:
            undo.callback(setattr, switch, key, getattr(switch, key))
            setattr(switch, key, off)
        yield


def _restore(mapping: Any, saved: dict[str, Any]) -> None:
    if isinstance(mapping, dict):
        mapping.clear()
    for key, value in saved.items():
        mapping[key] = value


class TorchRunner(ModuleRunner):
    framework = "torch"

    def __init__(self, model: torch.nn.Module, harness: Harness) -> None:
        super().__init__(model, harness, torch.__version__)
        own = next((tensor.device for tensor in model.parameters()), torch.device("cpu"))
        self._device = find_device(harness.device) if harness.device else own
        self.training = any(module.training for module in model.modules())
        if self._device.type != "cpu":
            self.description += f" on {self._device}"

    def modules(self, model: Any) -> dict[str, Any]:
        return {path: m for path, m in model.named_modules() if path and "parametrizations" not in path.split(".")}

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

    @contextmanager
    def session(self, hooks: Hooks, overrides: Overrides) -> Iterator[Any]:
        with ExitStack() as undo:
            undo.enter_context(torch.random.fork_rng([self._device] if self._device.type == "cuda" else []))
            if self._device.type == "cuda":
                undo.enter_context(_full_precision())
            if overrides.precise:
                undo.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(torch.float64)
            self._swap_tensors(overrides, undo)
            if overrides.evaluate:
                self.model.eval()
            self.apply_settings(self.model, overrides)
            for path, module in self.modules(self.model).items():
                if hooks.active and path in self.names and not isinstance(module, torch.jit.ScriptModule):
                    self._hook(module, self.names[path], hooks, undo)
            yield self.model

    @staticmethod
    def _hook(module: Any, name: str, hooks: Hooks, undo: ExitStack) -> None:
        before = module.register_forward_pre_hook(lambda _, a, k: hooks.before(name, a, k), with_kwargs=True)
        after = module.register_forward_hook(lambda _, args, result: hooks.after(name, result))
        undo.callback(before.remove)
        undo.callback(after.remove)

    def _swap_tensors(self, overrides: Overrides, undo: ExitStack) -> None:
        """Run on stand-ins for the model's tensors, so that its own keep their values and gradients.

        A deep copy would be simpler, but doubles the memory and fails on old-style weight norm.
        """
        edits = {
            id(tensor): to_torch(overrides.weights[name].copy()).to(tensor.dtype)
            for path, tensor in self.tensors(self.model).items()
            if (name := self.public_name(path)) in overrides.weights
        }
        swapped: dict[int, Any] = {}

        def stand_in(tensor: Any) -> Any:
            if id(tensor) not in swapped:
                dtype = getattr(torch, overrides.dtype.name) if overrides.dtype and tensor.is_floating_point() else tensor.dtype
                learned = isinstance(tensor, torch.nn.Parameter)
                # Embeddings with max_norm rewrite their parameter; all else that a run changes is a buffer.
                value = edits.get(id(tensor), tensor).detach().to(self._device, dtype, copy=not learned or rewrites)
                swapped[id(tensor)] = torch.nn.Parameter(value, tensor.requires_grad) if learned else value
            return swapped[id(tensor)]

        for module in self.model.modules():
            rewrites = getattr(module, "max_norm", None) is not None
            if isinstance(module, torch.jit.ScriptModule):
                undo.callback(partial(setattr, module, "training", module.training))
            for mapping in (vars(module), module._parameters, module._buffers):
                saved = dict(mapping.items())
                undo.callback(_restore, mapping, saved)
                for key, value in saved.items():
                    if isinstance(value, torch.Tensor):
                        mapping[key] = stand_in(value)
            if isinstance(module, torch.nn.RNNBase):
                module._init_flat_weights()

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
