"""Anyone's Core ML program, of no family that we know."""

from collections.abc import Mapping, Sequence

from portamento.backends.coreml import apple
from portamento.backends.coreml.runner import MilRunner
from portamento.backends.coreml.unrounded import rounding_of, unrounded
from portamento.formats.coreml.program import CoreMLCheckpoint
from portamento.model import Artifact, Case, LoadedModel, Outcome, Rounding, Task
from portamento.tasks import SIGNAL
from portamento.tensors import Tensor, Tensors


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
        defaults = dict(
            zip(runner.declared_inputs(), (one.default for one in runner.program.inputs.values()), strict=True)
        )
        return LoadedModel(runner, SIGNAL, default_shapes=defaults)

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
