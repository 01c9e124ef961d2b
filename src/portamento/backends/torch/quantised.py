"""The layers that `torch.ao.quantization.quantize_dynamic` leaves: their weights, and float layers to replace them."""

import copy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from portamento.backends.structure import library_of
from portamento.errors import some
from portamento.tensors import Array, Held, Rounded, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT16, FLOAT32
from portamento.tensors.tensor import Bounds

_DYNAMIC = "torch.ao.nn.quantized.dynamic"
_STACKS = ("LSTM", "GRU")
_CELLS = ("LSTMCell", "GRUCell", "RNNCell")
_HOOKS = ("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_pre_hooks", "_forward_pre_hooks_with_kwargs")
_HALF_A_STEP = 0.5001  # torch multiplies by the scale's reciprocal, in float32


def _torch_class(module: nn.Module) -> type:
    return next(kind for kind in type(module).__mro__ if library_of(kind) == "torch")


def _is_quantised(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        source = module._c._type().qualified_name()
    else:
        source = _torch_class(module).__module__
    # FloatFunctional lives among them, and only marks a place where a model could be quantised.
    return ".quantized." in source and not type(module).__name__.endswith("FloatFunctional")


def _is_known(module: nn.Module) -> bool:
    kind = _torch_class(module)
    if kind.__module__.startswith(_DYNAMIC):
        return kind.__name__ in ("Linear", *_STACKS, *_CELLS)
    return kind.__name__ == "Embedding" and module.weight().dtype == torch.quint8


def quantised_layers(module: nn.Module, path: str = "") -> dict[str, nn.Module]:
    """The outermost ones: what is inside them only holds their packed weights."""
    if _is_quantised(module):
        return {path: module}
    found: dict[str, nn.Module] = {}
    for name, child in module.named_children():
        found |= quantised_layers(child, f"{path}.{name}" if path else name)
    return found


def obstacle(layers: dict[str, nn.Module]) -> str:
    if unknown := [path or "the model" for path, layer in layers.items() if not _is_known(layer)]:
        return f"there is no float layer to put in place of {some(unknown)}"
    # A float layer in their place would hide whatever that code gets wrong.
    own_code = [
        path or "the model"
        for path, layer in layers.items()
        if type(layer) is not _torch_class(layer) or "forward" in vars(layer)
    ]
    return f"{some(own_code)} is quantised and has code of its own" if own_code else ""


def _unpacked(layer: Any) -> dict[str, torch.Tensor]:
    """Under the names that the float layer has for them."""
    kind = _torch_class(layer).__name__
    if kind == "Embedding":
        return {"weight": layer.weight()}
    found = (
        {"weight": layer.weight(), "bias": layer.bias()} if kind == "Linear" else layer.get_weight() | layer.get_bias()
    )
    return {name: tensor.detach() for name, tensor in found.items() if tensor is not None}


def _packs_float16(layer: Any) -> bool:
    holder = getattr(layer, "_packed_params", layer)
    return getattr(holder, "weight_dtype", getattr(holder, "dtype", None)) == torch.float16


def weights_of(layers: dict[str, nn.Module]) -> Tensors:
    return {
        f"{path}.{name}" if path else name: _weight(tensor, _packs_float16(layer) and name.startswith("weight"))
        for path, layer in layers.items()
        if _is_known(layer)
        for name, tensor in _unpacked(layer).items()
    }


def _weight(tensor: torch.Tensor, float16: bool) -> Tensor:
    if tensor.is_quantized:
        return Rounded(tuple(tensor.shape), FLOAT32, partial(_values, tensor), "int8", partial(_bounds, tensor))
    return Held(tensor.numpy().astype(FLOAT16 if float16 else FLOAT32))


def _values(tensor: torch.Tensor) -> Array:
    return np.asarray(tensor.dequantize().numpy())


def _bounds(tensor: torch.Tensor) -> Bounds:
    codes = tensor.int_repr().numpy()
    if tensor.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
        steps = np.float32(tensor.q_scale())
    else:
        shape = [-1 if axis == tensor.q_per_channel_axis() else 1 for axis in range(tensor.ndim)]
        steps = tensor.q_per_channel_scales().numpy().astype(FLOAT32).reshape(shape)
    values, grid = _values(tensor), np.iinfo(codes.dtype)
    least = np.where(codes == grid.min, -np.inf, values - _HALF_A_STEP * steps)
    most = np.where(codes == grid.max, np.inf, values + _HALF_A_STEP * steps)
    return least, most


def _float_layer(layer: Any) -> nn.Module:
    kind, tensors = _torch_class(layer).__name__, _unpacked(layer)
    biased = any(name.startswith("bias") for name in tensors)
    if kind == "Linear":
        arguments = [layer.in_features, layer.out_features, biased]
    elif kind == "Embedding":
        arguments = [layer.num_embeddings, layer.embedding_dim]
    elif kind in _STACKS:
        arguments = [layer.input_size, layer.hidden_size, layer.num_layers, biased]
        arguments += [layer.batch_first, layer.dropout, layer.bidirectional]
    else:
        arguments = [layer.input_size, layer.hidden_size, biased]
    options = {"nonlinearity": layer.nonlinearity} if kind == "RNNCell" else {}
    twin = getattr(nn, kind)(*arguments, **options, device="meta")
    twin.load_state_dict({name: tensor.dequantize().clone() for name, tensor in tensors.items()}, assign=True)
    for name in _HOOKS:
        getattr(twin, name).update(getattr(layer, name))
    return twin.train(layer.training)


def dequantised(model: nn.Module) -> nn.Module:
    """A copy with the same paths, which shares every other tensor with the model."""
    held = (value for module in model.modules() for value in vars(module).values())
    tensors = [*model.parameters(), *model.buffers(), *(value for value in held if isinstance(value, torch.Tensor))]
    copies: dict[int, Any] = {id(tensor): tensor for tensor in tensors}
    copies |= {id(layer): _float_layer(layer) for layer in quantised_layers(model).values()}
    return copy.deepcopy(model, copies)
