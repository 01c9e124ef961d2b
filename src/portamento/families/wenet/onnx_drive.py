"""Drive an exported WeNet model's graphs through the inputs and outputs that the model itself has."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from portamento.backends.onnx.runner import OnnxRunner
from portamento.backends.onnx.several import SeveralGraphs
from portamento.families.wenet.parts import AUXILIARY
from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Streaming, Tap
from portamento.tensors import Array


def _whole_utterances(inputs: Arrays) -> tuple[Array, Array]:
    """The features, and each item's frames."""
    if "feats" not in inputs:
        raise CannotRun("it needs `feats`, of shape (batch, time, mels)")
    feats = inputs["feats"]
    return feats, inputs.get("feats_lengths", np.full(len(feats), feats.shape[1]))


class Graphs(SeveralGraphs):
    auxiliary = AUXILIARY

    def __init__(self, graphs: Mapping[str, OnnxRunner], record: Mapping[str, Any]) -> None:
        super().__init__(graphs)
        self.record = record
        self.shape = Streaming(**record["streaming"])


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
