"""Feed a streaming model chunk by chunk, and carry its caches."""

from collections.abc import Iterable, Iterator

import numpy as np

from portamento.errors import PortamentoError
from portamento.model import PLAIN, Arrays, Overrides, Runner, Streaming, Tap
from portamento.tensors import Array


def check_chunks(shape: Streaming | None, chunk_size: int, left_chunks: int) -> Streaming:
    if shape is None or shape.refusal:
        why = shape.refusal if shape else "it has no caches to carry from chunk to chunk"
        raise PortamentoError(f"this model can't stream: {why}", "Leave --chunk-size out, to take whole utterances.")
    if chunk_size < 1:
        raise PortamentoError(
            f"--chunk-size must be positive, not {chunk_size}", "It counts output frames: 16 is usual."
        )
    if left_chunks < -1:
        raise PortamentoError(f"--left-chunks can't be {left_chunks}", "Give a count, or -1 for all of them.")
    if shape.fixed not in (None, (chunk_size, left_chunks)):
        assert shape.fixed is not None
        raise PortamentoError(
            f"this model was exported with --chunk-size {shape.fixed[0]} --left-chunks {shape.fixed[1]}",
            "Leave both flags out, or export it again.",
        )
    return shape


def windows(blocks: Iterable[Array], shape: Streaming, chunk_size: int) -> Iterator[Array]:
    """Overlapping windows of features, from blocks of any lengths. The last may be short."""
    size, step, pending = shape.window(chunk_size), chunk_size * shape.stride, None
    for block in blocks:
        pending = block if pending is None else np.concatenate([pending, block])
        while len(pending) >= size:
            yield pending[:size]
            pending = pending[step:]
    if pending is not None and len(pending) > shape.right_context:
        yield pending


class ChunkFeeder:
    """`primed` is how the runtimes start: at offset C, with a full cache of zeros that a mask hides.

    WeNet's Python starts at 0 with empty caches. With position terms the two give different numbers.
    """

    def __init__(self, runner: Runner, shape: Streaming, chunk_size: int, left_chunks: int, primed: bool) -> None:
        self._runner, self._chunk_size = runner, chunk_size
        self._capacity = chunk_size * left_chunks
        self._primer = self._offset = max(self._capacity, 0) if primed else 0
        self._caches = {
            "att_cache": np.zeros(
                (shape.layers, shape.heads, self._primer, 2 * shape.width // shape.heads), np.float32
            ),
            "cnn_cache": np.zeros((shape.layers, 1, shape.width, shape.history), np.float32),
        }

    def inputs(self, window: Array) -> Arrays:
        counts = {"offset": np.array(self._offset), "required_cache_size": np.array(self._capacity)}
        inputs = {"chunk": window[None], **counts, **self._caches}
        if self._primer:
            unheard = self._primer - (self._offset - self._primer)
            inputs["att_mask"] = (np.arange(self._primer + self._chunk_size) >= unheard)[None, None]
        return inputs

    def step(self, window: Array, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        outputs = self._runner.run(self.inputs(window), tap, overrides)
        if outputs:
            self._caches = {name: outputs[name] for name in self._caches}
            self._offset += outputs["ctc_log_probs"].shape[1]
        return outputs
