"""Tell whether an ONNX file is part of a Whisper model, and find the rest of that."""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from portamento.backends.onnx.artifact import OnnxArtifact
from portamento.backends.onnx.builder import MARK
from portamento.backends.onnx.export import VERSION, GraphFiles, damaged_record, is_marked
from portamento.backends.onnx.wiring import Wiring
from portamento.errors import PortamentoError, some
from portamento.families.companions import optional_settings
from portamento.families.whisper.config import FAMILY
from portamento.families.whisper.onnx_check.artifact import WhisperGraphSet
from portamento.families.whisper.onnx_check.consumer import Consumer
from portamento.families.whisper.onnx_check.optimum import Optimum
from portamento.families.whisper.onnx_check.sherpa import Sherpa
from portamento.families.whisper.runtime import TOKENS
from portamento.formats.graph_files import SUBFOLDER, GraphName, JoinedGraphs, graphs_in, graphs_with
from portamento.formats.reading import read_file
from portamento.model import Artifact, LoadedModel, LoadOptions
from portamento.tensors import Checkpoint

_CONFIG = "config.json"


def _record_of(graph: Checkpoint) -> dict[str, Any]:
    """Empty unless the graph is ours. The files that it lists are not looked for: they may have been renamed."""
    if not is_marked(graph):
        return {}
    try:
        record = dict(json.loads(graph.settings[MARK]))
        version, _, _, _ = (record[key] for key in ("version", "family", "target", "lossy"))
    except (ValueError, KeyError, TypeError) as error:
        raise damaged_record(graph) from error
    if version != VERSION:
        raise PortamentoError(f"{graph.path} was exported by a later Portamento", "Upgrade Portamento.")
    return record


def _settings_folder(graph: Path) -> Path:
    folder = graph.parent.resolve() if graph.parent.name in ("", "..") else graph.parent
    return folder.parent if folder.name == SUBFOLDER and not (folder / _CONFIG).is_file() else folder


def _has_whisper_config(graph: Path, load_options: LoadOptions) -> bool:
    beside = _settings_folder(graph) / _CONFIG
    with suppress(PortamentoError):
        return (
            optional_settings(beside if beside.is_file() else load_options.config or beside).get("model_type") == FAMILY
        )
    return False


def _is_sherpas(encoder: Checkpoint) -> bool:
    if "n_text_layer" in encoder.metadata or encoder.metadata.get("model_type", "").startswith(FAMILY):
        return True
    wiring = Wiring(encoder)
    return list(wiring.inputs) == ["mel"] and "n_layer_cross_k" in wiring.outputs


def _optimum(encoder: Checkpoint, load_options: LoadOptions, built_by_us: bool) -> Consumer:
    folder = _settings_folder(encoder.path)
    if not (folder / _CONFIG).is_file() and not load_options.config:
        raise PortamentoError(f"{_CONFIG} is missing from {folder}", "Copy the whole folder.")
    return Optimum(encoder, folder, load_options, built_by_us)


def _unused_note(files: Mapping[str, Checkpoint], beside: list[str]) -> list[str]:
    unused = [name for name in beside if name not in files and GraphName.of(name)]
    if not unused:
        return []
    return [f"{' and '.join(files)} were taken, and not {some(unused, 6)}. For another precision, name its file."]


class _OnlyByItself(OnnxArtifact):
    """A graph that was named, where the rest of its model can't be read."""

    def __init__(self, checkpoint: Checkpoint, error: PortamentoError) -> None:
        super().__init__(checkpoint)
        self._error = error

    def alone(self, inputs: Collection[str]) -> Artifact:
        return self if TOKENS in inputs else OnnxArtifact(self.checkpoint)

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        raise self._error


def open_graph(checkpoint: Checkpoint, load_options: LoadOptions) -> Artifact | None:
    """None for a graph of another model, and for one of Whisper's that has nothing to go with it."""
    name = GraphName.of(checkpoint.path.name)
    try:
        return _open(checkpoint, name, load_options) if name else None
    except PortamentoError as error:
        if checkpoint.named_by_folder:
            raise
        return _OnlyByItself(checkpoint, error)


def _open(checkpoint: Checkpoint, name: GraphName, load_options: LoadOptions) -> Artifact | None:
    path, record = checkpoint.path, _record_of(checkpoint)
    if record.get("family", FAMILY) != FAMILY:
        return None
    for_sherpa = name.part in ("encoder", "decoder")
    if not for_sherpa and not _has_whisper_config(path, load_options) and not (record and checkpoint.named_by_folder):
        return None
    beside = graphs_in(path.parent)
    names = graphs_with(path.name, beside)
    if not names:
        if checkpoint.named_by_folder and record:
            raise PortamentoError(
                f"the graph that goes with {path.name} is missing from {path.parent}", "Copy the whole folder."
            )
        return None
    opened = checkpoint.graphs if isinstance(checkpoint, JoinedGraphs) else {path.name: checkpoint}
    files = {one: opened[one] if one in opened else read_file(path.with_name(one)) for one in names}
    encoder = files[names[0]]
    if for_sherpa and not (record or _is_sherpas(encoder)):
        return None
    # Only graphs that were written together are known to be laid out as ours are.
    if any(_record_of(file) != record for file in files.values()):
        record = {}
    consumer = Sherpa(encoder, load_options.vocab) if for_sherpa else _optimum(encoder, load_options, bool(record))
    if checkpoint.named_by_folder:
        return WhisperGraphSet(GraphFiles(files, record), consumer, None, _unused_note(files, beside))
    return WhisperGraphSet(GraphFiles(files, record), consumer, checkpoint, [])
