"""Anyone's Core ML program, of no family that we know."""

import re
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from portamento.backends.coreml import apple
from portamento.backends.coreml.runner import MilRunner
from portamento.backends.coreml.unrounded import rounding_of, unrounded
from portamento.formats.coreml.program import CoreMLCheckpoint, Program, numpy_type
from portamento.model import Arrays, Artifact, Case, LoadedModel, Outcome, Rounding, Task
from portamento.speech.audio import around_the_peak
from portamento.tasks import SIGNAL
from portamento.tensors import Array, Tensor, Tensors
from portamento.tensors.dtypes import is_float


def around_speech(program: Program, speech: Array) -> Arrays:
    """Inputs of the default shapes: speech in the likeliest one, and noise in a state, as zeros hide faults."""
    inputs = {name: np.zeros(one.default, numpy_type(one.variable.dtype)) for name, one in program.inputs.items()}
    floats = [name for name, values in inputs.items() if is_float(values.dtype)] or list(inputs)
    main = next((name for name in floats if re.search("audio|wav|speech", name)), next(iter(floats), ""))
    random = np.random.default_rng(0)
    for name, values in inputs.items():
        if name == main:
            values[...] = around_the_peak(speech, values.size).reshape(values.shape)
        elif "mask" in name:
            values[...] = 1
        elif "len" in name:
            values[...] = max(inputs[main].shape, default=1)
        else:
            values[...] = random.normal(0, 0.1, values.shape)
    return inputs


class ProgramArtifact(Artifact):
    def __init__(self, checkpoint: CoreMLCheckpoint) -> None:
        self.checkpoint = checkpoint
        self.files = (checkpoint.path, *checkpoint.files)
        if checkpoint.program.drawn():
            self.notes = (
                f"{checkpoint.path.name} draws noise. It was given Portamento's, and its seeds were ignored.",
            )

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        runner = MilRunner(self.checkpoint, device)
        return LoadedModel(runner, SIGNAL, around_speech=partial(around_speech, runner.program))

    def native(self) -> MilRunner:
        return MilRunner(self.checkpoint)

    def weights(self) -> Tensors:
        return dict(self.checkpoint.tensors)

    def rounding(self) -> Rounding | None:
        return rounding_of(self.checkpoint, self._without_rounding)

    def _without_rounding(self, exact: Mapping[str, Tensor]) -> Artifact:
        return ProgramArtifact(unrounded(self.checkpoint, exact))

    def check_own_runtime(self, cases: Sequence[Case], task: Task, budget: float | None) -> Outcome:
        return apple.check(self.native, cases, task, budget)
