"""A WeNet stream as one run, so that each chunk's layers and caches are compared like any others."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from portamento.model import PLAIN, Arrays, CannotRun, Case, Layer, LoadedModel, Overrides, Streaming, Tap, Variation
from portamento.model.altered import Altered
from portamento.model.tape import Tape
from portamento.speech.stream import ChunkFeeder, windows
from portamento.tensors import Array
from portamento.verification.runs import Replay

STREAM = "stream"
LEAST_CHUNKS = 10

_CACHES = ("att_cache", "cnn_cache")


def stream_inputs(feats: Array, shape: Streaming) -> Arrays:
    """From (time, mels) features. A graph of no fixed chunk size takes them as one chunk."""
    size, left = shape.fixed or (-1, -1)
    return {STREAM: feats[None], "chunk_size": np.array(size), "left_chunks": np.array(left)}


def stream_cases(utterances: dict[str, Array], shape: Streaming, vary: Collection[Variation]) -> list[Case]:
    """From (time, mels) features: whole utterances, or streams that fill the cache and end in a short chunk."""
    if shape.fixed:
        streams = {f"{name}, streamed": _filling_the_cache(feats, shape) for name, feats in utterances.items()}
        return [Case(name, stream_inputs(feats, shape), length=len(feats)) for name, feats in streams.items()]
    cases = [Case(name, stream_inputs(feats, shape), length=len(feats)) for name, feats in utterances.items()]
    if len(utterances) == 1 and "length" in vary:
        ((name, feats),) = utterances.items()
        cut = feats[: max(len(feats) * 3 // 5, shape.window(1))]
        cases.append(Case(f"{name}, cut", stream_inputs(cut, shape), variation="length", length=len(cut)))
    return cases


def _filling_the_cache(feats: Array, shape: Streaming) -> Array:
    assert shape.fixed is not None
    size, left = shape.fixed
    whole_chunks = max(LEAST_CHUNKS, left + 3)
    needed = (whole_chunks * size - 1) * shape.stride + shape.window(max(size // 2, 1) + 1)
    if len(feats) >= needed:
        return feats
    # Later passes run backwards and at another level, so that no two chunks are alike.
    passes = [feats[:: (-1) ** n] + np.float32(0.3 * n) for n in range(math.ceil(needed / len(feats)))]
    return np.concatenate(passes)[:needed]


def in_chunk(index: int, name: str) -> str:
    return f"chunk {index}/{name}"


def without_chunk(name: str) -> str:
    return name.partition("/")[2] if name.startswith("chunk ") else name


class StreamedRunner(Altered):
    """Runs a `stream` input chunk by chunk, as the runtimes do. A layer is named `chunk 3/encoder.encoders.1`."""

    def __init__(self, model: LoadedModel) -> None:
        super().__init__(model.runner)
        assert model.streaming is not None
        self._shape = model.streaming
        self.layers: dict[str, Layer] = dict(model.runner.layers)

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        if STREAM not in inputs:
            return super().run(inputs, tap, overrides)
        feats, size = inputs[STREAM][0], int(inputs["chunk_size"])
        whole, size = size < 0, len(feats) if size < 0 else size
        stream, results = ChunkFeeder(self._inner, self._shape, size, int(inputs["left_chunks"]), primed=True), []
        for index, window in enumerate(windows([feats], self._shape, size)):
            prefix = "" if whole else in_chunk(index, "")

            def heard(name: str, values: Array, prefix: str = prefix) -> None:
                known = Layer("cache", False, name) if name in _CACHES else self._inner.layer(name)
                self.layers[prefix + name] = replace(known, role=known.role and prefix + known.role)
                if tap:
                    tap(prefix + name, values)

            outputs = stream.step(window, tap and heard, _within(overrides, prefix))
            # After a short chunk the stream is over, and a graph of fixed size leaves padding in its caches.
            for name in _CACHES if outputs and len(window) == self._shape.window(size) else ():
                heard(name, outputs[name])
            if not outputs or (overrides.until or "").startswith(prefix or "-"):
                return {}
            results.append({name: values for name, values in outputs.items() if name not in _CACHES})
        return {name: np.concatenate([result[name] for result in results], axis=1) for name in results[0]}

    def tape(self, inputs: Arrays, agreed: Collection[str], overrides: Overrides = PLAIN) -> Tape:
        if STREAM in inputs:
            raise CannotRun("a stream's operations are not recorded")
        return super().tape(inputs, agreed, overrides)

    def weights_of(self, layer: str) -> list[str]:
        return super().weights_of(without_chunk(layer))

    def settings(self, layer: str) -> dict[str, Any]:
        return super().settings(without_chunk(layer))


def _within(overrides: Overrides, prefix: str) -> Overrides:
    """As one chunk sees them. Weights and settings hold for all chunks."""
    return replace(
        overrides,
        settings={without_chunk(name): changes for name, changes in overrides.settings.items()},
        feed={without_chunk(name): values for name, values in overrides.feed.items() if name.startswith(prefix)},
        nudge={without_chunk(name): size for name, size in overrides.nudge.items() if name.startswith(prefix)},
        substitute={without_chunk(name): how for name, how in overrides.substitute.items() if name.startswith(prefix)},
        watch=frozenset(without_chunk(name) for name in overrides.watch if name.startswith(prefix)),
        only=None,
        until=without_chunk(overrides.until) if overrides.until and overrides.until.startswith(prefix) else None,
    )


def streamed(model: LoadedModel) -> LoadedModel:
    traced = isinstance(model.runner, Replay)
    return replace(model, runner=StreamedRunner(model)) if model.streaming and not traced else model
