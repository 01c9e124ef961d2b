"""Drive an exported WeNet model's graphs through the inputs and outputs that the model itself has."""

from dataclasses import replace
from typing import Any

import numpy as np

from portamento.model import PLAIN, Arrays, CannotRun, Runner, Streaming, Tap, Overrides
from portamento.backends.onnx.runner import OnnxRunner
from portamento.tensors import Array, Tensors


class Graphs(Runner):
    """Several files as one model."""

    framework = "onnx"

    def __init__(self, graphs: dict[str, OnnxRunner], record: dict[str, Any]) -> None:
        self.graphs, self.record = graphs, record
        self.shape = Streaming(**record["streaming"])
        self.description = f"{next(iter(graphs.values())).description.rpartition(' ')[0]} {', '.join(graphs)}"
        self.layers = {name: layer for graph in graphs.values() for name, layer in graph.layers.items()}

    def through(self, file: str, inputs: Arrays, tap: Tap | None, overrides: Overrides) -> list[Array]:
        """One graph's outputs by position, as the consumers take them. None, if the trial ended inside it."""
        graph = self.graphs[file]
        overrides = replace(overrides, settings={name: new for name, new in overrides.settings.items() if name in graph.layers})
        return list(graph.run({name: inputs[name] for name in graph.inputs}, tap, overrides).values())

    def weights(self) -> Tensors:
        return {name: tensor for graph in self.graphs.values() for name, tensor in graph.weights().items()}

    def weights_of(self, layer: str) -> list[str]:
        return list({name: None for graph in self.graphs.values() for name in graph.weights_of(layer)})

    def settings(self, layer: str) -> dict[str, Any]:
        return {key: value for graph in self.graphs.values() for key, value in graph.settings(layer).items()}


class RuntimeRunner(Graphs):
    """encoder.onnx, ctc.onnx and decoder.onnx"""

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        shape = self.shape
        if "encoder_out" in inputs:
            hyps = np.pad(inputs["targets"].clip(0), ((0, 0), (1, 0)), constant_values=self.record["sos"])
            given = {"hyps": hyps, "hyps_lens": inputs["target_lengths"] + 1, "encoder_out": inputs["encoder_out"]}
            scores = self.through("decoder.onnx", given, tap, overrides)
            return {
                name: one for name, one in zip(("decoder_logits", "r_decoder_logits"), scores, strict=False) if one.ndim
            }
        if "chunk" not in inputs:
            if len(inputs["feats"]) > 1 or shape.fixed:
                raise CannotRun("this graph takes one stream at a time")
            inputs = {"chunk": inputs["feats"], "offset": np.array(0), "required_cache_size": np.array(-1)}
            inputs["att_cache"] = np.zeros((shape.layers, shape.heads, 0, 2 * shape.width // shape.heads))
            inputs["cnn_cache"] = np.zeros((shape.layers, 1, shape.width, shape.history))
        results = self.through("encoder.onnx", inputs, tap, overrides)
        scores = results and self.through("ctc.onnx", {"hidden": results[0]}, tap, overrides)
        names = ("ctc_log_probs", "encoder_out", "att_cache", "cnn_cache")
        return dict(zip(names, [*scores, *results], strict=True)) if scores else {}


class SherpaRunner(Graphs):
    """model-streaming.onnx and model.onnx"""

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        if "chunk" not in inputs:
            results = self.through("model.onnx", {"x": inputs["feats"], "x_lens": inputs["feats_lengths"]}, tap, overrides)
            return dict(zip(["ctc_log_probs"], results, strict=False))
        in_order = [inputs["chunk"], inputs["offset"][None], inputs["required_cache_size"][None]]
        in_order += [inputs[name] for name in ("att_cache", "cnn_cache", "att_mask")]
        given = dict(zip(self.graphs["model-streaming.onnx"].inputs, in_order, strict=True))
        return dict(
            zip(
                ("ctc_log_probs", "att_cache", "cnn_cache"),
                self.through("model-streaming.onnx", given, tap, overrides),
                strict=False,
            )
        )
