"""Write a Whisper model as whisper.cpp's ggml file."""

from collections.abc import Iterator
from pathlib import Path

from portamento.errors import PortamentoError
from portamento.families.whisper.config import Config
from portamento.families.whisper.openai.names import to_openai
from portamento.families.whisper.openai_limits import refuse_what_openai_cannot_hold
from portamento.families.whisper.source import canonical_of, require_ids
from portamento.families.whisper.standard import tokenizer_of
from portamento.families.whisper.whisper_cpp.defects import FLOAT32_ABORTS, of_sizes
from portamento.families.whisper.whisper_cpp.read import timestamp_notes
from portamento.families.whisper.whisper_cpp.stored import COLUMNS, LIBRARY, stored_type
from portamento.formats.ggml import writer
from portamento.formats.ggml.header import TYPES, Header, TensorType
from portamento.recipes.ledger import Plan
from portamento.speech.log_mel import mel_filters
from portamento.targets.target import Bundle, Job, Target
from portamento.tensors import Rounded, ops

_TYPE_OF_SCHEME = {"int8": "q8_0", "int5": "q5_0", "int4": "q4_0"}


def _plan(job: Job) -> Bundle:
    assert job.model is not None
    config: Config = job.model.config
    refuse_what_openai_cannot_hold(job, LIBRARY)
    for obstacle in of_sizes(config):
        raise PortamentoError(f"this model has {obstacle.cause} for whisper.cpp", *obstacle.evidence, obstacle.fix)
    matrix_type = _matrix_type(job, config)
    tokens = _tokens(job)

    canonical = canonical_of(job)
    named = canonical.then(to_openai(canonical.tensors))
    types = {name: stored_type(name, tensor.shape, matrix_type) for name, tensor in named.tensors.items()}
    stored = Plan(notes=[note for note in _notes(config) if note not in job.model.notes])
    for name, tensor in named.tensors.items():
        operations = []
        if types[name].name != (tensor.scheme if isinstance(tensor, Rounded) else tensor.dtype.name):
            operations.append(f"{'quantised' if types[name].quantised else 'cast'} to {types[name].name}")
        if name in COLUMNS:
            tensor = ops.reshape(tensor, (-1, 1))
            operations.append("reshape")
        stored.put((name,), {name: tensor}, ", ".join(operations))

    def write(path: Path) -> list[str]:
        writer.write(path, _header(config, matrix_type), mel_filters(config.features), tokens, stored.tensors, types)
        return []

    return Bundle(named.then(stored), [], write=write)


def _matrix_type(job: Job, config: Config) -> TensorType:
    if job.dtype not in ("", "float16"):
        raise PortamentoError(
            f"--dtype {job.dtype} is not offered for --to whisper-cpp",
            FLOAT32_ABORTS if job.dtype == "float32" else "",
            "Leave --dtype out for float16, or use --to ctranslate2, which has that precision.",
        )
    kind = TYPES[_TYPE_OF_SCHEME[job.quantize] if job.quantize else "float16"]
    if config.width % kind.block_values:
        raise PortamentoError(
            f"this model's width is {config.width}, and {kind.name} needs a multiple of {kind.block_values}",
            "Leave --quantize out: float16 takes any width.",
        )
    return kind


def _tokens(job: Job) -> tuple[bytes, ...]:
    """Only the text's: whisper.cpp has its own names for the special ones."""
    assert job.model is not None
    wanted = require_ids(job).end
    pieces = tokenizer_of(job.model).pieces
    if len(pieces) != wanted or b" " not in pieces:
        raise PortamentoError(
            f"this tokenizer has {len(pieces):,} tokens of text, and whisper.cpp needs {wanted:,}, one a space",
            "If it isn't this model's, give the right tokenizer.json with --vocab. Otherwise use --to ctranslate2.",
        )
    return pieces


def _header(config: Config, matrix_type: TensorType) -> Header:
    return Header(
        n_vocab=config.vocabulary,
        n_audio_ctx=config.encoder.positions,
        n_audio_state=config.width,
        n_audio_head=config.encoder.heads,
        n_audio_layer=config.encoder.layers,
        n_text_ctx=config.decoder.positions,
        n_text_state=config.width,
        n_text_head=config.decoder.heads,
        n_text_layer=config.decoder.layers,
        n_mels=config.features.mels,
        ftype=matrix_type.file_type,
    )


def _notes(config: Config) -> Iterator[str]:
    generation = config.generation
    if generation.suppressed:
        yield (
            f"A ggml file has no place for the {len(generation.suppressed)} suppressed tokens. whisper.cpp suppresses "
            "the special ones, and with --suppress-nst its own list of symbols."
        )
    if generation.alignment_heads:
        yield "A ggml file has no place for alignment heads. whisper.cpp's --dtw has those of OpenAI's models built in."
    flags = [f"--language {generation.language}"] if generation.language else []
    if generation.translate:
        flags.append("--translate")
    if flags:
        yield f"A ggml file has no place for a fixed language or task. Run whisper.cpp with {' '.join(flags)}."
    yield from timestamp_notes(config)


WHISPER_CPP = Target(
    "whisper-cpp",
    _plan,
    runtime=True,
    schemes=tuple(_TYPE_OF_SCHEME),
    one_file=True,
    usage="pywhispercpp.model.Model({port})",
)
