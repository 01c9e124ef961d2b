"""What sherpa-onnx takes from an encoder's metadata and from tokens.txt. It ends the process if it can't."""

import base64
import binascii
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from portamento.families.whisper.config import Config, Stack
from portamento.families.whisper.ids import SpecialIds
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.formats.text import read_bytes
from portamento.speech.log_mel import LogMel

_SIZES = ("n_mels", "n_text_layer", "n_text_ctx", "n_text_state", "n_vocab")
_IDS = ("sot", "eot", "blank_id", "translate", "transcribe", "no_timestamps", "no_speech")
_LARGEST = {"n_mels": 1024, "n_text_layer": 256, "n_text_ctx": 8192, "n_text_state": 16_384, "n_vocab": 10**6}
_FEED_FORWARD = 4  # times the width; the files don't say, and nothing that runs the graphs needs it
_AUDIO_POSITIONS = 1500


class UnreadableFiles(Exception):
    """Its text is the evidence."""


def _listed(metadata: Mapping[str, str], key: str) -> list[str]:
    if not metadata.get(key, "").strip():
        raise UnreadableFiles(f"The encoder's metadata has no {key}, and sherpa-onnx exits without it.")
    return [item.strip() for item in metadata[key].split(",")]


def _numbers(metadata: Mapping[str, str], key: str, below: int) -> list[int]:
    items = _listed(metadata, key)
    if wrong := [item for item in items if not (item.isdecimal() and len(item) < 10 and int(item) < below)]:
        raise UnreadableFiles(
            f"The encoder's metadata has {wrong[0][:20]} in {key}, which takes numbers below {below:,}."
        )
    return list(map(int, items))


def _size(metadata: Mapping[str, str], key: str) -> int:
    size = _numbers(metadata, key, _LARGEST[key])[0]
    if not size:
        raise UnreadableFiles(f"The encoder's metadata has 0 for {key}.")
    return size


def _optional(metadata: Mapping[str, str], key: str, default: int) -> int:
    """One that sherpa-onnx doesn't read."""
    stated = metadata.get(key, "")
    return int(stated) if stated.isdecimal() and len(stated) < 7 else default


def _languages(metadata: Mapping[str, str], vocabulary: int) -> dict[str, int]:
    if not _numbers(metadata, "is_multilingual", 2)[0]:
        return {}
    codes, tokens = _listed(metadata, "all_language_codes"), _numbers(metadata, "all_language_tokens", vocabulary)
    if len(codes) != len(tokens):
        raise UnreadableFiles(
            f"The encoder's metadata has {len(codes)} language codes for {len(tokens)} language tokens."
        )
    return dict(sorted(zip(codes, tokens, strict=True), key=lambda language: language[1]))


def _ids(metadata: Mapping[str, str], vocabulary: int) -> SpecialIds:
    stated = {key: _numbers(metadata, key, vocabulary)[0] for key in _IDS}
    languages = _languages(metadata, vocabulary)
    # A text starts with these, whatever `sot` and `transcribe` say. The second is replaced by the language.
    opening = _numbers(metadata, "sot_sequence", vocabulary)
    wanted = [stated["sot"], *opening[1:2], stated["transcribe"]] if languages else [stated["sot"]]
    if opening != wanted or (languages and len(opening) < 3):
        parts = f"sot ({stated['sot']})"
        if languages:
            parts += f", a language and transcribe ({stated['transcribe']})"
        raise UnreadableFiles(f"The encoder's metadata has the sot_sequence {opening[:8]}, which should be {parts}.")
    return SpecialIds(
        end=stated["eot"],
        start=stated["sot"],
        translate=stated["translate"],
        transcribe=stated["transcribe"],
        previous=_optional(metadata, "sot_prev", stated["no_speech"] - 1),
        no_speech=stated["no_speech"],
        no_timestamps=stated["no_timestamps"],
        languages=languages,
    )


def config_in(metadata: Mapping[str, str]) -> Config:
    mels, layers, positions, width, vocabulary = (_size(metadata, key) for key in _SIZES)
    decoder = Stack(layers, _optional(metadata, "n_text_head", 1), _FEED_FORWARD * width, positions)
    encoder = replace(
        decoder,
        layers=min(_optional(metadata, "n_audio_layer", _LARGEST["n_text_layer"]), _LARGEST["n_text_layer"]),
        heads=_optional(metadata, "n_audio_head", 1),
        positions=_AUDIO_POSITIONS,
    )
    return Config(width, vocabulary, encoder, decoder, LogMel(mels), ids=_ids(metadata, vocabulary))


def read_tokens(path: Path, ids: SpecialIds) -> Tokenizer:
    """Each line is a token in base64 and its id. A line with only an id is the empty token."""
    spelled: dict[int, bytes] = {}
    for number, line in enumerate(read_bytes(path).splitlines(), 1):
        *spelling, token = line.split() or [b"0"]  # sherpa-onnx reads a blank line so, and keeps an id's first
        try:
            (text,) = spelling or [b""]
            spelled.setdefault(int(token), base64.b64decode(text.lstrip(b"="), validate=True))
        except (ValueError, binascii.Error) as error:
            raise UnreadableFiles(f"Line {number} of {path.name} is not a token in base64 and its id.") from error
    pieces = tuple(spelled.get(token, b"") for token in range(ids.end))
    added = {token: text.decode(errors="replace") for token, text in sorted(spelled.items()) if token >= ids.end}
    return Tokenizer(pieces, added, files=(path,))
