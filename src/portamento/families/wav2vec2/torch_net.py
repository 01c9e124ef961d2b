"""The family in PyTorch, for inference: the stand-in for a library that can't be imported."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from portamento.families.wav2vec2.config import EXTRACTOR_EPS, Config

_ACTIVATIONS = {"gelu": nn.GELU, "gelu_tanh": partial(nn.GELU, "tanh"), "relu": nn.ReLU, "silu": nn.SiLU}


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:  # (batch, channels, time)
        return super().forward(x.mT).mT


class ConvBlock(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        inputs, width = (1, *config.conv_widths)[index : index + 2]
        self.conv = nn.Conv1d(inputs, width, config.kernels[index], config.strides[index], bias=config.conv_bias)
        if config.extractor_norm == "layer":
            self.layer_norm = ChannelNorm(width, EXTRACTOR_EPS)
        elif index == 0:
            self.layer_norm = nn.GroupNorm(width, width, EXTRACTOR_EPS)
        self.activation = _ACTIVATIONS[config.conv_activation]()

    def forward(self, x: Tensor) -> Tensor:  # (batch, channels, time)
        for step in self.children():
            x = step(x)
        return x


class Extractor(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.conv_layers = nn.Sequential(*(ConvBlock(config, index) for index in range(len(config.kernels))))

    def forward(self, audio: Tensor) -> Tensor:  # (batch, samples) to (batch, frames, channels)
        return self.conv_layers(audio[:, None]).mT


class Positions(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        kernel = config.position_kernel
        self.conv = nn.Conv1d(config.width, config.width, kernel, padding=kernel // 2, groups=config.position_groups)
        self.activation = _ACTIVATIONS[config.conv_activation]()

    def forward(self, x: Tensor) -> Tensor:  # (batch, frames, width)
        return self.activation(self.conv(x.mT)[..., : x.shape[1]]).mT


class Attention(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.heads = config.heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (nn.Linear(config.width, config.width) for _ in range(4))
        if config.architecture == "wavlm":
            self.gru_rel_pos_linear = nn.Linear(config.width // config.heads, 8)
            self.gru_rel_pos_const = nn.Parameter(torch.empty(1, config.heads, 1, 1))
            if index == 0:
                self.rel_attn_embed = nn.Embedding(config.buckets, config.heads)

    def forward(self, x: Tensor, mask: Tensor | None, relative: Tensor | None) -> Tensor:
        """x: (batch, frames, width). mask: (batch, 1, 1, frames), added. relative: (heads, frames, frames)."""

        def by_head(values: Tensor) -> Tensor:
            return values.unflatten(-1, (self.heads, -1)).transpose(1, 2)

        if relative is not None:
            gates = self.gru_rel_pos_linear(by_head(x)).unflatten(-1, (2, 4)).sum(-1).sigmoid()
            gated = (gates[..., :1] * (gates[..., 1:] * self.gru_rel_pos_const - 1) + 2) * relative
            mask = gated if mask is None else gated + mask
        query, key, value = (by_head(projection(x)) for projection in (self.q_proj, self.k_proj, self.v_proj))
        mixed = functional.scaled_dot_product_attention(query, key, value, mask)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    def __init__(self, config: Config, index: int) -> None:
        super().__init__()
        self.norm_first = config.norm_first
        self.attention = Attention(config, index)
        self.layer_norm = nn.LayerNorm(config.width, config.layer_norm_eps)
        self.feed_forward = nn.Sequential()
        self.feed_forward.intermediate_dense = nn.Linear(config.width, config.feed_forward)
        self.feed_forward.activation = _ACTIVATIONS[config.activation]()
        self.feed_forward.output_dense = nn.Linear(config.feed_forward, config.width)
        self.final_layer_norm = nn.LayerNorm(config.width, config.layer_norm_eps)

    def forward(self, x: Tensor, mask: Tensor | None, relative: Tensor | None) -> Tensor:
        if self.norm_first:
            x = x + self.attention(self.layer_norm(x), mask, relative)
            return x + self.feed_forward(self.final_layer_norm(x))
        x = self.layer_norm(x + self.attention(x, mask, relative))
        return self.final_layer_norm(x + self.feed_forward(x))


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.pos_conv_embed = Positions(config)
        self.layer_norm = nn.LayerNorm(config.width, config.layer_norm_eps)
        self.layers = nn.ModuleList(EncoderLayer(config, index) for index in range(config.layers))

    def forward(self, x: Tensor, frames: Tensor | None) -> Tensor:  # (batch, frames, width), (batch,)
        steps = torch.arange(x.shape[1], device=x.device)
        mask = relative = None
        if frames is not None:
            padded = steps >= frames[:, None]
            x = x.masked_fill(padded[..., None], 0)
            mask = x.new_zeros(padded.shape).masked_fill(padded, -torch.inf)[:, None, None]
        if self.config.architecture == "wavlm":
            table = torch.from_numpy(self.config.bucket_table(len(steps))).to(x.device)
            buckets = table[steps - steps[:, None] + len(steps) - 1]
            relative = self.layers[0].attention.rel_attn_embed(buckets).permute(2, 0, 1)
        x = x + self.pos_conv_embed(x)
        if not self.config.norm_first:
            x = self.layer_norm(x)
        for layer in self.layers:
            x = layer(x, mask, relative)
        return self.layer_norm(x) if self.config.norm_first else x


class Wav2Vec2(nn.Module):
    """Called as torchaudio's model is: audio and optional lengths in, frames and their counts out."""

    def __init__(self, config: Config, projects: bool = True) -> None:
        super().__init__()
        self.config = config
        self.feature_extractor = Extractor(config)
        self.feature_projection = nn.Sequential()
        if config.projection_norm:
            self.feature_projection.layer_norm = nn.LayerNorm(config.conv_widths[-1], config.layer_norm_eps)
        if projects:
            self.feature_projection.projection = nn.Linear(config.conv_widths[-1], config.width)
        self.encoder = Encoder(config)
        self.head = nn.Linear(config.width, config.labels) if config.head else None

    def encode(self, features: Tensor, frames: Tensor | None = None) -> Tensor:
        hidden = self.encoder(self.feature_projection(features), frames)
        return self.head(hidden) if self.head else hidden

    def forward(self, audio: Tensor, lengths: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        frames = None if lengths is None else self.config.frames(lengths)
        return self.encode(self.feature_extractor(audio), frames), frames
