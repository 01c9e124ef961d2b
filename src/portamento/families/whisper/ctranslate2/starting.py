"""Load a model in faster-whisper, on the CPU, without letting it download anything."""

import tempfile
from pathlib import Path

import ctranslate2
import faster_whisper

from portamento.errors import PortamentoError
from portamento.families.whisper.ctranslate2 import network
from portamento.families.whisper.ctranslate2.defects import FOLDER, unsafe
from portamento.families.whisper.ctranslate2.folder import TOKENIZER, CTranslate2Folder, is_multilingual
from portamento.families.whisper.ids import ENGLISH_ONLY, MULTILINGUAL, ids_by_size
from portamento.families.whisper.standard import standard_tokenizer
from portamento.families.whisper.token_names import with_names
from portamento.families.whisper.tokenizer_texts import tokenizer_texts
from portamento.formats.ctranslate2 import writer
from portamento.formats.ctranslate2.reader import FILE
from portamento.model import CannotRun, Model
from portamento.model.runner import model_errors
from portamento.tensors.dtypes import FLOAT32

_COMPUTE_TYPES = {"int8": "int8_float32", "int16": "int16"}


class CannotStart(PortamentoError, CannotRun):
    """A fault in a port, and bad input to any other command."""


def compute_type(model: Model) -> str:
    """What CTranslate2 would choose for the file. Left to choose, it logs a warning for half precision."""
    wanted = "float32" if model.edited else _COMPUTE_TYPES.get(model.checkpoint.settings.get("quantization", ""))
    return wanted if wanted and wanted in ctranslate2.get_supported_compute_types("cpu") else "float32"


def _borrowed_tokenizer(folder: CTranslate2Folder) -> str:
    """whisper-tiny's, as faster-whisper would download it."""
    size = MULTILINGUAL if folder.listed and is_multilingual(folder.listed) else ENGLISH_ONLY
    ids = ids_by_size(size)
    return tokenizer_texts(with_names(standard_tokenizer(ids.end), ids, size))[TOKENIZER]


def _stage(model: Model, place: Path) -> None:
    """Links to just the files that were read, under the names that the runtime looks for."""
    folder: CTranslate2Folder = model.config.carried[FOLDER]
    for path in folder.files:
        (place / path.name).symlink_to(path.resolve())
    if folder.tokenizer is None:
        (place / TOKENIZER).write_text(_borrowed_tokenizer(folder), encoding="utf-8")
    if model.edited:
        variables = model.checkpoint.tensors | network.scalars_for(model.config)
        writer.write(place / FILE, network.SPEC, network.REVISION, variables, writer.WeightTypes(FLOAT32))
    else:
        (place / FILE).symlink_to(model.checkpoint.path.resolve())


def started(model: Model, threads: int = 0) -> faster_whisper.WhisperModel:
    path = model.checkpoint.path
    if found := unsafe(model):
        raise CannotStart(f"CTranslate2 is not started on {path} ({found[0].cause})", *found[0].evidence, found[0].fix)
    with tempfile.TemporaryDirectory(prefix="portamento-") as place:
        _stage(model, Path(place))
        try:
            with model_errors():
                return faster_whisper.WhisperModel(place, "cpu", compute_type=compute_type(model), cpu_threads=threads)
        except CannotRun as error:
            raise CannotStart(f"faster-whisper can't load {path} ({error})", "Convert it again.") from error
