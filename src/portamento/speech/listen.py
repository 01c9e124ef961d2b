"""From a recording of any length to frame scores and text, in bounded memory."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from portamento.errors import PortamentoError
from portamento.model import Arrays, CannotRun, LoadedModel
from portamento.model.transducer import ENCODED
from portamento.speech.audio import WHOLE, Span, audio_blocks, too_short
from portamento.speech.beam import prefix_beam_search, rescore
from portamento.speech.ctc import greedy_text, log_softmax, runs
from portamento.speech.fbank import fbank_blocks
from portamento.speech.features import fitted, network_inputs
from portamento.speech.stream import ChunkFeeder, check_chunks, windows
from portamento.speech.transducing import decide, written
from portamento.tensors import Array

Search = Literal["greedy", "beam", "rescore"]

WHOLE_SECONDS = 40
"""A recording up to this long is run in one piece, and a longer one in windows."""
_WINDOW_SECONDS, _CONTEXT_SECONDS = 16, 2


def greedy_transcript(model: LoadedModel, inputs: Arrays) -> str:
    """Of one item, which is run whole."""
    assert model.vocabulary is not None
    outputs = model.runner.run(inputs)
    if model.transducer:
        return model.vocabulary.text(written(decide(model.transducer, [outputs[ENCODED][0]]), model.vocabulary.blank))
    return greedy_text(next(iter(outputs.values()))[0].argmax(axis=-1), model.vocabulary)


@contextmanager
def _failing_on(path: Path) -> Iterator[None]:
    try:
        yield
    except CannotRun as error:
        advice = "Check the model with `portamento verify`."
        raise PortamentoError(f"the model failed on {path}: {error}", advice) from error


@dataclass(frozen=True)
class Listener:
    model: LoadedModel
    search: Search = "greedy"
    chunk_size: int | None = None
    left_chunks: int | None = None

    def __post_init__(self) -> None:
        if self.model.vocabulary is None or self.model.front_end is None:
            raise PortamentoError(
                "this model can't give text: it has no head, or its labels are not known",
                "Give them with --vocab FILE.",
            )
        if self.search != "greedy" and self.model.transducer:
            raise PortamentoError(
                f"--search {self.search} is for CTC models, and a transducer is decoded greedily",
                "Leave --search out. If the model has a CTC head too, choose that with --set head=ctc.",
            )
        if self.search == "rescore" and not self.model.rescoring:
            raise PortamentoError(
                "--search rescore needs an attention decoder, and this model has none", "Use --search beam."
            )
        if self.left_chunks is not None and self._chunks is None:
            raise PortamentoError("--left-chunks goes with --chunk-size", "Give both, or neither.")
        if self._chunks:
            check_chunks(self.model.streaming, *self._chunks)

    @property
    def _chunks(self) -> tuple[int, int] | None:
        fixed = self.model.streaming.fixed if self.model.streaming else None
        size = fixed[0] if self.chunk_size is None and fixed else self.chunk_size
        left = (fixed[1] if fixed else -1) if self.left_chunks is None else self.left_chunks
        return None if size is None else (size, left)

    @property
    def frame_seconds(self) -> float:
        assert self.model.front_end is not None
        return self.model.hop_samples / self.model.front_end.sample_rate

    def frames(self, path: Path, span: Span = WHOLE) -> Iterator[Arrays]:
        """Successive stretches of `log_probs`, (frames, labels), and for rescoring of `hidden`."""
        with _failing_on(path):
            for outputs, kept in self._stretches(path, span):
                scores = next(iter(outputs.values()))[0, kept].astype(np.float32)
                if np.isnan(scores).any():
                    raise CannotRun("it gave NaN")
                hidden = {"hidden": outputs["encoder_out"][0, kept]} if self.search == "rescore" else {}
                yield {"log_probs": log_softmax(scores)} | hidden

    def _stretches(self, path: Path, span: Span) -> Iterator[tuple[Arrays, slice]]:
        """The outputs of each run, and which of their frames count."""
        assert self.model.front_end is not None
        blocks, heard = audio_blocks(path, self.model.front_end.sample_rate, span), False
        for stretch in self._streamed(blocks) if self._chunks else self._windowed(blocks):
            heard = True
            yield stretch
        if not heard:
            raise too_short(path, self.model.front_end.sample_rate, self.model.least_samples)

    def _streamed(self, blocks: Iterable[Array]) -> Iterator[tuple[Arrays, slice]]:
        shape, chunks, front_end = self.model.streaming, self._chunks, self.model.front_end
        assert shape and chunks and front_end
        stream = ChunkFeeder(self.model.runner, shape, *chunks, primed=shape.fixed is not None)
        for window in windows(fbank_blocks(front_end, blocks), shape, chunks[0]):
            yield stream.step(window), slice(None)

    def _windowed(self, blocks: Iterable[Array]) -> Iterator[tuple[Arrays, slice]]:
        """Each window has context on both sides, whose frames are left to its neighbours."""
        model, hop = self.model, self.model.hop_samples
        assert model.front_end is not None
        whole, body, context = (
            round(s / self.frame_seconds) for s in (WHOLE_SECONDS, _WINDOW_SECONDS, _CONTEXT_SECONDS)
        )
        enough = whole * hop
        if model.lengths and model.lengths.most and (room := model.lengths.most // hop) < whole:
            context = min(context, room // 8 + 1)
            enough, body = model.lengths.most, min(body, room - 3 * context)
            if body < 1:
                raise CannotRun(f"it takes no more than {model.lengths.most} samples")
        pending, skip = np.zeros(0, np.float32), 0
        for block in blocks:
            pending = np.concatenate([pending, block])
            while len(pending) > enough:
                yield self._run(pending[: (skip + body + context) * hop]), slice(skip, skip + body)
                pending, skip = pending[(skip + body - context) * hop :], context
                enough = (body + 3 * context) * hop
        if len(pending) >= model.least_samples:
            real = (len(pending) - model.least_samples) // hop + 1 if model.lengths else None
            yield self._run(pending), slice(skip, real)

    def _run(self, samples: Array) -> Arrays:
        front_end, lengths = self.model.front_end, self.model.lengths
        assert front_end is not None
        inputs = {"audio": fitted(front_end, samples, lengths)} if lengths else network_inputs(front_end, [samples])
        return self.model.runner.run(inputs)

    def _pieces(self, path: Path, span: Span = WHOLE) -> Iterator[Arrays]:
        """The frames again, cut at pauses into pieces that a search can take whole."""
        assert self.model.vocabulary is not None
        longest, blank, count = round(WHOLE_SECONDS / self.frame_seconds), self.model.vocabulary.blank, 0
        held: list[Arrays] = []

        def joined() -> Arrays:
            return {name: np.concatenate([part[name] for part in held]) for name in held[0]}

        for part in self.frames(path, span):
            held.append(part)
            count += len(part["log_probs"])
            if count > longest:
                whole = joined()
                labels, half = whole["log_probs"].argmax(axis=-1), count // 2
                # Never inside a run of one label, which would then be written twice.
                inside = (labels[half:] == labels[half - 1 : -1]) & (labels[half:] != blank)
                cut = half + int(
                    np.argmax(np.convolve(np.exp(whole["log_probs"][half:, blank]), np.ones(5), "same") - 9 * inside)
                )
                yield {name: values[:cut] for name, values in whole.items()}
                held, count = [{name: values[cut:] for name, values in whole.items()}], count - cut
        yield joined()

    def transcribe(self, path: Path, span: Span = WHOLE) -> str:
        vocabulary = self.model.vocabulary
        assert vocabulary is not None
        if transducer := self.model.transducer:
            encoded = (outputs[ENCODED][0, kept] for outputs, kept in self._stretches(path, span))
            with _failing_on(path):
                return vocabulary.text(written(decide(transducer, encoded), vocabulary.blank))
        labels: list[int] = []
        for piece in self._pieces(path, span):
            if self.search == "greedy":
                labels += [run.token for run in runs(piece["log_probs"].argmax(axis=-1), vocabulary.blank)]
                continue
            found = prefix_beam_search(piece["log_probs"], vocabulary.blank)
            if self.search == "rescore" and self.model.rescoring:
                labels += rescore(self.model.runner, piece["hidden"], found, *self.model.rescoring)
            else:
                labels += found[0][0]
        return vocabulary.text(labels)
