"""A graph that was exported from a transformers class, with the files that went along."""

import atexit
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter

from portamento.errors import DamagedFile, PortamentoError, first_line
from portamento.families import FAMILIES
from portamento.families.companions import optional_settings
from portamento.families.library.family import LANGUAGE, Config, LibraryFamily, class_in
from portamento.families.library.surrounded import LibrarySurroundings, ModelKind
from portamento.formats.scratch import Scratch
from portamento.formats.text import json_text, read_text
from portamento.formats.tflite.reader import TfliteCheckpoint
from portamento.model import Artifact, Case, LoadedModel, LoadOptions, Model, Outcome, Rounding, Setting, Task
from portamento.speech.framing import Framing
from portamento.tasks import TASKS
from portamento.tensors import Checkpoint, Tensors

RECORD = "portamento-export.json"
CONFIG = "config.json"
IN_METADATA = re.compile(r"\w[\w.-]*\.(json|txt|jinja)")
"""The files that are read back from a graph's metadata, where each is under its own name."""


@dataclass(frozen=True)
class ExportRecord:
    kind: ModelKind
    framing: Framing | None = None
    """Of a CTC model. A graph of one length can't be asked for it."""
    language: str | None = None
    family: str | None = None
    """If it is a family's own network that was exported, and not the class."""
    version: Literal[1] = 1

    def text(self) -> str:
        return json_text(asdict(self))


def unpacked(texts: Mapping[str, str]) -> Path:
    """transformers reads a processor only from a folder. This one lasts as long as the process."""
    scratch = Scratch()
    atexit.register(scratch.cleanup)
    for name, text in texts.items():
        Path(scratch.name, name).write_bytes(text.encode(errors="replace"))
    return Path(scratch.name)


class Surrounded(Artifact):
    """Any artifact that computes what a transformers class does, with that model's processor and settings."""

    def __init__(self, inner: Artifact, surroundings: LibrarySurroundings, framing: Framing | None = None) -> None:
        self.inner = inner
        self.surroundings = surroundings
        self.framing = framing
        self.checkpoint = getattr(inner, "checkpoint", None)
        self.files, self.notes, self.assumptions = inner.files, inner.notes, inner.assumptions

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        return self.surroundings.around(self.inner.load(device, threads))

    def listening(self, threads: int = 0) -> LoadedModel:
        return self.surroundings.listening(self.inner.load(None, threads), self.framing)

    def native(self) -> Any:
        return self.inner.native()

    def weights(self) -> Tensors:
        return self.inner.weights()

    def rounding(self) -> Rounding | None:
        rounding = self.inner.rounding()
        if rounding is None or (without := rounding.without) is None:
            return rounding
        return replace(rounding, without=lambda exact: type(self)(without(exact), self.surroundings, self.framing))

    def check_own_runtime(self, cases: Sequence[Case], task: Task, budget: float | None) -> Outcome:
        return self.inner.check_own_runtime(cases, task, budget)

    @cached_property
    def _settings(self) -> Mapping[str, Setting]:
        folder, stated = self.surroundings.folder, dict(self.surroundings.config)
        if folder is None or not (folder / CONFIG).is_file():
            return {}
        config = Config(class_in(stated) or self.surroundings.kind.name, stated, folder)
        weightless = Checkpoint({}, "", folder / CONFIG)
        return LibraryFamily().settings(Model(LibraryFamily.name, "transformers", weightless, config, None))

    def settings(self) -> Mapping[str, Setting]:
        return self._settings


class ClassExport(Surrounded):
    """Its reference is the class itself, even where a family could run that model."""


def is_class_export(checkpoint: Checkpoint) -> bool:
    if checkpoint.format == "onnx":
        return checkpoint.path.with_name(RECORD).is_file()
    return checkpoint.format in ("coreml", "tflite") and RECORD in checkpoint.metadata


def _folder_of(checkpoint: Checkpoint) -> Path:
    if checkpoint.format == "onnx":
        return checkpoint.path.parent
    names: Collection[str] = [name for name in checkpoint.metadata if IN_METADATA.fullmatch(name)]
    if isinstance(checkpoint, TfliteCheckpoint):  # whose `metadata` has only the digest of a long text
        return unpacked({name: checkpoint.entries[name].read().decode(errors="replace") for name in names})
    return unpacked({name: checkpoint.metadata[name] for name in names})


def surrounded(graph: Artifact, checkpoint: Checkpoint, load_options: LoadOptions) -> Artifact:
    """`graph` is the file by itself."""
    folder = _folder_of(checkpoint)
    try:
        record = TypeAdapter(ExportRecord).validate_json(read_text(folder / RECORD))
        known = record.kind.task in TASKS and record.family in (None, *FAMILIES)
        if not known or not record.kind.takes or (record.framing and record.framing.hop_samples < 1):
            raise ValueError("it describes no model")
    except ValueError as error:
        raise DamagedFile(checkpoint.path, f"has a damaged or later {RECORD} ({first_line(error)})") from error
    asked = {key.strip().lower(): str(value).strip() for key, value in load_options.settings.items()}.get(LANGUAGE)
    if asked and not load_options.gaps_only and asked.lower() != (record.language or "").lower():
        exported = f"for {record.language} alone" if record.language else "with no language adapter"
        raise PortamentoError(
            f"{checkpoint.path.name} was exported {exported}", f"Export its source with --set {LANGUAGE}={asked}."
        )
    around = LibrarySurroundings(record.kind, folder, optional_settings(folder / CONFIG), load_options)
    if record.family is None:
        return ClassExport(graph, around, record.framing)
    return FAMILIES[record.family].around_a_graph(Surrounded(graph, around, record.framing))
