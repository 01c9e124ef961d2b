"""The network that model.bin describes: its sizes, and the settings that CTranslate2 builds it by."""

import re
from collections.abc import Iterator

import numpy as np

from portamento.errors import PortamentoError
from portamento.families.whisper.config import Config, Stack
from portamento.families.whisper.ctranslate2.names import STORED_EMBEDDING, STORED_OUTPUT_LAYER, stored_shapes
from portamento.formats.ctranslate2.reader import HEADER_KEYS
from portamento.recipes.conform import conform, look_inside
from portamento.speech.log_mel import LogMel
from portamento.tensors import Checkpoint, Held, Shape, Tensors, ops
from portamento.tensors.dtypes import is_float

SPEC = "WhisperSpec"
REVISION = 3
"""The earlier ones have the same variables, and came before CTranslate2 had the exact GELU."""

_ACTIVATIONS = ("relu", "the tanh GELU", "silu", "gelu", "the sigmoid GELU", "tanh", "sigmoid")
_TANH_GELU, _GELU = 1, 3
_UNSTATED_HEADS = 8
_CHECKED_APART = re.compile(
    r"(en|de)coder/num_heads|decoder/(activation|scale_embeddings|embeddings/multiply_by_sqrt_depth"
    r"|alignment_(layer|heads)|alibi_use_positive_positions|scale_alibi)"
)
_NEUTRAL = {
    **dict.fromkeys(("pre_norm", "scale_outputs", "layer_scalar"), 1),
    "rotary_dim": -1,
    **dict.fromkeys(("queries_scale", "head_dim", "num_heads_kv"), None),
}
"""The value at which a setting does nothing, where that is not 0."""


def scalars_for(config: Config) -> Tensors:
    """As CTranslate2's converter writes them."""
    off = ("alibi", "alibi_use_positive_positions", "scale_alibi", "scale_embeddings", "start_from_zero_embedding")
    values = {f"decoder/{flag}": np.int8(0) for flag in off} | {
        "encoder/num_heads": np.int16(config.encoder.heads),
        "decoder/num_heads": np.int16(config.decoder.heads),
        "decoder/activation": np.int8(_GELU),
        "decoder/pre_norm": np.int8(1),
        "decoder/alignment_layer": np.int16(-1),
        "decoder/alignment_heads": np.int16(1),
    }
    return {name: Held(np.asarray(value)) for name, value in values.items()}


def _shape(checkpoint: Checkpoint, name: str, rank: int) -> Shape:
    if name not in checkpoint or len(checkpoint[name].shape) != rank or not checkpoint[name].size:
        raise PortamentoError(
            f"{checkpoint.path} is marked as a Whisper model, but it has no {name} of {rank} axes",
            look_inside(checkpoint.path),
        )
    return checkpoint[name].shape


def _stack(checkpoint: Checkpoint, side: str, width: int) -> Stack:
    heads = checkpoint.settings.get(f"{side}/num_heads", _UNSTATED_HEADS)
    if not isinstance(heads, int) or heads < 1 or width % heads:
        raise PortamentoError(
            f"{checkpoint.path} gives its {side} {heads} heads, which don't divide its width of {width}",
            "Convert it again, from a config that agrees with the weights.",
        )
    layers = {found[1] for name in checkpoint if (found := re.match(rf"{side}/layer_(\d+)/", name))}
    hidden, _ = _shape(checkpoint, f"{side}/layer_0/ffn/linear_0/weight", 2)
    positions, _ = _shape(checkpoint, f"{side}/position_encodings/encodings", 2)
    return Stack(len(layers), heads, hidden, positions)


def _is_tied(checkpoint: Checkpoint) -> bool:
    aliases = checkpoint.settings.get("aliases", {})
    names = (STORED_EMBEDDING, STORED_OUTPUT_LAYER)
    if len({aliases.get(name, name) for name in names}) > 1 or STORED_OUTPUT_LAYER not in checkpoint:
        return False
    embedding, output_layer = (checkpoint[name] for name in names)
    if embedding is output_layer:
        return True
    # A recipe or an average may have changed one of the two since the file was read.
    return np.array_equal(next(ops.row_blocks(embedding)), next(ops.row_blocks(output_layer)), equal_nan=True)


def network_config(checkpoint: Checkpoint) -> Config:
    """With every name and shape checked, and with nothing yet of what lies beside the file."""
    if checkpoint.settings["revision"] > REVISION:
        raise PortamentoError(
            f"{checkpoint.path} has revision {checkpoint.settings['revision']} of {SPEC}, "
            f"and {REVISION} is the latest that can be read",
            "Give the checkpoint that it was converted from.",
        )
    width, mels, _ = _shape(checkpoint, "encoder/conv1/weight", 3)
    vocabulary, _ = _shape(checkpoint, STORED_EMBEDDING, 2)
    encoder, decoder = (_stack(checkpoint, side, width) for side in ("encoder", "decoder"))
    config = Config(width, vocabulary, encoder, decoder, LogMel(mels), tied=_is_tied(checkpoint))
    conform(checkpoint, stored_shapes(config), checkpoint.path, "a Whisper model of CTranslate2")
    for name, tensor in checkpoint.items():
        if not is_float(tensor.dtype):
            raise PortamentoError(
                f"{name} in {checkpoint.path} is {tensor.dtype}, and has no scales that make it a weight",
                "Convert it again.",
            )
    return config


def has_the_early_gelu(checkpoint: Checkpoint) -> bool:
    """Such a file means GELU, which its decoder approximates."""
    settings = checkpoint.settings
    return bool(settings["revision"] < REVISION and settings.get("decoder/activation") == _TANH_GELU)


def departures(checkpoint: Checkpoint, config: Config) -> Iterator[tuple[str, str]]:
    """Each setting by which CTranslate2 would build another network than Whisper's, and what is wrong with it."""
    scalars = {name: value for name, value in checkpoint.settings.items() if name not in HEADER_KEYS}
    activation = scalars.get("decoder/activation", 0)
    if activation != _GELU and not has_the_early_gelu(checkpoint):
        called = dict(enumerate(_ACTIVATIONS)).get(activation, "unknown")
        yield "decoder/activation", f"is {activation} ({called}), while the encoder's is always gelu"
    # An integer turns on the width's square root, and a float is the factor itself.
    scale = scalars.get("decoder/scale_embeddings", scalars.get("decoder/embeddings/multiply_by_sqrt_depth", 1))
    if scale != (1.0 if isinstance(scale, float) else 0):
        yield "decoder/scale_embeddings", f"is {scale}, so each token's embedding is scaled"
    layer, heads = scalars.get("decoder/alignment_layer", -1), scalars.get("decoder/alignment_heads", 1)
    if not (-config.decoder.layers <= layer < config.decoder.layers and 0 <= heads <= config.decoder.heads):
        yield "decoder/alignment_layer", f"is {layer}, with {heads} heads, which is outside the decoder"
    for name, value in scalars.items():
        neutral = _NEUTRAL.get(name.rpartition("/")[2], 0)
        if not _CHECKED_APART.fullmatch(name) and value != neutral:
            yield name, f"is {value}, where Whisper has {'no such setting' if neutral is None else neutral}"
