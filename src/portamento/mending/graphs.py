"""A draft of one or more ONNX files."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from portamento.backends.onnx.artifact import OnnxArtifact
from portamento.backends.onnx.attributes import shared_out
from portamento.backends.onnx.editing import OnnxFile
from portamento.backends.onnx.graph_set import GraphSet, own_share, prefix_of
from portamento.backends.onnx.plan import plan_of
from portamento.backends.onnx.requantise import requantised
from portamento.backends.onnx.twin import twin_of
from portamento.errors import some
from portamento.mending.draft import by_layer
from portamento.mending.edits import Edit, NewAttribute, NewValues, Remedy, Unwritable
from portamento.mending.files import FileDraft
from portamento.mending.fitting import fitted_constants
from portamento.mending.nodes import attribute_guesses, stated_constants
from portamento.mending.values import as_stored, differing, same_bits
from portamento.model import Artifact, Divergence, Overrides
from portamento.tensors import Array, Rounded
from portamento.verification.compare import Options
from portamento.verification.probe import Probe
from portamento.verification.streams import without_chunk
from portamento.verification.verdict import Verdict


class _Graph:
    """One file, as it runs and as it is saved."""

    def __init__(self, file: str, artifact: OnnxArtifact) -> None:
        self.file, self.graph = file, artifact.graph
        self.plan = plan_of(twin_of(self.graph).graph or self.graph)
        self._saved = OnnxFile(artifact.checkpoint.path)
        self._nodes, self._constants = self._saved.nodes(), self._saved.constants()

    def indices_of(self, layer: str) -> list[int]:
        """The nodes of all its calls."""
        path = without_chunk(layer).partition("#")[0]
        return [index for span in self.plan.spans if span.name.partition("#")[0] == path for index in span.nodes]

    def saved_nodes(self, indices: Sequence[int]) -> dict[str, Any]:
        outputs = (output for index in indices for output in self.plan.nodes[index].output)
        return {output: self._nodes[output] for output in outputs if output in self._nodes}

    def new_values(self, name: str, values: Array, layer: str = "") -> list[NewValues]:
        twin = twin_of(self.graph)
        if isinstance(twin.weights.get(name), Rounded):
            # Fixed ranges were measured with the fault in, so they would be wrong for the mended graph.
            parts = None if twin.calibrated else requantised(self.graph.tensors, name, twin.weights[name], values)
            if parts is None:
                raise Unwritable(f"{name} is stored quantised: mend the float model, and quantise it again")
            return [edit for part, array in parts.items() for edit in self.new_values(part, array)]
        if name not in self._constants:
            raise Unwritable(f"{name} is not a constant of its own in {self.file}")
        readers = self._saved.readers(name) if layer else []
        own = tuple(reader for reader in readers if reader in self.saved_nodes(self.indices_of(layer)))
        stored = as_stored(name, values, self.graph.tensors[name])
        if same_bits(stored, self.graph.tensors[name].read()):
            return []
        return [NewValues(self.file, name, stored, own if len(own) < len(readers) else ())]

    def new_attributes(self, layer: str, settings: Mapping[str, Any]) -> Iterator[NewAttribute]:
        indices = self.indices_of(layer)
        shares = shared_out([self.plan.nodes[index] for index in indices], settings, self.plan.opsets)
        for index, share in zip(indices, shares, strict=True):
            outputs = list(self.saved_nodes([index]))
            if share and not outputs:
                raise Unwritable(f"the {some(share)} of {layer} is in a function or a fused node of {self.file}")
            yield from (NewAttribute(self.file, outputs[0], name, value) for name, value in share.items())


class GraphDraft(FileDraft):
    @cached_property
    def _graphs(self) -> dict[str, _Graph]:
        """By the prefix of their weights' names."""
        artifact = self.artifact
        if isinstance(artifact, OnnxArtifact):
            return {"": _Graph(self._inside(artifact.checkpoint.path), artifact)}
        assert isinstance(artifact, GraphSet)
        files = artifact.export.files
        return {
            prefix_of(name, files): _Graph(self._inside(one.path), OnnxArtifact(one)) for name, one in files.items()
        }

    def remedy(self, mend: Overrides, layer: str = "") -> Remedy:
        edits: list[Edit] = []
        if astray := [name for name in mend.weights if not name.startswith(tuple(self._graphs))]:
            raise Unwritable(f"it isn't known which file holds {some(astray)}")
        for prefix, graph in self._graphs.items():
            for name, values in own_share(prefix, mend.weights).items():
                edits += graph.new_values(name, values, layer)
            for name, settings in mend.settings.items():
                edits += graph.new_attributes(name, settings)
        return tuple(edits)

    def accounted(self, reference: Artifact) -> list[Remedy]:
        source = reference.canonical()
        account = source and self.artifact.account(source)
        if not account or ((rounding := self.artifact.rounding()) and rounding.scheme != "float16"):
            return []
        wrong = differing(self.artifact.weights(), {one.name: one.wanted for one in account.expected})
        return [self.remedy(Overrides(weights=layer)) for layer in by_layer(wrong)]

    def guesses(
        self, reference: Artifact, fault: Divergence, verdict: Verdict, probe: Probe, options: Options
    ) -> Iterator[Remedy]:
        layer = fault.port_layer or fault.layer
        right = [row.port_name for row in verdict.layers if row.passed]
        for prefix, graph in self._graphs.items():
            if not (own := graph.indices_of(layer)):
                continue
            # An unpaired node may have made the error that this layer was the first to show.
            vouched = [index for name in right for index in graph.indices_of(name) if index < own[0]]
            indices = list(dict.fromkeys([*own, *range(max(vouched, default=-1) + 1, own[0])]))
            nodes = graph.saved_nodes(indices)
            for changes in attribute_guesses(reference, fault, nodes, graph.graph):
                yield tuple(NewAttribute(graph.file, *change) for change in changes)
            read = dict.fromkeys(name for index in indices for name in graph.plan.sources(index))
            constants = {prefix + name: graph.graph.tensors[name] for name in read if name in graph.graph.tensors}
            for mend in stated_constants(reference, fault, constants):
                yield from (self.remedy(mend), self.remedy(mend, layer))
            if fault == verdict.first_divergence:
                for mend in fitted_constants(reference, self.artifact, constants, verdict, probe, options):
                    yield from (self.remedy(mend), self.remedy(mend, layer))

    def _edit_network(self, edits: Sequence[NewValues | NewAttribute], folder: Path) -> list[str]:
        for name in dict.fromkeys(edit.file for edit in edits):
            file = OnnxFile(folder / name)
            for edit in (edit for edit in edits if edit.file == name):
                if isinstance(edit, NewAttribute):
                    file.set_attribute(edit.output, edit.name, edit.value)
                elif edit.readers and not set(file.readers(edit.name)) <= set(edit.readers):
                    file.set_values_for(edit.readers, edit.name, edit.values)
                else:
                    file.set_values(edit.name, edit.values)
            file.save(folder / name)
        return []
