"""The family in Flax NNX. Its parameters have the paths and layouts of `flax_model.msgpack`."""

from functools import partial
from types import SimpleNamespace
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from portamento.families.wav2vec2.config import EXTRACTOR_EPS, Config

_ACTIVATIONS = {
    "gelu": partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
}

# Weights always come from a checkpoint, and tracing random initialisers for a large model takes seconds.
_blank = {"rngs": SimpleNamespace(params=lambda: None)}
Linear = partial(nnx.Linear, kernel_init=nnx.initializers.zeros, **_blank)
Conv = partial(nnx.Conv, kernel_init=nnx.initializers.zeros, **_blank)
Embed = partial(nnx.Embed, embedding_init=nnx.initializers.zeros, **_blank)
# The default, E[x²] - E[x]², loses most of its digits where a channel's mean is large.
LayerNorm = partial(nnx.LayerNorm, use_fast_variance=False, **_blank)


def _valid(counts: Array, steps: int) -> Array:  # (batch,) to (batch, steps, 1)
    return (jnp.arange(steps) < counts[:, None])[..., None]


class TimeNorm(nnx.Module):
    """Group norm with one channel a group. Padding is left out of the statistics."""

    def __init__(self, width: int) -> None:
        self.scale, self.bias = nnx.Param(jnp.ones(width)), nnx.Param(jnp.zeros(width))
        self.epsilon = EXTRACTOR_EPS

    def __call__(self, x: Array, counts: Array) -> Array:  # (batch, time, channels), (batch,)
        valid, count = _valid(counts, x.shape[1]), jnp.maximum(counts, 1)[:, None, None]
        centred = x - jnp.where(valid, x, 0).sum(1, keepdims=True) / count
        variance = jnp.where(valid, centred**2, 0).sum(1, keepdims=True) / count
        return centred * jax.lax.rsqrt(variance + self.epsilon) * self.scale + self.bias


class ConvBlock(nnx.Module):
    def __init__(self, config: Config, index: int) -> None:
        inputs, width = (1, *config.conv_widths)[index : index + 2]
        kernel, stride = config.kernels[index], config.strides[index]
        self.conv = Conv(inputs, width, kernel, stride, padding="VALID", use_bias=config.conv_bias)
        self.activation = config.conv_activation
        self.norm = config.extractor_norm if config.extractor_norm == "layer" or index == 0 else None
        if self.norm:
            self.layer_norm: Any = TimeNorm(width) if self.norm == "group" else LayerNorm(width, epsilon=EXTRACTOR_EPS)

    def __call__(self, x: Array, counts: Array) -> Array:  # (batch, time, channels); counts of output frames
        x = self.conv(x)
        if self.norm:
            x = self.layer_norm(x, counts) if self.norm == "group" else self.layer_norm(x)
        return _ACTIVATIONS[self.activation](x)


