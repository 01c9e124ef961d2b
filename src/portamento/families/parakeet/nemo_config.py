"""Read NeMo's config. A key that is absent has NeMo's default. The classes that it names are only compared as text."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from portamento.errors import PortamentoError
from portamento.families.parakeet.config import Config, EncoderConfig, TransducerHead
from portamento.families.parakeet.sections import Section
from portamento.families.parakeet.tokenizer import Tokenizer
from portamento.model import Assumption
from portamento.speech.nemo_mel import NemoMel

Size = Annotated[int, Field(gt=0, le=2**17)]
Depth = Annotated[int, Field(gt=0, le=1000)]
Amount = Annotated[float, Field(gt=0, le=2**17)]
Durations = Annotated[tuple[NonNegativeInt, ...], Field(max_length=1000)]

CLASSES = {
    ("ctc",): "ctc_bpe_models.EncDecCTCModelBPE",
    ("transducer",): "rnnt_bpe_models.EncDecRNNTBPEModel",
    ("transducer", "ctc"): "hybrid_rnnt_ctc_bpe_models.EncDecHybridRNNTCTCBPEModel",
}
MOST_SYMBOLS = 10

_STREAMING = "cache-aware streaming"
_LIMITED = "limited context, or cache-aware streaming"
_OF_TRAINING = (
    *("train_ds", "validation_ds", "test_ds", "optim", "spec_augment", "interctc", "variational_noise"),
    *("ctc_reduction", "rnnt_reduction", "skip_nan_grad", "log_prediction", "compute_eval_loss", "use_cer"),
    "nemo_version",
)


@dataclass
class NemoConfig:
    config: Config
    joint_has_dropout: bool = False
    """Which moves its last layer from index 1 to 2."""
    assumptions: list[Assumption] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def _class_is(section: Section, key: str, *names: str) -> None:
    if section.read(key, str, names[0]).rpartition(".")[2] not in names:
        raise section.unimplemented(key, "that class")


def check_class(top: Section) -> None:
    _class_is(top, "target", *(name.partition(".")[2] for name in CLASSES.values()))


def _samples(section: Section, key: str, default_seconds: float, rate: int) -> int:
    seconds = section.read(key, Amount | None, default_seconds)
    samples = section.read(f"n_{key}", Size | None, None)
    found = int(seconds * rate) if seconds else samples
    if not found or not 1 < found <= 2**16:
        raise section.wrong(key, "It has to be from 2 to 65,536 samples")
    return found


def _features(section: Section) -> NemoMel:
    _class_is(section, "_target_", "AudioToMelSpectrogramPreprocessor")
    section.only("window", ["hann"], "that window")
    section.only("log", [True], "features without a logarithm")
    section.only("log_zero_guard_type", ["add"], "that guard")
    section.only("frame_splicing", [1], "spliced frames")
    section.only("exact_pad", [False], "that padding")
    section.only("mag_power", [2.0], "that power")
    section.only("mel_norm", ["slaney"], "those filters")
    section.only("use_torchaudio", [False], "torchaudio's features")
    section.mark("inert", "dither", "pad_to", "pad_value", "rng", "nb_augmentation_prob", "nb_max_freq")
    section.mark("inert", "stft_exact_pad", "stft_conv")
    rate = section.read("sample_rate", Size, 16_000)
    window = _samples(section, "window_size", 0.02, rate)
    features = NemoMel(
        mels=section.read("features", Depth, 64),
        sample_rate=rate,
        window_samples=window,
        hop_samples=_samples(section, "window_stride", 0.01, rate),
        fft_samples=section.read("n_fft", Size | None, None) or 2 ** math.ceil(math.log2(window)),
        preemphasis=section.read("preemph", Annotated[float, Field(ge=0, le=1)] | None, 0.97) or 0.0,
        low_hz=section.read("lowfreq", Annotated[float, Field(ge=0)], 0.0),
        high_hz=section.read("highfreq", Amount | None, None) or rate / 2,
        log_guard=section.read("log_zero_guard_value", Amount, 2**-24),
        normalised=section.only("normalize", ["per_feature", "NA", None], "that normalisation") == "per_feature",
    )
    if features.fft_samples < window or features.fft_samples % 2:
        raise section.wrong("n_fft", f"It has to be even, and to hold a window of {window} samples")
    if features.low_hz >= features.high_hz:
        raise section.wrong("lowfreq", "It has to be below highfreq")
    section.refuse_the_rest()
    return features


def _refuse_limited_context(section: Section, kernel: int) -> None:
    section.only("att_context_size", [None, [-1, -1], [[-1, -1]]], _LIMITED)
    section.only("att_context_style", ["regular"], _LIMITED)
    section.only("att_chunk_context_size", [None], _LIMITED)
    section.only("global_tokens", [0], "limited context with global tokens")
    section.only("self_attention_model", ["rel_pos"], "other attention than rel_pos, such as of limited context")
    section.only("conv_context_size", [None, [kernel // 2] * 2], f"causal convs, or {_STREAMING}")
    section.only("conv_context_style", ["regular"], _STREAMING)
    section.only("causal_downsampling", [False], _STREAMING)
    section.mark("inert", "att_context_probs", "global_tokens_spacing", "global_attn_separate")


def _encoder(section: Section, mels: int) -> EncoderConfig:
    _class_is(section, "_target_", "ConformerEncoder")
    width, heads = section.read("d_model", Size), section.read("n_heads", Size, 4)
    kernel = section.read("conv_kernel_size", Size, 31)
    _refuse_limited_context(section, kernel)
    if width % heads or width % 2:
        raise section.wrong("d_model", f"It has to be even, and a multiple of its {heads} heads")
    if not kernel % 2:
        raise section.wrong("conv_kernel_size", "It has to be odd")
    if section.read("feat_in", Size) != mels:
        raise section.wrong("feat_in", f"The preprocessor gives {mels} features")
    section.only("feat_out", [-1, width], "a projection after the encoder")
    section.only("reduction", [None], "a reduction inside the encoder")
    section.read("untie_biases", bool, True)  # tied ones are stored in every layer all the same
    section.mark("inert", "dropout", "dropout_pre_encoder", "dropout_emb", "dropout_att", "pos_emb_max_len")
    section.mark("inert", "reduction_position", "reduction_factor", "subsampling_conv_chunking_factor")
    section.mark("inert", "stochastic_depth_drop_prob", "stochastic_depth_mode", "stochastic_depth_start_layer")
    section.mark("inert", "use_pytorch_sdpa", "use_pytorch_sdpa_backends", "sync_max_audio_length")
    channels = section.read("subsampling_conv_channels", int, -1)
    encoder = EncoderConfig(
        layers=section.read("n_layers", Depth),
        width=width,
        heads=heads,
        hidden=width * section.read("ff_expansion_factor", Size, 4),
        kernel=kernel,
        subsampling=section.only("subsampling", ["striding", "dw_striding"], "that subsampling"),
        factor=section.only("subsampling_factor", [4, 2, 8, 16, 32], "that factor"),
        channels=width if channels == -1 else channels,
        conv_norm=section.only("conv_norm_type", ["batch_norm", "layer_norm"], "that norm"),
        scales_input=section.read("xscaling", bool, True),
        biases=section.read("use_bias", bool, True),
    )
    section.refuse_the_rest()
    return encoder


def _check_pieces(section: Section, key: str, tokenizer: Tokenizer) -> None:
    """NeMo goes by the tokenizer, and other programs by these lists."""
    listed, texts = section.read(key, list[Any] | None, None), tokenizer.model.texts
    if not listed or tuple(map(str, listed)) == texts:
        return
    place = next((n for n, pair in enumerate(zip(listed, texts, strict=False)) if str(pair[0]) != pair[1]), None)
    how = f"It has {len(texts)} pieces" if place is None else f"Its piece {place} is {texts[place]!r}"
    raise section.wrong(key, f"The tokenizer is another model's. {how}, and this list has {len(listed)} pieces")


def _check_count(section: Section, key: str, tokenizer: Tokenizer) -> None:
    pieces = len(tokenizer.model.pieces)
    if section.read(key, int | None, None) not in (pieces, -1, None):
        raise section.wrong(key, f"The tokenizer has {pieces} pieces")


def _check_ctc(section: Section, tokenizer: Tokenizer, width: int) -> None:
    _class_is(section, "_target_", "ConvASRDecoder")
    if section.read("feat_in", Size | None, None) not in (width, None):
        raise section.wrong("feat_in", f"The encoder's width is {width}")
    section.only("add_blank", [True], "a head without a blank")
    section.mark("inert", "init_mode")
    _check_count(section, "num_classes", tokenizer)
    _check_pieces(section, "vocabulary", tokenizer)
    section.refuse_the_rest()


def _durations(top: Section) -> tuple[int, ...]:
    """NeMo takes the loss's, and other programs those of the decoding."""
    decoding, loss = top.section("decoding", optional=True), top.section("loss", optional=True)
    loss.mark("inert", "warprnnt_numba_kwargs")
    decoding.only("big_blank_durations", [None, []], "multi-blank transducers")
    decoding.read("model_type", str | None, None)
    stated = decoding.read("durations", Durations | None, None) or ()
    name = loss.read("loss_name", str | None, None)
    if name and "multiblank" in name:
        raise loss.unimplemented("loss_name", "multi-blank transducers")
    if name != "tdt":
        return stated
    arguments = loss.section("tdt_kwargs")
    arguments.mark("inert", "fastemit_lambda", "clamp", "sigma", "omega")
    trained: tuple[int, ...] = arguments.read("durations", Durations)
    if stated not in ((), trained):
        raise decoding.wrong("durations", f"loss.tdt_kwargs.durations, which NeMo goes by, is {list(trained)}")
    return trained


