"""A model's sizes and variants, and the tensors that follow from them. Canonical names are those of a NeMo hybrid."""

from dataclasses import dataclass, field, replace
from typing import Literal

from portamento.errors import PortamentoError
from portamento.families.parakeet.tokenizer import Tokenizer
from portamento.model.transducer import TransducerRules
from portamento.speech.nemo_mel import NemoMel
from portamento.tensors import Shape

FAMILY = "parakeet"
NORM_EPS = 1e-5

SUBSAMPLING = "encoder.pre_encode"
CTC_HEAD = "ctc_decoder.decoder_layers.0"
EMBEDDING = "decoder.prediction.embed"
LSTM = "decoder.prediction.dec_rnn"
JOINT_HEAD = "joint.joint_net.2"
WINDOW, FILTERS = "preprocessor.featurizer.window", "preprocessor.featurizer.fb"
COUNTER = "num_batches_tracked"

Head = Literal["ctc", "transducer"]
_PREFIXES: dict[Head, tuple[str, ...]] = {"ctc": ("ctc_decoder.",), "transducer": ("decoder.", "joint.")}


@dataclass(frozen=True)
class SubsamplingConv:
    index: int
    """In NeMo's list, which counts the ReLUs too."""
    kind: Literal["full", "depthwise", "pointwise"]

    @property
    def path(self) -> str:
        return f"{SUBSAMPLING}.conv.{self.index}"


