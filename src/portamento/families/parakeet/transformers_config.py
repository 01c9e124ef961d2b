"""Read and write the JSON files of transformers' ParakeetForCTC, ParakeetForRNNT and ParakeetForTDT."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt

from portamento.errors import PortamentoError
from portamento.families.companions import find_preprocessor, optional_settings
from portamento.families.parakeet import tokenizer_json
from portamento.families.parakeet.config import Config, EncoderConfig, TransducerHead
from portamento.families.parakeet.nemo_config import MOST_SYMBOLS, Depth, Durations, Size
from portamento.families.parakeet.sections import NotImplementedHere, Section
from portamento.families.parakeet.tokenizer import MODEL_FILE, Tokenizer
from portamento.formats.text import read_bytes, read_settings
from portamento.model import Assumption, Stated
from portamento.speech.nemo_mel import NemoMel

CONFIG, GENERATION, TOKENIZER_CONFIG = "config.json", "generation_config.json", "tokenizer_config.json"
PROCESSOR = "processor_config.json"
CLASSES = {"parakeet_ctc": "ParakeetForCTC", "parakeet_rnnt": "ParakeetForRNNT", "parakeet_tdt": "ParakeetForTDT"}

_OF_TRAINING = ("dropout", "dropout_positions", "layerdrop", "activation_dropout", "attention_dropout")
_OF_THE_FILE = ("dtype", "torch_dtype", "transformers_version", "_name_or_path", "initializer_range")


@dataclass
class TransformersConfig:
    config: Config
    files: list[Path]
    stated: list[Stated]
    assumptions: list[Assumption] = field(default_factory=list)


def kind_of(config: Config) -> str:
    return f"parakeet_{config.transducer.kind if config.transducer else 'ctc'}"


def _encoder(section: Section) -> EncoderConfig:
    section.only("hidden_act", ["silu", "swish"], "that activation")
    section.only("subsampler_hidden_act", ["relu"], "that activation")
    section.only("subsampling_conv_kernel_size", [3], "that kernel")
    section.only("subsampling_conv_stride", [2], "that stride")
    width, heads = section.read("hidden_size", Size, 1024), section.read("num_attention_heads", Size, 8)
    section.only("num_key_value_heads", [heads], "shared keys")
    section.only("head_dim", [width / heads], "that width of a head")
    biases = section.read("attention_bias", bool, True)
    if section.read("convolution_bias", bool, True) != biases:
        raise section.unimplemented("attention_bias", "biases in only the convs, or only the attention")
    kernel = section.read("conv_kernel_size", Size, 9)
    if width % heads or width % 2 or not kernel % 2:
        raise section.unimplemented("hidden_size", f"that with {heads} heads and a kernel of {kernel}")
    section.mark("inert", "max_position_embeddings", "model_type", *_OF_TRAINING, *_OF_THE_FILE)
    return EncoderConfig(
        layers=section.read("num_hidden_layers", Depth, 24),
        width=width,
        heads=heads,
        hidden=section.read("intermediate_size", Size, 4096),
        kernel=kernel,
        subsampling="dw_striding",
        factor=section.only("subsampling_factor", [8, 2, 4, 16, 32], "that factor"),
        channels=section.read("subsampling_conv_channels", Size, 256),
        conv_norm="batch_norm",
        scales_input=section.read("scale_input", bool, True),
        biases=biases,
    )


def _transducer(top: Section, kind: str) -> TransducerHead:
    width = top.read("decoder_hidden_size", Size, 640)
    top.mark("read", "is_encoder_decoder", "pad_token_id")
    return TransducerHead(
        layers=top.read("num_decoder_layers", Depth, 2),
        width=width,
        joint_width=width,
        activation=top.only("hidden_act", ["relu", "tanh", "sigmoid"], "that activation"),
        durations=top.read("durations", Durations, (0, 1, 2, 3, 4)) if kind == "parakeet_tdt" else (),
        most_symbols=top.read("max_symbols_per_step", Depth, MOST_SYMBOLS),
    )


def _features(section: Section) -> NemoMel:
    section.only("feature_extractor_type", ["ParakeetFeatureExtractor"], "that extractor")
    section.only("padding_side", ["right"], "that padding")
    section.mark("inert", "padding_value", "processor_class", "return_attention_mask")
    rate = section.read("sampling_rate", Size, 16_000)
    features = NemoMel(
        mels=section.read("feature_size", Depth, 80),
        sample_rate=rate,
        window_samples=section.read("win_length", Size, 400),
        hop_samples=section.read("hop_length", Size, 160),
        fft_samples=section.read("n_fft", Size, 512),
        preemphasis=section.read("preemphasis", Annotated[float, Field(ge=0, le=1)] | None, 0.97) or 0.0,
        high_hz=rate / 2,
    )
    if features.fft_samples < features.window_samples or features.fft_samples % 2:
        raise section.wrong("n_fft", "It has to be even, and to hold a window")
    return features


def _tokenizer(folder: Path, labels: int, blank: int, is_ctc: bool) -> tuple[Tokenizer, list[Path]]:
    path, original = folder / tokenizer_json.NAME, folder / MODEL_FILE
    if not path.is_file():
        raise NotImplementedHere(f"the model's tokenizer is missing: {folder} has no {path.name}", "Copy it there.")
    model, ids = tokenizer_json.read(path, labels - 1)
    if len(model.pieces) != labels - 1:
        raise NotImplementedHere(
            f"{path} has {len(model.pieces)} pieces, and vocab_size in {CONFIG} needs {labels - 1} and the blank",
            "Use the tokenizer that was saved with the model.",
        )
    padding = optional_settings(folder / TOKENIZER_CONFIG).get("pad_token")
    # A CTC model's text leaves out the tokenizer's padding, whatever the config takes for the blank.
    padding_id = ids.get(str(padding.get("content") if isinstance(padding, dict) else padding), blank)
    blank = padding_id if is_ctc and blank == labels - 1 and padding_id < labels else blank
    if original.is_file() and (kept := Tokenizer.parse(read_bytes(original), str(original))).model.texts == model.texts:
        return replace(kept, blank=blank), [path, original]
    return Tokenizer(model, blank), [path]


def read_config(folder: Path, path: Path) -> TransformersConfig:
    top = Section(str(path), read_settings(path))
    kind = top.only("model_type", list(CLASSES), "that model")
    top.only("architectures", [[CLASSES[kind]], None], "that class")
    top.only("quantization_config", [None], "a model that was quantised by transformers")
    top.mark("inert", "ctc_loss_reduction", "ctc_zero_infinity", *_OF_THE_FILE)
    section = top.section("encoder_config", optional=True)
    encoder, mels = _encoder(section), section.read("num_mel_bins", Depth, 80)
    if mels % encoder.factor:
        raise section.unimplemented("num_mel_bins", "bins that the subsampling doesn't divide")
    is_ctc = kind == "parakeet_ctc"
    labels = top.read("vocab_size", Size, 1025 if is_ctc else 8193)
    blank_key = "pad_token_id" if is_ctc else "blank_token_id"
    blank = top.read(blank_key, NonNegativeInt | None, 1024 if is_ctc else 8192)
    if blank is None or blank >= labels:
        raise top.unimplemented(blank_key, "a blank that is none of the labels")
    transducer = None if is_ctc else _transducer(top, kind)
    tokenizer, files = _tokenizer(folder, labels, blank, is_ctc)
    config = Config(NemoMel(mels), encoder, labels - 1, is_ctc, transducer, tokenizer)
    found = TransformersConfig(config, [path, *files], list(top.stated(path.name)))
    others = (GENERATION, TOKENIZER_CONFIG, "special_tokens_map.json", PROCESSOR)
    found.files += [folder / name for name in others if (folder / name).is_file()]
    if (preprocessor := find_preprocessor(folder)) is None:
        reason = "the folder has no preprocessor's config"
        found.assumptions.append(Assumption("features", "Parakeet's", reason, "Add preprocessor_config.json"))
        return found
    extractor = Section(str(preprocessor[0]), preprocessor[1])
    found.config = replace(config, features=_features(extractor))
    if found.config.features.mels != mels:
        raise extractor.wrong("feature_size", f"The model takes {mels} bins")
    found.files.append(preprocessor[0])
    found.stated += extractor.stated(preprocessor[0].name)
    return found


def generation_settings(config: Config, head: TransducerHead) -> dict[str, Any]:
    blank, logits = config._tokenizer.blank, config.pieces + 1 + len(head.durations)
    # Without an end token, a batch's shorter item goes on writing. This one is never written.
    settings: dict[str, Any] = {"decoder_start_token_id": blank, "pad_token_id": blank, "eos_token_id": logits}
    return settings | ({"suppress_tokens": list(range(config.pieces + 1, logits))} if head.durations else {})


def model_settings(config: Config) -> dict[str, Any]:
    encoder, blank = config.encoder, config._tokenizer.blank
    settings: dict[str, Any] = {
        "architectures": [CLASSES[kind_of(config)]],
        "model_type": kind_of(config),
        "vocab_size": config.pieces + 1,
        "pad_token_id": blank,
        "encoder_config": {
            "model_type": "parakeet_encoder",
            "num_mel_bins": config.features.mels,
            "num_hidden_layers": encoder.layers,
            "hidden_size": encoder.width,
            "num_attention_heads": encoder.heads,
            "intermediate_size": encoder.hidden,
            "conv_kernel_size": encoder.kernel,
            "subsampling_factor": encoder.factor,
            "subsampling_conv_channels": encoder.channels,
            "scale_input": encoder.scales_input,
            "attention_bias": encoder.biases,
            "convolution_bias": encoder.biases,
        },
    }
    if head := config.transducer:
        settings |= {
            "blank_token_id": blank,
            "num_decoder_layers": head.layers,
            "decoder_hidden_size": head.width,
            "hidden_act": head.activation,
            "max_symbols_per_step": head.most_symbols,
        }
        settings |= {"durations": list(head.durations)} if head.durations else {}
    return settings


def _blank_name(config: Config) -> str:
    names = ("<blank>" if config.transducer else "<pad>", "<blk>")
    if name := next((name for name in names if name not in config._tokenizer.model.texts), None):
        return name
    raise PortamentoError(f"the pieces have both {' and '.join(names)}, so the blank has no name", "Use --to nemo.")


def companions(config: Config) -> Mapping[str, dict[str, Any]]:
    """The JSON files beside config.json, by name."""
    features, blank = config.features, _blank_name(config)
    described = tokenizer_json.describe(config._tokenizer.model, blank)
    processor = {"processor_class": "ParakeetProcessor"}
    tokenizer = {"tokenizer_class": "ParakeetTokenizer", "clean_up_tokenization_spaces": False, "pad_token": blank}
    extractor = {
        "feature_extractor_type": "ParakeetFeatureExtractor",
        "feature_size": features.mels,
        "sampling_rate": features.sample_rate,
        "win_length": features.window_samples,
        "hop_length": features.hop_samples,
        "n_fft": features.fft_samples,
        "preemphasis": features.preemphasis or None,
        "return_attention_mask": True,
    }
    decoding = {"blank_token": blank, "decoder_type": kind_of(config).removeprefix("parakeet_")}
    files = {
        tokenizer_json.NAME: described,
        TOKENIZER_CONFIG: tokenizer | processor,
        "preprocessor_config.json": extractor | processor,
        PROCESSOR: processor | decoding,
    }
    return files | ({GENERATION: generation_settings(config, config.transducer)} if config.transducer else {})
