"""The family's config, and the tensors that it implies under WeNet's names, which are the canonical ones."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from portamento.tensors import Array, Shape

if TYPE_CHECKING:
    from portamento.families.wenet.preprocess import Preprocess

Activation = Literal["relu", "swish", "gelu", "tanh", "hardtanh", "selu"]
MaskRule = Literal["old", "new"]

SUBSAMPLING = {  # each conv's kernel and stride
    "conv2d": ((3, 2), (3, 2)),
    "conv2d6": ((3, 2), (5, 3)),
    "conv2d8": ((3, 2), (3, 2), (3, 2)),
}
CMVN = "encoder.global_cmvn"
IGNORE = -1  # pads targets


def frequencies(width: int) -> Array:
    """(width / 2,) in radians a frame, rounded to float32 at the steps where WeNet rounds."""
    exponents = np.arange(0, width, 2, dtype=np.float32) * np.float32(-math.log(10_000) / width)
    return np.exp(exponents, dtype=np.float64).astype(np.float32)


def sinusoids(width: int, start: int, count: int) -> Array:
    """(1, count, width). Worked out when asked for: WeNet's table ends after 200 s."""
    angles = (np.arange(start, start + count, dtype=np.float32)[:, None] * frequencies(width)).astype(np.float64)
    return np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(1, count, width).astype(np.float32)


@dataclass(frozen=True)
class Stack:
    """What the encoder and a decoder each have."""

    layers: int
    heads: int
    feed_forward: int
    activation: Activation
    norm_first: bool
    eps: float
    dropout: float = 0.1
    position_dropout: float = 0.1
    attention_dropout: float = 0.0


@dataclass(frozen=True)
class Tokenizer:
    kind: str = "char"
    """WeNet's name for its class."""
    stated: bool = False
    """The config has it. Before WeNet 3 it was on the command line."""
    split_with_space: bool = False
    connect_symbol: str = ""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """As `tokenizer_conf` has them."""
    files: Mapping[str, Path | None] = field(default_factory=dict)
    """By their keys there. None for one that it needs, and that is not here."""
    units: Path | None = None


