"""The two graphs that sherpa-onnx runs, the metadata that it reads, and its table of tokens."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from portamento.backends.onnx.builder import Graph, Value
from portamento.families.whisper.config import Config
from portamento.families.whisper.ids import TIMESTAMPS, SpecialIds
from portamento.families.whisper.onnx_export.network import Network, attend
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.model import Prompt

_BATCH, _TOKENS, _FRAMES = "n_audio", "n_tokens", "n_frames"

Heads = Sequence[tuple[int, int]]
"""The layer and the head of each cross-attention that times words."""


def _stacked(parts: Sequence[Value]) -> Value:
    return parts[0].graph.op("Concat", *(part.apply("Unsqueeze", [0]) for part in parts), axis=0)


def encoder_graph(network: Network) -> Graph:
    """It takes any number of frames up to a window's, and gives every decoder layer's keys and values."""
    graph, config = network.graph, network.config
    audio = network.encoder(graph.input("mel", [_BATCH, config.features.mels, "T"]))
    pairs = [network.audio_keys_and_values(number, audio) for number in range(config.decoder.layers)]
    for letter, parts in zip("kv", zip(*pairs, strict=True), strict=True):
        graph.output(f"n_layer_cross_{letter}", _stacked(parts), [config.decoder.layers, _BATCH, _FRAMES, config.width])
    return graph


def decoder_graph(network: Network, timing_heads: Heads) -> Graph:
    """Its own caches have a fixed length, of which the first `offset` positions are filled."""
    graph, config = network.graph, network.config
    layers, heads = config.decoder.layers, config.decoder.heads
    cache_shape: list[int | str] = [layers, _BATCH, config.decoder.positions, config.width]
    tokens = graph.input("tokens", [_BATCH, _TOKENS], np.int64)
    caches = [graph.input(f"in_n_layer_self_{letter}_cache", cache_shape) for letter in "kv"]
    audio = [graph.input(f"n_layer_cross_{letter}", [layers, _BATCH, _FRAMES, config.width]) for letter in "kv"]
    offset = graph.input("offset", [1], np.int64)
    filled = [cache.cut(2, 0, offset) for cache in caches]
    added: list[tuple[Value, Value]] = []
    attentions: list[Value] = []

    def remember(number: int, keys: Value, values: Value) -> tuple[Value, Value]:
        added.append((keys, values))
        keys, values = (
            network.by_head(past.apply("Gather", number).apply("Concat", new, axis=1), heads)
            for past, new in zip(filled, (keys, values), strict=True)
        )
        return keys, values

    def listen(number: int, queries: Value) -> Value:
        keys, values = (network.by_head(part.apply("Gather", number), heads) for part in audio)
        gathered, weights = attend(queries, keys, values)
        attentions.append(weights)
        return gathered

    logits = network.decoder(tokens, offset.apply("Squeeze"), remember, listen)
    graph.output("logits", logits, [_BATCH, _TOKENS, config.vocabulary])
    end = offset + tokens.length(1)
    for letter, cache, past, new in zip("kv", caches, filled, zip(*added, strict=True), strict=True):
        updated = graph.op("Concat", past, _stacked(new), cache.cut(2, end), axis=2)
        graph.output(f"out_n_layer_self_{letter}_cache", updated, cache_shape)
    if timing_heads:
        chosen = graph.op(
            "Concat", *(attentions[layer].apply("Gather", [head], axis=1) for layer, head in timing_heads), axis=1
        )
        graph.output("cross_attention_weights", chosen, [_BATCH, len(timing_heads), _TOKENS, _FRAMES])
    return graph


def _listed(items: Iterable[Any]) -> str:
    return ",".join(map(str, items))


def metadata(config: Config, ids: SpecialIds, tokenizer: Tokenizer, timing_heads: Heads) -> dict[str, Any]:
    """The encoder's. sherpa-onnx takes every special id from here, and works none out from the vocabulary's size."""
    language = next(iter(ids.languages), None)  # sherpa-onnx overwrites it
    entries = {
        "model_type": "whisper",
        "version": 1,
        "n_mels": config.features.mels,
        "n_vocab": config.vocabulary,
        "n_audio_ctx": config.encoder.positions,
        "n_audio_state": config.width,
        "n_audio_head": config.encoder.heads,
        "n_audio_layer": config.encoder.layers,
        "n_text_ctx": config.decoder.positions,
        "n_text_state": config.width,
        "n_text_head": config.decoder.heads,
        "n_text_layer": config.decoder.layers,
        "sot": ids.start,
        "sot_index": 0,
        "sot_prev": ids.previous,
        "sot_sequence": _listed(ids.opening(Prompt(language, timestamps=True))),
        "eot": ids.end,
        "blank_id": tokenizer.pieces.index(b" ") if b" " in tokenizer.pieces else ids.end,
        "translate": ids.translate,
        "transcribe": ids.transcribe,
        "no_speech": ids.no_speech,
        "no_timestamps": ids.no_timestamps,
        "is_multilingual": int(bool(ids.languages)),
        "all_language_tokens": _listed(ids.languages.values()),
        "all_language_codes": _listed(ids.languages),
    }
    if timing_heads:
        entries["n_alignment_heads"] = len(timing_heads)
        entries["alignment_heads"] = _listed(f"{layer}:{head}" for layer, head in timing_heads)
    return entries


def tokens_table(tokenizer: Tokenizer, ids: SpecialIds) -> str:
    """sherpa-onnx prints every token that is listed, and passes over the rest. So the special ones are left out."""
    special = range(ids.end, ids.first_timestamp + TIMESTAMPS)
    added = [token for token, name in tokenizer.added.items() if token not in special or not name.startswith("<|")]
    spellings = {token: tokenizer.bytes_of(token) for token in (*range(len(tokenizer.pieces)), *sorted(added))}
    # One of OpenAI's tokens is empty, and a line can't start with a space.
    return "".join(f"{b64encode(piece).decode() or '='} {token}\n" for token, piece in spellings.items())