def _predictor(section: Section, tokenizer: Tokenizer) -> tuple[int, int]:
    """Its layers and their width."""
    _class_is(section, "_target_", "RNNTDecoder")
    section.only("normalization_mode", [None], "a normalised LSTM")
    section.only("blank_as_pad", [True], "an embedding without the blank")
    section.mark("inert", "random_state_sampling")
    _check_count(section, "vocab_size", tokenizer)
    network = section.section("prednet")
    layers, width = network.read("pred_rnn_layers", Depth), network.read("pred_hidden", Size)
    network.only("rnn_hidden_size", [-1, None], "an LSTM with a projection")
    network.mark("inert", "t_max", "dropout", "forget_gate_bias", "weights_init_scale", "hidden_hidden_bias_scale")
    for one in (section, network):
        one.refuse_the_rest()
    return layers, width


def _most_symbols(decoding: Section, assumptions: list[Assumption]) -> int:
    greedy = decoding.section("greedy", optional=True)
    limits = [greedy.read(key, Depth | None, None) for key in ("max_symbols", "max_symbols_per_step")]
    if not any(limits):
        reason = "the config sets no limit on the tokens of one frame, and other runtimes need one"
        assumptions.append(Assumption("max_symbols", MOST_SYMBOLS, reason, f"--set max_symbols={MOST_SYMBOLS}"))
    return next(filter(None, limits), MOST_SYMBOLS)


