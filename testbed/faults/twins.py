"""One small speech model, written by hand in PyTorch, Paddle and Flax NNX. `slips` names mistakes to make."""

import jax
import jax.numpy as jnp
import numpy as np
import paddle
import torch
from flax import nnx

from testbed.weights import shaken

MELS, WIDTH, HEADS, LABELS = 12, 32, 4, 11


class TorchAttention(torch.nn.Module):
    def __init__(self, slips):
        super().__init__()
        self.slips = slips
        self.qkv, self.out = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, WIDTH)

    def forward(self, x, valid):
        heads = 2 if "heads" in self.slips else HEADS
        q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, -1))
        q, k = (k, q) if "qk" in self.slips else (q, k)
        scores = q @ k.transpose(-1, -2) * (1 if "scores" in self.slips else q.shape[-1] ** -0.5)
        scores = scores if "mask" in self.slips else scores.masked_fill(~valid[:, None, None], -1e4)
        return self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class TorchBlock(torch.nn.Module):
    def __init__(self, slips):
        super().__init__()
        self.slips = slips
        self.norm1, self.attention, self.norm2 = (
            torch.nn.LayerNorm(WIDTH),
            TorchAttention(slips),
            torch.nn.LayerNorm(WIDTH),
        )
        self.up, self.drop, self.down = torch.nn.Linear(WIDTH, 48), torch.nn.Dropout(0.2), torch.nn.Linear(48, WIDTH)

    def forward(self, x, valid):
        x = x + self.attention(self.norm1(x), valid)
        hidden = torch.nn.functional.gelu(
            self.up(self.norm2(x)), approximate="tanh" if "gelu" in self.slips else "none"
        )
        hidden = torch.nn.functional.dropout(hidden, 0.1) if "dropout" in self.slips else hidden
        return x + (1.0 if "branch" in self.slips else 0.5) * self.down(self.drop(hidden))


class TorchModel(torch.nn.Module):
    def __init__(self, *slips):
        super().__init__()
        self.slips = slips
        self.conv, self.bn = torch.nn.Conv1d(MELS, WIDTH, 5), torch.nn.BatchNorm1d(WIDTH)
        self.blocks = torch.nn.ModuleList([TorchBlock(()), TorchBlock(slips)])
        self.head = torch.nn.Linear(WIDTH, LABELS)

    def forward(self, feats, lengths):
        valid = torch.arange(feats.shape[1]) < lengths[:, None]
        if "normalise" in self.slips:
            feats = (feats - feats.mean(1, keepdim=True)) / feats.std(1, keepdim=True)
        padded = torch.nn.functional.pad(
            (feats * valid[..., None]).transpose(-1, -2), (4, 0) if "shift" in self.slips else (2, 2)
        )
        x = self.bn(self.conv(padded)).relu().transpose(-1, -2)
        for block in self.blocks:
            x = block(x, valid)
        return self.head(x)


class PaddleAttention(paddle.nn.Layer):
    def __init__(self, slips):
        super().__init__()
        self.slips, self.num_heads = slips, 8 if "heads" in slips else HEADS
        self.query, self.key, self.value, self.merge = (paddle.nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, valid):
        shape = [0, 0, self.num_heads, -1]
        q, k, v = (part(x).reshape(shape).transpose([0, 2, 1, 3]) for part in (self.query, self.key, self.value))
        scores = paddle.matmul(q, k, transpose_y=True) * q.shape[-1] ** -0.5
        if "mask" not in self.slips:
            scores = scores - 1e9 * (~valid).astype(x.dtype)[:, None, None]
        return self.merge((paddle.nn.functional.softmax(scores) @ v).transpose([0, 2, 1, 3]).flatten(2))


class PaddleBlock(paddle.nn.Layer):
    def __init__(self, slips):
        super().__init__()
        self.ln_a, self.mha = paddle.nn.LayerNorm(WIDTH), PaddleAttention(slips)
        self.ln_b = paddle.nn.LayerNorm(WIDTH, 1e-3 if "eps" in slips else 1e-5)
        activation = paddle.nn.Silu() if "silu" in slips else paddle.nn.GELU()
        down = paddle.nn.Linear(48, WIDTH, bias_attr=False if "bias" in slips else None)
        self.mlp = paddle.nn.Sequential(paddle.nn.Linear(WIDTH, 48), activation, down)

    def forward(self, x, valid):
        x = x + self.mha(self.ln_a(x), valid)
        return x + 0.5 * self.mlp(self.ln_b(x))


