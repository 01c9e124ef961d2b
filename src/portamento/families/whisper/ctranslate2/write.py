"""Write a Whisper model as a folder that faster-whisper loads with nothing added."""

import json
from pathlib import Path

from portamento.errors import PortamentoError, some
from portamento.families.whisper.config import Config, Generation
from portamento.families.whisper.ctranslate2 import network
from portamento.families.whisper.ctranslate2.folder import (
    CONFIG,
    FRAMES,
    PREPROCESSOR,
    TOKENIZER,
    is_multilingual,
    timestamp_name,
)
from portamento.families.whisper.ctranslate2.names import from_canonical
from portamento.families.whisper.ids import LANGUAGES, MULTILINGUAL, SpecialIds
from portamento.families.whisper.source import canonical_of, generation_of, require_ids
from portamento.families.whisper.standard import default_generation, tokenizer_of
from portamento.families.whisper.token_names import ids_in
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.families.whisper.transformers.files import preprocessor_settings, tokenizer_files
from portamento.formats.ctranslate2 import vocabulary, writer
from portamento.formats.ctranslate2.reader import FILE
from portamento.formats.text import json_text
from portamento.recipes.ledger import Plan
from portamento.targets.target import Bundle, Job, Target
from portamento.tensors import Tensors, ops
from portamento.tensors.dtypes import DTYPES, FLOAT32, DType, is_half

_ELSEWHERE = "Use --to transformers, or --to onnx."
_ASSUMED_POSITIONS = 448  # by faster-whisper, of every decoder


def _refuse_other_networks(config: Config) -> None:
    if config.activation != "gelu":
        raise PortamentoError(
            f"this model's activation is {config.activation}, and CTranslate2's Whisper encoder has only gelu",
            _ELSEWHERE,
        )
    if 2 * config.encoder.positions != FRAMES:
        raise PortamentoError(
            f"this model takes {2 * config.encoder.positions:,} frames, and faster-whisper always gives {FRAMES:,}",
            _ELSEWHERE,
        )


def _refuse_other_tokens(tokenizer: Tokenizer, ids: SpecialIds) -> None:
    """faster-whisper finds each token by its name, and CTranslate2 finds the opening by its place."""
    if is_multilingual(tokenizer) != bool(ids.languages):
        raise PortamentoError(
            f"CTranslate2 would take this model for {'English-only' if ids.languages else 'multilingual'}",
            "It goes by whether the vocabulary has an empty token, as only OpenAI's multilingual one does.",
            _ELSEWHERE,
        )
    in_place = range(ids.start, ids.no_timestamps)
    if unknown := [code for code, token in ids.languages.items() if code not in LANGUAGES or token not in in_place]:
        raise PortamentoError(
            f"faster-whisper can't ask for this model's added language, {some(unknown)}",
            "It takes only OpenAI's codes, and only among the tokens that come before <|notimestamps|>.",
            _ELSEWHERE,
        )
    named = ids_in(tokenizer, bool(ids.languages))
    if named is None or named.end != ids.end or _openings(named, ids) != _openings(ids, ids):
        raise PortamentoError(
            "this model's tokenizer names other special ids than it is run with, and faster-whisper goes by the names",
            "Give the model's own tokenizer with --vocab.",
        )


def _openings(ids: SpecialIds, own: SpecialIds) -> list[int | None]:
    return [ids.start, ids.translate, ids.transcribe, ids.no_timestamps, *map(ids.languages.get, own.languages)]


def _tokens(tokenizer: Tokenizer, ids: SpecialIds, size: int) -> list[str]:
    tokens = tokenizer.spellings(size)
    for token in range(ids.first_timestamp, size):
        if token not in tokenizer.added:
            tokens[token] = timestamp_name(token - ids.first_timestamp)
    return tokens


def _stored_dtype(tensors: Tensors) -> DType:
    """CTranslate2 computes in one type, so a mixture is widened."""
    first, *others = {tensor.dtype for tensor in tensors.values()}
    return first if is_half(first) and not others else FLOAT32


