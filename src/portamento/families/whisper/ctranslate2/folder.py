"""The small files beside model.bin, as CTranslate2 and faster-whisper read them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from portamento.errors import PortamentoError
from portamento.families.companions import optional_settings
from portamento.families.whisper.ids import TIMESTAMP_SECONDS, TIMESTAMPS, SpecialIds
from portamento.families.whisper.token_names import END, ENGLISH_END, NO_TIMESTAMPS, ids_in
from portamento.families.whisper.tokenizer import Tokenizer, piece_of
from portamento.families.whisper.tokenizer_files import WHOLE, read_tokenizer
from portamento.formats.ctranslate2 import vocabulary
from portamento.model import Stated
from portamento.model.model import Use

CONFIG, PREPROCESSOR, TOKENIZER = "config.json", "preprocessor_config.json", WHOLE

FRAMES = 3000
"""faster-whisper pads or cuts its features to this many, whatever the model."""
MULTILINGUAL_MARK = ""
"""CTranslate2 takes a model for multilingual if it has this token, which only OpenAI's multilingual ones do."""

_Size = Annotated[int, Field(gt=0, le=2**20)]
_INERT = {
    *("ctranslate2_version", "loader", "feature_extractor_type", "processor_class", "n_samples", "nb_max_frames"),
    *("padding_side", "padding_value", "return_attention_mask", "mel_filters"),
}


class DecodingFile(BaseModel):
    """config.json. CTranslate2 takes null for an empty list."""

    model_config = ConfigDict(strict=True)

    suppress_ids: list[int] | None = None
    suppress_ids_begin: list[int] | None = None
    lang_ids: list[int] | None = None
    alignment_heads: list[Annotated[list[int], Field(min_length=2, max_length=2)]] | None = None
    layer_norm_epsilon: float | None = None
    quantization_type: int | None = None


class Features(BaseModel):
    """preprocessor_config.json, with faster-whisper's defaults."""

    feature_size: _Size = 80
    sampling_rate: _Size = 16_000
    hop_length: _Size = 160
    chunk_length: float = 30
    n_fft: _Size = 400


Settings = TypeVar("Settings", DecodingFile, Features)


@dataclass(frozen=True)
class CTranslate2Folder:
    decoding: DecodingFile
    features: Features
    listed: Tokenizer | None
    """The vocabulary, which CTranslate2 reads, and which its converter always makes from the model's own."""
    tokenizer: Tokenizer | None
    """tokenizer.json, which faster-whisper reads, and which someone has copied there."""
    files: tuple[Path, ...]
    stated: tuple[Stated, ...]

    def has(self, name: str) -> bool:
        return any(path.name == name for path in self.files)

    def ids_in(self, tokenizer: Tokenizer) -> SpecialIds | None:
        own = self.listed or tokenizer
        has_languages = bool(self.decoding.lang_ids) and len(own.pieces) != ENGLISH_END
        return ids_in(tokenizer, is_multilingual(own) or has_languages)


def is_multilingual(tokenizer: Tokenizer) -> bool:
    """To CTranslate2."""
    return MULTILINGUAL_MARK.encode() in tokenizer.pieces or MULTILINGUAL_MARK in tokenizer.added.values()


def timestamp_name(step: int) -> str:
    """The converter goes on with these to the end of the vocabulary, for any token that has no name."""
    return f"<|{step * TIMESTAMP_SECONDS:.2f}|>"


def _listed(path: Path, size: int) -> Tokenizer:
    tokens = vocabulary.read(path)
    if len(tokens) != size:
        raise PortamentoError(
            f"{path} lists {len(tokens):,} tokens, and the weights beside it have {size:,}",
            "It is cut off, or is another model's. Download the whole folder again.",
        )
    end = tokens.index(END) if END in tokens else size
    added = dict(enumerate(tokens[end:], end))
    if NO_TIMESTAMPS in tokens:
        first = tokens.index(NO_TIMESTAMPS) + 1
        added = {n: name for n, name in added.items() if n - first < TIMESTAMPS or name != timestamp_name(n - first)}
    return Tokenizer(tuple(map(piece_of, tokens[:end])), added)


def _parsed(path: Path, kind: type[Settings]) -> tuple[Settings, list[Stated]]:
    found: dict[str, Any] = optional_settings(path)

    def use_of(key: str) -> Use:
        if key in kind.model_fields:
            return "read"
        return "inert" if key in _INERT else "unknown"

    try:
        return kind(**found), [Stated(path.name, key, value, use_of(key)) for key, value in found.items()]
    except ValidationError as error:
        first = error.errors()[0]
        raise PortamentoError(
            f"{path} has a value for {first['loc'][0]} that can't be used ({first['msg']})", "Mend it and try again."
        ) from error


def read_folder(folder: Path, vocabulary_size: int) -> CTranslate2Folder:
    decoding, of_decoding = _parsed(folder / CONFIG, DecodingFile)
    features, of_features = _parsed(folder / PREPROCESSOR, Features)
    table = vocabulary.find(folder)
    listed = _listed(table, vocabulary_size) if table else None
    tokenizer = read_tokenizer(folder / TOKENIZER) if (folder / TOKENIZER).is_file() else None
    paths = (folder / CONFIG, folder / PREPROCESSOR, table, *(tokenizer.files if tokenizer else ()))
    files = tuple(path for path in paths if path and path.is_file())
    return CTranslate2Folder(decoding, features, listed, tokenizer, files, (*of_decoding, *of_features))
