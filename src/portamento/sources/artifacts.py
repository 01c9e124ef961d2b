"""Anything that can be named as a model to run: a checkpoint, a folder, a graph, a trace or a live object."""

import copy
import os
from typing import Any

from portamento import extras
from portamento.backends.harness import Harness
from portamento.backends.live import LiveArtifact, runner_for
from portamento.backends.onnx import require_onnx
from portamento.errors import PortamentoError, first_line, some
from portamento.families import FAMILIES
from portamento.families.library.exported import is_class_export, surrounded
from portamento.formats.coreml.program import CoreMLCheckpoint
from portamento.formats.graph_files import JoinedGraphs
from portamento.formats.reading import open_checkpoint
from portamento.formats.tflite.reader import TfliteCheckpoint
from portamento.model import Artifact, LoadOptions, Model
from portamento.recipes.adapters import refuse_lora
from portamento.sources.adapter_files import AdapterFiles
from portamento.sources.adapting import is_graph, no_place_for_adapter, own_adapter, with_adapter
from portamento.sources.adapting_live import merge_into
from portamento.sources.languages import with_language
from portamento.sources.source import take_from, unknown_architecture
from portamento.tensors import Checkpoint
from portamento.verification.probe import Probe
from portamento.verification.trace import TraceArtifact, is_trace


def open_artifact(
    given: Any,
    load_options: LoadOptions,
    probe: Probe | None = None,
    infer: bool = True,
    adapter: AdapterFiles | None = None,
) -> Artifact:
    """The probe's speech settles what a checkpoint leaves open, and its constants are a live model's arguments.

    Without `infer`, what is open stays so, and the model is not run.
    """
    probe = probe or Probe()
    if not isinstance(given, (str, os.PathLike)):
        return _open_live(given, probe, adapter)
    whole = open_checkpoint(given)
    if adapter and (is_trace(whole) or is_graph(whole)):
        raise no_place_for_adapter(whole.path)
    if is_trace(whole):
        trace = TraceArtifact(whole)
        if probe.inputs is None:
            probe.constants.update(trace.arguments)
        return trace
    if is_class_export(whole):
        return surrounded(_graph_alone(whole, probe), whole, load_options)
    if whole.format == "onnx":
        graph = open_graph(whole, load_options)
        return graph if probe.inputs is None else graph.alone(probe.inputs)
    weightless = isinstance(whole, CoreMLCheckpoint) and not whole  # as a front end may be
    if isinstance(whole, TfliteCheckpoint) or weightless:
        return _graph_alone(whole, probe)
    source = with_language(take_from(whole, load_options), load_options)
    source = with_adapter(source, adapter or own_adapter(source), load_options)
    if family := source.family(load_options):
        model = source.read(family, load_options)
        return family.artifact(with_inferred_config(model, probe) if infer else model)
    if isinstance(whole, CoreMLCheckpoint):
        return _graph_alone(whole, probe)
    refuse_lora(source.checkpoint, whole.path)
    raise unknown_architecture(
        source.checkpoint, "So it can't be run. To compare the weights alone: portamento diff A B"
    )


def _graph_alone(graph: Checkpoint, probe: Probe) -> Artifact:
    """As a model of no family."""
    if isinstance(graph, TfliteCheckpoint):
        extras.require("ai_edge_litert", "running a .tflite file")
        from portamento.backends.litert.artifact import LiteRtArtifact

        return LiteRtArtifact.of(graph, probe.inputs)
    if isinstance(graph, CoreMLCheckpoint):
        from portamento.backends.coreml.artifact import ProgramArtifact

        return ProgramArtifact(graph)
    require_onnx("running an ONNX file")
    from portamento.backends.onnx.artifact import OnnxArtifact

    return OnnxArtifact(graph)


def _open_live(model: Any, probe: Probe, adapter: AdapterFiles | None) -> Artifact:
    if adapter is None:
        return LiveArtifact(model, probe.constants)
    try:
        model = copy.deepcopy(model)  # the caller's own is never changed
    except (RuntimeError, TypeError) as error:
        raise PortamentoError(
            f"the adapter is merged into a copy of the model, and this one can't be copied ({first_line(error)})",
            "Name its class as FILE.py:NAME, with `weights`.",
        ) from error
    notes = merge_into(runner_for(model, Harness()), adapter, f"this {type(model).__name__}")
    artifact = LiveArtifact(model, probe.constants)
    artifact.notes = tuple(notes)
    return artifact


def open_graph(checkpoint: Checkpoint, load_options: LoadOptions) -> Artifact:
    require_onnx("running an ONNX file")
    from portamento.backends.onnx.artifact import OnnxArtifact
    from portamento.sources.piper import open_voice

    claimed = (family.open_graph(checkpoint, load_options) for family in FAMILIES.values())
    if artifact := next(filter(None, claimed), None):
        return artifact
    if isinstance(checkpoint, JoinedGraphs):
        raise PortamentoError(
            f"{checkpoint.path.parent} holds several checkpoints: {some(checkpoint.graphs)}",
            "Give the file that you mean. If they are one model, the config.json that says which kind is missing.",
        )
    return open_voice(checkpoint) or OnnxArtifact(checkpoint)


def with_inferred_config(model: Model, probe: Probe) -> Model:
    return FAMILIES[model.family].infer_config(model, probe.known_speech(model.front_end)) if model.front_end else model
