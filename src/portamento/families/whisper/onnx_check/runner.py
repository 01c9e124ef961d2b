"""The encoder's graph and then the decoder's, on a whole text, as the family's other runners take it."""

from collections.abc import Mapping
from dataclasses import replace

from portamento.backends.onnx.runner import OnnxRunner
from portamento.backends.onnx.several import SeveralGraphs
from portamento.families.whisper.onnx_check.consumer import Consumer
from portamento.families.whisper.runtime import FEATURES, LOGITS, TOKENS
from portamento.model import PLAIN, Arrays, CannotRun, Overrides, Tap


class WhisperGraphs(SeveralGraphs):
    approximates = True

    def __init__(self, graphs: Mapping[str, OnnxRunner], consumer: Consumer) -> None:
        """A third graph is for later steps, and isn't run here."""
        super().__init__(graphs)
        self._encoder, self._decoder, *_ = graphs
        self._consumer = consumer

    def _features(self, inputs: Arrays) -> Arrays:
        return dict.fromkeys(self.graphs[self._encoder].inputs, inputs[FEATURES])

    def declines(self, inputs: Arrays) -> str:
        if FEATURES not in inputs or TOKENS not in inputs:
            return f"it takes {FEATURES} and {TOKENS}"
        return self.graphs[self._encoder].declines(self._features(inputs))

    def _share(self, file: str, overrides: Overrides) -> Overrides:
        """Only a graph that is changed has to be run a stretch at a time."""
        layers = self.graphs[file].layers
        return replace(
            overrides,
            feed={name: values for name, values in overrides.feed.items() if name in layers},
            substitute={name: change for name, change in overrides.substitute.items() if name in layers},
        )

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        if why := self.declines(inputs):
            raise CannotRun(why)
        first = self._share(self._encoder, overrides)
        if not (overrides.until or "").startswith("encoder"):
            first = replace(first, until=None)  # some of the decoder's layers may be in this graph, ahead of their turn
        encoded = self.through(self._encoder, self._features(inputs), tap, first)
        if not encoded:
            return {}
        decoder = self.graphs[self._decoder]
        given = self._consumer.whole_text(inputs[TOKENS], encoded, decoder.inputs)
        results = self.through(self._decoder, given, tap, self._share(self._decoder, overrides))
        position = list(decoder.outputs).index(LOGITS) if LOGITS in decoder.outputs else 0
        return {LOGITS: results[position]} if results else {}
