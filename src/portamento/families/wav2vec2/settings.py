"""What surrounds a wav2vec2 network, by its effect: settings that give a user the same results have one value.

The sample rate and normalising are in the FrontEnd, and the labels, the blank and their case in the Vocabulary.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from portamento.families.companions import optional_settings, preprocessor_in, table
from portamento.families.wav2vec2 import tokenizer_files, transformers_files
from portamento.families.wav2vec2.config import Config
from portamento.families.wav2vec2.tokenizer_files import PHONEMES, PHONEMIZER
from portamento.model import LoadOptions, Model, Setting, Vocabulary
from portamento.model.vocabulary import is_special

_TIDIED = ".?!,'"  # clean_up_tokenization_spaces removes a space only before one of these


def settings_of(model: Model) -> dict[str, Setting]:
    config: Config = model.config
    settings = _audio(config._preprocessor, config.extractor_norm)
    if model.vocabulary:
        settings |= _tokenizer(config._tokenizer, model.vocabulary)
    if config.head == "frames" and model.layout in ("transformers", "flax"):
        names = transformers_files.frame_names(config, model.vocabulary)
        by_index = [names.get(str(index)) for index in range(config.labels)]
        settings["id2label"] = Setting("vocabulary", table(by_index), presumed=not config.carried)
    return settings


def settings_beside(folder: Path, load_options: LoadOptions, labels: int | None = None) -> dict[str, Setting]:
    """For a graph, from the files in its folder. `labels` is its head's width, if that isn't vocab.json's length."""
    extractor_norm = optional_settings(folder / "config.json").get("feat_extract_norm")
    settings = _audio(preprocessor_in(folder), extractor_norm)
    if transformers_files.has_tokenizer(folder, load_options):
        arguments = transformers_files.tokenizer_arguments(folder)
        labels = labels or len(tokenizer_files.listed_tokens(folder, arguments)[0])
        settings |= _tokenizer(arguments, tokenizer_files.read_vocabulary(folder, arguments, labels, 0))
    return settings


def _audio(stated: Mapping[str, Any] | None, extractor_norm: str | None) -> dict[str, Setting]:
    values = transformers_files.padding_of(stated, extractor_norm)
    if stated is None and extractor_norm != "layer":
        del values["return_attention_mask"]  # group-norm models were released both with it and without
    return {key: Setting("input", value, presumed=stated is None) for key, value in values.items()}


def _tokenizer(arguments: Mapping[str, Any] | None, vocabulary: Vocabulary) -> dict[str, Setting]:
    if arguments is None:
        return {"replace_word_delimiter_char": Setting("vocabulary", " ", presumed=True)}
    tokens = vocabulary.tokens
    blank = tokens[vocabulary.blank]
    unknown = tokenizer_files.special_token(arguments, "unk_token")
    # The Vocabulary spells every special label as nothing, but the library prints them.
    printed = {
        str(index): token.lower() if vocabulary.lower_case else token
        for index, token in enumerate(tokens)
        if is_special(token) and token not in (blank, vocabulary.delimiter)
    }
    values = {
        "tokenizer_class": tokenizer_files.class_of(arguments),
        "special labels": printed,
        "unk_token": unknown if unknown in tokens and unknown != blank else None,
        "the labels that skip_special_tokens drops": tokenizer_files.skipped_labels(arguments, vocabulary),
        "a target_lang that vocab.json lacks": arguments.get("missing_language"),
    }
    tidies = any(mark in token for token in tokens for mark in _TIDIED)
    values["clean_up_tokenization_spaces"] = tidies and bool(arguments.get("clean_up_tokenization_spaces"))
    if values["tokenizer_class"] == PHONEMES:
        values |= {key: arguments.get(key, default) for key, default in PHONEMIZER.items()}
    else:
        space = arguments.get("replace_word_delimiter_char", " ")
        values["replace_word_delimiter_char"] = space if vocabulary.delimiter else " "
    settings = {key: Setting("vocabulary", value) for key, value in values.items()}
    if language_model := arguments.get("language_model"):
        settings["language_model"] = Setting("decoding", language_model)
    return settings
