"""The record in the metadata of an export of ours: whose model it is, which files it has, and how to drive them."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from portamento.backends.onnx.builder import MARK, Graph
from portamento.errors import DamagedFile, PortamentoError
from portamento.formats.reading import read_file
from portamento.model import Model
from portamento.tensors import Checkpoint

VERSION = 1


@dataclass(frozen=True)
class GraphFiles:
    files: dict[str, Checkpoint]
    """By the names that they were written under."""
    record: dict[str, Any]

    @property
    def first(self) -> Checkpoint:
        return next(iter(self.files.values()))

    @property
    def folder(self) -> Path:
        return self.first.path.parent


def common_record(model: Model, target: str, options: Mapping[str, Any], lossy: str) -> dict[str, Any]:
    """The keys that every family's record has."""
    return {
        "target": target,
        "family": model.family,
        "options": dict(options),
        "lossy": lossy,
        "front_end": asdict(model.audio),
    }


def save_graphs(graphs: Mapping[str, Graph], record: Mapping[str, Any], folder: Path) -> None:
    """Each file gets the whole record, so that any of them opens the export."""
    for name, graph in graphs.items():
        graph.metadata[MARK] = json.dumps({"version": VERSION, "files": list(graphs), **record})
        graph.save(folder / name)


def damaged_record(checkpoint: Checkpoint) -> DamagedFile:
    return DamagedFile(checkpoint.path, "has a damaged record in its metadata")


def is_marked(checkpoint: Checkpoint) -> bool:
    return MARK in checkpoint.settings


def open_export(checkpoint: Checkpoint, family: str) -> GraphFiles | None:
    """The export that this file is part of. None unless it is ours, and of that family."""
    if not is_marked(checkpoint):
        return None
    try:
        record = json.loads(checkpoint.settings[MARK])
        if record["version"] != VERSION:
            raise PortamentoError(f"{checkpoint.path} was exported by a later Portamento", "Upgrade Portamento.")
        names = [Path(name).name for name in record["files"]]
        if record["family"] != family:
            return None
    except (ValueError, KeyError, TypeError) as error:
        raise damaged_record(checkpoint) from error
    if not names:
        raise damaged_record(checkpoint)
    if len(names) == 1:
        return GraphFiles({names[0]: checkpoint}, record)
    if missing := [name for name in names if not checkpoint.path.with_name(name).is_file()]:
        raise PortamentoError(f"{missing[0]} is missing from {checkpoint.path.parent}", "Copy the whole folder.")
    return GraphFiles({name: read_file(checkpoint.path.with_name(name)) for name in names}, record)
