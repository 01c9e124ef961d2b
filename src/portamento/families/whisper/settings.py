"""What surrounds Whisper's network, in the same terms for every layout."""

from dataclasses import asdict
from typing import Any

from portamento.errors import PortamentoError
from portamento.families.companions import compact, digest
from portamento.families.whisper.config import Config
from portamento.families.whisper.ids import SpecialIds
from portamento.families.whisper.standard import default_alignment_heads, is_standard
from portamento.families.whisper.token_names import is_timestamp
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.families.whisper.tokenizer_files import read_merges
from portamento.model import Setting

_OPENAI = "OpenAI's"


def settings_of(config: Config, in_transformers_files: bool = False) -> dict[str, Setting]:
    """transformers' files can fix a language, and may lack a tokenizer. Other runtimes then bring OpenAI's."""
    settings = {name: Setting("input", value) for name, value in asdict(config.features).items()}
    if config.ids is None:
        return settings
    vocabulary = _tokens(config.tokenizer, config.ids, config.vocabulary)
    presumed = in_transformers_files and config.tokenizer is None
    special = {name: token for name, token in asdict(config.ids).items() if name != "languages"}
    decoding = _generation(config, config.ids)
    if in_transformers_files and config.ids.languages:
        decoding |= {"fixed language": config.generation.language, "translates": config.generation.translate}
    return (
        settings
        | {
            "special ids": Setting("vocabulary", special),
            "languages": Setting("vocabulary", dict(config.ids.languages)),
        }
        | {name: Setting("vocabulary", value, presumed) for name, value in vocabulary.items()}
        | _merges(config.tokenizer)
        | {name: Setting("decoding", value) for name, value in decoding.items()}
    )


def added_words(tokenizer: Tokenizer | None, ids: SpecialIds, vocabulary: int) -> dict[int, str]:
    """The tokens of a fine-tune's own that the model can write."""
    languages = set(ids.languages.values())
    return {
        token: text
        for token, text in sorted(tokenizer.added.items() if tokenizer else ())
        if ids.first_timestamp <= token < vocabulary and token not in languages and not is_timestamp(text)
    }


def _tokens(tokenizer: Tokenizer | None, ids: SpecialIds, vocabulary: int) -> dict[str, Any]:
    pieces = _OPENAI
    if tokenizer is not None and not is_standard(tokenizer):
        pieces = digest([piece.hex() for piece in tokenizer.pieces])
    return {"the tokenizer's text": pieces, "added tokens": compact(added_words(tokenizer, ids, vocabulary))}


def _merges(tokenizer: Tokenizer | None) -> dict[str, Setting]:
    """They cut a prompt into tokens. A runtime that has only ranks has nothing to hold to them."""
    try:
        merges = read_merges(tokenizer) if tokenizer else None
    except PortamentoError:
        merges = []
    if merges is None:
        return {}
    return {"the tokenizer's merges": Setting("vocabulary", digest(merges), kin="tokenizers")}


def _generation(config: Config, ids: SpecialIds) -> dict[str, Any]:
    """Only what the files state. Each runtime has its own way to keep special tokens out of a text."""
    generation = config.generation
    lists = {"suppressed tokens": generation.suppressed, "tokens suppressed at first": generation.suppressed_first}
    stated: dict[str, Any] = {name: ids.text_among(tokens) for name, tokens in lists.items() if tokens is not None}
    # Converters write the upper half where they know of no heads, and a distilled model may name its parent's.
    heads = set(generation.alignment_heads or ())
    if heads and config.heads_fit and heads != set(default_alignment_heads(config)):
        stated["alignment heads"] = sorted(heads)
    return stated
