"""Write a tokenizer as the files of transformers."""

import json
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from portamento.families.whisper.token_names import END, NO_TIMESTAMPS, START, is_special
from portamento.families.whisper.tokenizer import Tokenizer, spelling_of
from portamento.families.whisper.tokenizer_files import MERGES, SETTINGS, VOCABULARY, WHOLE, read_merges
from portamento.formats.text import json_text

_LONGEST_PIECE_BYTES = 1024  # finding a piece's merge takes the square of its length


def merges_of(pieces: Sequence[bytes]) -> list[str]:
    """A piece's rank is that of the merge which made it, so the earlier merges leave it in just two parts."""
    ranks = {piece: rank for rank, piece in reversed(list(enumerate(pieces)))}
    merges = []
    for rank, piece in enumerate(pieces):
        parts = _merged(piece, ranks, rank) if len(piece) <= _LONGEST_PIECE_BYTES else []
        if len(parts) == 2 and all(part in ranks for part in parts):
            merges.append(" ".join(map(spelling_of, parts)))
    return merges


def _merged(piece: bytes, ranks: Mapping[bytes, int], below: int) -> list[bytes]:
    parts = [piece[n : n + 1] for n in range(len(piece))]
    while len(parts) > 2:
        pairs = [ranks.get(left + right, below) for left, right in pairwise(parts)]
        if (best := min(pairs)) >= below:
            break
        at = pairs.index(best)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return parts


def tokenizer_texts(tokenizer: Tokenizer) -> dict[str, str]:
    """By file name. The tokenizer must name its special tokens."""
    spellings = tokenizer.spellings(tokenizer.size)
    first_added = len(tokenizer.pieces)
    # `tokenizers` numbers added tokens on from the pieces, so up to the last piece each token is listed as one.
    listed = max(tokenizer.late_pieces, default=first_added - 1) + 1
    vocabulary = {spelling: token for token, spelling in enumerate(spellings[:listed])}
    added = {
        token: _added_token(spellings[token])
        for token in range(first_added, len(spellings))
        if token not in tokenizer.late_pieces or is_special(spellings[token])
    }
    merges = read_merges(tokenizer) or merges_of(tokenizer.pieces)
    return {
        WHOLE: json.dumps(_whole(vocabulary, merges, added), ensure_ascii=False) + "\n",
        VOCABULARY: json.dumps(vocabulary, ensure_ascii=False) + "\n",
        MERGES: "\n".join(["#version: 0.2", *merges, ""]),
        SETTINGS: json_text(_settings(added)),
        "added_tokens.json": json_text({entry["content"]: token for token, entry in added.items() if token >= listed}),
    }


def _added_token(name: str) -> dict[str, Any]:
    special = is_special(name)
    exact = {"single_word": False, "lstrip": False, "rstrip": False}
    return {"content": name, **exact, "normalized": not special, "special": special}


def _whole(vocabulary: dict[str, int], merges: list[str], added: Mapping[int, dict[str, Any]]) -> dict[str, Any]:
    id_of = {entry["content"]: token for token, entry in added.items()}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    opening = [{"SpecialToken": {"id": name, "type_id": 0}} for name in (START, NO_TIMESTAMPS)]
    first, second = ({"Sequence": {"id": name, "type_id": n}} for n, name in enumerate("AB"))
    template = {
        "type": "TemplateProcessing",
        "single": [*opening, first, {"SpecialToken": {"id": END, "type_id": 0}}],
        "pair": [*opening, first, second, {"SpecialToken": {"id": END, "type_id": 1}}],
        "special_tokens": {
            name: {"id": name, "ids": [id_of[name]], "tokens": [name]} for name in (END, START, NO_TIMESTAMPS)
        },
    }
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": token, **entry} for token, entry in added.items()],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": template,
        "decoder": byte_level | {"add_prefix_space": True},
        "model": {
            "type": "BPE",
            "dropout": None,
            "unk_token": None,
            "continuing_subword_prefix": "",
            "end_of_word_suffix": "",
            "fuse_unk": False,
            "byte_fallback": False,
            "vocab": vocabulary,
            "merges": merges,
        },
    }


def _settings(added: Mapping[int, dict[str, Any]]) -> dict[str, Any]:
    names = [entry["content"] for entry in added.values()]
    # transformers takes the last special token for the one before the timestamps.
    special = [name for name in names[: names.index(NO_TIMESTAMPS) + 1] if is_special(name)]
    return {
        "tokenizer_class": "WhisperTokenizer",
        "processor_class": "WhisperProcessor",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token"), END),
        "add_prefix_space": False,
        "clean_up_tokenization_spaces": True,
        "errors": "replace",
        "model_max_length": 1024,
        "additional_special_tokens": special,
        "added_tokens_decoder": {str(token): entry for token, entry in added.items()},
    }
