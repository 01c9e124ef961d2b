"""The config, preprocessor and tokenizer files of transformers, which the Flax layout shares."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.companions import (
    check_for_adapter,
    compact,
    find_preprocessor,
    language_model_files,
    narrowing_notes,
    optional_settings,
    tokenizer_in,
)
from portamento.families.wav2vec2 import tokenizer_files
from portamento.families.wav2vec2.config import Config
from portamento.families.wav2vec2.keys import classify
from portamento.families.wav2vec2.stored import ACTIVATIONS, StoredSettings, unsupported
from portamento.formats.text import read_settings
from portamento.model import FrontEnd, LoadOptions, Stated, Vocabulary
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
_QUANTISED = "quantization_config"
_UNSUPPORTED = {
    "adapter_attn_dim": "MMS language adapters (adapter_attn_dim)",
    "add_adapter": "a convolutional adapter (add_adapter)",
    "use_weighted_layer_sum": "a weighted sum of layers (use_weighted_layer_sum)",
    "conv_pos_batch_norm": "batch norm in the positional conv (conv_pos_batch_norm)",
    _QUANTISED: "quantised weights (quantization_config)",
}
_REWRITTEN = ("architectures", "dtype", "torch_dtype", "vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")
_OF_THE_HEAD = ("num_labels", "_num_labels", "label2id")
# These are true only of the source's folder, or make the library fetch code or load another file.
_NOT_CARRIED = re.compile(
    r"_name_or_path|_commit_hash|transformers_(version|weights)|auto_map|.*implementation.*|kernel_config|custom_.*"
    r"|_?processor_class"
)
_PADDING = ("feature_extractor_type", "feature_size", "padding_side", "padding_value", "return_attention_mask")
_PLAIN_PROCESSOR, _PROCESSOR_WITH_LM = "Wav2Vec2Processor", "Wav2Vec2ProcessorWithLM"


def config_path(checkpoint: Checkpoint, load_options: LoadOptions) -> Path | None:
    own = checkpoint.path.with_name("config.json")
    return own if own.is_file() and (load_options.gaps_only or not load_options.config) else load_options.config


def is_beyond(settings: Mapping[str, Any]) -> bool:
    """Whether it asks for what the family lacks, and transformers has."""
    activations = (str(settings.get(_NAMES[key]) or "gelu") for key in ("activation", "conv_activation"))
    return any(settings.get(key) for key in _UNSUPPORTED if key != _QUANTISED) or not set(activations) <= set(
        ACTIVATIONS
    )


def read(checkpoint: Checkpoint, load_options: LoadOptions, labels: int) -> StoredSettings:
    stored = StoredSettings()
    path = config_path(checkpoint, load_options)
    settings = as_saved = read_settings(path) if path else {}
    for key, what in _UNSUPPORTED.items():
        if settings.get(key):
            raise unsupported(what, by_its_class=key != _QUANTISED)
    if "model_type" in settings:
        if str(settings["model_type"]) not in CLASS_PREFIX:
            raise unsupported(f"the architecture {settings['model_type']} (model_type)")
        settings = _DEFAULTS | settings
    names = _NAMES | _OWN_NAMES.get(settings.get("model_type", ""), {})
    stored.take(settings, names)
    derived = {*names.values(), "architectures", "dtype", "torch_dtype", "vocab_size", *_OF_THE_HEAD}
    stored.carried = {key: value for key, value in _portable(as_saved).items() if key not in derived}
    if path:
        stored.files.append(path)
        stored.stated = classify(path.name, as_saved, (*names.values(), *_REWRITTEN), ("transformers config",))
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
    stored.notes = narrowing_notes(settings, checkpoint) + check_for_adapter(checkpoint) + beside.notes
    return replace(
        stored,
        values=stored.values | beside.values,
        vocabulary=beside.vocabulary,
        loss_blank=settings.get("pad_token_id"),
        preprocessor=beside.preprocessor,
        tokenizer=beside.tokenizer,
        tokenizer_folder=beside.tokenizer_folder,
        files=stored.files + beside.files,
        stated=stored.stated + beside.stated,
    )


def _portable(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if not _NOT_CARRIED.fullmatch(str(key))}


def read_beside(folders: list[Path], load_options: LoadOptions, labels: int, loss_blank: Any) -> StoredSettings:
    """The preprocessor and the tokenizer, from the first folder that has each."""
    stored = StoredSettings()
    if found := next(filter(None, map(find_preprocessor, folders)), None):
        _read_preprocessor(stored, *found)
    folder = next((folder for folder in folders if has_tokenizer(folder, load_options)), None)
    if labels and folder:
        _read_tokenizer(stored, folder, labels, loss_blank)
    elif not load_options.vocab:  # a tokenizer that we have no use for is still the model's
        stored.tokenizer_folder = next((one for one in folders if (one / "tokenizer_config.json").is_file()), None)
    return stored


def _read_preprocessor(stored: StoredSettings, path: Path, audio: dict[str, Any]) -> None:
    # The library only asks whether do_normalize is truthy, so null turns it off.
    stated = {"sampling_rate": 16_000} | audio | {"do_normalize": bool(audio.get("do_normalize", True))}
    stored.take(stated, {"normalize": "do_normalize", "sample_rate": "sampling_rate"})
    stored.preprocessor = audio
    stored.files.append(path)
    older = path.with_name("preprocessor_config.json")  # a processor that is saved over it repeats its arguments
    with suppress(PortamentoError):
        if older != path and _portable(read_settings(older)) == _portable(audio):
            stored.files.append(older)
    around = {key: value for key, value in read_settings(path).items() if value != audio}
    read = ("do_normalize", "sampling_rate")
    stored.stated += classify(path.name, around | audio, read, ("transformers preprocessor",), _PADDING)


def _read_tokenizer(stored: StoredSettings, folder: Path, labels: int, loss_blank: Any) -> None:
    stored.tokenizer, stored.tokenizer_folder = tokenizer_arguments(folder), folder
    stored.vocabulary = tokenizer_files.read_vocabulary(folder, stored.tokenizer, labels, loss_blank)
    stored.files += [folder / name for name in tokenizer_files.FILES if (folder / name).is_file()]
    for name in ("tokenizer_config.json", "special_tokens_map.json"):
        settings = optional_settings(folder / name)
        read, surrounding = tokenizer_files.READ, tokenizer_files.SURROUNDING
        stored.stated += classify(name, settings, read, ("transformers tokenizer",), surrounding)
    known = [*tokenizer_files.listed_tokens(folder, stored.tokenizer)[0], *stored.tokenizer["added_tokens"].values()]
    if beyond := sorted(set(known).difference(stored.vocabulary.tokens)):
        stored.stated.append(Stated("vocab.json", "tokens that the head lacks", beyond, "inert"))
    kind = tokenizer_files.class_of(stored.tokenizer)
    if kind not in (tokenizer_files.CHARACTERS, tokenizer_files.PHONEMES):
        stored.notes.append(f"Its tokenizer is a {kind}, whose way of joining labels into text is not followed here.")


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
    settings |= {key: getattr(config, field) for field, key in (_NAMES | _OWN_NAMES[config.architecture]).items()}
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
    stated = {key: value for key, value in _portable(config._preprocessor or {}).items() if value is not None}
    return padding_of(config._preprocessor, config.extractor_norm) | stated | audio


def describe_tokenizer(vocabulary: Vocabulary, config: Config) -> dict[str, Any]:
    """The tokenizer's files, by name, with every label in vocab.json."""
    files = tokenizer_files.describe(vocabulary, config._tokenizer)
    files["tokenizer_config.json"]["processor_class"] = _processor_class(config)
    return files


