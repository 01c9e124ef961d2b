"""One or more ONNX files that make up one model, as an artifact. A family says how they are driven."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from portamento.backends.onnx.artifact import OnnxArtifact
from portamento.backends.onnx.audit import Audit
from portamento.backends.onnx.export import GraphFiles
from portamento.backends.onnx.runner import OnnxRunner
from portamento.backends.onnx.wiring import Wiring
from portamento.errors import PortamentoError
from portamento.model import Artifact, Rounding
from portamento.tensors import Tensor, Tensors
from portamento.tensors.dtypes import is_half

Item = TypeVar("Item")


def prefix_of(file: str, files: Mapping[str, object]) -> str:
    """What goes before the names of a file's weights. Two files may each have a weight of one name."""
    return f"{file}/" if len(files) > 1 else ""


def qualified(by_file: Mapping[str, Mapping[str, Item]]) -> dict[str, Item]:
    return {prefix_of(file, by_file) + name: item for file, items in by_file.items() for name, item in items.items()}


def own_share(prefix: str, named: Mapping[str, Item]) -> dict[str, Item]:
    return {name.removeprefix(prefix): item for name, item in named.items() if name.startswith(prefix)}


class GraphSet(Artifact):
    has_family = True

    def __init__(self, export: GraphFiles) -> None:
        """The export's record is empty if the graph isn't ours."""
        self.export = export
        self.files = tuple(path for file in export.files.values() for path in (file.path, *file.files))
        self._stored = {name: OnnxArtifact(file) for name, file in export.files.items()}
        self._graphs = self._stored
        """What runs: the same, unless their rounding has been taken out."""
        self._wirings: dict[str, Wiring] = {}

    def wiring(self, file: str) -> Wiring:
        if file not in self._wirings:
            self._wirings[file] = Wiring(self.export.files[file])
        return self._wirings[file]

    def runners(self, device: str | None, threads: int) -> dict[str, OnnxRunner]:
        built_by_us = bool(self.export.record)
        return {
            file: graph.runner(device, threads, by_role=built_by_us and self.wiring(file).keeps_its_layers)
            for file, graph in self._graphs.items()
        }

    @property
    def as_exported(self) -> bool:
        """It is ours, and no other tool has rewritten it, so each weight is where we would look for it."""
        record, files = self.export.record, self.export.files
        if not record or not all(self.wiring(file).as_exported for file in files):
            return False
        halved = any(is_half(tensor.dtype) for file in files.values() for tensor in file.values())
        return record["lossy"] == "float16" or not halved

    def audit(self, file: str, source: Tensors) -> Audit:
        return Audit(self.wiring(file), self._stored[file].weights(), source, prefix_of(file, self._stored))

    def native(self) -> Any:
        if len(self._graphs) > 1:
            raise PortamentoError(
                f"{self.export.folder} is several graphs: {', '.join(self._graphs)}",
                "Open a graph with onnxruntime, or give the model that it came from.",
            )
        return next(iter(self._graphs.values())).native()

    def weights(self) -> Tensors:
        return qualified({file: graph.weights() for file, graph in self._graphs.items()})

    def rounding(self) -> Rounding | None:
        roundings = {file: graph.rounding() for file, graph in self._graphs.items()}
        lossy = {file: rounding for file, rounding in roundings.items() if rounding}
        if not lossy:
            return None

        def without(exact: Mapping[str, Tensor]) -> Artifact:
            graphs = dict(self._graphs)
            for file, rounding in lossy.items():
                assert rounding.without is not None
                graph = rounding.without(own_share(prefix_of(file, graphs), exact))
                assert isinstance(graph, OnnxArtifact)
                graphs[file] = graph
            unrounded = copy.copy(self)
            unrounded._graphs = graphs
            return unrounded

        stuck = next((rounding for rounding in lossy.values() if rounding.without is None), None)
        return replace(
            stuck or next(iter(lossy.values())),
            without=None if stuck else without,
            tensors=qualified({file: rounding.tensors if rounding else {} for file, rounding in roundings.items()}),
            calibrated=any(rounding.calibrated for rounding in lossy.values()),
        )
