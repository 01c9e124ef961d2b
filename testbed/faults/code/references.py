"""The reference models, each with its inputs."""

import importlib
from typing import Any

import torch

from testbed.weights import shaken


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


_TOKENS = torch.tensor([[3, 17, 8], [11, 5, 2]])
_INPUTS = {
    "causal": (noise(2, 21, 12),),
    "local": (noise(2, 19, 12),),
    "conformer": (noise(2, 17, 12), torch.tensor([17, 11])),
    "decoder": (_TOKENS, noise(2, 5, 16), noise(2, 5, 16).flip(2)),
    "codec": (noise(2, 1, 96) / 2,),
    "spotter": (noise(2, 1600) * torch.linspace(0.02, 0.3, 1600),),
    "masker": (noise(2, 7, 12),),
    "detector": (noise(2, 5, 12), noise(2, 12, 3), noise(2, 10)),
    "wav2vec2_conformer": (noise(1, 300),),
    "w2v_bert": (noise(2, 23, 12),),
    "whisper": (noise(1, 10, 36),),
    "moonshine": (noise(1, 6000),),
    "speecht5": (noise(2, 19, 24),),
    "mimi": (noise(1, 1, 120),),
}

_SIZES = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
_SIZES |= {"initializer_range": 0.2}
_WAVEFORM = {"conv_dim": (8, 8), "conv_kernel": (10, 3), "conv_stride": (5, 2), "num_conv_pos_embedding_groups": 2}
_WHISPER = {"d_model": 24, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 40, "init_std": 0.2}
_MOONSHINE = {"encoder_num_hidden_layers": 2, "encoder_num_attention_heads": 2, "decoder_num_attention_heads": 2}
_SPEECHT5 = {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 40}
# For each of transformers' models: its folder, its class, its config's class and the settings.
_LIBRARY = {
    "wav2vec2_conformer": (
        "wav2vec2_conformer",
        "Wav2Vec2ConformerModel",
        "Wav2Vec2ConformerConfig",
        _SIZES | _WAVEFORM | {"position_embeddings_type": "rotary", "conv_depthwise_kernel_size": 5},
    ),
    "w2v_bert": (
        "wav2vec2_bert",
        "Wav2Vec2BertModel",
        "Wav2Vec2BertConfig",
        _SIZES | {"feature_projection_input_dim": 12, "conv_depthwise_kernel_size": 5},
    ),
    "whisper": (
        "whisper",
        "WhisperEncoder",
        "WhisperConfig",
        _WHISPER | {"num_mel_bins": 10, "max_source_positions": 18},
    ),
    "moonshine": (
        "moonshine",
        "MoonshineEncoder",
        "MoonshineConfig",
        _MOONSHINE | {"hidden_size": 24, "intermediate_size": 40, "initializer_range": 0.2},
    ),
    "speecht5": (
        "speecht5",
        "SpeechT5Encoder",
        "SpeechT5Config",
        _SPEECHT5 | {"hidden_size": 24, "initializer_range": 0.2},
    ),
    "mimi": ("mimi", "MimiEncoder", "MimiConfig", {"hidden_size": 12, "num_filters": 4, "upsampling_ratios": [3, 2]}),
}


def reference(name: str) -> tuple[Any, tuple[torch.Tensor, ...]]:
    """The same weights on every call."""
    torch.manual_seed(0)
    if name in _LIBRARY:
        folder, kind, config, settings = _LIBRARY[name]
        module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
        model = getattr(module, kind)(getattr(module, config)(**settings))
    else:
        model = importlib.import_module(f"{__package__}.models.{name}").Model()
    return shaken(model), _INPUTS[name]
