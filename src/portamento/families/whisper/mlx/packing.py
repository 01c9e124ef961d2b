"""The quantised layers of an MLX checkpoint: three tensors each, and a grid that config.json describes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from portamento.backends.mlx import affine
from portamento.errors import PortamentoError
from portamento.model.facts import typed
from portamento.recipes.conform import look_inside
from portamento.recipes.ledger import Plan
from portamento.tensors import Tensor
from portamento.tensors.dtypes import is_float

PARTS = ("weight", "scales", "biases")
GRID_KEYS = ("group_size", "bits", "mode")
"""What mlx-whisper can pass on to `nn.quantize`."""

_DEFAULT_GRID = {"group_size": 64, "bits": 4}


def bits_by_layer(tensors: Mapping[str, Tensor], quantization: Any, path: Path) -> dict[str, int]:
    """Refuses unless the three tensors of each quantised layer fit config.json's `quantization`."""
    layers = [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]
    if layers and quantization is None:
        raise PortamentoError(
            f"{path.name} is quantised, but there is no config.json that says how",
            'It needs the "quantization" that it was made with, such as {"group_size": 64, "bits": 4}.',
        )
    bits = {}
    for layer in layers:
        shared = typed(quantization, dict[str, Any], "quantization in config.json")
        own = shared.get(layer)
        grid = _DEFAULT_GRID | shared | (own if isinstance(own, dict) else {})
        bits[layer] = _checked_bits(layer, tensors, grid, path)
    return bits


def _checked_bits(layer: str, tensors: Mapping[str, Tensor], grid: Mapping[str, Any], path: Path) -> int:
    if grid.get("mode", "affine") != "affine":
        raise PortamentoError(
            f"{path.name} is quantised as {grid['mode']}, and only MLX's affine mode can be read",
            "Give the model that it was made from.",
        )
    bits, group_size = (typed(grid[key], int, f"{key} in config.json") for key in ("bits", "group_size"))
    if bits not in affine.BITS or group_size not in affine.GROUP_SIZES:
        raise PortamentoError(
            f"config.json asks for {bits} bits in groups of {group_size}, which MLX doesn't have",
            f"It has {', '.join(map(str, affine.BITS))} bits, in groups of {', '.join(map(str, affine.GROUP_SIZES))}.",
        )
    if missing := [f"{layer}.{part}" for part in PARTS if f"{layer}.{part}" not in tensors]:
        raise PortamentoError(f"{layer} is quantised, but {missing[0]} is missing", look_inside(path))
    words, scales, biases = (tensors[f"{layer}.{part}"] for part in PARTS)
    fits = words.dtype == affine.WORD and is_float(scales.dtype) and is_float(biases.dtype)
    fits = fits and len(scales.shape) == 2 and biases.shape == scales.shape
    if not fits or words.shape != (scales.shape[0], scales.shape[1] * group_size * bits // affine.WORD_BITS):
        raise PortamentoError(
            f"config.json says {bits} bits in groups of {group_size}, and {layer} doesn't fit that",
            f"It has {words.dtype} {words.shape}, with scales of {scales.shape} and biases of {biases.shape}.",
            "Is that config.json another conversion's?",
        )
    return int(bits)


def unpacked(tensors: Mapping[str, Tensor], bits: Mapping[str, int]) -> Plan:
    """Each quantised layer gets one weight. One that has been unpacked already is left as it is."""
    plan = Plan()
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        if f"{layer}.scales" not in tensors or part not in PARTS:
            plan.put((name,), {name: tensor})
        elif part == "weight":
            sources = tuple(f"{layer}.{part}" for part in PARTS)
            words, scales, biases = (tensors[source] for source in sources)
            plan.put(sources, {name: affine.dequantised(words, scales, biases, bits[layer])}, "dequantised")
    return plan
