"""Small models, built by their own libraries."""

import json

import diffusers
import torch
import torchaudio
import transformers

from testbed.weights import shaken

LAYER_NORM = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}
CONVS = [(16, 10, 5), (16, 3, 2), (16, 3, 2), (16, 3, 2), (16, 3, 2), (16, 2, 2), (16, 2, 2)]


def torchaudio_model(norm="layer", labels=31, heads=2, width=128):
    torch.manual_seed(0)
    first = norm == "layer"
    arguments = (f"{norm}_norm", CONVS, first, width, 0.0, 16, 4, 2, heads, 0.0, 48, 0.0, 0.0, first, 0.0, labels)
    return shaken(torchaudio.models.wav2vec2_model(*arguments))


def torchaudio_file(path, **settings):
    torch.save(torchaudio_model(**settings).state_dict(), path)
    return path


def transformers_model(kind="Wav2Vec2ForCTC", **settings):
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    sizes |= {"conv_dim": [16] * 7, "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4}
    return shaken(kind(kind.config_class(**sizes | {"initializer_range": 0.2} | settings)))


def saved_transformers(folder, kind="Wav2Vec2ForCTC", **settings):
    model = transformers_model(kind, **settings)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_normalize": True, "sampling_rate": 16_000}))
    return model


def small_dcae():
    torch.manual_seed(0)
    both = {"block_types": ["ResBlock", "EfficientViTBlock"], "block_out_channels": [8, 16]}
    both |= {"layers_per_block": [1, 2], "qkv_multiscales": [[], [5]]}
    settings = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in both.items()}
    settings |= {"upsample_block_type": "interpolate", "downsample_block_type": "Conv"}
    return shaken(diffusers.AutoencoderDC(in_channels=2, latent_channels=4, attention_head_dim=4, **settings))


def ace_step_file(path):
    """A training checkpoint with a real DCAE, the least that is a vocoder, and something to leave out."""
    block = [f"stages.0.0.{part}" for part in ("dwconv", "norm", "pwconv1", "pwconv2")]
    layers = ("norm", "channel_layers.0.0", "channel_layers.0.1", *block)
    names = [
        "backbone.stages.0.0.gamma",
        *(f"backbone.{layer}.{part}" for layer in layers for part in ("weight", "bias")),
    ]
    names += [f"head.conv_{end}.{part}" for end in ("pre", "post") for part in ("weight_g", "weight_v", "bias")]
    state = {f"vae.{name}": tensor for name, tensor in small_dcae().state_dict().items()}
    state |= {f"vae.vocoder.{name}": torch.randn(2, 2, 3) for name in names}
    torch.save({"state_dict": state | {"text_encoder_model.weight": torch.ones(3)}}, path)
    return path
