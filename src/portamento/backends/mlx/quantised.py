"""The layers that `mlx.nn.quantize` leaves: their weights, and the float layers that they stand for."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from portamento.backends.mlx.arrays import dtype_of, from_mlx
from portamento.errors import some
from portamento.tensors import Array, Rounded
from portamento.tensors.dtypes import FLOAT32, ulp
from portamento.tensors.tensor import Bounds

PACKED = ("weight", "scales", "biases")
_FLOAT_LAYERS = {nn.QuantizedLinear: nn.Linear, nn.QuantizedEmbedding: nn.Embedding}
_WORD_BITS = 32
_HALF_A_STEP = 0.5001


def is_quantised(module: Any) -> bool:
    packed = getattr(module.get("weight"), "dtype", None)
    return packed is not None and packed == mx.uint32 and "scales" in module and hasattr(module, "bits")


def _mode(layer: Any) -> str:
    return str(getattr(layer, "mode", "affine"))


def obstacle(layers: Mapping[str, Any]) -> str:
    # A float layer in their place would hide whatever their own code gets wrong.
    if unknown := [path or "the model" for path, layer in layers.items() if type(layer) not in _FLOAT_LAYERS]:
        return f"there is no float layer to put in place of {some(unknown)}"
    if modes := sorted({_mode(layer) for layer in layers.values()} - {"affine"}):
        return f"it isn't known what {some(modes)} values were rounded from"
    return ""


def weight_of(layer: Any) -> Rounded:
    packed = {name: layer.get(name) for name in PACKED}
    grid = {"group_size": layer.group_size, "bits": layer.bits, "mode": _mode(layer)}
    shape = (*layer.weight.shape[:-1], layer.weight.shape[-1] * _WORD_BITS // layer.bits)
    if grid["mode"] == "affine":
        values, bounds = partial(_values, packed, grid), partial(_bounds, packed, grid)
        return Rounded(shape, FLOAT32, values, f"int{layer.bits}", bounds)

    def dequantised() -> Array:
        return from_mlx(mx.dequantize(packed["weight"], packed["scales"], **grid)).astype(FLOAT32)

    def anything() -> Bounds:
        return np.full(shape, -np.inf, FLOAT32), np.full(shape, np.inf, FLOAT32)

    return Rounded(shape, FLOAT32, dequantised, grid["mode"], anything)


def _values(packed: Mapping[str, Any], grid: Mapping[str, Any]) -> Array:
    scales, biases = packed["scales"].astype(mx.float32), packed["biases"].astype(mx.float32)
    return from_mlx(mx.dequantize(packed["weight"], scales, biases, **grid))


def _bounds(packed: Mapping[str, Any], grid: Mapping[str, Any]) -> Bounds:
    ones = mx.ones(packed["scales"].shape)
    codes = from_mlx(mx.dequantize(packed["weight"], ones, 0 * ones, **grid))
    steps, starts = (
        np.repeat(from_mlx(packed[name]).astype(FLOAT32), grid["group_size"], axis=-1) for name in ("scales", "biases")
    )
    # A half model's weights were rounded before they were quantised, and its steps and starts afterwards.
    stored = dtype_of(packed["scales"]) or FLOAT32
    reach = _HALF_A_STEP * np.abs(steps) + ulp(stored) * (np.abs(steps) * codes + np.abs(starts))
    # MLX stretches a grid so that zero is on it, and clips what then lies past its far end. A step may be negative.
    clipped, values = codes == 2 ** grid["bits"] - 1, _values(packed, grid)
    return np.where(clipped & (steps < 0), -np.inf, values - reach), np.where(
        clipped & (steps > 0), np.inf, values + reach
    )


def become_float(layer: Any, weight: mx.array) -> None:
    """In place. The caller puts back its class and its contents."""
    layer["weight"] = weight
    object.__setattr__(layer, "__class__", _FLOAT_LAYERS[type(layer)])
