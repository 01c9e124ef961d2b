"""Anyone's ONNX file."""

from typing import Any

from portamento.backends.onnx.runner import OnnxRunner
from portamento.model import Artifact, LoadedModel
from portamento.tasks import SIGNAL
from portamento.tensors import Checkpoint, Tensors


class OnnxArtifact(Artifact):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.files = (checkpoint.path, *checkpoint.files)
        self._runners: dict[tuple[str | None, int, bool], OnnxRunner] = {}

    def runner(self, device: str | None = None, threads: int = 0, by_role: bool = False) -> OnnxRunner:
        """`by_role`: the graph is ours, and its scopes are its family's canonical layers."""
        key = (device, threads, by_role)
        if key not in self._runners:
            self._runners[key] = OnnxRunner(self.checkpoint, device, threads, by_role)
        return self._runners[key]

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        return LoadedModel(self.runner(device, threads), SIGNAL)

    def native(self) -> Any:
        return self.runner().session

    def weights(self) -> Tensors:
        return self.runner().weights()
