"""transformers' names for Whisper's tensors, and the sizes that their shapes show."""

import re
from collections.abc import Mapping

import numpy as np

from portamento.families.whisper.config import DECODER_POSITIONS, EMBEDDING, ENCODER_POSITIONS, OUTPUT_LAYER
from portamento.recipes.ledger import Plan
from portamento.tensors import Tensor, ops

PREFIX = "model."
"""Before every name but the output layer's, in WhisperForConditionalGeneration."""

_FIRST = "encoder.conv1.weight"
_MARKS = ("encoder.layers.0.fc1.weight", "decoder.layers.0.encoder_attn.q_proj.weight")
_SIZES = {
    "d_model": (_FIRST, 0),
    "num_mel_bins": (_FIRST, 1),
    "vocab_size": (EMBEDDING, 0),
    "max_source_positions": (ENCODER_POSITIONS, 0),
    "max_target_positions": (DECODER_POSITIONS, 0),
    "encoder_ffn_dim": ("encoder.layers.0.fc1.weight", 0),
    "decoder_ffn_dim": ("decoder.layers.0.fc1.weight", 0),
}


def prefix_of(tensors: Mapping[str, Tensor]) -> str | None:
    """What comes before `encoder.` and `decoder.`. None unless there is one Whisper, with both."""
    prefixes = [name.removesuffix(_FIRST) for name in tensors if f".{name}".endswith(f".{_FIRST}")]
    if len(prefixes) == 1 and all(prefixes[0] + mark in tensors for mark in _MARKS):
        return prefixes[0]
    return None


def stored_name(name: str, prefix: str) -> str:
    return (prefix.removesuffix(PREFIX) if name == OUTPUT_LAYER else prefix) + name


def canonical_names(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """By stored name. What is no part of the model keeps its own."""
    prefix = prefix_of(tensors) or ""
    output = stored_name(OUTPUT_LAYER, prefix)
    names = {name: name.removeprefix(prefix) for name in tensors}
    if output in names:
        # Of two names for one tensor, safetensors' own `save_model` may keep either.
        names[output] = OUTPUT_LAYER if prefix + EMBEDDING in names else EMBEDDING
    return names


def holds_more(tensors: Mapping[str, Tensor]) -> bool:
    """Whether Whisper is only a part of it."""
    parts = ("encoder.", "decoder.", OUTPUT_LAYER)
    return not all(name.startswith(parts) for name in canonical_names(tensors).values())


def to_canonical(tensors: Mapping[str, Tensor], tied: bool) -> Plan:
    plan = Plan()
    for stored, name in canonical_names(tensors).items():
        if name == OUTPUT_LAYER and tied:
            plan.drop(stored, "the output layer is tied to the token embedding")
        else:
            plan.put((stored,), {name: tensors[stored]})
    return plan


def sizes_in(canonical: Mapping[str, Tensor]) -> dict[str, int]:
    """By their keys in config.json. One whose tensor is missing is left out."""
    sizes = {
        key: canonical[name].shape[axis]
        for key, (name, axis) in _SIZES.items()
        if name in canonical and len(canonical[name].shape) > 1
    }
    for side in ("encoder", "decoder"):
        layers = (re.match(rf"{side}\.layers\.(\d+)\.", name) for name in canonical)
        sizes[f"{side}_layers"] = len({found[1] for found in layers if found})
    return sizes


def same_values(one: Tensor, other: Tensor) -> bool:
    if one is other or one.shape != other.shape:
        return one is other
    pairs = zip(ops.even_blocks(one), ops.even_blocks(other), strict=True)
    return all(np.array_equal(a.astype(np.float64), b.astype(np.float64), equal_nan=True) for a, b in pairs)
