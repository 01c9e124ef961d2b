"""Drive NeMo's graphs through the inputs and outputs that the model itself has."""

from collections.abc import Mapping

import numpy as np

from portamento.backends.onnx.runner import OnnxRunner
from portamento.backends.onnx.several import SeveralGraphs
from portamento.families.parakeet.driving import CTC_OUTPUT, FRAME_COUNTS
from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Tap
from portamento.model.transducer import ENCODED
from portamento.tensors import Array

_DECODER_INPUTS = 4


class GraphsRunner(SeveralGraphs):
    """The graphs are in the order in which they run. Inputs go by position, since NeMo names the states at random."""

    def __init__(self, graphs: Mapping[str, OnnxRunner]) -> None:
        super().__init__(graphs)
        self._files = list(graphs)

    def _by_position(self, file: str, given: list[Array], tap: Tap | None, overrides: Overrides) -> list[Array]:
        names = list(self.graphs[file].inputs)
        if len(names) != len(given):
            raise CannotRun(f"{file} takes {len(names)} inputs, where NeMo's graph takes {len(given)}")
        return self.through(file, dict(zip(names, given, strict=True)), tap, overrides)

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        if ENCODED in inputs:
            return self._decoded(inputs, tap, overrides)
        if not {"feats", "feats_lengths"} <= set(inputs):
            raise CannotRun("it needs `feats`, of shape (batch, time, mels), and `feats_lengths`")
        given = [inputs["feats"].swapaxes(1, 2), inputs["feats_lengths"]]
        results = self._by_position(self._files[0], given, tap, overrides)
        if not results:
            return {}
        if len(self._files) == 1:
            return {CTC_OUTPUT: results[0]}
        return {ENCODED: results[0].swapaxes(1, 2), FRAME_COUNTS: results[-1]}

    def _decoded(self, inputs: Arrays, tap: Tap | None, overrides: Overrides) -> Arrays:
        targets, heard = inputs["targets"], inputs[ENCODED].swapaxes(1, 2)
        given = [targets, np.full(len(targets), targets.shape[1]), inputs["h"], inputs["c"]]
        last = self._files[-1]
        if len(self.graphs[last].inputs) > _DECODER_INPUTS:
            results = logits = self._by_position(last, [heard, *given], tap, overrides)
        else:
            results = self._by_position(self._files[-2], given, tap, overrides)
            logits = results and self._by_position(last, [heard, results[0]], tap, overrides)
        return {"joint_logits": logits[0], "h": results[-2], "c": results[-1]} if logits else {}
