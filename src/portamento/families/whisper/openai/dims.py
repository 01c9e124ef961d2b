"""OpenAI's `dims`, which MLX's config.json has too: to a config, and back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.whisper.config import Config, Stack
from portamento.families.whisper.ids import ENGLISH_ONLY, LARGE_V3, SpecialIds, ids_by_size
from portamento.families.whisper.openai_limits import FEED_FORWARD_RATIO
from portamento.model import Assumption, LoadOptions
from portamento.model.facts import Facts, typed
from portamento.recipes.conform import look_inside
from portamento.speech.log_mel import LogMel
from portamento.tensors import Shape

KEYS = (
    "n_mels",
    *(f"n_audio_{size}" for size in ("ctx", "state", "head", "layer")),
    "n_vocab",
    *(f"n_text_{size}" for size in ("ctx", "state", "head", "layer")),
)
POSITIONS = 1500
"""The encoder's, for 30 seconds."""

_HEAD_WIDTH = 64
_FRAMES_PER_POSITION = 2
_SETTABLE = {"heads": int, "decoder_heads": int}


@dataclass(frozen=True)
class Settled:
    config: Config
    assumptions: tuple[Assumption, ...]
    notes: tuple[str, ...]


def dims_of(config: Config) -> dict[str, int]:
    encoder, decoder = (
        (one.positions, config.width, one.heads, one.layers) for one in (config.encoder, config.decoder)
    )
    return dict(zip(KEYS, (config.features.mels, *encoder, config.vocabulary, *decoder), strict=True))


def ids_in_the_package(vocabulary: int) -> SpecialIds | None:
    """Its tokenizer has no more languages than large-v3 has, however large the vocabulary."""
    return ids_by_size(min(vocabulary, LARGE_V3)) if vocabulary >= ENGLISH_ONLY else None


def settle(shapes: Mapping[str, Shape], stated: Mapping[str, Any], path: Path, load_options: LoadOptions) -> Settled:
    """`shapes` are as openai-whisper has them. `stated` are the dims that the files have, which may be none."""
    recorded = {key: typed(stated[key], int, f"{key} in the dims of {path.name}") for key in KEYS if key in stated}
    dims = {"n_audio_ctx": POSITIONS} | recorded
    for key, size in _from_shapes(shapes, path).items():
        if recorded.get(key, size) != size:
            raise PortamentoError(
                f"the dims of {path.name} say that {key} is {recorded[key]}, but its weights have {size}",
                "They are another model's, or the weights were resized or pruned afterwards. Correct the dims.",
                look_inside(path),
            )
        dims[key] = size
    if not 0 < dims["n_audio_ctx"] <= 100 * POSITIONS:
        raise PortamentoError(f"n_audio_ctx can't be {dims['n_audio_ctx']}", f"Whisper's is {POSITIONS}.")

    width = dims["n_audio_state"]
    heads = {"heads": recorded.get("n_audio_head"), "decoder_heads": recorded.get("n_text_head")}
    facts = Facts(_SETTABLE, heads, load_options, "whisper")
    reason = f"no dims are stored, and all of OpenAI's models have heads of {_HEAD_WIDTH}"
    encoder_heads = facts.settle("heads", max(width // _HEAD_WIDTH, 1), reason)
    decoder_heads = facts.known("decoder_heads")
    if decoder_heads is None:
        decoder_heads = encoder_heads
    for count in (encoder_heads, decoder_heads):
        if count < 1 or width % count:
            raise PortamentoError(
                f"a width of {width} can't have {count} heads", "Give their number with --set heads=N."
            )

    hidden = FEED_FORWARD_RATIO * width
    window_samples = dims["n_audio_ctx"] * _FRAMES_PER_POSITION * LogMel().hop_samples
    config = Config(
        width,
        dims["n_vocab"],
        Stack(dims["n_audio_layer"], encoder_heads, hidden, dims["n_audio_ctx"]),
        Stack(dims["n_text_layer"], decoder_heads, hidden, dims["n_text_ctx"]),
        LogMel(dims["n_mels"], window_samples=window_samples),
        ids=ids_in_the_package(dims["n_vocab"]),
    )
    return Settled(config, tuple(facts.assumptions), tuple(facts.overridden))


def _from_shapes(shapes: Mapping[str, Shape], path: Path) -> dict[str, int]:
    def shape_of(name: str, rank: int) -> Shape:
        if len(shapes.get(name, ())) != rank or not all(shapes[name]):
            fault = f"has shape {shapes[name]}, which no Whisper model gives it" if name in shapes else "is missing"
            raise PortamentoError(f"{name} {fault}", "Is the checkpoint truncated, or pruned?", look_inside(path))
        return shapes[name]

    def layers(side: str) -> int:
        return len({found[1] for name in shapes if (found := re.match(rf"{side}\.blocks\.(\d+)\.", name))})

    width, mels, _ = shape_of("encoder.conv1.weight", 3)
    sizes = {"n_mels": mels, "n_audio_state": width, "n_audio_layer": layers("encoder")}
    sizes["n_vocab"] = shape_of("decoder.token_embedding.weight", 2)[0]
    sizes["n_text_ctx"], sizes["n_text_state"] = shape_of("decoder.positional_embedding", 2)
    sizes["n_text_layer"] = layers("decoder")
    if "encoder.positional_embedding" in shapes:
        sizes["n_audio_ctx"] = shape_of("encoder.positional_embedding", 2)[0]
    return sizes