def _transducer(top: Section, tokenizer: Tokenizer, assumptions: list[Assumption]) -> TransducerHead:
    joint, durations = top.section("joint"), _durations(top)
    _class_is(joint, "_target_", "RNNTJoint")
    if joint.read("num_extra_outputs", int, 0) != len(durations):
        raise joint.wrong("num_extra_outputs", f"The config lists {len(durations)} durations")
    joint.mark("inert", "log_softmax", "preserve_memory", "fuse_loss_wer", "fused_batch_size", "masking_prob")
    joint.mark("inert", "experimental_fuse_loss_wer")
    _check_count(joint, "num_classes", tokenizer)
    _check_pieces(joint, "vocabulary", tokenizer)
    network = joint.section("jointnet")
    network.mark("inert", "dropout")
    network.mark("read", "encoder_hidden", "pred_hidden")  # NeMo writes over both
    head = TransducerHead(
        *_predictor(top.section("decoder"), tokenizer),
        joint_width=network.read("joint_hidden", Size),
        activation=network.only("activation", ["relu", "tanh", "sigmoid"], "that activation"),
        durations=durations,
        most_symbols=_most_symbols(top.section("decoding", optional=True), assumptions),
    )
    for one in (joint, network):
        one.refuse_the_rest()
    return head


def _remarks(top: Section) -> list[str]:
    notes = []
    decoding = top.section("decoding", optional=True)
    if not (strategy := decoding.read("strategy", str, "greedy")).startswith("greedy"):
        decoding.mark("surrounding", "strategy", "beam")
        notes.append(
            f"Its config decodes by {strategy}. Portamento decodes it greedily, and so do its ports' runtimes."
        )
    version = [int(part) for part in str(top.read("nemo_version", Any, "")).split(".")[:2] if part.isdecimal()]
    if version and version < [2, 5]:
        notes.append(
            "It was saved by a NeMo older than 2.5, which padded clips by reflection and counted one more frame. "
            "It gets today's features here, as it does in today's NeMo."
        )
    return notes


def read_config(top: Section, tokenizer: Tokenizer) -> NemoConfig:
    features = _features(top.section("preprocessor"))
    encoder = _encoder(top.section("encoder"), features.mels)
    assumptions: list[Assumption] = []
    transducer = _transducer(top, tokenizer, assumptions) if top.has("joint") else None
    if transducer is None:
        _check_ctc(top.section("decoder"), tokenizer, encoder.width)
    elif top.has("aux_ctc"):
        _check_ctc(top.section("aux_ctc").section("decoder"), tokenizer, encoder.width)
        top.section("aux_ctc").mark("inert", "ctc_loss_weight", "use_cer", "ctc_reduction")
        top.section("aux_ctc").mark("read", "decoding")
    if top.has("adapters"):
        raise top.unimplemented("adapters", "NeMo's adapters")
    pieces = len(tokenizer.model.pieces)
    config = Config(features, encoder, pieces, transducer is None or top.has("aux_ctc"), transducer, tokenizer)
    named = top.read("target", str, "").rpartition(".")[2]
    if named and not CLASSES[config.heads].endswith(f".{named}"):
        raise PortamentoError(
            f"the config names the class {named}, and has the sections of {CLASSES[config.heads].partition('.')[2]}",
            "Use the config that the model was saved with.",
        )
    has_dropout = bool(transducer and top.section("joint").section("jointnet").is_on("dropout"))
    notes = _remarks(top)
    top.mark("read", "sample_rate", "model_defaults", "labels")  # change_vocabulary leaves the old labels
    top.mark("inert", *_OF_TRAINING)
    return NemoConfig(config, has_dropout, assumptions, notes)