class PaddleModel(paddle.nn.Layer):
    def __init__(self, *slips):
        super().__init__()
        self.front = paddle.nn.Conv1D(MELS, WIDTH, 5, padding=[3, 1] if "shift" in slips else 2)
        self.front_norm = paddle.nn.BatchNorm1D(WIDTH)
        self.layers = paddle.nn.LayerList([PaddleBlock(()), PaddleBlock(slips)])
        self.logits = paddle.nn.Linear(WIDTH, LABELS)

    def forward(self, feats, lengths):
        valid = paddle.arange(feats.shape[1]) < lengths[:, None]
        x = self.front_norm(self.front((feats * valid.astype(feats.dtype)[..., None]).transpose([0, 2, 1])))
        x = paddle.nn.functional.relu(x).transpose([0, 2, 1])
        for layer in self.layers:
            x = layer(x, valid)
        return self.logits(x)


class FlaxBlock(nnx.Module):
    def __init__(self, slips, rngs):
        self.slips = slips
        self.pre = nnx.LayerNorm(WIDTH, epsilon=1e-5, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.post = nnx.LayerNorm(WIDTH, epsilon=1e-3 if "eps" in slips else 1e-5, rngs=rngs)
        self.widen, self.narrow = nnx.Linear(WIDTH, 48, rngs=rngs), nnx.Linear(48, WIDTH, rngs=rngs)

    def __call__(self, x, valid):
        x = x + self.attend(self.pre(x), mask=None if "mask" in self.slips else valid[:, None, None])
        return x + 0.5 * self.narrow(jax.nn.gelu(self.widen(self.post(x)), approximate="gelu" in self.slips))


class FlaxModel(nnx.Module):
    def __init__(self, *slips):
        rngs = nnx.Rngs(0)
        self.stem = nnx.Conv(MELS, WIDTH, 5, padding="CAUSAL" if "shift" in slips else "SAME", rngs=rngs)
        self.stem_norm = nnx.BatchNorm(WIDTH, use_running_average=True, rngs=rngs)
        self.stack = nnx.List([FlaxBlock((), rngs), FlaxBlock(slips, rngs)])
        self.out = nnx.Linear(WIDTH, LABELS, rngs=rngs)

    def __call__(self, feats, lengths):
        valid = jnp.arange(feats.shape[1]) < lengths[:, None]
        x = jax.nn.relu(self.stem_norm(self.stem(feats * valid[..., None])))
        for block in self.stack:
            x = block(x, valid)
        return self.out(x)


def reference(*slips):
    torch.manual_seed(0)
    return shaken(TorchModel(*slips))


def inputs():
    return np.random.default_rng(0).standard_normal((2, 30, MELS), np.float32) + 0.5, np.array([30, 19])


def _ported(names, block, attention, layout):
    """The reference's weights under a twin's names, mapped by hand so that nothing of Portamento's is used."""
    state = {}
    for name, tensor in reference().state_dict().items():
        *path, leaf = name.split(".")
        if leaf != "num_batches_tracked":
            where = f"{names['blocks']}.{path[1]}.{block[path[2]]}" if path[0] == "blocks" else names[path[0]]
            parts = dict(zip(attention[:3], tensor.chunk(3), strict=True)) if path[-1] == "qkv" else {}
            for inner, values in (parts or {attention[3] if path[-1] == "out" else "": tensor}).items():
                key, values = layout(leaf, values.numpy(), inner)
                state[".".join(filter(None, (where, inner, key)))] = values
    return state


def paddle_port(*slips):
    def layout(leaf, values, inner):
        return {"running_mean": "_mean", "running_var": "_variance"}.get(
            leaf, leaf
        ), values.T if values.ndim == 2 else values

    names = {"conv": "front", "bn": "front_norm", "blocks": "layers", "head": "logits"}
    block = {"norm1": "ln_a", "attention": "mha", "norm2": "ln_b", "up": "mlp.0", "down": "mlp.2"}
    state, model = _ported(names, block, ("query", "key", "value", "merge"), layout), PaddleModel(*slips)
    model.set_state_dict({name: np.ascontiguousarray(state[name]) for name in model.state_dict()})
    model.eval()
    return model


def flax_port(*slips):
    def layout(leaf, values, inner):
        weight = "kernel" if values.ndim > 1 else "scale"
        return {"running_mean": "mean", "running_var": "var", "weight": weight}.get(leaf, leaf), values.T

    names = {"conv": "stem", "bn": "stem_norm", "blocks": "stack", "head": "out"}
    block = {"norm1": "pre", "attention": "attend", "norm2": "post", "up": "widen", "down": "narrow"}
    state, model = _ported(names, block, ("query", "key", "value", "out"), layout), FlaxModel(*slips)
    for path, variable in nnx.to_flat_state(nnx.state(model, (nnx.Param, nnx.BatchStat), ...)[0]):
        variable.set_value(jnp.asarray(state[".".join(map(str, path))].reshape(variable.shape)))
    return model
