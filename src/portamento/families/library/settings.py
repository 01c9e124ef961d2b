"""What surrounds a library's class. The library reads each file itself, so that an absent key has its real default."""

import importlib
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from portamento.backends.torch import pretrained
from portamento.families.companions import (
    NO_CODE,
    TOKENIZER_FILES,
    compact,
    digest,
    has_tokenizer,
    optional_settings,
    preprocessor_in,
    table,
    tokenizer_in,
)
from portamento.families.library.generation import generation_of
from portamento.model import Model, Setting

_BOOKKEEPING = ("processor_class", "transformers_version", "auto_map", "name_or_path", "tokenizer_class", "backend")
# Keys of config.json that the network never reads, and a pipeline around it does.
_BEFORE = ("sampling_rate", "sample_rate")
_AFTER = ("scaling_factor", "shift_factor", "latents_mean", "latents_std")
_TOKENIZER_KEYS = ("padding_side", "truncation_side", "model_max_length", "model_input_names")
# Used only on request, which fails aloud without them. The library itself doesn't always save them again.
_ON_REQUEST = ("chat_template", "english_spelling_normalizer")
# Case, accents in both forms, digits, runs of spaces, other scripts, and what clean_up_tokenization_spaces joins.
_TEXTS = ("Hello World, it 's 1,024 .", "HELLO WORLD", " caf\u00e9  cafe\u0301\t\ufb01n\n", "你好 привет 🙂")
_IDS_DECODED = 200

Values = dict[str, Any]


def settings_of(model: Model, kind: Any) -> dict[str, Setting]:
    """`kind` is the model's class."""
    library, folder = importlib.import_module(model.layout), model.config.folder
    with pretrained.quiet(library):
        config = _config(model, kind)
        before = {key: config[key] for key in _BEFORE if key in config}
        after = {key: config[key] for key in _AFTER if key in config}
        labels: Values = {}
        if "Classification" in kind.__name__ and isinstance(names := config.get("id2label"), dict):
            labels["id2label"] = table([names[index] for index in sorted(names, key=int)])
            after["a sigmoid for each label"] = config.get("problem_type") == "multi_label_classification"
        if model.layout == "transformers" and folder:
            if kind.can_generate():
                after["generation_config"] = generation_of(library, kind, folder, model.config.settings)
            before |= _preprocessor(library, folder)
            labels |= _tokenizer(library, folder)
    return (
        {key: Setting("input", compact(value)) for key, value in before.items()}
        | {key: Setting("vocabulary", compact(value)) for key, value in labels.items()}
        | {key: Setting("decoding", compact(value)) for key, value in after.items()}
    )


def _config(model: Model, kind: Any) -> Values:
    stated = pretrained.trusted(model.config.settings)
    if model.layout == "diffusers":
        parameters = inspect.signature(kind.__init__).parameters
        return {name: stated.get(name, parameter.default) for name, parameter in parameters.items()}
    return _or_else(lambda: kind.config_class.from_dict(stated).to_dict(), stated)


def _or_else(read: Callable[[], Any], fallback: Any) -> Any:
    """A file's values can make the library raise anything. That it does is then compared like any other result."""
    try:
        return read()
    except MemoryError:
        raise
    except Exception:
        return fallback


def _named(owner: str, values: Values, loads: bool) -> Values:
    """One setting a key, so that a key which only one side has, and which its class ignores, fails nothing."""
    kept = {key: value for key, value in values.items() if key not in _BOOKKEEPING and not key.startswith("_")}
    state = "loaded by transformers" if loads else "refused by transformers"
    return {f"the {owner}": state} | {f"{owner}.{key}": value for key, value in kept.items()}


def _preprocessor(library: Any, folder: Path) -> Values:
    processor = optional_settings(folder / "processor_config.json")
    # Such as an image processor's own arguments, or how many placeholder tokens stand for a clip.
    others = {key: value for key, value in processor.items() if key not in ("feature_extractor", "audio_processor")}
    values = {f"processor.{key}": value for key, value in others.items() if key not in _BOOKKEEPING}
    stated = preprocessor_in(folder)
    if stated is None:
        return values
    loader = "AutoImageProcessor" if "image_processor_type" in stated else "AutoFeatureExtractor"
    loaded = _or_else(lambda: getattr(library, loader).from_pretrained(folder, **NO_CODE), None)
    if loaded is None:
        return values | _named("preprocessor", stated, loads=False)
    # Its arrays, such as a filter bank, follow from the rest, in digits that vary between machines.
    effective = json.loads(loaded.to_json_string())
    plain = {key: value for key, value in effective.items() if not hasattr(getattr(loaded, key, None), "dtype")}
    return values | _named("preprocessor", plain, loads=True)


def _tokenizer(library: Any, folder: Path) -> Values:
    if not has_tokenizer(folder):
        return {}
    loaded = _or_else(lambda: _behaviour(library.AutoTokenizer.from_pretrained(folder, **NO_CODE)), None)
    if loaded is not None:
        return _named("tokenizer", loaded, loads=True)
    tables = [path for pattern in TOKENIZER_FILES[1:] for path in sorted(folder.glob(pattern))]
    files = {path.name: digest(path.read_bytes().decode("latin-1")) for path in tables}
    return _named("tokenizer", tokenizer_in(folder) | files, loads=False)


def _behaviour(tokenizer: Any) -> Values:
    """What it does, since one tokenizer can be saved in several sets of files."""
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    ids = sorted(by_id)
    values = {key: getattr(tokenizer, key, None) for key in _TOKENIZER_KEYS}
    values |= {key: getattr(tokenizer, key, None) for key in ("bos_token", "eos_token", "unk_token", "pad_token")}
    values |= {key: found for key in _ON_REQUEST if (found := getattr(tokenizer, key, None))}
    values["labels"] = table([by_id.get(index) for index in range(min(ids[-1] + 1, 2 * len(ids)))])
    values["special ids"] = sorted(set(tokenizer.all_special_ids))
    encoded = {text: _encoded(tokenizer, text) for text in _TEXTS}
    values["encoding"] = encoded
    samples = [ids[:: len(ids) // _IDS_DECODED + 1], *(found for found in encoded.values() if found)]
    for key, skip in (("decoding", False), ("decoding without special tokens", True)):
        values[key] = [_decoded(tokenizer, sample, skip) for sample in samples]
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        pieces = json.loads(backend.to_str())["model"]
        values["merges"] = table(pieces.get("merges", []))
        if isinstance(pieces.get("vocab"), list):  # a unigram model's scores decide how a word is cut
            values["scores"] = table([round(score, 4) for _, score in pieces["vocab"]])
    return values


def _encoded(tokenizer: Any, text: str) -> Any:
    return _or_else(lambda: tokenizer(text)["input_ids"], None)


def _decoded(tokenizer: Any, ids: list[int], skip_special_tokens: bool) -> Any:
    return _or_else(lambda: tokenizer.decode(ids, skip_special_tokens=skip_special_tokens), None)