class Extractor(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.conv_layers = nnx.List([ConvBlock(config, index) for index in range(len(config.kernels))])

    def __call__(self, audio: Array, lengths: Array) -> Array:  # (batch, samples) to (batch, frames, channels)
        x = jnp.where(_valid(lengths, audio.shape[1]), audio[..., None], 0)
        for depth, block in enumerate(self.conv_layers, 1):
            x = block(x, self.config.frames(lengths, depth))
        return x


class Projection(nnx.Module):
    def __init__(self, config: Config) -> None:
        channels = config.conv_widths[-1]
        self.layer_norm = LayerNorm(channels, epsilon=config.layer_norm_eps) if config.projection_norm else None
        self.projection = Linear(channels, config.width)

    def __call__(self, x: Array) -> Array:
        return self.projection(self.layer_norm(x) if self.layer_norm else x)


class WeightNormConv(nnx.Module):
    def __init__(self, config: Config) -> None:
        shape = (config.width, config.width // config.position_groups, config.position_kernel)
        self.weight_v = nnx.Param(jnp.ones(shape))
        self.weight_g = nnx.Param(jnp.ones((1, 1, config.position_kernel)))
        self.bias = nnx.Param(jnp.zeros(config.width))

    def __call__(self, x: Array) -> Array:  # (batch, frames, width)
        direction = self.weight_v[...]
        weight = direction * (self.weight_g / jnp.sqrt((direction**2).sum(0).sum(0)))
        width, group_width, kernel = weight.shape
        groups = width // group_width

        def convolve(part: Array, weight: Array) -> Array:
            padding = [(kernel // 2, (kernel - 1) // 2)]
            return jax.lax.conv_general_dilated(part, weight, (1,), padding, dimension_numbers=("NWC", "OIW", "NWC"))

        # One plain conv a group: XLA's grouped conv is several times slower on a CPU.
        parts = jnp.moveaxis(x.reshape(*x.shape[:2], groups, group_width), 2, 0)
        mixed = jax.lax.map(lambda pair: convolve(*pair), (parts, weight.reshape(groups, -1, group_width, kernel)))
        return jnp.moveaxis(mixed, 0, 2).reshape(x.shape) + self.bias


class Positions(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.conv, self.activation = WeightNormConv(config), config.conv_activation

    def __call__(self, x: Array) -> Array:
        return _ACTIVATIONS[self.activation](self.conv(x))


class Attention(nnx.Module):
    def __init__(self, config: Config, index: int) -> None:
        self.heads = config.heads
        self.q_proj, self.k_proj, self.v_proj, self.out_proj = (Linear(config.width, config.width) for _ in range(4))
        if config.architecture == "wavlm":
            self.gru_rel_pos_linear = Linear(config.width // config.heads, 8)
            self.gru_rel_pos_const = nnx.Param(jnp.ones((1, config.heads, 1, 1)))
            if index == 0:
                self.rel_attn_embed = Embed(config.buckets, config.heads)

    def __call__(self, x: Array, valid: Array, relative: Array | None) -> Array:
        """x: (batch, frames, width). valid: (batch, frames). relative: (heads, frames, frames)."""

        def by_head(values: Array) -> Array:
            return values.reshape(*values.shape[:2], self.heads, -1).swapaxes(1, 2)

        query, key, value = (by_head(projection(x)) for projection in (self.q_proj, self.k_proj, self.v_proj))
        scores = query @ key.swapaxes(2, 3) * query.shape[-1] ** -0.5
        if relative is not None:
            gates = jax.nn.sigmoid(self.gru_rel_pos_linear(by_head(x)).reshape(*query.shape[:3], 2, 4).sum(-1))
            scores += (gates[..., :1] * (gates[..., 1:] * self.gru_rel_pos_const - 1) + 2) * relative
        weights = jax.nn.softmax(jnp.where(valid[:, None, None], scores, jnp.finfo(scores.dtype).min))
        return self.out_proj((weights @ value).swapaxes(1, 2).reshape(x.shape))


class FeedForward(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.intermediate_dense = Linear(config.width, config.feed_forward)
        self.output_dense = Linear(config.feed_forward, config.width)
        self.activation = config.activation

    def __call__(self, x: Array) -> Array:
        return self.output_dense(_ACTIVATIONS[self.activation](self.intermediate_dense(x)))


class EncoderLayer(nnx.Module):
    def __init__(self, config: Config, index: int) -> None:
        self.norm_first = config.norm_first
        self.attention = Attention(config, index)
        self.layer_norm = LayerNorm(config.width, epsilon=config.layer_norm_eps)
        self.feed_forward = FeedForward(config)
        self.final_layer_norm = LayerNorm(config.width, epsilon=config.layer_norm_eps)

    def __call__(self, x: Array, valid: Array, relative: Array | None) -> Array:
        if self.norm_first:
            x = x + self.attention(self.layer_norm(x), valid, relative)
            return x + self.feed_forward(self.final_layer_norm(x))
        x = self.layer_norm(x + self.attention(x, valid, relative))
        return self.final_layer_norm(x + self.feed_forward(x))


class Encoder(nnx.Module):
    def __init__(self, config: Config) -> None:
        self.config = config
        self.pos_conv_embed = Positions(config)
        self.layer_norm = LayerNorm(config.width, epsilon=config.layer_norm_eps)
        self.layers = nnx.List([EncoderLayer(config, index) for index in range(config.layers)])

    def __call__(self, x: Array, frames: Array) -> Array:  # (batch, frames, width), (batch,)
        steps, valid = x.shape[1], _valid(frames, x.shape[1])
        relative = None
        if self.config.architecture == "wavlm":
            by_offset = self.layers[0].attention.rel_attn_embed(jnp.asarray(self.config.bucket_table(steps)))
            relative = by_offset.T[:, jnp.arange(steps) - jnp.arange(steps)[:, None] + steps - 1]
        x = jnp.where(valid, x, 0)
        x = x + self.pos_conv_embed(x)
        if not self.config.norm_first:
            x = self.layer_norm(x)
        for layer in self.layers:
            x = layer(x, valid[..., 0], relative)
        return self.layer_norm(x) if self.config.norm_first else x


class Backbone(nnx.Module):
    """Holds the layers below the head, under the name that transformers gives them."""


class Wav2Vec2(nnx.Module):
    """`model(audio, lengths)` gives logits, or hidden states where there is no head: (batch, frames, ...).

    `audio` is (batch, samples), already normalised if `model.front_end.normalize`. `lengths` is optional.
    """

    shortest_bucket = 16_384
    """In samples, and a power of two. Each length that clips are padded to is compiled once."""

    def __init__(self, config: Config, base: str = "", head: str = "lm_head", front_end: Any = None) -> None:
        self.config, self.front_end, self.base, self.head = config, front_end, base, head
        body = Backbone() if base else self
        body.feature_extractor = Extractor(config)
        body.feature_projection = Projection(config)
        body.encoder = Encoder(config)
        if base:
            setattr(self, base, body)
        if config.head:
            setattr(self, head, Linear(config.width, config.labels))

    def __call__(self, audio: Any, lengths: Any = None) -> Array:
        if np.ndim(audio) != 2 or audio.shape[1] < self.config.least_samples:
            raise ValueError(f"audio is (batch, at least {self.config.least_samples} samples), not {np.shape(audio)}")
        batch, samples = audio.shape
        # Padding and cutting in NumPy: JAX would compile even those two steps anew for each length.
        numpy = jnp if isinstance(audio, jax.core.Tracer) else np
        lengths = np.full(batch, samples) if lengths is None else lengths
        lengths = (jnp if isinstance(lengths, jax.core.Tracer) else np).asarray(lengths, np.int32)
        if jax.config.jax_disable_jit:  # padding only serves to compile fewer lengths
            return cast(Array, _forward(self, audio, lengths))
        padding = bucket(samples, self.shortest_bucket) - samples
        output = _forward(self, numpy.pad(audio, ((0, 0), (0, padding))), lengths)
        frames = self.config.frames(samples)
        return (
            output[:, :frames]
            if isinstance(output, jax.core.Tracer)
            else jax.device_put(np.asarray(output)[:, :frames])
        )


def bucket(samples: int, shortest: int) -> int:
    """The length that a clip is padded to: a power of two, or one and a half times one."""
    power = max(1 << (samples - 1).bit_length(), shortest)
    return power * 3 // 4 if power > shortest and samples <= power * 3 // 4 else power


@jax.jit
def _forward(model: Wav2Vec2, audio: Array, lengths: Array) -> Array:
    body = getattr(model, model.base) if model.base else model
    features = body.feature_projection(body.feature_extractor(audio, lengths))
    hidden = body.encoder(features, model.config.frames(lengths))
    return getattr(model, model.head)(hidden) if model.config.head else hidden
