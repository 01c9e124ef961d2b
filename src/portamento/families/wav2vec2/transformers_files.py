"""The config, preprocessor and tokenizer files of transformers, which the Flax layout shares."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from portamento.families.companions import compact, narrowing_notes, optional_settings, preprocessor_in, tokenizer_in
from portamento.families.wav2vec2 import tokenizer_files
from portamento.families.wav2vec2.config import Config
from portamento.families.wav2vec2.stored import Stored, unsupported
from portamento.formats.text import read_settings
from portamento.model import FrontEnd, LoadOptions, Vocabulary
from portamento.tensors import Checkpoint

CLASS_PREFIX = {"wav2vec2": "Wav2Vec2", "hubert": "Hubert", "wavlm": "WavLM"}
CLASS_SUFFIX = {"ctc": "ForCTC", "frames": "ForAudioFrameClassification", None: "Model"}

_NAMES = {
    "architecture": "model_type",
    "conv_widths": "conv_dim",
    "kernels": "conv_kernel",
    "strides": "conv_stride",
    "conv_bias": "conv_bias",
    "extractor_norm": "feat_extract_norm",
    "conv_activation": "feat_extract_activation",
    "width": "hidden_size",
    "layers": "num_hidden_layers",
    "heads": "num_attention_heads",
    "feed_forward": "intermediate_size",
    "activation": "hidden_act",
    "position_kernel": "num_conv_pos_embeddings",
    "position_groups": "num_conv_pos_embedding_groups",
    "norm_first": "do_stable_layer_norm",
    "layer_norm_eps": "layer_norm_eps",
}
_OWN_NAMES = {
    "wav2vec2": {},
    "hubert": {"projection_norm": "feat_proj_layer_norm"},
    "wavlm": {"buckets": "num_buckets", "max_distance": "max_bucket_distance"},
}
_DEFAULTS: dict[str, Any] = {  # what the library uses where config.json is silent
    "num_attention_heads": 12,
    "do_stable_layer_norm": False,
    "layer_norm_eps": 1e-5,
    "conv_stride": (5, 2, 2, 2, 2, 2, 2),
    "max_bucket_distance": 800,
    "feat_proj_layer_norm": True,
}
_UNSUPPORTED = {
    "adapter_attn_dim": "MMS language adapters (adapter_attn_dim)",
    "add_adapter": "a convolutional adapter (add_adapter)",
    "use_weighted_layer_sum": "a weighted sum of layers (use_weighted_layer_sum)",
    "conv_pos_batch_norm": "batch norm in the positional conv (conv_pos_batch_norm)",
    "quantization_config": "quantised weights (quantization_config)",
}
_CARRIED = (
    "dropout",
    "layerdrop",
    "mask_",
    "ctc_",
    "apply_spec_augment",
    "_token_id",
    "id2label",
    "initializer_range",
)


def config_path(checkpoint: Checkpoint, load_options: LoadOptions) -> Path | None:
    own = checkpoint.path.with_name("config.json")
    return own if own.is_file() and (load_options.gaps_only or not load_options.config) else load_options.config


def read(checkpoint: Checkpoint, load_options: LoadOptions, labels: int) -> Stored:
    stored = Stored()
    path = config_path(checkpoint, load_options)
    settings = read_settings(path) if path else {}
    for key, what in _UNSUPPORTED.items():
        if settings.get(key):
            raise unsupported(what)
    if "model_type" in settings:
        if str(settings["model_type"]) not in CLASS_PREFIX:
            raise unsupported(f"the architecture {settings['model_type']} (model_type)")
        settings = _DEFAULTS | settings
    stored.take(settings, _NAMES | _OWN_NAMES.get(settings.get("model_type", ""), {}))
    stored.carried = {key: value for key, value in settings.items() if any(part in key for part in _CARRIED)}
    stated = str(settings.get("architectures"))
    if "ForCTC" in stated:
        stored.take(settings, {"labels": "vocab_size"})
    elif "FrameClassification" in stated and isinstance(settings.get("id2label"), dict):
        stored.values["labels"], stored.spelled["labels"] = (
            len(settings["id2label"]),
            "the length of id2label",
        )
    folders = [checkpoint.path.parent, *([path.parent] if path else [])]
    beside = read_beside(folders, load_options, labels, settings.get("pad_token_id", 0))
    stored.notes = narrowing_notes(settings, checkpoint)
    return replace(
        stored,
        values=stored.values | beside.values,
        vocabulary=beside.vocabulary,
        preprocessor=beside.preprocessor,
        tokenizer=beside.tokenizer,
    )


def read_beside(folders: list[Path], load_options: LoadOptions, labels: int, loss_blank: Any) -> Stored:
    """The preprocessor and the tokenizer, from the first folder that has each."""
    stored = Stored()
    for folder in reversed(folders):
        if (audio := preprocessor_in(folder)) is not None:
            # The library only asks whether do_normalize is truthy, so null turns it off.
            stated = {"sampling_rate": 16_000} | audio | {"do_normalize": bool(audio.get("do_normalize", True))}
            stored.take(stated, {"normalize": "do_normalize", "sample_rate": "sampling_rate"})
            stored.preprocessor = audio
        if labels and has_tokenizer(folder, load_options):
            stored.tokenizer = tokenizer_arguments(folder)
            stored.vocabulary = tokenizer_files.read_vocabulary(folder, stored.tokenizer, labels, loss_blank)
    return stored


def has_tokenizer(folder: Path, load_options: LoadOptions) -> bool:
    """Whether it has one that --vocab doesn't replace."""
    return (folder / "vocab.json").is_file() and (not load_options.vocab or load_options.gaps_only)


