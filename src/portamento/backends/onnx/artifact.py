"""Anyone's ONNX file."""

from collections.abc import Callable, Mapping
from typing import Any

from portamento.backends.onnx.graph import OnnxGraph, read_graph
from portamento.backends.onnx.runner import OnnxRunner
from portamento.backends.onnx.twin import twin_of
from portamento.model import PLAIN, Artifact, LoadedModel, Rounding
from portamento.tasks import SIGNAL
from portamento.tensors import Checkpoint, Tensor, Tensors


class OnnxArtifact(Artifact):
    def __init__(
        self, checkpoint: Checkpoint, graph: OnnxGraph | None = None, naming: Callable[[str], str | None] | None = None
    ) -> None:
        """`graph` stands in place of the file's own, to which `naming` is given."""
        self._naming = naming
        self.checkpoint = checkpoint
        self.files = (checkpoint.path, *checkpoint.files)
        self._graph = graph
        self._runners: dict[tuple[str | None, int, bool], OnnxRunner] = {}

    @property
    def graph(self) -> OnnxGraph:
        if self._graph is None:
            self._graph = read_graph(self.checkpoint)
            self._graph.naming = self._naming
        return self._graph

    def runner(self, device: str | None = None, threads: int = 0, by_role: bool = False) -> OnnxRunner:
        """`by_role`: the graph is ours, and its scopes are its family's canonical layers."""
        key = (device, threads, by_role)
        if key not in self._runners:
            other = self._runners.get((device, threads, not by_role))
            whole = other.whole if other else None
            self._runners[key] = OnnxRunner(self.checkpoint, device, threads, by_role, whole, self.graph)
        return self._runners[key]

    def load(self, device: str | None = None, threads: int = 0) -> LoadedModel:
        return LoadedModel(self.runner(device, threads), SIGNAL)

    def native(self) -> Any:
        return self.runner().session

    def weights(self) -> Tensors:
        return dict(twin_of(self.graph).weights)

    def without_rounding(self, exact: Mapping[str, Tensor]) -> "OnnxArtifact":
        return OnnxArtifact(self.checkpoint, twin_of(self.graph).holding(exact))

    def rounding(self) -> Rounding | None:
        twin = twin_of(self.graph)
        if not twin.scheme:
            return None
        return Rounding(
            twin.scheme,
            self.without_rounding if twin.graph else None,
            twin.rounded,
            twin.obstacle,
            in_float16=PLAIN if "float16" in twin.halves else None,
            calibrated=twin.calibrated,
        )