@dataclass(frozen=True)
class EncoderConfig:
    layers: int
    width: int
    heads: int
    hidden: int
    """Of the feed-forwards."""
    kernel: int
    subsampling: Literal["dw_striding", "striding"]
    factor: int
    """Feature frames for each of its own."""
    channels: int
    """Of the subsampling."""
    conv_norm: Literal["batch_norm", "layer_norm"]
    scales_input: bool
    biases: bool

    @property
    def convs(self) -> list[SubsamplingConv]:
        """Each but a pointwise one halves both axes, and each but a depthwise one has a ReLU."""
        halvings = self.factor.bit_length() - 1
        if self.subsampling == "striding":
            return [SubsamplingConv(2 * stage, "full") for stage in range(halvings)]
        convs = [SubsamplingConv(0, "full")]
        for stage in range(1, halvings):
            convs += [SubsamplingConv(3 * stage - 1, "depthwise"), SubsamplingConv(3 * stage, "pointwise")]
        return convs

    def subsampled(self, length: int) -> int:
        return -(-length // self.factor)


@dataclass(frozen=True)
class TransducerHead:
    layers: int
    """Of the predictor's LSTM."""
    width: int
    joint_width: int
    activation: Literal["relu", "tanh", "sigmoid"]
    durations: tuple[int, ...]
    """Empty for an RNN-T."""
    most_symbols: int

    @property
    def kind(self) -> str:
        return "tdt" if self.durations else "rnnt"

    @property
    def durations_are_indices(self) -> bool:
        return self.durations == tuple(range(len(self.durations)))


@dataclass(frozen=True)
class Config:
    features: NemoMel
    encoder: EncoderConfig
    pieces: int
    """Without the blank, which comes after them."""
    ctc: bool
    transducer: TransducerHead | None
    _tokenizer: Tokenizer = field(repr=False, compare=False)

    @property
    def heads(self) -> tuple[Head, ...]:
        """The default one first."""
        present: dict[Head, bool] = {"transducer": self.transducer is not None, "ctc": self.ctc}
        return tuple(head for head, has_it in present.items() if has_it)

    @property
    def rules(self) -> TransducerRules | None:
        head = self.transducer
        if head is None:
            return None
        shape = head.layers, head.width
        return TransducerRules(self.pieces + 1, self._tokenizer.blank, shape, head.durations, head.most_symbols)

    def with_only(self, head: Head, flag: str) -> "Config":
        if head not in self.heads:
            raise PortamentoError(
                f"{flag} head={head} doesn't suit this model: its only head is {self.heads[0]}", "Leave it out."
            )
        return replace(self, transducer=None) if head == "ctc" else replace(self, ctc=False)

    def holds(self, name: str) -> bool:
        """False for a canonical name that belongs to a head which it lacks."""
        return not any(name.startswith(starts) for head, starts in _PREFIXES.items() if head not in self.heads)

    def shapes(self) -> dict[str, Shape]:
        """Of all that was learned."""
        shapes = self._subsampling_shapes()
        for layer in range(self.encoder.layers):
            shapes |= {f"encoder.layers.{layer}.{name}": shape for name, shape in self._block_shapes().items()}
        if self.ctc:
            shapes |= _layer(CTC_HEAD, (self.pieces + 1, self.encoder.width, 1))
        return shapes | (self._transducer_shapes(self.transducer) if self.transducer else {})

    def counters(self) -> list[str]:
        """What a batch norm keeps for training."""
        layers = self.encoder.layers if self.encoder.conv_norm == "batch_norm" else 0
        return [f"encoder.layers.{layer}.conv.batch_norm.{COUNTER}" for layer in range(layers)]

    def layer_paths(self) -> list[str]:
        """The layers that are compared."""
        paths = [name.rpartition(".")[0].removesuffix(".lstm") for name in self.shapes()]
        for block in (f"encoder.layers.{layer}" for layer in range(self.encoder.layers)):
            paths += [block, *(f"{block}.{part}" for part in ("feed_forward1", "conv", "feed_forward2"))]
        return list(dict.fromkeys(paths))

    def _subsampling_shapes(self) -> dict[str, Shape]:
        encoder = self.encoder
        shapes: dict[str, Shape] = {}
        for conv in encoder.convs:
            inputs = 1 if conv.kind == "depthwise" or not conv.index else encoder.channels
            taps = 1 if conv.kind == "pointwise" else 3
            shapes |= _layer(conv.path, (encoder.channels, inputs, taps, taps))
        flattened = encoder.channels * encoder.subsampled(self.features.mels)
        return shapes | _layer(f"{SUBSAMPLING}.out", (encoder.width, flattened))

    def _block_shapes(self) -> dict[str, Shape]:
        encoder, width = self.encoder, self.encoder.width
        shapes: dict[str, Shape] = {}
        for norm in ("norm_feed_forward1", "norm_self_att", "norm_conv", "norm_feed_forward2", "norm_out"):
            shapes |= _layer(norm, (width,))
        matrices: dict[str, Shape] = {f"self_attn.linear_{part}": (width, width) for part in ("q", "k", "v", "out")}
        for half in ("feed_forward1", "feed_forward2"):
            matrices |= {f"{half}.linear1": (encoder.hidden, width), f"{half}.linear2": (width, encoder.hidden)}
        matrices["conv.pointwise_conv1"] = (2 * width, width, 1)
        matrices["conv.depthwise_conv"] = (width, 1, encoder.kernel)
        matrices["conv.pointwise_conv2"] = (width, width, 1)
        for path, shape in matrices.items():
            shapes |= _layer(path, shape, encoder.biases)
        shapes |= _layer("self_attn.linear_pos", (width, width), has_bias=False)
        shapes |= {f"self_attn.pos_bias_{term}": (encoder.heads, width // encoder.heads) for term in "uv"}
        shapes |= _layer("conv.batch_norm", (width,))
        if encoder.conv_norm == "batch_norm":
            shapes |= {f"conv.batch_norm.running_{moment}": (width,) for moment in ("mean", "var")}
        return shapes

    def _transducer_shapes(self, head: TransducerHead) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {f"{EMBEDDING}.weight": (self.pieces + 1, head.width)}
        for suffix in (f"{side}_l{layer}" for layer in range(head.layers) for side in ("ih", "hh")):
            shapes[f"{LSTM}.lstm.weight_{suffix}"] = (4 * head.width, head.width)
            shapes[f"{LSTM}.lstm.bias_{suffix}"] = (4 * head.width,)
        shapes |= _layer("joint.enc", (head.joint_width, self.encoder.width))
        shapes |= _layer("joint.pred", (head.joint_width, head.width))
        return shapes | _layer(JOINT_HEAD, (self.pieces + 1 + len(head.durations), head.joint_width))


def _layer(path: str, weight: Shape, has_bias: bool = True) -> dict[str, Shape]:
    return {f"{path}.weight": weight} | ({f"{path}.bias": weight[:1]} if has_bias else {})