def tokenizer_arguments(folder: Path) -> dict[str, Any]:
    """With what the folder's other files say about decoding."""
    arguments = tokenizer_in(folder)
    if not arguments.get("tokenizer_class"):
        arguments["tokenizer_class"] = optional_settings(folder / "config.json").get("tokenizer_class")
    arguments["missing_language"] = tokenizer_files.listed_tokens(folder, arguments)[1]
    arguments["language_model"] = _language_model(folder)
    return arguments


def _language_model(folder: Path) -> dict[str, Any]:
    """What Wav2Vec2ProcessorWithLM decodes with. An n-gram file has gigabytes, and is known by its size and start."""
    if not (folder / "language_model").is_dir():
        return {}
    found = optional_settings(folder / "language_model" / "attrs.json") | optional_settings(folder / "alphabet.json")
    for path in sorted((folder / "language_model").iterdir()):
        if path.is_file() and path.suffix in (".bin", ".binary", ".arpa", ".txt"):
            with path.open("rb") as file:
                start = hashlib.sha256(file.read(2**20)).hexdigest()[:12]
            found[f"{path.suffix} file"] = f"{path.stat().st_size} bytes, digest {start}"
    return dict(compact(found))


def class_name(config: Config) -> str:
    return CLASS_PREFIX[config.architecture] + CLASS_SUFFIX[config.head]


def masks_in_training(carried: Any) -> bool:
    """transformers has a mask embedding only if its config asks for masking."""
    return bool(carried.get("mask_time_prob", 0.05) or carried.get("mask_feature_prob", 0))


def describe(config: Config, vocabulary: Vocabulary | None, mask_embedding: bool) -> dict[str, Any]:
    """config.json"""
    settings = dict(config.carried) | {"architectures": [class_name(config)]}
    settings |= {theirs: getattr(config, ours) for ours, theirs in (_NAMES | _OWN_NAMES[config.architecture]).items()}
    settings |= {key: "gelu_pytorch_tanh" for key, value in settings.items() if value == "gelu_tanh"}
    if not mask_embedding:
        settings |= {"mask_time_prob": 0.0, "mask_feature_prob": 0.0}
    if config.head:
        settings["vocab_size"] = config.labels
    settings.pop("id2label", None)
    if config.head == "frames":
        names = frame_names(config, vocabulary)
        settings |= {"id2label": names, "label2id": {name: int(index) for index, name in names.items()}}
    if vocabulary:
        ids = {token: index for index, token in enumerate(vocabulary.tokens)}
        settings |= {
            "pad_token_id": vocabulary.blank,
            "bos_token_id": ids.get("<s>"),
            "eos_token_id": ids.get("</s>"),
        }
    return settings


def frame_names(config: Config, vocabulary: Vocabulary | None) -> dict[str, str]:
    """A frame classifier's id2label."""
    names = config.carried.get("id2label")
    if isinstance(names, dict) and len(names) == config.labels:
        return {str(index): str(name) for index, name in names.items()}
    return {str(n): vocabulary.tokens[n] if vocabulary else f"LABEL_{n}" for n in range(config.labels)}


def padding_of(stated: Mapping[str, Any] | None, extractor_norm: str | None) -> dict[str, Any]:
    """How clips are made into a batch: as a preprocessor's arguments have it, or else as such a model needs it."""
    if stated is None:
        # Group-norm models were trained on zero padding without a mask.
        stated = {"return_attention_mask": extractor_norm == "layer"}
    masked = bool(stated.get("return_attention_mask"))
    side = stated.get("padding_side", "right")
    # No real frame sees what lies behind a mask, unless a group norm counts it.
    hidden = masked and side == "right" and extractor_norm == "layer"
    return {
        "feature_extractor_type": stated.get("feature_extractor_type") or "Wav2Vec2FeatureExtractor",
        "feature_size": stated.get("feature_size", 1),
        "padding_side": side,
        "padding_value": 0.0 if hidden else stated.get("padding_value", 0.0),
        "return_attention_mask": masked,
    }


def describe_audio(config: Config, front_end: FrontEnd) -> dict[str, Any]:
    """preprocessor_config.json"""
    audio = {"sampling_rate": front_end.sample_rate, "do_normalize": front_end.normalize}
    return padding_of(config._preprocessor, config.extractor_norm) | audio


def describe_tokenizer(vocabulary: Vocabulary, config: Config) -> dict[str, Any]:
    """The tokenizer's files, by name."""
    return tokenizer_files.describe(vocabulary, config._tokenizer)
