"""What makes CTranslate2 or faster-whisper go wrong with a folder, however right its weights are."""

from collections.abc import Iterator

import numpy as np

from portamento.errors import some
from portamento.families.whisper.config import Config
from portamento.families.whisper.ctranslate2 import network
from portamento.families.whisper.ctranslate2.folder import (
    CONFIG,
    FRAMES,
    PREPROCESSOR,
    TOKENIZER,
    CTranslate2Folder,
    is_multilingual,
)
from portamento.families.whisper.ctranslate2.names import KEY_BIAS, parts_of
from portamento.families.whisper.ids import ENGLISH_ONLY, MULTILINGUAL, SpecialIds, ids_by_size
from portamento.families.whisper.standard import is_standard
from portamento.families.whisper.token_names import names_of
from portamento.model import Divergence, Model
from portamento.tensors import Checkpoint

FOLDER = "ctranslate2"
"""The key of the Folder in `Config.carried`."""

_AGAIN = "Convert it again with --to ctranslate2, which writes every file that faster-whisper reads."
_EPSILON = 1e-5


def _defect(layer: str, cause: str, fix: str, *evidence: str) -> Divergence:
    return Divergence(layer, cause, fix, evidence)


def other_network(checkpoint: Checkpoint, config: Config, folder: CTranslate2Folder) -> list[Divergence]:
    """The settings that make it something other than Whisper."""
    found = [(name, f"{name} {problem}.") for name, problem in network.departures(checkpoint, config)]
    decoding = folder.decoding
    if decoding.layer_norm_epsilon is not None and not np.isclose(decoding.layer_norm_epsilon, _EPSILON, atol=0):
        found.append((CONFIG, f"layer_norm_epsilon is {decoding.layer_norm_epsilon}, where Whisper has {_EPSILON}."))
    if decoding.quantization_type:
        found.append((CONFIG, f"quantization_type is {decoding.quantization_type}, which is AWQ's."))
    return [_defect(name.partition("/")[0], "different settings", _AGAIN, evidence) for name, evidence in found]


def unsafe(model: Model) -> list[Divergence]:
    """With any of these the runtime is not started, since it may read or write outside its memory."""
    config: Config = model.config
    folder: CTranslate2Folder = config.carried[FOLDER]
    found = other_network(model.checkpoint, config, folder)
    if folder.listed is None:
        found.append(
            _defect("vocabulary", "missing vocabulary", _AGAIN, "CTranslate2 can't load without vocabulary.json.")
        )
    always_read = ["suppress_ids_begin", "lang_ids"] if config.ids and config.ids.languages else ["suppress_ids_begin"]
    if absent := [key for key in always_read if key not in folder.decoding.model_fields_set]:
        evidence = f"The folder has no {CONFIG} with {some(absent)}, and CTranslate2 can't decode without that."
        found.append(_defect(CONFIG, "missing decoding settings", _AGAIN, evidence))
    for key in ("suppress_ids", "suppress_ids_begin", "lang_ids"):
        if outside := [token for token in getattr(folder.decoding, key) or () if not 0 <= token < config.vocabulary]:
            evidence = f"{key} has {some(outside)}, and the model has {config.vocabulary:,} tokens."
            found.append(_defect(CONFIG, "ids outside the vocabulary", f"Take them out of {CONFIG}.", evidence))
    return found


def defects_of(model: Model) -> list[Divergence]:
    config: Config = model.config
    folder: CTranslate2Folder = config.carried[FOLDER]
    found = unsafe(model)
    if config.ids:
        found += [*_in_the_tokenizer(folder, config.ids), *_in_the_languages(folder, config.ids, config.vocabulary)]
    elif folder.listed:
        found.append(_defect("vocabulary", "missing special tokens", _AGAIN, "The vocabulary doesn't name them all."))
    return [*found, *_in_the_features(folder, config), *_in_the_heads(folder, config), *_in_the_key_biases(model)]


def _shifts(own: SpecialIds, found: SpecialIds) -> list[str]:
    """Each token that would be taken for another."""
    beyond = max(own.first_timestamp, found.first_timestamp) + 1
    own_names = names_of(own, beyond)
    pairs = {"<|transcribe|>": (own.transcribe, found.transcribe)}
    for role in ("translate", "start", "end", "previous", "no_speech", "no_timestamps"):
        pairs[own_names[getattr(own, role)]] = (getattr(own, role), getattr(found, role))
    pairs |= {f"<|{code}|>": (token, found.languages.get(code, token)) for code, token in own.languages.items()}
    return [
        f"{name} is sent as {sent}, which is this model's {own_names.get(sent, 'text')}"
        for name, (token, sent) in pairs.items()
        if token != sent
    ]


