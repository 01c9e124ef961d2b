"""diffusers' `AutoencoderDC`, as ACE-Step configures it."""

from typing import Any

from portamento.families.acestep.component import Component, Sizes, layers

_STACKS = {"encoder": "encoder.down_blocks", "decoder": "decoder.up_blocks"}


def _blocks(size: Sizes, stage: str) -> dict[str, str]:
    """Each block of a stage, and its kind."""
    kinds = {".attn.": "EfficientViTBlock", ".conv1.": "ResBlock", ".conv2.": "ResBlock"}
    paths = [f"{stage}.{n}" for n in range(size.count(stage))]
    return {
        path: next((kind for mark, kind in kinds.items() if any(n.startswith(path + mark) for n in size.tensors)), "")
        for path in paths
    }


def _derive(size: Sizes) -> dict[str, Any]:
    derived: dict[str, Any] = {
        "in_channels": size("encoder.conv_in.weight", 1),
        "latent_channels": size("encoder.conv_out.weight"),
    }
    for side, stack in _STACKS.items():
        types, widths, depths, scales = [], [], [], []
        for n in range(size.count(stack)):
            blocks = {path: kind for path, kind in _blocks(size, f"{stack}.{n}").items() if kind}
            first, kind = next(iter(blocks.items()), (f"{stack}.{n}.0", "ResBlock"))
            types.append(kind)
            depths.append(len(blocks))
            widths.append(size(f"{first}.norm.weight" if kind == "ResBlock" else f"{first}.attn.norm_out.weight"))
            multiscale = f"{first}.attn.to_qkv_multiscale"
            scales.append([size(f"{multiscale}.{k}.proj_in.weight", 2) for k in range(size.count(multiscale))])
            if scales[-1]:
                derived["attention_head_dim"] = size(f"{multiscale}.0.proj_out.weight", 1)
        derived |= {f"{side}_block_types": types, f"{side}_block_out_channels": widths}
        derived |= {f"{side}_layers_per_block": depths, f"{side}_qkv_multiscales": scales}
    widths, decoder = derived["encoder_block_out_channels"], derived["decoder_block_out_channels"]
    if len(widths) > 1 and len(decoder) > 1:
        down = f"encoder.down_blocks.0.{derived['encoder_layers_per_block'][0]}.conv.weight"
        derived["downsample_block_type"] = "pixel_unshuffle" if size(down) * 4 == widths[1] else "Conv"
        shuffles = size("decoder.up_blocks.0.0.conv.weight") == decoder[0] * 4
        derived["upsample_block_type"] = "pixel_shuffle" if shuffles else "interpolate"
    if widths == [128, 256, 512, 1024] and derived["encoder_qkv_multiscales"] == [[], [], [], [5]]:
        # The released config also names a scale for a stage that has no attention to use it.
        derived |= {f"{side}_qkv_multiscales": [[], [], [5], [5]] for side in _STACKS}
    return derived


def _defaults(derived: dict[str, Any]) -> dict[str, Any]:
    return {
        "attention_head_dim": 32,
        "decoder_norm_types": "rms_norm",
        "decoder_act_fns": "silu",
        "encoder_out_shortcut": True,
        "decoder_in_shortcut": True,
        "decoder_conv_act_fn": "relu",
        "scaling_factor": 1.0,
    }


def _names(size: Sizes) -> list[str]:
    names = layers("encoder.conv_in", "encoder.conv_out", "decoder.conv_in", "decoder.norm_out", "decoder.conv_out")
    for stack in _STACKS.values():
        for n in range(size.count(stack)):
            for path, kind in _blocks(size, f"{stack}.{n}").items():
                if kind == "EfficientViTBlock":
                    parts = layers("attn.norm_out", "conv_out.conv_inverted", "conv_out.conv_depth", "conv_out.norm")
                    unbiased = [*(f"attn.to_{part}" for part in ("q", "k", "v", "out")), "conv_out.conv_point"]
                    for k in range(size.count(f"{path}.attn.to_qkv_multiscale")):
                        unbiased += [f"attn.to_qkv_multiscale.{k}.proj_{end}" for end in ("in", "out")]
                    parts += layers(*unbiased, parts=("weight",))
                else:
                    parts = [*layers("conv1", "norm"), "conv2.weight"] if kind else layers("conv")
                names += [f"{path}.{part}" for part in parts]
    return names


DCAE = Component(
    "music_dcae_f8c8",
    "AutoencoderDC",
    r"(encoder\.down_blocks|decoder\.up_blocks)\.\d+\.\d+\.(conv1|attn\.to_q)\.weight",
    r"encoder|decoder",
    _derive,
    _defaults,
    _names,
)
