"""Between mlx-whisper's names and OpenAI's."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from portamento.recipes.ledger import Plan
from portamento.recipes.recipe import Recipe, load_recipe
from portamento.tensors import Tensor

ALIGNMENT_HEADS = "alignment_heads"
"""Of shape (heads, 2): each one's layer, and its number in that."""
WEIGHTS, CONFIG = "weights.safetensors", "config.json"
LOADED_NAMES = (WEIGHTS, "weights.npz")
"""The files that mlx-whisper 0.4 looks for, in its order."""


@cache
def _recipe() -> Recipe:
    return load_recipe(Path(__file__).with_name("names.yaml"))


def from_mlx(tensors: Mapping[str, Tensor]) -> Plan:
    return _recipe().apply(tensors)


def to_mlx(tensors: Mapping[str, Tensor]) -> Plan:
    return _recipe().inverse().apply(tensors)
