"""WeNet's building blocks in Paddle, under PaddleSpeech's names. Axes are as in `torch_layers`."""

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from portamento.families.wenet.config import Config, Stack

_ACTIVATIONS = {
    "relu": nn.ReLU,
    "swish": nn.Silu,
    "gelu": nn.GELU,
    "tanh": nn.Tanh,
    "hardtanh": nn.Hardtanh,
    "selu": nn.SELU,
}


def scaled(x: Tensor, factor: float) -> Tensor:
    """A Python number would be rounded to float32 first, even for a float64 tensor."""
    return x * paddle.full([], factor, x.dtype)


class GlobalCmvn(nn.Layer):
    def __init__(self, mels: int) -> None:
        super().__init__()
        self.register_buffer("mean", paddle.zeros([mels]))
        self.register_buffer("istd", paddle.ones([mels]))

    def forward(self, feats: Tensor) -> Tensor:
        return (feats - self.mean) * self.istd


class Subsampling(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config, width = config, config.width
        convs = [nn.Conv2D(width if n else 1, width, kernel, stride) for n, (kernel, stride) in enumerate(config.convs)]
        self.conv = nn.Sequential(*(layer for conv in convs for layer in (conv, nn.ReLU())))
        projection = nn.Linear(width * config.subsampled(config.mels), width)
        self.add_sublayer(
            *(("linear", projection) if config.projection == "linear" else ("out", nn.Sequential(projection)))
        )
        self.dropout = nn.Dropout(config.encoder.position_dropout)

    def forward(self, feats: Tensor, offset: int = 0) -> Tensor:
        project = self.linear if self.config.projection == "linear" else self.out
        x = project(self.conv(feats.unsqueeze(1)).transpose([0, 2, 1, 3]).flatten(2))
        if self.config.positions != "no_pos":
            x = scaled(x, self.config.width**0.5)
        if self.config.positions == "abs_pos":
            x = x + paddle.to_tensor(self.config.sinusoids(offset, x.shape[1]), x.dtype)
        return self.dropout(x)


class FeedForward(nn.Layer):
    def __init__(self, width: int, stack: Stack) -> None:
        super().__init__()
        self.w_1 = nn.Linear(width, stack.feed_forward)
        self.activation = nn.Sequential(_ACTIVATIONS[stack.activation](), nn.Dropout(stack.dropout))
        self.w_2 = nn.Linear(stack.feed_forward, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.w_2(self.activation(self.w_1(x)))


class Attention(nn.Layer):
    def __init__(self, width: int, stack: Stack, relative: bool = False) -> None:
        super().__init__()
        self.heads, self.relative, self.dropout = stack.heads, relative, nn.Dropout(stack.attention_dropout)
        for name in ("q", "k", "v", "out"):
            self.add_sublayer(f"linear_{name}", nn.Linear(width, width))
        if relative:
            self.linear_pos = nn.Linear(width, width, bias_attr=False)
            self.pos_bias_u = self.create_parameter([stack.heads, width // stack.heads])
            self.pos_bias_v = self.create_parameter([stack.heads, width // stack.heads])

    def _by_head(self, x: Tensor) -> Tensor:
        return x.reshape([0, 0, self.heads, -1]).transpose([0, 2, 1, 3])

    def forward(
        self,
        x: Tensor,
        memory: Tensor,
        mask: Tensor | None,
        positions: Tensor | None = None,
        cache: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        query, key, value = map(self._by_head, (self.linear_q(x), self.linear_k(memory), self.linear_v(memory)))
        if cache is not None:
            old_key, old_value = cache.chunk(2, axis=-1)
            key, value = paddle.concat([old_key, key], axis=2), paddle.concat([old_value, value], axis=2)
        if self.relative:
            scores = paddle.matmul(query + self.pos_bias_u.unsqueeze(1), key, transpose_y=True)
            scores += paddle.matmul(
                query + self.pos_bias_v.unsqueeze(1), self._by_head(self.linear_pos(positions)), transpose_y=True
            )
        else:
            scores = paddle.matmul(query, key, transpose_y=True)
        scores = scaled(scores, query.shape[-1] ** -0.5)
        if mask is None:
            weights = functional.softmax(scores)
        else:
            seen = mask.unsqueeze(1).astype(scores.dtype)
            weights = functional.softmax(scores + (seen - 1) * 1e30) * seen
        mixed = paddle.matmul(self.dropout(weights), value).transpose([0, 2, 1, 3]).flatten(2)
        return self.linear_out(mixed), paddle.concat([key, value], axis=-1)


class Convolution(nn.Layer):
    def __init__(self, config: Config) -> None:
        super().__init__()
        width, self.history, self.over_batch = config.width, config.history, config.conv_norm == "batch_norm"
        self.pointwise_conv1 = nn.Conv1D(width, 2 * width, 1)
        self.depthwise_conv = nn.Conv1D(
            width, width, config.kernel, padding=0 if config.causal else config.kernel // 2, groups=width
        )
        self.norm = (nn.BatchNorm1D if self.over_batch else nn.LayerNorm)(width, epsilon=config.conv_eps)
        self.activation = _ACTIVATIONS[config.encoder.activation]()
        self.pointwise_conv2 = nn.Conv1D(width, width, 1)

    def forward(self, x: Tensor, valid: Tensor | None, cache: Tensor | None) -> tuple[Tensor, Tensor | None]:
        turn = [0, 2, 1]
        keep = 1.0 if valid is None else valid.astype(x.dtype)
        x = x.transpose(turn) * keep
        if self.history:
            x = paddle.concat(
                [paddle.zeros([*x.shape[:2], self.history], x.dtype) if cache is None else cache, x], axis=2
            )
        y = self.depthwise_conv(functional.glu(self.pointwise_conv1(x), axis=1))
        y = self.norm(y) if self.over_batch else self.norm(y.transpose(turn)).transpose(turn)
        y = self.pointwise_conv2(self.activation(y)) * keep
        return y.transpose(turn), x[:, :, -self.history :] if self.history else None


class Residual(nn.Layer):
    """A layer of sublayers, each with its norm before it or after the sum."""

    def __init__(self, width: int, stack: Stack, norms: list[str]) -> None:
        super().__init__()
        self.norm_first, self.dropout = stack.norm_first, nn.Dropout(stack.dropout)
        for name in norms:
            self.add_sublayer(name, nn.LayerNorm(width, stack.eps))

    def before(self, norm: str, x: Tensor) -> Tensor:
        return getattr(self, norm)(x) if self.norm_first else x

    def after(self, norm: str, x: Tensor, branch: Tensor) -> Tensor:
        x = x + self.dropout(branch)
        return x if self.norm_first else getattr(self, norm)(x)


class EncoderLayer(Residual):
    def __init__(self, config: Config) -> None:
        norms = ["norm_mha", "norm_ff"] if config.conformer else ["norm1", "norm2"]
        extra = (["norm_ff_macaron"] if config.macaron else []) + (["norm_conv", "norm_final"] if config.kernel else [])
        super().__init__(config.width, config.encoder, norms + extra)
        self.attention_norm, self.last_norm = norms
        self.feed_forward_macaron = FeedForward(config.width, config.encoder) if config.macaron else None
        self.self_attn = Attention(config.width, config.encoder, config.relative)
        self.conv_module = Convolution(config) if config.kernel else None
        self.feed_forward = FeedForward(config.width, config.encoder)

    def forward(
        self,
        x: Tensor,
        mask: Tensor | None,
        positions: Tensor | None,
        valid: Tensor | None = None,
        caches: tuple[Tensor | None, Tensor | None] = (None, None),
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        share, frames = 1.0, None
        if self.feed_forward_macaron is not None:
            share = 0.5
            x = self.after("norm_ff_macaron", x, share * self.feed_forward_macaron(self.before("norm_ff_macaron", x)))
        y = self.before(self.attention_norm, x)
        y, keys = self.self_attn(y, y, mask, positions, caches[0])
        x = self.after(self.attention_norm, x, y)
        if self.conv_module is not None:
            y, frames = self.conv_module(self.before("norm_conv", x), valid, caches[1])
            x = self.after("norm_conv", x, y)
        x = self.after(self.last_norm, x, share * self.feed_forward(self.before(self.last_norm, x)))
        return x if self.conv_module is None else self.norm_final(x), keys, frames


class DecoderLayer(Residual):
    def __init__(self, width: int, stack: Stack) -> None:
        super().__init__(width, stack, ["norm1", "norm2", "norm3"])
        self.self_attn = Attention(width, stack)
        self.src_attn = Attention(width, stack)
        self.feed_forward = FeedForward(width, stack)

    def forward(self, x: Tensor, mask: Tensor, memory: Tensor, valid: Tensor | None) -> Tensor:
        y = self.before("norm1", x)
        x = self.after("norm1", x, self.self_attn(y, y, mask)[0])
        x = self.after("norm2", x, self.src_attn(self.before("norm2", x), memory, valid)[0])
        return self.after("norm3", x, self.feed_forward(self.before("norm3", x)))
