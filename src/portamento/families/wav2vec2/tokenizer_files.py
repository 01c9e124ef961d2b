"""transformers' CTC tokenizers: their files as a Vocabulary, and back."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from portamento.errors import PortamentoError
from portamento.formats.text import read_json
from portamento.model import Vocabulary
from portamento.model.vocabulary import TextStyle
from portamento.speech.vocabularies import tokens_by_id

CHARACTERS = "Wav2Vec2CTCTokenizer"
PHONEMES = "Wav2Vec2PhonemeCTCTokenizer"
PHONEMIZER = {
    "do_phonemize": True,
    "phonemizer_lang": "en-us",
    "phonemizer_backend": "espeak",
    "phone_delimiter_token": " ",
}

# In the order in which the library appends those that its vocabulary lacks.
_SPECIALS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_OF_TEXT_BATCHES = ("model_max_length", "padding_side", "truncation_side", "split_special_tokens", "model_input_names")
_AS_THEY_ARE = ("replace_word_delimiter_char", "clean_up_tokenization_spaces", *PHONEMIZER, *_OF_TEXT_BATCHES)

FILES = ("vocab.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
OTHER_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
)
"""Of tokenizers that we don't read, and that go along to a folder of transformers."""

READ = (
    "tokenizer_class",
    "pad_token",
    "word_delimiter_token",
    "do_lower_case",
    "replace_word_delimiter_char",
    "clean_up_tokenization_spaces",
    "added_tokens_decoder",
    "target_lang",
)
"""The keys of tokenizer_config.json that a Vocabulary stands for."""
SURROUNDING = (
    *_SPECIALS,
    *PHONEMIZER,
    *_OF_TEXT_BATCHES[1:],
    "additional_special_tokens",
    "extra_special_tokens",
    "model_specific_special_tokens",
)

Arguments = Mapping[str, Any]


def class_of(arguments: Arguments) -> str:
    name = str(arguments.get("tokenizer_class") or CHARACTERS).removesuffix("Fast")
    return CHARACTERS if name == "Wav2Vec2Tokenizer" else name  # its forerunner, which decodes alike


def special_token(arguments: Arguments, key: str) -> Any:
    return arguments.get(key, _SPECIALS[key])


def skipped_labels(arguments: Arguments, vocabulary: Vocabulary) -> list[str]:
    """What `skip_special_tokens` drops from a transcript, besides the blank."""
    named = [value for key, value in (_SPECIALS | dict(arguments)).items() if key.endswith("_token")]
    special = [*named, *arguments.get("extra_special_tokens", ())]
    kept = (vocabulary.tokens[vocabulary.blank], vocabulary.delimiter, special_token(arguments, "pad_token"))
    return [token for token in vocabulary.tokens if token in special and token not in kept]


def listed_tokens(folder: Path, arguments: Arguments) -> tuple[list[str], str | None]:
    """Those of vocab.json, and the `target_lang` that the library would look for there in vain."""
    ids, language = read_json(folder / "vocab.json"), arguments.get("target_lang")
    if isinstance(ids, dict) and isinstance(ids.get(str(language)), dict):
        ids, language = ids[str(language)], None
    return tokens_by_id(ids, folder / "vocab.json"), language


def _head_tokens(listed: list[str], arguments: Arguments, labels: int) -> list[str]:
    added = dict(arguments["added_tokens"])
    for key in _SPECIALS:
        token = special_token(arguments, key)
        if isinstance(token, str) and token not in listed and token not in added.values():
            added[len({*listed, *added.values()})] = token
            if key == "pad_token":  # no model was trained with a blank that is appended at load
                added.popitem()
    beyond = (added.get(index, f"<unused{index}>") for index in range(len(listed), labels))
    return [*listed, *beyond][:labels]


def read_vocabulary(folder: Path, arguments: Arguments, labels: int, loss_blank: Any) -> Vocabulary:
    """`loss_blank` is the config's pad_token_id."""
    tokens = _head_tokens(listed_tokens(folder, arguments)[0], arguments, labels)
    pad = special_token(arguments, "pad_token")
    if pad not in tokens and loss_blank not in range(labels):
        raise PortamentoError(
            f"{folder} names no blank: neither its pad_token {pad!r} nor its pad_token_id is one of the head's labels",
            "Mend tokenizer_config.json, or give the labels with --vocab FILE.",
        )
    blank = tokens.index(pad) if pad in tokens else loss_blank
    conflict = ""
    if pad not in tokens or loss_blank not in (blank, None):
        conflict = f"Its tokenizer's pad_token is {pad!r}, and its config's pad_token_id is {loss_blank}."
    phonemes = class_of(arguments) == PHONEMES
    delimiter = arguments.get("word_delimiter_token", None if phonemes else "|")
    if delimiter not in tokens or delimiter == pad:
        delimiter = None
    lower_case = bool(arguments.get("do_lower_case")) and not phonemes
    space = arguments.get("replace_word_delimiter_char") if delimiter and not phonemes else None
    tidied = bool(arguments.get("clean_up_tokenization_spaces"))
    style = TextStyle(phonemes, space if isinstance(space, str) else " ", tidied)
    return Vocabulary(tuple(tokens), blank, delimiter, lower_case, conflict, style)


def _arguments_for(vocabulary: Vocabulary) -> Arguments:
    arguments: dict[str, Any] = {"unk_token": "[UNK]"} if "<unk>" not in vocabulary.tokens else {}
    if vocabulary.style.spaced:  # the language is not known, so it can't be asked to turn words into phonemes
        arguments |= {"tokenizer_class": PHONEMES, "do_phonemize": False}
    if vocabulary.style.space != " ":
        arguments["replace_word_delimiter_char"] = vocabulary.style.space
    if vocabulary.style.tidied:
        arguments["clean_up_tokenization_spaces"] = True
    return arguments


def describe(vocabulary: Vocabulary, source: Arguments | None) -> dict[str, Any]:
    """The tokenizer's files, by name. `source` has the arguments of the tokenizer that it came from, if any."""
    tokens = vocabulary.tokens
    pad = tokens[vocabulary.blank]
    if source is None:
        source = _arguments_for(vocabulary)
    skipped = skipped_labels(source, vocabulary)

    def label(key: str) -> Any:
        # A special token that the head lacks would be added as a label that can never be predicted.
        token = special_token(source, key)
        return token if token in tokens else None

    phonemes = class_of(source) == PHONEMES
    settings = {
        "tokenizer_class": class_of(source),
        "pad_token": pad,
        "unk_token": label("unk_token") or pad,
        "bos_token": label("bos_token"),
        "eos_token": label("eos_token"),
        "word_delimiter_token": vocabulary.delimiter or (None if phonemes else pad),
        "do_lower_case": vocabulary.lower_case,
    }
    if others := [token for token in skipped if token not in settings.values()]:
        settings["additional_special_tokens"] = others
    settings |= {key: source[key] for key in _AS_THEY_ARE if key in source}
    return {"vocab.json": {token: index for index, token in enumerate(tokens)}, "tokenizer_config.json": settings}