@dataclass(frozen=True)
class Config:
    mels: int
    units: int
    width: int
    encoder: Stack
    conformer: bool
    subsampling: str
    positions: Literal["rel_pos", "abs_pos", "no_pos"]
    relative: bool
    """Attention has position terms."""
    macaron: bool
    kernel: int
    """Of the conv module; 0 without one."""
    causal: bool
    conv_norm: Literal["batch_norm", "layer_norm"]
    conv_eps: float
    mask_rule: MaskRule
    """Which input frame decides whether an output frame is padding: the first that it sees, or the last."""
    cmvn: bool
    static_chunk: int
    dynamic_chunk: bool
    dynamic_left_chunks: bool
    decoder: Stack | None
    reverse_layers: int | None
    """Of the right-to-left decoder; None if there is none."""
    sos: int
    eos: int
    blank: int
    ctc_weight: float
    smoothing: float
    reverse_weight: float
    normalise_length: bool
    _settings: dict[str, Any] = field(default_factory=dict, compare=False)
    """The YAML as it was read, so that training settings can be carried over."""
    _cmvn: tuple[Array, Array] | None = field(default=None, compare=False)
    """Mean and inverse deviation, if they came from a file and not from the checkpoint."""
    _tokenizer: Tokenizer = field(default_factory=Tokenizer, compare=False)
    _preprocess: "Preprocess | None" = field(default=None, compare=False)

    @property
    def convs(self) -> tuple[tuple[int, int], ...]:
        return SUBSAMPLING[self.subsampling]

    @property
    def stride(self) -> int:
        return math.prod(stride for _, stride in self.convs)

    @property
    def right_context(self) -> int:
        return sum((k - 1) * math.prod(s for _, s in self.convs[:n]) for n, (k, _) in enumerate(self.convs))

    @property
    def projection(self) -> str:
        return "out.0" if self.subsampling == "conv2d" else "linear"

    @property
    def history(self) -> int:
        """Frames in the conv module's cache."""
        return self.kernel - 1 if self.kernel and self.causal else 0

    def subsampled(self, length: Any) -> Any:
        return (length - self.right_context - 1) // self.stride + 1

    def valid_frames(self, lengths: Any) -> Any:
        """How many output frames the mask keeps, before it is cut to the batch's length."""
        return self.subsampled(lengths) if self.mask_rule == "new" else (lengths + self.stride - 1) // self.stride

    def decoders(self) -> dict[str, int]:
        """Each decoder's path and depth."""
        if self.decoder is None:
            return {}
        if self.reverse_layers is None:
            return {"decoder": self.decoder.layers}
        return {"decoder.left_decoder": self.decoder.layers, "decoder.right_decoder": self.reverse_layers}

    def sinusoids(self, start: int, count: int) -> Array:
        return sinusoids(self.width, start, count)

    def chunk_mask(self, frames: int, chunk_size: int | None, left_chunks: int, training: bool) -> Array | None:
        """(frames, frames), true where a query may see a key. None if every query sees every key."""
        if chunk_size is None and self.dynamic_chunk and training and frames > 1:
            # Half of the batches get full context, and the rest a chunk of up to a second.
            drawn = int(np.random.randint(1, frames))
            chunk_size = -1 if drawn > frames // 2 else drawn % (100 // self.stride) + 1
            if self.dynamic_left_chunks and chunk_size > 0:
                left_chunks = int(np.random.randint(max((frames - 1) // chunk_size, 1)))
        if (chunk_size is None or chunk_size < 0) and not self.dynamic_chunk:
            chunk_size = self.static_chunk
        if chunk_size is None or chunk_size <= 0:
            return None
        behind = (np.arange(frames) // chunk_size)[:, None] - np.arange(frames) // chunk_size
        return np.asarray((behind >= 0) & ((behind <= left_chunks) | (left_chunks < 0)))

    def decoder_targets(self, targets: Array, lengths: Array, reverse: bool) -> tuple[Array, Array]:
        """From (batch, steps): the decoder's input, sos first, and its answer, eos last. Both (batch, steps + 1)."""
        fed = np.full((len(targets), targets.shape[1] + 1), self.eos, np.int64)
        answers = np.full_like(fed, IGNORE)
        for row, length in enumerate(lengths):
            tokens = targets[row, :length][:: -1 if reverse else 1]
            fed[row, : length + 1], answers[row, : length + 1] = (self.sos, *tokens), (*tokens, self.eos)
        return fed, answers

    def shapes(self) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        width = self.width

        def layer(name: str, *shape: int) -> None:
            shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})

        def attention(name: str) -> None:
            for part in ("q", "k", "v", "out"):
                layer(f"{name}.linear_{part}", width, width)

        def feed_forward(name: str, stack: Stack) -> None:
            layer(f"{name}.w_1", stack.feed_forward, width)
            layer(f"{name}.w_2", width, stack.feed_forward)

        if self.cmvn:
            shapes |= {f"{CMVN}.mean": (self.mels,), f"{CMVN}.istd": (self.mels,)}
        for n, (kernel, _) in enumerate(self.convs):
            layer(f"encoder.embed.conv.{2 * n}", width, width if n else 1, kernel, kernel)
        layer(f"encoder.embed.{self.projection}", width, width * self.subsampled(self.mels))
        for block in (f"encoder.encoders.{n}" for n in range(self.encoder.layers)):
            norms = ["norm_mha", "norm_ff"] if self.conformer else ["norm1", "norm2"]
            if self.macaron:
                feed_forward(f"{block}.feed_forward_macaron", self.encoder)
                norms.append("norm_ff_macaron")
            attention(f"{block}.self_attn")
            if self.relative:
                shapes[f"{block}.self_attn.linear_pos.weight"] = (width, width)
                shapes |= {
                    f"{block}.self_attn.pos_bias_{x}": (self.encoder.heads, width // self.encoder.heads) for x in "uv"
                }
            if self.kernel:
                layer(f"{block}.conv_module.pointwise_conv1", 2 * width, width, 1)
                layer(f"{block}.conv_module.depthwise_conv", width, 1, self.kernel)
                layer(f"{block}.conv_module.pointwise_conv2", width, width, 1)
                norms += ["conv_module.norm", "norm_conv", "norm_final"]
                if self.conv_norm == "batch_norm":
                    statistics = {"running_mean": (width,), "running_var": (width,), "num_batches_tracked": ()}
                    shapes |= {f"{block}.conv_module.norm.{name}": shape for name, shape in statistics.items()}
            feed_forward(f"{block}.feed_forward", self.encoder)
            for norm in norms:
                layer(f"{block}.{norm}", width)
        layer("encoder.after_norm", width)
        layer("ctc.ctc_lo", self.units, width)
        for decoder, depth in self.decoders().items():
            assert self.decoder is not None
            shapes[f"{decoder}.embed.0.weight"] = (self.units, width)
            for block in (f"{decoder}.decoders.{n}" for n in range(depth)):
                attention(f"{block}.self_attn")
                attention(f"{block}.src_attn")
                feed_forward(f"{block}.feed_forward", self.decoder)
                for n in (1, 2, 3):
                    layer(f"{block}.norm{n}", width)
            layer(f"{decoder}.after_norm", width)
            layer(f"{decoder}.output_layer", self.units, width)
        return shapes