def _in_the_tokenizer(folder: CTranslate2Folder, ids: SpecialIds) -> Iterator[Divergence]:
    listed, tokenizer = folder.listed, folder.tokenizer
    if listed is None:
        return
    fix = f"Put the model's own {TOKENIZER} in the folder."
    found: SpecialIds | None
    if tokenizer is None:
        cause = "missing tokenizer"
        source = f"The folder has no {TOKENIZER}, so faster-whisper borrows whisper-tiny's."
        found = ids_by_size(MULTILINGUAL if is_multilingual(listed) else ENGLISH_ONLY)
        same_text = is_standard(listed)
    else:
        cause = "another model's tokenizer"
        source = f"faster-whisper reads {TOKENIZER}, which disagrees with the model's vocabulary."
        found = folder.ids_in(tokenizer)
        same_text = tokenizer.pieces == listed.pieces
    if found is None:
        yield _defect("vocabulary", cause, fix, source, "It doesn't name the special tokens.")
    elif shifts := _shifts(ids, found):
        translates = ids.languages and found.transcribe == ids.translate
        effect = ("So it asks for a translation, where the user asks for a transcript.",) if translates else ()
        yield _defect("vocabulary", cause, fix, source, f"That shifts the special tokens: {some(shifts, 2)}.", *effect)
    elif not same_text:
        yield _defect("vocabulary", cause, fix, source, "It spells the model's tokens as other text.")


def _in_the_languages(folder: CTranslate2Folder, ids: SpecialIds, vocabulary: int) -> Iterator[Divergence]:
    if not ids.languages:
        return
    if folder.listed and not is_multilingual(folder.listed):
        evidence = "CTranslate2 knows a multilingual model by its empty token, and this vocabulary has none."
        yield _defect("vocabulary", "taken for English-only", "Use another runtime.", evidence)
    stated, known = set(folder.decoding.lang_ids or ()), set(ids.languages.values())
    fix = f"Set lang_ids in {CONFIG} to the ids of the language tokens, {min(known)} to {max(known)}."
    if not stated and "lang_ids" in folder.decoding.model_fields_set:
        yield _defect(
            CONFIG, "no language ids", fix, "lang_ids is empty, so faster-whisper's language detection raises."
        )
    elif strays := sorted(token for token in stated - known if 0 <= token < vocabulary):
        evidence = f"lang_ids has {some(strays)}, which is no language. faster-whisper raises if it detects that."
        yield _defect(CONFIG, "wrong language ids", fix, evidence)
    elif len(stated) > 1 and (lost := [code for code, token in ids.languages.items() if token not in stated]):
        yield _defect(CONFIG, "wrong language ids", fix, f"lang_ids lacks {some(lost)}, which is never detected.")


def _in_the_features(folder: CTranslate2Folder, config: Config) -> Iterator[Divergence]:
    stated, mels = folder.features, config.features.mels
    if stated.feature_size != mels:
        fix = f"Put the model's own {PREPROCESSOR} in the folder, with feature_size {mels}."
        has_file = folder.has(PREPROCESSOR)
        cause = "wrong number of mel bins" if has_file else "missing feature settings"
        source = f"By its {PREPROCESSOR}" if has_file else f"With no {PREPROCESSOR}"
        evidence = f"{source}, faster-whisper gives {stated.feature_size} mel bins to a model that takes {mels}."
        yield _defect("input", cause, fix, evidence)
    frames = stated.chunk_length * stated.sampling_rate // stated.hop_length
    if config.features.frames != FRAMES:
        evidence = f"faster-whisper always gives {FRAMES:,} frames, and the model takes {config.features.frames:,}."
        yield _defect("input", "another window", "Use another runtime.", evidence)
    elif frames != FRAMES:
        evidence = f"By its {PREPROCESSOR} a window has {frames:,.0f} frames, and the model takes {FRAMES:,}."
        yield _defect("input", "another window", f"Put the model's own {PREPROCESSOR} in the folder.", evidence)


def _in_the_heads(folder: CTranslate2Folder, config: Config) -> Iterator[Divergence]:
    layers, heads = config.decoder.layers, config.decoder.heads
    stated = folder.decoding.alignment_heads or ()
    if outside := [[layer, head] for layer, head in stated if not (0 <= layer < layers and 0 <= head < heads)]:
        yield _defect(
            CONFIG,
            "alignment heads outside the decoder",
            f"Set alignment_heads in {CONFIG} to heads that it has, such as all those of its upper half.",
            f"alignment_heads has {some(outside)}, and the decoder has {layers} layers of {heads} heads.",
            "faster-whisper crashes when it is asked for word timestamps.",
        )


def _in_the_key_biases(model: Model) -> Iterator[Divergence]:
    for variable, names in parts_of(model.config).items():
        for place, name in enumerate(names):
            if name.endswith(KEY_BIAS) and model.checkpoint[variable].read().reshape(len(names), -1)[place].any():
                evidence = f"{variable} has values where the keys' bias would be, and Whisper's keys have none."
                fix = "Stack the biases as queries, zeros, values."
                yield _defect(name.removesuffix(".bias"), "a bias on the keys", fix, evidence)
                return
