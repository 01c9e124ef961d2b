"""The config, preprocessor and tokenizer files of transformers, which the Flax layout shares."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.wav2vec2.config import Config
from portamento.families.wav2vec2.stored import Stored, unsupported
from portamento.formats.text import read_json, read_settings
from portamento.model import FrontEnd, LoadOptions, Vocabulary
from portamento.model.facts import typed
from portamento.speech.vocabularies import tokens_by_id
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


def _optional(path: Path) -> dict[str, Any]:
    return read_settings(path) if path.is_file() else {}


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
    return replace(stored, values=stored.values | beside.values, vocabulary=beside.vocabulary)


def read_beside(folders: list[Path], load_options: LoadOptions, labels: int, loss_blank: Any) -> Stored:
    """The preprocessor and the tokenizer, from the first folder that has each."""
    stored = Stored()
    for folder in reversed(folders):
        nested = _optional(folder / "processor_config.json").get("feature_extractor")
        if audio := nested if isinstance(nested, dict) else _optional(folder / "preprocessor_config.json"):
            audio = {"do_normalize": True, "sampling_rate": 16_000} | audio
            stored.take(audio, {"normalize": "do_normalize", "sample_rate": "sampling_rate"})
        if labels and (folder / "vocab.json").is_file() and (not load_options.vocab or load_options.gaps_only):
            stored.vocabulary = _read_tokenizer(folder, labels, loss_blank)
    return stored


def _read_tokenizer(folder: Path, labels: int, loss_blank: Any) -> Vocabulary:
    settings = _optional(folder / "special_tokens_map.json") | _optional(folder / "tokenizer_config.json")

    def token(key: str, default: str) -> Any:
        value = settings.get(key, default)
        return value.get("content") if isinstance(value, dict) else value

    ids = read_json(folder / "vocab.json")
    if isinstance(ids, dict) and isinstance(language := ids.get(str(settings.get("target_lang"))), dict):
        ids = language
    tokens = tokens_by_id(ids, folder / "vocab.json")
    decoder = typed(settings.get("added_tokens_decoder") or {}, dict[int, dict[str, Any]], "added_tokens_decoder")
    added = {str(index): name for name, index in _optional(folder / "added_tokens.json").items()}
    added |= {str(index): str(entry.get("content")) for index, entry in decoder.items()}
    tokens = [*tokens, *(added.get(str(n), f"<unused{n}>") for n in range(len(tokens), labels))][:labels]
    pad = token("pad_token", "<pad>")
    if pad not in tokens and loss_blank not in range(labels):
        raise PortamentoError(
            f"{folder} names no blank: neither its pad_token {pad!r} nor its pad_token_id is one of the head's labels",
            "Mend tokenizer_config.json, or give the labels with --vocab FILE.",
        )
    blank = tokens.index(pad) if pad in tokens else loss_blank
    conflict = ""
    if pad not in tokens or loss_blank not in (blank, None):
        conflict = f"Its tokenizer's pad_token is {pad!r}, and its config's pad_token_id is {loss_blank}."
    delimiter = token("word_delimiter_token", "|")
    lower_case = bool(settings.get("do_lower_case"))
    return Vocabulary(
        tuple(tokens),
        blank,
        delimiter if delimiter in tokens and delimiter != pad else None,
        lower_case,
        conflict,
    )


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
    names = settings.pop("id2label", None)
    if config.head == "frames":
        if not isinstance(names, dict) or len(names) != config.labels:
            names = dict(enumerate(vocabulary.tokens if vocabulary else (f"LABEL_{n}" for n in range(config.labels))))
        settings |= {"id2label": names, "label2id": {name: int(index) for index, name in names.items()}}
    if vocabulary:
        ids = {token: index for index, token in enumerate(vocabulary.tokens)}
        settings |= {
            "pad_token_id": vocabulary.blank,
            "bos_token_id": ids.get("<s>"),
            "eos_token_id": ids.get("</s>"),
        }
    return settings


def describe_audio(config: Config, front_end: FrontEnd) -> dict[str, Any]:
    """preprocessor_config.json"""
    return {
        "feature_extractor_type": "Wav2Vec2FeatureExtractor",
        "feature_size": 1,
        "sampling_rate": front_end.sample_rate,
        "do_normalize": front_end.normalize,
        "padding_side": "right",
        "padding_value": 0.0,
        # Group-norm models were trained on zero padding without a mask.
        "return_attention_mask": config.extractor_norm == "layer",
    }


def describe_tokenizer(vocabulary: Vocabulary) -> dict[str, Any]:
    """The tokenizer's files, by name."""
    tokens = vocabulary.tokens
    pad = tokens[vocabulary.blank]

    def first(*names: str) -> str | None:
        return next((name for name in names if name in tokens), None)

    # A special token that the head lacks would be added as a label that can never be predicted.
    settings = {
        "tokenizer_class": "Wav2Vec2CTCTokenizer",
        "processor_class": "Wav2Vec2Processor",
        "pad_token": pad,
        "unk_token": first("<unk>", "[UNK]") or pad,
        "bos_token": first("<s>"),
        "eos_token": first("</s>"),
        "word_delimiter_token": vocabulary.delimiter or pad,
        "do_lower_case": vocabulary.lower_case,
    }
    return {
        "vocab.json": {token: index for index, token in enumerate(tokens)},
        "tokenizer_config.json": settings,
    }
