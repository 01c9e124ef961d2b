"""WeNet's building blocks in PyTorch, under WeNet's own names."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from portamento.families.wenet.config import Config, Stack

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "swish": nn.SiLU,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "hardtanh": nn.Hardtanh,
    "selu": nn.SELU,
}


class GlobalCmvn(nn.Module):
    def __init__(self, mels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(mels))
        self.register_buffer("istd", torch.ones(mels))

    def forward(self, feats: Tensor) -> Tensor:
        return (feats - self.mean) * self.istd


class Subsampling(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.conv = nn.Sequential()
        for n, (kernel, stride) in enumerate(config.convs):
            self.conv.extend([nn.Conv2d(width if n else 1, width, kernel, stride), nn.ReLU()])
        projection = nn.Linear(width * config.subsampled(config.mels), width)
        if config.projection == "linear":
            self.linear = projection
        else:
            self.out = nn.Sequential(projection)
        self.dropout = nn.Dropout(config.encoder.position_dropout)

    def forward(self, feats: Tensor, offset: int = 0) -> Tensor:  # (batch, time, mels) to (batch, frames, width)
        x = self.get_submodule(self.config.projection)(self.conv(feats[:, None]).transpose(1, 2).flatten(2))
        if self.config.positions != "no_pos":
            x = x * math.sqrt(self.config.width)
        if self.config.positions == "abs_pos":
            x = x + x.new_tensor(self.config.sinusoids(offset, x.shape[1]))
        return self.dropout(x)


class FeedForward(nn.Module):
    def __init__(self, width: int, stack: Stack) -> None:
        super().__init__()
        self.w_1, self.w_2 = nn.Linear(width, stack.feed_forward), nn.Linear(stack.feed_forward, width)
        self.activation, self.dropout = _ACTIVATIONS[stack.activation](), nn.Dropout(stack.dropout)

    def forward(self, x: Tensor) -> Tensor:
        return self.w_2(self.dropout(self.activation(self.w_1(x))))


class Attention(nn.Module):
    def __init__(self, width: int, stack: Stack, relative: bool = False) -> None:
        super().__init__()
        self.heads, self.relative = stack.heads, relative
        self.linear_q, self.linear_k, self.linear_v, self.linear_out = (nn.Linear(width, width) for _ in range(4))
        self.dropout = nn.Dropout(stack.attention_dropout)
        if relative:
            self.linear_pos = nn.Linear(width, width, bias=False)
            self.pos_bias_u, self.pos_bias_v = (
                nn.Parameter(nn.init.xavier_uniform_(torch.empty(stack.heads, width // stack.heads))) for _ in range(2)
            )

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        mask: Tensor | None,
        positions: Tensor | None = None,
        cache: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """mask: (batch, 1 or queries, keys). positions: (1, keys, width). cache: (batch, heads, time, key + value)."""
        query = self._by_head(self.linear_q(x))
        pairs = torch.cat([self._by_head(self.linear_k(memory)), self._by_head(self.linear_v(memory))], -1)
        pairs = pairs if cache is None else torch.cat([cache, pairs], 2)
        key, value = pairs.chunk(2, -1)
        if self.relative:
            # Despite the name there is no shift: the position term goes by the key's absolute index.
            places = self._by_head(self.linear_pos(positions))
            scores = (query + self.pos_bias_u[:, None]) @ key.transpose(-1, -2) + (
                query + self.pos_bias_v[:, None]
            ) @ places.transpose(-1, -2)
        else:
            scores = query @ key.transpose(-1, -2)
        scores = scores / math.sqrt(query.shape[-1])
        if mask is None:
            weights = scores.softmax(-1)
        else:
            weights = scores.masked_fill(~mask[:, None], torch.finfo(scores.dtype).min).softmax(-1) * mask[:, None]
        return self.linear_out((self.dropout(weights) @ value).transpose(1, 2).flatten(2)), pairs


class Convolution(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.history, self.over_batch = config.width, config.history, config.conv_norm == "batch_norm"
        self.pointwise_conv1 = nn.Conv1d(width, 2 * width, 1)
        self.depthwise_conv = nn.Conv1d(
            width, width, config.kernel, padding=0 if config.causal else config.kernel // 2, groups=width
        )
        self.norm = (nn.BatchNorm1d if self.over_batch else nn.LayerNorm)(width, config.conv_eps)
        self.activation = _ACTIVATIONS[config.encoder.activation]()
        self.pointwise_conv2 = nn.Conv1d(width, width, 1)

    def forward(self, x: Tensor, valid: Tensor | None, cache: Tensor | None) -> tuple[Tensor, Tensor]:
        """x: (batch, frames, width). valid: (batch, 1, frames). cache: (batch, width, history)."""
        x = x.transpose(-1, -2) if valid is None else x.transpose(-1, -2) * valid
        x = functional.pad(x, (self.history, 0)) if cache is None else torch.cat([cache, x], 2)
        y = self.depthwise_conv(functional.glu(self.pointwise_conv1(x), 1))
        y = self.pointwise_conv2(
            self.activation(self.norm(y) if self.over_batch else self.norm(y.transpose(-1, -2)).transpose(-1, -2))
        )
        return (y if valid is None else y * valid).transpose(-1, -2), x[..., x.shape[2] - self.history :]


class Residual(nn.Module):
    """A layer of sublayers, each with its norm before it or after the sum."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.norm_first, self.dropout = stack.norm_first, nn.Dropout(stack.dropout)

    def before(self, norm: nn.Module, x: Tensor) -> Tensor:
        return norm(x) if self.norm_first else x

    def after(self, norm: nn.Module, x: Tensor, branch: Tensor, weight: float = 1.0) -> Tensor:
        x = torch.add(x, self.dropout(branch), alpha=weight)
        return x if self.norm_first else norm(x)


