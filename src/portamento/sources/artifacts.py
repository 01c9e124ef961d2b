"""Anything that can be named as a model to run: a checkpoint, a folder, a graph, a trace or a live object."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from portamento.api import models
from portamento.sources.probes import Probe
from portamento.sources.source import take_from, unknown_architecture
from portamento.families import FAMILIES
from portamento.formats.coreml.program import CoreMLCheckpoint, Program, numpy_type
from portamento.formats.reading import open_checkpoint
from portamento.model import Arrays, Assumption, FrontEnd, Model, LoadOptions, LoadedModel
from portamento.verification import trace as traces
from portamento.backends.live import runner_for
from portamento.backends.coreml.runner import MilRunner
from portamento.backends.modules import Harness
from portamento.speech.audio import around_the_peak
from portamento.targets.runtimes import require_onnx
from portamento.tensors.dtypes import is_float

if TYPE_CHECKING:
    from portamento.backends.onnx.export import Export


@dataclass(frozen=True)
class Subject:
    """What was named: a model of a family, not yet loaded, or something that is ready to run."""

    model: Model | None = None
    ready: LoadedModel | None = None
    files: tuple[Path, ...] = ()
    export: "Export | None" = None
    program: bool = False

    @property
    def assumptions(self) -> tuple[Assumption, ...]:
        return self.model.assumptions if self.model else self.ready.assumptions if self.ready else ()

    def side(self, device: str | None, threads: int = 0) -> LoadedModel:
        if self.export:
            return self.export.side(device, threads)
        if self.model:
            return FAMILIES[self.model.family].side(self.model, device)
        assert self.ready is not None
        return self.ready


def _example(program: Program, probe: Probe) -> Arrays:
    """Inputs of the default shapes: speech in the likeliest one, and noise in a state, as zeros hide faults."""
    inputs = {name: np.zeros(one.default, numpy_type(one.variable.dtype)) for name, one in program.inputs.items()}
    floats = [name for name, values in inputs.items() if is_float(values.dtype)] or list(inputs)
    main = next((name for name in floats if re.search("audio|wav|speech", name)), floats[0])
    speech, random = probe.clips(FrontEnd())[0].samples, np.random.default_rng(0)
    for name, values in inputs.items():
        if name == main:
            values[...] = around_the_peak(speech, values.size).reshape(values.shape)
        elif "mask" in name or "len" in name:
            values[...] = 1 if "mask" in name else max(inputs[main].shape, default=1)
        else:
            values[...] = random.normal(0, 0.1, values.shape)
    return inputs


def subject_of(given: Any, load_options: LoadOptions, probe: Probe, device: str | None) -> Subject:
    if not isinstance(given, (str, os.PathLike)):
        return Subject(ready=LoadedModel(runner_for(given, Harness(device=device, constants=probe.constants))))
    whole = open_checkpoint(given)
    files = (whole.path, *whole.files)
    if traces.is_trace(whole):
        side, constants = traces.read_trace(whole)
        if probe.inputs is None:
            probe.constants.update(constants)
        return Subject(ready=side, files=files)
    if whole.format == "onnx":
        require_onnx("running an ONNX file")
        from portamento.backends.onnx.export import open_export

        export = open_export(whole, load_options)
        return Subject(
            export=export, files=tuple(path for one in export.files.values() for path in (one.path, *one.files))
        )
    source = take_from(whole, load_options)
    if family := source.family(load_options):
        model = models.with_inferred_config(source.read(family, load_options), probe)
        return Subject(model, files=files, program=model.layout == "coreml")
    if isinstance(whole, CoreMLCheckpoint):
        side = LoadedModel(MilRunner(whole, device), examples=(_example(whole.program, probe),))
        return Subject(ready=side, files=files, program=True)
    raise unknown_architecture(
        source.checkpoint, "So it can't be run. To compare the weights alone: portamento diff A B"
    )
