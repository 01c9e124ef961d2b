"""The causal stack and the codec, ported by hand to Flax NNX. Channels come last."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx


def rope(x):
    """x is (batch, frames, heads, channels)."""
    timescale = 10000.0 ** (np.arange(4, dtype=np.float32) / 4)
    radians = jnp.arange(x.shape[1])[:, None, None] / timescale
    first, second = jnp.split(x, 2, axis=-1)
    sin, cos = jnp.sin(radians), jnp.cos(radians)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class Mixer(nnx.Module):
    def __init__(self, rngs):
        self.to_q, self.to_k, self.to_v, self.to_out = (nnx.Linear(32, 32, use_bias=False, rngs=rngs) for _ in range(4))

    def __call__(self, x):
        q, k, v = (dense(x).reshape(*x.shape[:2], 4, 8) for dense in (self.to_q, self.to_k, self.to_v))
        logits = jnp.einsum("bqhc,bkhc->bhqk", rope(q), rope(k))
        logits = logits / 8**0.5
        logits = jnp.where(jnp.tril(jnp.ones(logits.shape[-2:], bool)), logits, -1e30)
        mixed = jnp.einsum("bhqk,bkhc->bqhc", jax.nn.softmax(logits), v)
        return self.to_out(mixed.reshape(x.shape))


class Gated(nnx.Module):
    def __init__(self, rngs):
        self.widen = nnx.Linear(32, 80, rngs=rngs)
        self.shrink = nnx.Linear(40, 32, rngs=rngs)

    def __call__(self, x):
        a, b = jnp.split(self.widen(x), 2, axis=-1)
        return self.shrink(jax.nn.silu(a) * b)


class Level(nnx.Module):
    def __init__(self, rngs):
        self.pre = nnx.RMSNorm(32, rngs=rngs)
        self.mixer = Mixer(rngs)
        self.mid = nnx.RMSNorm(32, rngs=rngs)
        self.gated = Gated(rngs)

    def __call__(self, x):
        x = x + self.mixer(self.pre(x))
        return x + self.gated(self.mid(x))


class Trunk(nnx.Module):
    def __init__(self, rngs):
        self.levels = nnx.List([Level(rngs) for _ in range(3)])
        self.closing = nnx.LayerNorm(32, epsilon=1e-5, rngs=rngs)

    def __call__(self, x):
        for level in self.levels:
            x = level(x)
        return self.closing(x)


class Causal(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.entry = nnx.Linear(12, 32, rngs=rngs)
        self.trunk = Trunk(rngs)
        self.readout = nnx.Linear(32, 11, rngs=rngs)

    def __call__(self, feats):
        return self.readout(self.trunk(self.entry(feats)))


class PastConv(nnx.Module):
    def __init__(self, inputs, outputs, size, rngs, step=1, spacing=1):
        self.taps = nnx.Conv(inputs, outputs, size, step, padding="VALID", kernel_dilation=spacing, rngs=rngs)
        self.history = (size - 1) * self.taps.kernel_dilation + 1 - step

    def __call__(self, x):
        x = jnp.pad(x, ((0, 0), (self.history, 0), (0, 0)), mode="reflect")
        return self.taps(x)


class Periodic(nnx.Module):
    def __init__(self):
        self.alpha = nnx.Param(jnp.ones(6))

    def __call__(self, x):
        return x + jnp.square(jnp.sin(self.alpha[...] * x)) / self.alpha[...]


class Residual(nnx.Module):
    def __init__(self, spacing, rngs):
        self.periodic = Periodic()
        self.spread = PastConv(6, 6, 3, rngs, spacing=spacing)
        self.blend = nnx.Conv(6, 6, 1, rngs=rngs)

    def __call__(self, x):
        return x + self.blend(jax.nn.elu(self.spread(self.periodic(x))))


class Codec(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.opening = PastConv(1, 6, 5, rngs)
        self.residuals = nnx.List([Residual(1, rngs), Residual(3, rngs)])
        self.reduce = PastConv(6, 10, 8, rngs, step=4)
        self.expand = nnx.ConvTranspose(10, 6, 4, 2, padding="VALID", transpose_kernel=True, rngs=rngs)
        self.to_audio = nnx.Conv(6, 1, 3, rngs=rngs)

    def __call__(self, audio):
        x = self.opening(audio.swapaxes(1, 2))
        for residual in self.residuals:
            x = residual(x)
        x = self.expand(self.reduce(x))[:, :-2]
        x = jax.image.resize(x, (x.shape[0], 2 * x.shape[1], 6), "linear")
        return jnp.tanh(self.to_audio(x)).swapaxes(1, 2)