class EncoderLayer(Residual):
    def __init__(self, config: Config) -> None:
        super().__init__(config.encoder)
        self.config, width, stack = config, config.width, config.encoder
        self.norms = ("norm_mha", "norm_ff") if config.conformer else ("norm1", "norm2")
        self.self_attn, self.feed_forward = Attention(width, stack, config.relative), FeedForward(width, stack)
        if config.macaron:
            self.feed_forward_macaron = FeedForward(width, stack)
        if config.kernel:
            self.conv_module = Convolution(config)
        for name in (
            *self.norms,
            *(["norm_ff_macaron"] if config.macaron else []),
            *(["norm_conv", "norm_final"] if config.kernel else []),
        ):
            self.add_module(name, nn.LayerNorm(width, stack.eps))

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        positions: Tensor | None,
        valid: Tensor | None = None,
        att_cache: Tensor | None = None,
        cnn_cache: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        attention_norm, last_norm = map(self.get_submodule, self.norms)
        if self.config.macaron:
            x = self.after(
                self.norm_ff_macaron, x, self.feed_forward_macaron(self.before(self.norm_ff_macaron, x)), 0.5
            )
        y = self.before(attention_norm, x)
        y, att_cache = self.self_attn(y, y, mask, positions, att_cache)
        x = self.after(attention_norm, x, y)
        if self.config.kernel:
            y, cnn_cache = self.conv_module(self.before(self.norm_conv, x), valid, cnn_cache)
            x = self.after(self.norm_conv, x, y)
        else:
            cnn_cache = x.transpose(-1, -2)[..., :0]
        x = self.after(last_norm, x, self.feed_forward(self.before(last_norm, x)), 0.5 if self.config.macaron else 1.0)
        return self.norm_final(x) if self.config.kernel else x, att_cache, cnn_cache


class DecoderLayer(Residual):
    def __init__(self, width: int, stack: Stack) -> None:
        super().__init__(stack)
        self.self_attn, self.src_attn = Attention(width, stack), Attention(width, stack)
        self.feed_forward = FeedForward(width, stack)
        self.norm1, self.norm2, self.norm3 = (nn.LayerNorm(width, stack.eps) for _ in range(3))

    def forward(self, x: Tensor, mask: Tensor, memory: Tensor, valid: Tensor | None) -> Tensor:
        y = self.before(self.norm1, x)
        x = self.after(self.norm1, x, self.self_attn(y, y, mask)[0])
        x = self.after(self.norm2, x, self.src_attn(self.before(self.norm2, x), memory, valid)[0])
        return self.after(self.norm3, x, self.feed_forward(self.before(self.norm3, x)))
