"""Several ONNX files that are run one after another, as one model."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

from portamento.backends.onnx.graph_set import own_share, prefix_of, qualified
from portamento.backends.onnx.runner import OnnxRunner
from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Runner, Tap
from portamento.model.tape import Tape
from portamento.tensors import Array, Tensors


class SeveralGraphs(Runner):
    """A family's `run` takes its inputs `through` each file in turn."""

    framework = "onnx"
    approximates = True

    def __init__(self, graphs: Mapping[str, OnnxRunner]) -> None:
        self.graphs = graphs
        runtime = next(iter(graphs.values())).description.rpartition(" ")[0]
        self.description = f"{runtime} {', '.join(graphs)}"
        self.layers = {name: layer for graph in graphs.values() for name, layer in graph.layers.items()}
        self._run: Callable[[OnnxRunner, Arrays, Tap | None, Overrides], Arrays] = OnnxRunner.run

    def through(self, file: str, inputs: Arrays, tap: Tap | None, overrides: Overrides) -> list[Array]:
        """One graph's outputs by position, as the consumers take them. Empty if the run ended inside it."""
        if file not in self.graphs:
            raise CannotRun(f"the export has no {file}")
        graph = self.graphs[file]
        if missing := [name for name in graph.inputs if name not in inputs]:
            raise CannotRun(f"{file} needs the input {missing[0]}")
        own = replace(
            overrides,
            weights=own_share(prefix_of(file, self.graphs), overrides.weights),
            settings={name: values for name, values in overrides.settings.items() if name in graph.layers},
            nudge={name: amplitude for name, amplitude in overrides.nudge.items() if name in graph.layers},
            earlier=(),
        )
        return list(self._run(graph, {name: inputs[name] for name in graph.inputs}, tap, own).values())

    def tape(self, inputs: Arrays, agreed: Collection[str], overrides: Overrides = PLAIN) -> Tape:
        tape = Tape()
        names = {id(values): name for name, values in inputs.items()}

        def record(graph: OnnxRunner, given: Arrays, _: Tap | None, own: Overrides) -> Arrays:
            known_as = {name: names.get(id(values), name) for name, values in given.items()}
            return graph.record(tape, given, known_as, agreed, own)

        recording = copy.copy(self)
        recording._run = record
        recording.run(inputs, None, overrides)
        return tape

    def weights(self) -> Tensors:
        return qualified({file: graph.weights() for file, graph in self.graphs.items()})

    def weights_of(self, layer: str) -> list[str]:
        return list(qualified({file: dict.fromkeys(graph.weights_of(layer)) for file, graph in self.graphs.items()}))

    def scalars_of(self, layer: str) -> Arrays:
        return qualified({file: graph.scalars_of(layer) for file, graph in self.graphs.items()})

    def settings(self, layer: str) -> dict[str, Any]:
        return {key: value for graph in self.graphs.values() for key, value in graph.settings(layer).items()}
