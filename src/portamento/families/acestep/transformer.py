"""`ACEStepTransformer2DModel`"""

from typing import Any

from portamento.families.acestep.component import Component, Sizes, layers

_HEAD_WIDTH = 128


def _derive(size: Sizes) -> dict[str, Any]:
    patch = "proj_in.early_conv_layers.0.weight"
    width, patch_size = size("final_layer.linear.weight", 1), [size(patch, 2), size(patch, 3)]
    return {
        "in_channels": size(patch, 1),
        "out_channels": size("final_layer.linear.weight") // (patch_size[0] * patch_size[1]),
        "patch_size": patch_size,
        "inner_dim": width,
        "num_layers": size.count("transformer_blocks"),
        "mlp_ratio": size("transformer_blocks.0.ff.point_conv.conv.weight", 1) / width,
        "speaker_embedding_dim": size("speaker_embedder.weight", 1),
        "text_embedding_dim": size("genre_embedder.weight", 1),
        "lyric_encoder_vocab_size": size("lyric_embs.weight"),
        "lyric_hidden_size": size("lyric_embs.weight", 1),
        "ssl_latent_dims": [size(f"projectors.{n}.4.weight") for n in range(size.count("projectors"))],
    }


def _defaults(derived: dict[str, Any]) -> dict[str, Any]:
    width, projectors = derived["inner_dim"], len(derived["ssl_latent_dims"])
    head_width = _HEAD_WIDTH if width % _HEAD_WIDTH == 0 else width
    return {
        "attention_head_dim": head_width,
        "num_attention_heads": width // head_width,
        "max_position": 32768,
        "rope_theta": 1e6,
        "max_height": 16,
        "max_width": 32768,
        "ssl_encoder_depths": [8] * projectors,
        "ssl_names": ["mert", "m-hubert", *(f"ssl{n}" for n in range(2, projectors))][:projectors],
    }


def _names(size: Sizes) -> list[str]:
    names = ["lyric_embs.weight", "final_layer.scale_shift_table"]
    names += layers("timestep_embedder.linear_1", "timestep_embedder.linear_2", "t_block.1", "final_layer.linear")
    names += layers("speaker_embedder", "genre_embedder", "lyric_proj")
    names += layers(*(f"proj_in.early_conv_layers.{n}" for n in range(3)))
    names += layers(*(f"lyric_encoder.{part}" for part in ("embed.out.0", "embed.out.1", "after_norm")))
    names += layers(*(f"projectors.{n}.{step}" for n in range(size.count("projectors")) for step in (0, 2, 4)))
    attention = ("to_q", "to_k", "to_v", "to_out.0")
    block = layers(
        *(f"attn.{part}" for part in attention),
        *(f"cross_attn.{part}" for part in (*attention, "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out")),
        "ff.inverted_conv.conv",
        "ff.depth_conv.conv",
    )
    block += ["scale_shift_table", "ff.point_conv.conv.weight"]
    lyric = layers(*(f"self_attn.linear_{part}" for part in ("q", "k", "v", "out")))
    lyric += layers("feed_forward.w_1", "feed_forward.w_2", "norm_ff", "norm_mha")
    lyric += ["self_attn.pos_bias_u", "self_attn.pos_bias_v", "self_attn.linear_pos.weight"]
    for stack, parts in (("transformer_blocks", block), ("lyric_encoder.encoders", lyric)):
        names += [f"{stack}.{n}.{part}" for n in range(size.count(stack)) for part in parts]
    return names


TRANSFORMER = Component(
    "ace_step_transformer",
    "ACEStepTransformer2DModel",
    r"lyric_embs\.weight|transformer_blocks\.\d+\.cross_attn\.to_add_out\.weight",
    r".*",
    _derive,
    _defaults,
    _names,
)
