"""A source that is already a graph of the target's format, whose precision is all that changes."""

import re
from collections.abc import Mapping
from pathlib import Path

from portamento.conversion.gather import Gathered, Opened
from portamento.conversion.parts import left_out_notes
from portamento.conversion.planning import Request
from portamento.conversion.result import Conversion
from portamento.errors import PortamentoError, some
from portamento.exporting.graph_files import companions_of
from portamento.exporting.precision import scheme_for
from portamento.exporting.source import ExportSource
from portamento.formats.graph_files import JoinedGraphs
from portamento.formats.reading import open_checkpoint
from portamento.model import Artifact, LoadOptions
from portamento.recipes.ledger import Entry, Fate, SourcePart, unchanged
from portamento.sources.artifacts import open_artifact
from portamento.targets.runtimes import Runtime
from portamento.tensors import Checkpoint
from portamento.verification.probe import Probe

_ADDED = re.compile(r"(_quantized|(\.smoothed)?\.int8)$")


def graph_source(
    gathered: Gathered,
    opened: list[Opened],
    runtime: Runtime,
    load_options: LoadOptions,
    probe: Probe,
    request: Request,
) -> ExportSource:
    whole = gathered.whole
    if len(opened) > 1 or opened[0].prefix or load_options.take:
        raise PortamentoError(
            f"{whole.path.name} is a graph, which can't be cut or joined to others",
            "Give it by itself, with no prefix and no --take.",
        )
    _refuse_several(whole)
    if not scheme_for(runtime, request.dtype, request.quantize):
        raise PortamentoError(
            f"{whole.path.name} is already a graph for {runtime.name}, so there is nothing to convert",
            "To make it smaller, add --quantize int8 or --dtype float16.",
        )
    reference = open_artifact(whole.path, load_options, probe)
    _refuse_a_familys(whole, reference)
    companions = companions_of(whole, reference, runtime, load_options, request.own_cards)
    for tensor in opened[0].tensors.values():  # for the record's fingerprint, since the runtime reads the file itself
        for _ in tensor.blocks():
            pass
    ledger = unchanged(dict(whole)).ledger
    return ExportSource(reference, whole.path, opened, ledger, companions.parts, companions.copies, companions.texts)


def _refuse_several(whole: Checkpoint) -> None:
    if isinstance(whole, JoinedGraphs):
        raise PortamentoError(
            f"{whole.path.parent} holds several graphs: {some(whole.graphs)}",
            "Convert the model that they were exported from. Or copy one graph into an empty folder, and give that.",
        )


def _refuse_a_familys(whole: Checkpoint, reference: Artifact) -> None:
    """Its record says what each weight is and how precise, which would no longer be true."""
    if whole.format != "onnx":
        return
    from portamento.backends.onnx.export import is_marked

    if is_marked(whole):
        raise PortamentoError(
            f"{whole.path.name} was written by a family's own builder, which also sees to its precision",
            "Run the same command on the model that it was exported from.",
        )
    own = (whole.path, *whole.files)
    if others := [path.name for path in reference.files if path not in own and path.suffix == whole.path.suffix]:
        raise PortamentoError(
            f"{whole.path.name} is one model with {some(others)}",
            "Convert the model that they were exported from. Or copy this graph into an empty folder, and give that.",
        )


def _entry(name: str, before: Checkpoint, after: Checkpoint, rounded: Mapping[str, str], scheme: str) -> Entry:
    if name in after and (after[name].dtype, after[name].shape) == (before[name].dtype, before[name].shape):
        return Entry("kept", (name,), (name,))
    if name in rounded:
        return Entry("changed", (name,), (rounded[name],), f"rounded to {scheme}")
    return Entry("changed", (name,), (name,), "folded into another tensor, or stored by another name")


def account_for_graph(result: Conversion, source: Path, lowered: Path, scheme: str) -> None:
    """Say what became of the source's tensors and metadata, going by the file that was written."""
    before, after = open_checkpoint(source), open_checkpoint(lowered)
    rounded = {_ADDED.sub("", name): name for name in after}
    result.ledger = [_entry(name, before, after, rounded, scheme) for name in before]
    for key, text in before.metadata.items():
        fate: Fate = ("kept", "") if after.metadata.get(key) == text else ("dropped", "the lossy graph lacks it")
        result.parts.append(SourcePart("metadata", key, *fate))
    result.notes += left_out_notes(result.parts)
