"""Run a Core ML program of the family, with its layers under their canonical names."""

import numpy as np

from portamento.families.wav2vec2.coreml_files import surveyed
from portamento.families.wav2vec2.layouts import Naming
from portamento.formats.coreml.program import CoreMLCheckpoint
from portamento.model import Arrays, CannotRun, Lengths, Model
from portamento.backends.coreml.runner import MilRunner


class AudioProgram(MilRunner):
    """Takes `audio`, whatever the program calls it. A mask or a length beside it is filled in."""

    def __init__(self, checkpoint: CoreMLCheckpoint, device: str | None) -> None:
        self.survey = found = surveyed(checkpoint)
        super().__init__(checkpoint, device, found.taps)
        self.intended, self.log_probabilities = found.intended, found.log_probabilities
        later = self.program.carried(found.end)
        self.outputs = {name: name for name in sorted(self.outputs, key=lambda name: name not in later)}

    def stop_at_the_head(self) -> None:
        """Whatever the program goes on to do with the scores is no part of the model."""
        self.outputs = {"logits" if "head" in self.layers else "hidden": self.survey.end}
        self.log_probabilities = False

    @property
    def lengths(self) -> Lengths:
        given = self.program.inputs[self.survey.audio]
        if choices := tuple(sorted({shape[-1] for shape in given.choices})):
            return Lengths(choices[0], choices[-1], given.default[-1], choices)
        return Lengths(*given.bounds[-1], given.default[-1])

    def bind(self, inputs: Arrays) -> Arrays:
        declared, audio = self.program.inputs, next(iter(inputs.values()))
        if set(inputs) == set(declared) and "audio" not in inputs:
            return super().bind(inputs)
        if "lengths" in inputs and "lengths" not in declared and inputs["lengths"].min() < audio.shape[-1]:
            raise CannotRun("it takes no padded batch")
        bound = {}
        for name, given in declared.items():
            rank, single = len(given.default), audio.size == audio.shape[-1]
            shaped = audio.reshape(*[1] * (rank - 1), -1) if single else audio
            counts = inputs.get("lengths", np.full(given.default, audio.shape[-1]))
            bound[name] = shaped if name == self.survey.audio else np.ones_like(shaped) if rank > 1 else counts
        return super().bind(bound)


def runner(model: Model, naming: Naming, device: str | None = None) -> AudioProgram:
    assert isinstance(model.checkpoint, CoreMLCheckpoint)
    return AudioProgram(model.checkpoint, device)


load = runner
