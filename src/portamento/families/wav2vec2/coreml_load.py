"""Run a Core ML program of the family, with its layers under their canonical names."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np

from portamento.backends.coreml.runner import MilRunner
from portamento.families.wav2vec2.coreml_files import surveyed
from portamento.families.wav2vec2.coreml_survey import Survey
from portamento.families.wav2vec2.family import check_inputs
from portamento.families.wav2vec2.layouts import Naming
from portamento.formats.coreml.program import CoreMLCheckpoint
from portamento.model import Arrays, CannotRun, Lengths, LoadedModel, Model
from portamento.tasks import CTC, SIGNAL


class AudioProgram(MilRunner):
    """Takes `audio`, whatever the program calls it. A mask or a length beside it is filled in."""

    def __init__(self, checkpoint: CoreMLCheckpoint, device: str | None, survey: Survey | None = None) -> None:
        self.survey = survey or surveyed(checkpoint)
        super().__init__(checkpoint, device, self.survey.taps)
        self.log_probabilities = self.survey.log_probabilities
        later = self.program.carried(self.survey.end)
        self.outputs = {name: name for name in sorted(self.outputs, key=lambda name: name not in later)}

    def up_to_head(self) -> "AudioProgram":
        """Without whatever the program goes on to do with the scores. The two share their weights."""
        shorter = copy.copy(self)
        shorter.outputs = {"logits" if "head" in self.layers else "hidden": self.survey.end}
        shorter.log_probabilities = False
        return shorter

    def input_names(self, inputs: Arrays) -> dict[str, str]:
        """It is called as the rest of its family is."""
        return {name: name for name in inputs}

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


def load(model: Model, naming: Naming) -> AudioProgram:
    assert isinstance(model.checkpoint, CoreMLCheckpoint)
    return AudioProgram(model.checkpoint, None)


def loaded(model: Model, device: str | None = None, survey: Survey | None = None) -> LoadedModel:
    assert isinstance(model.checkpoint, CoreMLCheckpoint)
    config = model.config
    runner = AudioProgram(model.checkpoint, device, survey)
    epsilon = runner.survey.normalises
    return LoadedModel(
        runner,
        CTC if config.head else SIGNAL,
        replace(model.audio, normalize=model.audio.normalize and epsilon is None),
        config.least_samples,
        model.vocabulary,
        model.assumptions,
        partial(check_inputs, config),
        hop_samples=config.hop_samples,
        lengths=replace(runner.lengths, least=max(runner.lengths.least, config.least_samples)),
        normalises=epsilon,
        up_to_head=runner.up_to_head(),
    )