def _in_one_dtype(tensors: Tensors) -> Plan:
    dtype = _stored_dtype(tensors)
    plan = Plan()
    for name, tensor in tensors.items():
        plan.put((name,), {name: ops.cast(tensor, dtype, name)}, "" if tensor.dtype == dtype else f"cast to {dtype}")
    return plan


def _rounding(variables: Tensors, precision: writer.WeightTypes) -> Plan:
    """For the ledger. The writer does it, once it has found the tensors that are equal."""
    plan = Plan()
    for name, tensor in variables.items():
        cast = "" if tensor.dtype == precision.floats else f"cast to {precision.floats}"
        plan.put((name,), {name: tensor}, "quantised to int8" if precision.quantises(name) else cast)
    return plan


def _notes(config: Config, tokenizer: Tokenizer, ids: SpecialIds, generation: Generation) -> list[str]:
    notes = []
    asked = [f"language={generation.language!r}"] if generation.language else []
    if generation.translate:
        asked.append("task='translate'")
    if asked:
        notes.append(f"CTranslate2 has no place for a fixed prompt. Give faster-whisper {' and '.join(asked)}.")
    own, usual = ({n for n in one.suppressed or () if n < ids.end} for one in (generation, default_generation(ids)))
    if own != usual:
        notes.append(
            f"faster-whisper suppresses OpenAI's tokens unless it is given suppress_tokens. This model's own are "
            f"suppress_ids in {CONFIG}."
        )
    later = {token: name for token, name in tokenizer.added.items() if ids.first_timestamp <= token < config.vocabulary}
    if words := [name for token, name in later.items() if name != timestamp_name(token - ids.first_timestamp)]:
        notes.append(
            f"CTranslate2 writes the added tokens ({some(words)}), but faster-whisper takes them for timestamps, and "
            "leaves them out of a segment's text. They are in its `tokens`."
        )
    if (config.vocabulary >= MULTILINGUAL) != bool(ids.languages):
        notes.append(
            "This model needs CTranslate2 4.7.2 or later. Earlier ones tell its kind by its vocabulary's size."
        )
    if config.decoder.positions < _ASSUMED_POSITIONS:
        notes.append(f"Set max_length to {config.decoder.positions} on faster-whisper's model, as the decoder has.")
    return notes


def _plan(job: Job) -> Bundle:
    assert job.model is not None
    config: Config = job.model.config
    ids, tokenizer = require_ids(job), tokenizer_of(job.model)
    _refuse_other_networks(config)
    _refuse_other_tokens(tokenizer, ids)
    generation, notes = generation_of(job)
    decoding = {
        "alignment_heads": generation.alignment_heads,
        "lang_ids": sorted(ids.languages.values()),
        "suppress_ids": generation.suppressed,
        "suppress_ids_begin": generation.suppressed_first,
    }
    tokenizer_texts, tokenizer_copies, tokenizer_notes = tokenizer_files(job.model)
    texts = {name: text for name, text in tokenizer_texts.items() if name == TOKENIZER} | {
        CONFIG: json_text(decoding),
        PREPROCESSOR: json_text(preprocessor_settings(config)),
        vocabulary.NAMES[0]: json.dumps(_tokens(tokenizer, ids, config.vocabulary), indent=2),
    }
    copies = {name: path for name, path in tokenizer_copies.items() if name == TOKENIZER}

    plan = canonical_of(job)
    plan = plan.then(_in_one_dtype(plan.tensors))
    plan = plan.then(from_canonical(plan.tensors, config))
    precision = writer.WeightTypes(DTYPES[job.dtype] if job.dtype else _stored_dtype(plan.tensors), bool(job.quantize))
    plan = plan.then(_rounding(plan.tensors, precision))
    plan.notes += notes + tokenizer_notes + _notes(config, tokenizer, ids, generation)

    def write(folder: Path) -> list[str]:
        variables = plan.tensors | network.scalars_for(config)
        writer.write(folder / FILE, network.SPEC, network.REVISION, variables, precision)
        return []

    return Bundle(plan, [], texts, copies, write=write)


CTRANSLATE2 = Target("ctranslate2", _plan, runtime=True, schemes=("int8",), usage="faster_whisper.WhisperModel({port})")
