"""Where each library keeps each layer.

This says again what the recipes say, on purpose. The stand-in loads by this table and layers are paired by it,
so a mistake in a recipe shows as a difference instead of cancelling out.
"""

from portamento.families.wav2vec2.config import Config
from portamento.families.wav2vec2.layouts import Naming

UNTAPPED = ("pos_conv_embed.conv", "gru_rel_pos_linear", "rel_attn_embed")
"""Layers whose outputs the libraries shape differently. The layers around them are compared."""

_LAYER = {  # canonical, which transformers and torchaudio share: fairseq
    "attention": "self_attn",
    **{f"attention.{name}": f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "out_proj")},
    "attention.gru_rel_pos_linear": "self_attn.grep_linear",
    "attention.rel_attn_embed": "self_attn.relative_attention_bias",
    "layer_norm": "self_attn_layer_norm",
    "feed_forward.intermediate_dense": "fc1",
    "feed_forward.output_dense": "fc2",
    "final_layer_norm": "final_layer_norm",
}


def module_paths(naming: Naming, config: Config) -> dict[str, str]:
    """Each layer's canonical path, and its path in the library's own model."""
    fairseq, torchaudio = naming.layout == "fairseq", naming.layout == "torchaudio"
    encoder = "encoder.transformer" if torchaudio else "encoder"
    projection = "encoder.feature_projection" if torchaudio else "feature_projection"
    paths = {
        "feature_extractor": "feature_extractor",
        "feature_projection.layer_norm": "layer_norm" if fairseq else f"{projection}.layer_norm",
        "feature_projection.projection": "post_extract_proj" if fairseq else f"{projection}.projection",
        "encoder.pos_conv_embed": "encoder.pos_conv" if fairseq else f"{encoder}.pos_conv_embed",
        "encoder.pos_conv_embed.conv": "encoder.pos_conv.0" if fairseq else f"{encoder}.pos_conv_embed.conv",
        "encoder.layer_norm": f"{encoder}.layer_norm",
        "encoder": encoder,
    }
    for n in range(len(config.kernels)):
        block = f"feature_extractor.conv_layers.{n}"
        norm = "2.1" if config.extractor_norm == "layer" else "2"
        paths[block] = block
        paths[f"{block}.conv"] = f"{block}.{'0' if fairseq else 'conv'}"
        paths[f"{block}.layer_norm"] = f"{block}.{norm if fairseq else 'layer_norm'}"
    for n in range(config.layers):
        layer = f"{encoder}.layers.{n}"
        paths[f"encoder.layers.{n}"] = layer
        for canonical, in_fairseq in _LAYER.items():
            paths[f"encoder.layers.{n}.{canonical}"] = f"{layer}.{in_fairseq if fairseq else canonical}"
        if not fairseq:
            paths[f"encoder.layers.{n}.feed_forward"] = f"{layer}.feed_forward"
        if torchaudio and config.architecture == "wavlm":
            paths[f"encoder.layers.{n}.attention.out_proj"] = f"{layer}.attention.attention.out_proj"
    head = "w2v_encoder.proj" if fairseq else f"{naming.base}aux" if torchaudio else naming.head
    return {role: naming.base + path for role, path in paths.items()} | {"head": head}


def tapped(naming: Naming, config: Config) -> dict[str, str]:
    return {role: path for role, path in module_paths(naming, config).items() if not role.endswith(UNTAPPED)}
