"""A copy of the user's module, as it computes at inference. Exporters get this, and never the module itself."""

import copy
import io
import threading
from types import ModuleType

import torch
from torch.nn.utils import parametrize
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from portamento.errors import PortamentoError, first_line

_SHARED = (ModuleType, io.IOBase, type(threading.Lock()), type(threading.RLock()))


def inference_copy(model: torch.nn.Module) -> torch.nn.Module:
    """On the CPU, in float32 and evaluation mode, and with each parametrised weight computed once and for all."""
    # The older weight norm leaves a computed tensor on its layer, which deepcopy refuses.
    computed = (value for module in model.modules() for value in vars(module).values() if torch.is_tensor(value))
    memo = {id(tensor): tensor.detach().clone() for tensor in computed if not tensor.is_leaf}
    memo |= {id(value): value for module in model.modules() for value in _uncopyable(module)}
    try:
        with torch.no_grad():  # a scripted layer's weights are cloned, and would hang from the user's
            twin = copy.deepcopy(model, memo)
    except (RuntimeError, TypeError) as error:
        raise PortamentoError(
            f"a copy of the model is exported, and this one can't be copied ({first_line(error)})",
            "Give a module that holds only the network.",
        ) from error
    twin.cpu().float().eval()
    for module in list(twin.modules()):
        _fold_parametrisations(module)
        _fold_hooks(module)
    for parameter in twin.parameters():
        parameter.requires_grad = False
    return twin


def _uncopyable(module: torch.nn.Module) -> list[object]:
    """A lock, an open file or an imported module is no part of the network, and is shared with the copy."""
    return [value for value in vars(module).values() if isinstance(value, _SHARED)]


def _fold_parametrisations(module: torch.nn.Module) -> None:
    if not parametrize.is_parametrized(module):
        return
    with torch.no_grad():
        weights = {name: getattr(module, name).clone() for name in module.parametrizations}
    # torch's own removal edits the layer's class, which the copy shares with the user's module.
    module.__class__ = parametrize.type_before_parametrizations(module)
    del module.parametrizations
    for name, weight in weights.items():
        module.register_parameter(name, torch.nn.Parameter(weight))


def _fold_hooks(module: torch.nn.Module) -> None:
    for key, hook in list(module._forward_pre_hooks.items()):
        if isinstance(hook, (WeightNorm, SpectralNorm)):
            hook.remove(module)
            del module._forward_pre_hooks[key]
