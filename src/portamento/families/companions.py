"""The small files beside a transformers model's weights, read in the library's own order of precedence."""

import hashlib
import json
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.formats.text import read_settings
from portamento.model.facts import typed
from portamento.tensors import Checkpoint
from portamento.tensors.dtypes import HALVES, is_float

ADAPTER_CONFIG = "adapter_config.json"
LANGUAGE_MODEL = "language_model"

NO_CODE = {"trust_remote_code": False, "local_files_only": True}
"""For transformers' loaders: they run nothing that came with a model, and ask nobody."""
TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.json", "vocab.txt", "*.model", "*.spm")

_MOST_ENTRIES = 256
_BLOCKS = 64


def optional_settings(path: Path) -> dict[str, Any]:
    return read_settings(path) if path.is_file() else {}


def find_preprocessor(folder: Path) -> tuple[Path, dict[str, Any]] | None:
    """The file that has the feature extractor's arguments, and those."""
    path = folder / "processor_config.json"
    processor = optional_settings(path)
    nested = processor.get("feature_extractor", processor.get("audio_processor"))
    if isinstance(nested, dict):
        return path, nested
    path = folder / "preprocessor_config.json"
    return (path, read_settings(path)) if path.is_file() else None


def preprocessor_in(folder: Path) -> dict[str, Any] | None:
    """The feature extractor's arguments, or None if the folder has none."""
    found = find_preprocessor(folder)
    return found[1] if found else None


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in TOKENIZER_FILES)


def files_under(folder: Path, name: str) -> dict[str, Path]:
    """Those of one subfolder, by their paths from `folder`."""
    paths = sorted((folder / name).glob("*"))
    return {f"{name}/{path.name}": path for path in paths if path.is_file() and not path.name.startswith(".")}


def language_model_files(folder: Path) -> dict[str, Path]:
    """What a processor with a language model loads. Empty if the folder has none."""
    files, alphabet = files_under(folder, LANGUAGE_MODEL), folder / "alphabet.json"
    return files | {alphabet.name: alphabet} if alphabet.is_file() else files


def check_for_adapter(checkpoint: Checkpoint) -> list[str]:
    """transformers loads a base and its adapter as one model. Such a folder is refused, and its base gets a note."""
    folder = checkpoint.path.parent
    if not (folder / ADAPTER_CONFIG).is_file():
        return []
    if checkpoint.named_by_folder:
        raise PortamentoError(
            f"{folder} holds an adapter ({ADAPTER_CONFIG}) beside its base model, which alone gives other results",
            f"To merge it, add: --adapter {folder}",
            f"For the base model alone, give its file: {checkpoint.path}",
        )
    return [f"The adapter beside {checkpoint.path.name} ({ADAPTER_CONFIG}) is not applied: this is the base model."]


def _text(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def tokenizer_in(folder: Path) -> dict[str, Any]:
    """The tokenizer's arguments. Each token is plain text, and `added_tokens` has the added ones by id."""
    arguments = optional_settings(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in arguments:  # the two older files are then never opened
        entries = typed(arguments.pop("added_tokens_decoder") or {}, dict[int, dict[str, Any]], "added_tokens_decoder")
        added = {index: str(_text(entry)) for index, entry in entries.items()}
    else:
        arguments |= optional_settings(folder / "special_tokens_map.json")
        ids = typed(optional_settings(folder / "added_tokens.json"), dict[str, int], "added_tokens.json")
        added = {index: token for token, index in ids.items()}
    extra = arguments.get("extra_special_tokens") or arguments.get("additional_special_tokens") or []
    extra = list(extra.values()) if isinstance(extra, dict) else typed(extra, list[Any], "extra_special_tokens")
    arguments |= {key: _text(value) for key, value in arguments.items() if key.endswith("_token")}
    return arguments | {"added_tokens": added, "extra_special_tokens": [_text(token) for token in extra]}


def narrowing_notes(config: dict[str, Any], checkpoint: Checkpoint) -> list[str]:
    """transformers loads a folder in the dtype that its config names, whatever its weights have."""
    stated = str(config.get("dtype") or config.get("torch_dtype"))
    floats = [tensor for tensor in checkpoint.values() if is_float(tensor.dtype)]
    if stated not in HALVES or not floats or any(tensor.dtype.name == stated for tensor in floats):
        return []
    stored = max(floats, key=lambda tensor: tensor.size).dtype.name
    return [
        f"The config beside {checkpoint.path.name} has dtype {stated}, and its weights are {stored}. They are run as "
        f"they are stored here, but transformers rounds them to {stated} unless it is given another dtype."
    ]


def digest(value: Any) -> str:
    return "digest " + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


def table(entries: list[Any]) -> dict[str, Any]:
    """By index. A long one is digested in blocks, so that a difference can still be placed."""
    if len(entries) <= _MOST_ENTRIES:
        return {str(index): entry for index, entry in enumerate(entries)}
    # A power of two, so that tables of nearly one length are cut alike.
    step = 1 << (len(entries) // _BLOCKS).bit_length()
    blocks = {f"from {start}": digest(entries[start : start + step]) for start in range(0, len(entries), step)}
    return {"size": len(entries)} | blocks


def compact(value: Any) -> Any:
    """A value as JSON has it, and small enough to store in a trace."""
    if isinstance(value, dict):
        entries = {str(key): compact(item) for key, item in value.items()}
        return entries if len(entries) <= _MOST_ENTRIES else table(sorted(entries.items()))
    if isinstance(value, (list, tuple)):
        items = [compact(item) for item in value]
        return items if len(items) <= _MOST_ENTRIES else table(items)
    if isinstance(value, str) and len(value) > _MOST_ENTRIES:
        return digest(value)
    return value if value is None or isinstance(value, (bool, int, float, str)) else str(value)
