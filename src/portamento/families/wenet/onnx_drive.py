"""Drive an exported WeNet model's graphs through the inputs and outputs that the model itself has."""

import copy
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from portamento.backends.onnx.graph_set import own_share, prefix_of, qualified
from portamento.backends.onnx.runner import OnnxRunner
from portamento.families.wenet.parts import AUXILIARY
from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Runner, Streaming, Tap
from portamento.model.tape import Tape
from portamento.tensors import Array, Tensors


def _whole_utterances(inputs: Arrays) -> tuple[Array, Array]:
    """The features, and each item's frames."""
    if "feats" not in inputs:
        raise CannotRun("it needs `feats`, of shape (batch, time, mels)")
    feats = inputs["feats"]
    return feats, inputs.get("feats_lengths", np.full(len(feats), feats.shape[1]))


class Graphs(Runner):
    """Several files as one model."""

    framework = "onnx"
    auxiliary = AUXILIARY

    def __init__(self, graphs: Mapping[str, OnnxRunner], record: Mapping[str, Any]) -> None:
        self.graphs = graphs
        self.record = record
        self.shape = Streaming(**record["streaming"])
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


class RuntimeRunner(Graphs):
    """encoder.onnx, ctc.onnx and decoder.onnx"""

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        if "encoder_out" in inputs:
            return self._decoded(inputs, tap, overrides)
        results = self.through("encoder.onnx", inputs if "chunk" in inputs else self._as_chunk(inputs), tap, overrides)
        scores = results and self.through("ctc.onnx", {"hidden": results[0]}, tap, overrides)
        names = ("ctc_log_probs", "encoder_out", "att_cache", "cnn_cache")
        return dict(zip(names, [*scores, *results], strict=True)) if scores else {}

    def _as_chunk(self, inputs: Arrays) -> Arrays:
        """A whole utterance is one long chunk, with nothing cached."""
        shape, (feats, _) = self.shape, _whole_utterances(inputs)
        if len(feats) > 1 or shape.fixed:
            raise CannotRun("this graph takes one stream at a time")
        return {
            "chunk": feats,
            "offset": np.array(0),
            "required_cache_size": np.array(-1),
            "att_cache": np.zeros((shape.layers, shape.heads, 0, 2 * shape.width // shape.heads)),
            "cnn_cache": np.zeros((shape.layers, 1, shape.width, shape.history)),
        }

    def _decoded(self, inputs: Arrays, tap: Tap | None, overrides: Overrides) -> Arrays:
        hyps = np.pad(inputs["targets"].clip(0), ((0, 0), (1, 0)), constant_values=self.record["sos"])
        given = {"hyps": hyps, "hyps_lens": inputs["target_lengths"] + 1, "encoder_out": inputs["encoder_out"]}
        scores = self.through("decoder.onnx", given, tap, overrides)
        # With no right-to-left decoder, the second output is a scalar.
        named = zip(("decoder_logits", "r_decoder_logits"), scores, strict=False)
        return {name: values for name, values in named if values.ndim}


class SherpaRunner(Graphs):
    """model-streaming.onnx and model.onnx"""

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        if "chunk" not in inputs:
            feats, lengths = _whole_utterances(inputs)
            results = self.through("model.onnx", {"x": feats, "x_lens": lengths}, tap, overrides)
            return dict(zip(["ctc_log_probs"], results, strict=False))
        if "att_mask" not in inputs:
            raise CannotRun("sherpa-onnx's graphs take a whole batch, or a stream with a cache of fixed size")
        given = {
            "x": inputs["chunk"],
            "offset": inputs["offset"][None],
            "required_cache_size": inputs["required_cache_size"][None],
            "attn_cache": inputs["att_cache"],
            "conv_cache": inputs["cnn_cache"],
            "attn_mask": inputs["att_mask"],
        }
        results = self.through("model-streaming.onnx", given, tap, overrides)
        return dict(zip(("ctc_log_probs", "att_cache", "cnn_cache"), results, strict=False))
