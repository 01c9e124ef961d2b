"""Tell whether an ONNX file is one of NeMo's graphs, and find the rest of its model."""

from pathlib import Path

from portamento.backends.onnx.export import GraphFiles, damaged_record, is_marked, open_export
from portamento.backends.onnx.wiring import Wiring
from portamento.families.parakeet.config import FAMILY
from portamento.families.parakeet.onnx.artifact import ParakeetGraphs
from portamento.families.parakeet.onnx.consumers import ONNX_ASR, SHERPA, TABLES
from portamento.formats.graph_files import graphs_in, graphs_with
from portamento.formats.reading import read_file
from portamento.model import Artifact, LoadOptions
from portamento.tensors import Checkpoint


def _table(folder: Path, target: str, load_options: LoadOptions) -> Path | None:
    beside = folder / TABLES[target]
    return beside if beside.is_file() and (load_options.gaps_only or not load_options.vocab) else load_options.vocab


def _anyones(checkpoint: Checkpoint) -> tuple[GraphFiles, str] | None:
    """A folder that another tool exported for one of the two consumers."""
    path = checkpoint.path
    target = SHERPA if "normalize_type" in checkpoint.metadata else ONNX_ASR
    if not checkpoint.named_by_folder or not path.with_name(TABLES[target]).is_file():
        return None
    first = read_file(path)
    wiring = Wiring(first)
    if list(wiring.inputs) != ["audio_signal", "length"]:
        return None
    if list(wiring.outputs) == ["logprobs"]:
        return GraphFiles({path.name: first}, {}), target
    others = graphs_with(path.name, graphs_in(path.parent))[1:]
    if list(wiring.outputs) != ["outputs", "encoded_lengths"] or not any("join" in name for name in others):
        return None
    return GraphFiles({path.name: first} | {name: read_file(path.with_name(name)) for name in others}, {}), target


def open_graph(checkpoint: Checkpoint, load_options: LoadOptions) -> Artifact | None:
    if not is_marked(checkpoint):
        found = _anyones(checkpoint)
        return found and ParakeetGraphs(*found, _table(checkpoint.path.parent, found[1], load_options))
    export = open_export(checkpoint, FAMILY)
    if export is None:
        return None
    if (target := export.record.get("target")) not in (ONNX_ASR, SHERPA) or "lossy" not in export.record:
        raise damaged_record(checkpoint)
    return ParakeetGraphs(export, str(target), _table(export.folder, str(target), load_options))
