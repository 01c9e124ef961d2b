"""The wav2vec2 family as an ML program, for one clip."""

from dataclasses import replace
from typing import Any

import numpy as np

from portamento.backends.coreml.builder import Builder
from portamento.families.wav2vec2.config import EXTRACTOR_EPS, POSITIONS, Config
from portamento.families.wav2vec2.layouts import naming_for
from portamento.formats.coreml.program import Input, Program, Variable
from portamento.tensors import Tensors


def own_name(config: Config, canonical: str) -> str:
    """As transformers names the tensor."""
    naming = naming_for("transformers", config)
    return naming.head + canonical.removeprefix("head") if canonical.startswith("head.") else naming.base + canonical


class Wav2Vec2Program:
    def __init__(self, builder: Builder, config: Config, tensors: Tensors, audio: Input, eps: float | None) -> None:
        """`tensors` are canonical, with weight norm folded. With `eps`, the program normalises its input."""
        self._b, self._config, self._tensors = builder, config, tensors
        x = builder.reshape(audio.variable, 1, 1, audio.variable.shape[1])
        if eps is not None:
            x = builder.op("instance_norm", x=x, gamma=[1.0], beta=[0.0], epsilon=eps)
        x = builder.cast(x, builder.dtype)
        for index in range(len(config.kernels)):
            x = self._conv_block(index, x)
        x = builder.transpose(x, 0, 2, 1)
        if config.projection_norm:
            x = self._norm("feature_projection.layer_norm", x)
        x = self._encoder(self._linear("feature_projection.projection", x))
        x = self._log_softmax(self._linear("head", x)) if config.head else builder.cast(x, "fp32")
        output = replace(x, name="logprobs" if config.head else "hidden")
        builder.operations[-1] = replace(builder.operations[-1], outputs=(output,))
        self.program = Program(builder.ios, {"audio": audio}, builder.operations, (output.name,))

    def _weights(self, path: str, weight: str = "weight", bias: str = "bias") -> dict[str, Any]:
        names = {weight: f"{path}.weight", bias: f"{path}.bias"}
        return {key: self._weight(name) for key, name in names.items() if name in self._tensors}

    def _weight(self, name: str) -> Variable:
        return self._b.weight(own_name(self._config, name), self._tensors[name])

    def _linear(self, path: str, x: Variable) -> Variable:
        axes = (*x.shape[:-1], self._tensors[f"{path}.weight"].shape[0])
        return self._b.op("linear", axes, name=path, x=x, **self._weights(path))

    def _norm(self, path: str, x: Variable, eps: float | None = None) -> Variable:
        eps = eps or self._config.layer_norm_eps
        return self._b.op("layer_norm", name=path, x=x, axes=[-1], epsilon=eps, **self._weights(path, "gamma", "beta"))

    def _activation(self, x: Variable, kind: str) -> Variable:
        if kind.startswith("gelu"):
            return self._b.op("gelu", x=x, mode="EXACT" if kind == "gelu" else "TANH_APPROXIMATION")
        return self._b.op(kind, x=x)

    def _conv(
        self, path: str, x: Variable, stride: int = 1, pad: tuple[int, int] = (0, 0), groups: int = 1
    ) -> Variable:
        """x: (1, channels, time)."""
        width, _, kernel = self._tensors[f"{path}.weight"].shape
        frames = x.shape[2] and (x.shape[2] + sum(pad) - kernel) // stride + 1
        how: dict[str, Any] = {
            "strides": [stride],
            "pad_type": "custom" if any(pad) else "valid",
            "pad": pad,
            "dilations": [1],
        }
        return self._b.op("conv", (1, width, frames), name=path, x=x, groups=groups, **how, **self._weights(path))

    def _conv_block(self, index: int, x: Variable) -> Variable:
        b, config = self._b, self._config
        b.scope = path = f"feature_extractor.conv_layers.{index}"
        x, norm = self._conv(f"{path}.conv", x, config.strides[index]), f"{path}.layer_norm"
        if config.extractor_norm == "layer":
            x = b.transpose(self._norm(norm, b.transpose(x, 0, 2, 1), EXTRACTOR_EPS), 0, 2, 1)
        elif index == 0:
            x = b.op("instance_norm", name=norm, x=x, epsilon=EXTRACTOR_EPS, **self._weights(norm, "gamma", "beta"))
        return self._activation(x, config.conv_activation)

    def _encoder(self, x: Variable) -> Variable:
        """x: (1, frames, width)."""
        b, config = self._b, self._config
        b.scope, kernel = "encoder", config.position_kernel
        places = self._conv(
            POSITIONS, b.transpose(x, 0, 2, 1), 1, (kernel // 2, (kernel - 1) // 2), config.position_groups
        )
        x = b.op("add", x=x, y=b.transpose(self._activation(places, config.conv_activation), 0, 2, 1))
        relative = self._relative(x) if config.architecture == "wavlm" else None
        x = x if config.norm_first else self._norm("encoder.layer_norm", x)
        for path in (f"encoder.layers.{index}" for index in range(config.layers)):
            for norm, part in ((f"{path}.layer_norm", "attention"), (f"{path}.final_layer_norm", "feed_forward")):
                b.scope, y = f"{path}.{part}", self._norm(norm, x) if config.norm_first else x
                y = self._attention(b.scope, y, relative) if part == "attention" else self._feed_forward(b.scope, y)
                x = b.op("add", x=x, y=y)
                x = x if config.norm_first else self._norm(norm, x)
        b.scope = "encoder"
        return self._norm("encoder.layer_norm", x) if config.norm_first else x

    def _relative(self, x: Variable) -> Variable:
        """(heads, frames, frames). Buckets come from a table of integers: float16 would pick wrong ones."""
        b, config, frames = self._b, self._config, x.shape[1]
        reach, table = config.max_distance, config.bucket_table(config.max_distance + 1)
        count = b.gather(b.op("shape", (3,), "int32", x=x), 1, 0, ())
        steps = b.op("range_1d", (frames,), end=count, start=0, step=1)
        offsets = b.op("sub", (frames, frames), x=b.reshape(steps, 1, frames), y=b.reshape(steps, frames, 1))
        offsets = b.op("minimum", x=b.op("maximum", x=b.op("add", x=offsets, y=reach), y=0), y=2 * reach)
        embedding = self._weight("encoder.layers.0.attention.rel_attn_embed.weight")
        by_offset = b.transpose(b.gather(embedding, table, 0, (len(table), config.heads)), 1, 0)
        return b.gather(by_offset, offsets, 1, (config.heads, frames, frames))

    def _feed_forward(self, path: str, x: Variable) -> Variable:
        inner = self._activation(self._linear(f"{path}.intermediate_dense", x), self._config.activation)
        return self._linear(f"{path}.output_dense", inner)

    def _by_head(self, x: Variable) -> Variable:
        """(1, frames, width) to (1, heads, frames, width / heads)."""
        heads = self._config.heads
        return self._b.transpose(self._b.reshape(x, 1, x.shape[1], heads, self._config.width // heads), 0, 2, 1, 3)

    def _attention(self, path: str, x: Variable, relative: Variable | None) -> Variable:
        b, config, frames = self._b, self._config, x.shape[1]
        query, key, value = (self._by_head(self._linear(f"{path}.{letter}_proj", x)) for letter in "qkv")
        # Scaled before the product, which in float16 could overflow first.
        query, square = (
            b.op("mul", x=query, y=(config.width // config.heads) ** -0.5),
            (1, config.heads, frames, frames),
        )
        scores = b.op("matmul", square, x=query, y=key, transpose_x=False, transpose_y=True)
        if relative:
            scores = b.op("add", x=scores, y=b.op("mul", square, x=self._gate(path, x), y=relative))
        weights = b.op("softmax", x=scores, axis=-1)
        mixed = b.op("matmul", value.shape, x=weights, y=value, transpose_x=False, transpose_y=False)
        return self._linear(f"{path}.out_proj", b.reshape(b.transpose(mixed, 0, 2, 1, 3), *x.shape))

    def _gate(self, path: str, x: Variable) -> Variable:
        """(1, heads, frames, 1)"""
        b, each = self._b, (1, self._config.heads, x.shape[1])
        parts = b.reshape(self._linear(f"{path}.gru_rel_pos_linear", self._by_head(x)), *each, 2, 4)
        gates = b.op("sigmoid", x=self._reduced("reduce_sum", parts, keep=False))
        second = b.op("mul", x=b.cut(gates, 1, 2, (*each, 1)), y=self._weight(f"{path}.gru_rel_pos_const"))
        return b.op("add", x=b.op("mul", x=b.cut(gates, 0, 1, (*each, 1)), y=b.op("sub", x=second, y=1.0)), y=2.0)

    def _reduced(self, kind: str, x: Variable, keep: bool = True) -> Variable:
        shape = (*x.shape[:-1], 1) if keep else x.shape[:-1]
        return self._b.op(kind, shape, x=x, axes=[-1], keep_dims=keep)

    def _log_softmax(self, x: Variable) -> Variable:
        """Never the log of a softmax, which in float16 is minus infinity for most labels."""
        b = self._b
        b.scope, x = "head", b.cast(x, "fp32")
        shifted = b.op("sub", x=x, y=self._reduced("reduce_max", x))
        total = self._reduced("reduce_sum", b.op("exp", x=shifted))
        return b.op("sub", x=shifted, y=b.op("log", x=total, epsilon=float(np.finfo(np.float32).smallest_subnormal)))
