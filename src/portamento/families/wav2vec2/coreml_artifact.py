"""A Core ML program of the family, ours or anyone's, as something to verify."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from portamento.backends.coreml import apple
from portamento.backends.coreml.unrounded import rounding_of, unrounded
from portamento.families.checkpoint_artifact import CheckpointArtifact
from portamento.families.family import Family
from portamento.families.wav2vec2 import coreml_account, coreml_load
from portamento.families.wav2vec2.coreml_files import surveyed
from portamento.families.wav2vec2.coreml_survey import Survey
from portamento.formats.coreml.program import CoreMLCheckpoint
from portamento.model import Account, Artifact, Canonical, Case, LoadedModel, Model, Outcome, Rounding, Setting, Task
from portamento.tensors import Held, Tensor


class AudioProgramArtifact(CheckpointArtifact):
    def __init__(self, family: Family, model: Model, survey: Survey | None = None) -> None:
        """`survey` is that of the program which this one was made from, so that the layers stay the same."""
        super().__init__(family, model)
        assert isinstance(model.checkpoint, CoreMLCheckpoint)
        self._checkpoint = model.checkpoint
        self._survey = survey or surveyed(model.checkpoint)

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        return coreml_load.loaded(self.model, device, self._survey)

    def native(self) -> coreml_load.AudioProgram:
        return coreml_load.AudioProgram(self._checkpoint, None, self._survey)

    def account(self, source: Canonical) -> Account | None:
        if source.family != self.family.name:
            return None
        return coreml_account.account(self._checkpoint, self._survey, source)

    def settings(self) -> Mapping[str, Setting]:
        """A program is given its samples, so how such a model is usually padded says nothing about it."""
        return {name: one for name, one in super().settings().items() if one.part != "input" or not one.presumed}

    def rounding(self) -> Rounding | None:
        return rounding_of(self._checkpoint, self._without_rounding)

    def _without_rounding(self, exact: Mapping[str, Tensor]) -> Artifact:
        intended = {name: Held(value) for name, value in self._survey.intended.items()}
        wide = unrounded(self._checkpoint, {**exact, **intended})
        return AudioProgramArtifact(self.family, replace(self.model, checkpoint=wide), self._survey)

    def check_own_runtime(self, cases: Sequence[Case], task: Task, budget: float | None) -> Outcome:
        return apple.check(self.native, cases, task, budget)
