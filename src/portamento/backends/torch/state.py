"""Run a torch model on stand-ins for its tensors, so that its own keep their values and gradients.

A deep copy would be simpler, but doubles the memory and fails on old-style weight norm.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from portamento.backends.state import Snapshot
from portamento.backends.torch.noise import name_of

_COPIED_BYTES = 64 * 1024  # a larger parameter lends its memory, and is copied only if the run writes to it
_ASSIGNMENTS = {f"__i{verb}__" for verb in ("add", "sub", "mul", "div", "truediv", "pow", "mod", "and", "or", "xor")}


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, (tuple, list)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def written_by(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call of the function so named changes."""
    in_place = name.endswith("_") and not name.endswith("__")
    if in_place or name == "__setitem__" or name in _ASSIGNMENTS or kwargs.get("inplace"):
        return tensors_in(args[0] if args else next(iter(kwargs.values()), None))
    if name in ("embedding", "embedding_bag") and kwargs.get("max_norm") is not None:
        return tensors_in(args[1])
    return tensors_in(kwargs["out"]) if "out" in kwargs else []


def memory_of(tensor: torch.Tensor) -> Any:
    """One object for a tensor and all its views."""
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


class _Lent(TorchFunctionMode):
    """Saves a parameter whose memory the run shares, just before the run first writes to it."""

    def __init__(self, undo: ExitStack) -> None:
        super().__init__()
        self._undo = undo
        self._lent: dict[int, Any] = {}

    def lend(self, tensor: torch.Tensor) -> None:
        memory = memory_of(tensor)
        self._lent[id(memory)] = memory

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        for target in written_by(name_of(function), args, kwargs):
            if (memory := self._lent.pop(id(memory_of(target)), None)) is not None:
                self._undo.callback(memory.copy_, memory.clone())
        return function(*args, **kwargs)


def swap_tensors(
    model: torch.nn.Module,
    arguments: Any,
    edits: Mapping[int, torch.Tensor],
    place: Callable[[torch.Tensor], tuple[torch.device, torch.dtype]],
    undo: ExitStack,
) -> None:
    """`edits` are other values for tensors, by their id. `place` says where and in what each is to be held."""
    lent = _Lent(undo)

    def stand_in(tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return None
        if tensor.is_meta:  # transformers leaves some behind as it loads, and they have no values to keep
            return tensor
        learned = isinstance(tensor, torch.nn.Parameter)
        source = edits.get(id(tensor), tensor).data
        shares = learned and source.layout == torch.strided and source.nbytes > _COPIED_BYTES
        value = source.to(*place(tensor), copy=not shares)
        if value is source:
            lent.lend(value)
        return torch.nn.Parameter(value, tensor.requires_grad) if learned else value

    modules = list(model.modules())
    snapshot = Snapshot(undo, stand_in)
    snapshot.keep_modules(modules)
    snapshot.keep(arguments)
    for module in modules:
        if isinstance(module, torch.jit.ScriptModule):
            _keep_scripted(module._c, snapshot, undo)
        elif isinstance(module, torch.nn.RNNBase):
            module._init_flat_weights()
    undo.enter_context(lent)


def _keep_scripted(module: Any, snapshot: Snapshot, undo: ExitStack) -> None:
    """TorchScript keeps a module's attributes outside Python, and hands out copies of its lists and dicts."""
    for name, value in torch._C._jit_debug_module_iterators(module)["named_attributes"]:
        if "." not in name and not isinstance(value, (torch.ScriptObject, torch.ScriptModule)):
            undo.callback(module.setattr, name, value)
            module.setattr(name, snapshot.keep(module.getattr(name)))