def own_tokenizer(config: Config) -> tuple[dict[str, Any], dict[str, Path]] | None:
    """The source's tokenizer, if a port can have it as it is: the files to write, and those to copy."""
    folder = config._tokenizer_folder
    if folder is None or not (folder / "tokenizer_config.json").is_file():
        return None
    names = (*tokenizer_files.FILES, *tokenizer_files.OTHER_FILES)
    copies = {name: folder / name for name in names if (folder / name).is_file()}
    if config._tokenizer is None:
        return {}, copies
    # Either class may have been named only in a file that is written anew.
    settings = read_settings(copies.pop("tokenizer_config.json"))
    settings["tokenizer_class"] = settings.get("tokenizer_class") or tokenizer_files.class_of(config._tokenizer)
    settings["processor_class"] = _processor_class(config)
    return {"tokenizer_config.json": settings}, copies


def language_model(config: Config) -> dict[str, Path]:
    return language_model_files(config._tokenizer_folder) if config._tokenizer_folder else {}


def _processor_class(config: Config) -> str:
    """The source's, unless that needs a language model which isn't there. The files are in AutoProcessor's order."""
    if config._tokenizer_folder is None or not language_model(config):
        return _PLAIN_PROCESSOR
    for name in ("processor_config.json", "preprocessor_config.json", "tokenizer_config.json", "config.json"):
        if stated := optional_settings(config._tokenizer_folder / name).get("processor_class"):
            return _PROCESSOR_WITH_LM if stated == _PROCESSOR_WITH_LM else _PLAIN_PROCESSOR
    return _PLAIN_PROCESSOR
