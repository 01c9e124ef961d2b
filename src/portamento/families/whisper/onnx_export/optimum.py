"""The two graphs that Optimum and transformers.js run, with the names that they look for."""

import numpy as np

from portamento.backends.onnx.builder import Dimensions, Graph, Value
from portamento.families.whisper.onnx_export.network import Network, attend

_BATCH, _TOKENS, _FRAMES = "batch_size", "decoder_sequence_length", "encoder_sequence_length_out"
_PAST = "past_decoder_sequence_length"
_PARTS = ("key", "value")


def encoder_graph(network: Network) -> Graph:
    graph, config = network.graph, network.config
    features = graph.input("input_features", [_BATCH, config.features.mels, config.features.frames])
    graph.output("last_hidden_state", network.encoder(features), [_BATCH, config.encoder.positions, config.width])
    return graph


class _Caches:
    """Optimum's decoder is one If with the whole network in each branch, and onnxruntime packs its weights twice.

    Here only each cross-attention branches.
    """

    def __init__(self, network: Network, audio: Value, word_times: bool) -> None:
        self._network = network
        self._audio = audio
        self._word_times = word_times
        self._heads = network.config.decoder.heads
        graph = network.graph
        self._past = {
            (number, side): [
                graph.input(f"past_key_values.{number}.{side}.{part}", self.shape(time)) for part in _PARTS
            ]
            for number in range(network.config.decoder.layers)
            for side, time in (("decoder", _PAST), ("encoder", _FRAMES))
        }
        self._has_past = graph.input("use_cache_branch", [1], np.bool_)
        # On the first step some callers give a past of one position, which stands for none.
        self.seen = self._past[0, "decoder"][0].apply("Shape", start=2, end=3) * self._has_past.cast(np.int64)
        self.present: dict[tuple[int, str], list[Value]] = {}
        self.attentions: list[Value] = []

    def shape(self, time: int | str) -> Dimensions:
        return [_BATCH, self._heads, time, self._network.config.width // self._heads]

    def remember(self, number: int, keys: Value, values: Value) -> tuple[Value, Value]:
        keys, values = (
            past.cut(2, 0, self.seen).apply("Concat", self._network.by_head(new, self._heads), axis=2)
            for past, new in zip(self._past[number, "decoder"], (keys, values), strict=True)
        )
        self.present[number, "decoder"] = [keys, values]
        return keys, values

    def listen(self, number: int, queries: Value) -> Value:
        network, graph = self._network, self._network.graph

        def attended(keys: Value, values: Value) -> list[Value]:
            gathered, weights = attend(queries, keys, values)
            return [gathered, weights] if self._word_times else [gathered]

        def later_step() -> list[Value]:
            # Callers keep the first step's keys and values, so handing them back would be a copy for nothing.
            nothing = np.zeros((0, self._heads, 1, network.config.width // self._heads), graph.dtype)
            return [*(graph.op("Identity", nothing) for _ in _PARTS), *attended(*self._past[number, "encoder"])]

        def first_step() -> list[Value]:
            projected = network.audio_keys_and_values(number, self._audio)
            keys, values = (network.by_head(part, self._heads) for part in projected)
            return [keys, values, *attended(keys, values)]

        keys, values, gathered, *weights = graph.branches(self._has_past, later_step, first_step)
        self.present[number, "encoder"] = [keys, values]
        self.attentions += weights
        return gathered


def decoder_graph(network: Network, word_times: bool) -> Graph:
    """With `word_times`, it also gives each layer's cross-attention."""
    graph, config = network.graph, network.config
    tokens = graph.input("input_ids", [_BATCH, _TOKENS], np.int64)
    audio = graph.input("encoder_hidden_states", [_BATCH, "encoder_sequence_length", config.width])
    caches = _Caches(network, audio, word_times)
    logits = network.decoder(tokens, caches.seen.apply("Squeeze"), caches.remember, caches.listen)
    graph.output("logits", logits, [_BATCH, _TOKENS, config.vocabulary])
    for (number, side), pair in caches.present.items():
        shape = caches.shape(f"{_PAST} + {_TOKENS}" if side == "decoder" else _FRAMES)
        for part, value in zip(_PARTS, pair, strict=True):
            graph.output(f"present.{number}.{side}.{part}", value, shape)
    for number, weights in enumerate(caches.attentions):
        graph.output(f"cross_attentions.{number}", weights, [_BATCH, config.decoder.heads, _TOKENS, _FRAMES])
    return graph
