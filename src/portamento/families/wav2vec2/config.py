"""The family's config, and the tensors that it implies under the canonical naming."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from portamento.tensors import Array, Shape

Architecture = Literal["wav2vec2", "hubert", "wavlm"]
Activation = Literal["gelu", "gelu_tanh", "relu", "silu"]
Head = Literal["ctc", "frames"]

POSITIONS = "encoder.pos_conv_embed.conv"
MASK_EMBEDDING = "masked_spec_embed"
EXTRACTOR_EPS = 1e-5  # fixed in every library, whatever the config says of the other norms


def bucket_table(frames: int, buckets: int, max_distance: int) -> Array:
    """(2 * frames - 1,) WavLM's bucket for each key position minus query position, from 1 - frames up."""
    offsets = np.arange(1 - frames, frames)
    half, distance = buckets // 2, np.abs(offsets)
    exact = half // 2
    # In float32, step by step as the original does: a distance on a bucket's edge must fall the same way.
    growth = np.log(np.maximum(distance, 1).astype(np.float32) / np.float32(exact), dtype=np.float64)
    growth = growth.astype(np.float32) / np.float32(math.log(max_distance / exact)) * np.float32(half - exact)
    far = np.minimum(exact + growth.astype(np.int64), half - 1)
    return np.asarray(np.where(distance < exact, distance, far) + half * (offsets > 0))


@dataclass(frozen=True)
class Config:
    architecture: Architecture
    conv_widths: tuple[int, ...]
    kernels: tuple[int, ...]
    strides: tuple[int, ...]
    conv_bias: bool
    extractor_norm: Literal["group", "layer"]
    """Group norm on the first conv only, or layer norm on each."""
    width: int
    layers: int
    heads: int
    feed_forward: int
    position_kernel: int
    position_groups: int
    norm_first: bool
    layer_norm_eps: float = 1e-5
    activation: Activation = "gelu"
    conv_activation: Activation = "gelu"
    projection_norm: bool = True
    buckets: int = 0
    """WavLM's table of relative positions."""
    max_distance: int = 800
    head: Head | None = None
    labels: int = 0
    carried: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The rest of a transformers config, such as dropout, kept for the way back."""
    _preprocessor: Mapping[str, Any] | None = field(default=None, compare=False)
    """The arguments of its transformers feature extractor, if it came with one."""
    _tokenizer: Mapping[str, Any] | None = field(default=None, compare=False)
    """The same, of its tokenizer."""
    _tokenizer_folder: Path | None = field(default=None, compare=False)
    """Where that tokenizer's files and its language model are, unless the user gave other labels or another blank."""

    @property
    def hop_samples(self) -> int:
        return math.prod(self.strides)

    @property
    def least_samples(self) -> int:
        samples = 1
        for kernel, stride in zip(self.kernels[::-1], self.strides[::-1], strict=True):
            samples = (samples - 1) * stride + kernel
        return samples

    def frames(self, samples: Any, convs: int | None = None) -> Any:
        """Frames after the first `convs` convolutions. `samples` is a number, or any framework's array."""
        for kernel, stride in zip(self.kernels[:convs], self.strides[:convs], strict=True):
            samples = (samples - kernel) // stride + 1
        return samples

    def bucket_table(self, frames: int) -> Array:
        return bucket_table(frames, self.buckets, self.max_distance)

    def shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {MASK_EMBEDDING: (self.width,)}

        def linear(name: str, outputs: int, inputs: int) -> None:
            shapes.update({f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)})

        def norm(name: str, width: int) -> None:
            shapes.update({f"{name}.weight": (width,), f"{name}.bias": (width,)})

        for n, (width, kernel) in enumerate(zip(self.conv_widths, self.kernels, strict=True)):
            block = f"feature_extractor.conv_layers.{n}"
            shapes[f"{block}.conv.weight"] = (width, self.conv_widths[n - 1] if n else 1, kernel)
            if self.conv_bias:
                shapes[f"{block}.conv.bias"] = (width,)
            if n == 0 or self.extractor_norm == "layer":
                norm(f"{block}.layer_norm", width)
        if self.projection_norm:
            norm("feature_projection.layer_norm", self.conv_widths[-1])
        linear("feature_projection.projection", self.width, self.conv_widths[-1])
        shapes[f"{POSITIONS}.weight_v"] = (
            self.width,
            self.width // self.position_groups,
            self.position_kernel,
        )
        shapes[f"{POSITIONS}.weight_g"] = (1, 1, self.position_kernel)
        shapes[f"{POSITIONS}.bias"] = (self.width,)
        norm("encoder.layer_norm", self.width)
        for n in range(self.layers):
            layer = f"encoder.layers.{n}"
            for projection in ("q_proj", "k_proj", "v_proj", "out_proj"):
                linear(f"{layer}.attention.{projection}", self.width, self.width)
            if self.architecture == "wavlm":
                linear(f"{layer}.attention.gru_rel_pos_linear", 8, self.width // self.heads)
                shapes[f"{layer}.attention.gru_rel_pos_const"] = (1, self.heads, 1, 1)
                if n == 0:
                    shapes[f"{layer}.attention.rel_attn_embed.weight"] = (self.buckets, self.heads)
            norm(f"{layer}.layer_norm", self.width)
            linear(f"{layer}.feed_forward.intermediate_dense", self.feed_forward, self.width)
            linear(f"{layer}.feed_forward.output_dense", self.width, self.feed_forward)
            norm(f"{layer}.final_layer_norm", self.width)
        if self.head:
            linear("head", self.labels, self.width)
        return shapes
