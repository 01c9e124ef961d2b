"""Graphs for sherpa-onnx, which takes their inputs and outputs by position."""

import json
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from portamento import extras
from portamento.backends.onnx.interface import another_interface
from portamento.backends.onnx.wiring import Wiring
from portamento.errors import some
from portamento.families.whisper.config import FAMILY, Config
from portamento.families.whisper.onnx_check.consumer import Consumer, GraphRuntime
from portamento.families.whisper.onnx_check.session import Session
from portamento.families.whisper.onnx_check.sherpa_files import UnreadableFiles, config_in, read_tokens
from portamento.families.whisper.runtime import Step
from portamento.families.whisper.settings import settings_of
from portamento.formats.graph_files import GraphName
from portamento.model import Arrays, CannotRun, Divergence, FrontEnd, Model, Setting
from portamento.model.decoder import Dictated, Encoded
from portamento.model.runner import model_errors
from portamento.tensors import Array, Checkpoint
from portamento.tensors.parallel import cores

_TOKENS = "tokens.txt"
_MOST_FRAMES = 2949  # it cuts a longer recording short, and says so on stderr
_SHORT_FRAMES = 1101  # a second of speech and its padding
_FRAMES_A_SECOND = 100
_TOKENS_A_SECOND = 6
_DECODER_TYPES = ["int64", "float32", "float32", "float32", "float32", "int64"]
_NOTE = (
    "sherpa-onnx pads a clip with only 10 seconds of empty features, suppresses no tokens, and stops at 6 tokens for "
    "each second of audio. So it can hear other words than the source, and cut fast speech or Mandarin short."
)


def _empty_caches(config: Config, batch: int) -> list[Array]:
    return [np.zeros((config.decoder.layers, batch, config.decoder.positions, config.width), np.float32)] * 2


def _inputs(
    names: Collection[str], tokens: Array, caches: Sequence[Array], audio: Sequence[Array], seen: int
) -> Arrays:
    return dict(zip(names, [tokens, *caches, *audio[:2], np.array([seen])], strict=False))


@contextmanager
def _stderr_closed() -> Iterator[None]:
    """sherpa-onnx has no log level, and warns of each text that reaches its limit."""
    kept = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


class SherpaRuntime(GraphRuntime):
    """sherpa-onnx shows no logits, so its graphs are stepped here, and it only transcribes."""

    def __init__(self, model: Model, sessions: Sequence[Session], tokens: Path, threads: int) -> None:
        super().__init__(model, sessions)
        self.window_samples = _MOST_FRAMES * self.config.features.hop_samples
        self._paths = [*(model.checkpoint.path.with_name(session.file) for session in sessions), tokens]
        self._threads = threads
        self._library = extras.optional("sherpa_onnx")
        if self._library:
            self.description = f"sherpa-onnx {self._library.__version__}"

    def encode(self, features: Array) -> Encoded:
        encoder = self.sessions[0]
        return encoder.run(dict.fromkeys(encoder.inputs, features[None]), encoder.outputs[:2])

    def steps(self, encoded: Encoded) -> Step:
        decoder = self.sessions[1]
        caches, seen = _empty_caches(self.config, 1), 0

        def step(tokens: Sequence[int]) -> Array:
            nonlocal caches, seen
            given = _inputs(decoder.inputs, np.array([tokens]), caches, encoded, seen)
            logits, *caches = decoder.run(given, decoder.outputs[:3])
            seen += len(tokens)
            if logits.shape != (1, len(tokens), self.config.vocabulary):
                shape = (1, len(tokens), self.config.vocabulary)
                raise CannotRun(f"{decoder.file} gives logits of shape {logits.shape}, not {shape}")
            return logits[0, -1]

        return step

    @cached_property
    def _recogniser(self) -> Any:
        assert self._library is not None
        with model_errors():
            return self._library.OfflineRecognizer.from_whisper(
                *map(str, self._paths), language="", num_threads=self._threads or cores()
            )

    def most_dictated(self, sample_count: int) -> int:
        if self._library is None:
            return super().most_dictated(sample_count)
        frames = round(sample_count / self.config.features.hop_samples)
        return min(frames * _TOKENS_A_SECOND // _FRAMES_A_SECOND, self.most_tokens // 2)

    def dictate(self, samples: Array, language: str | None) -> Dictated:
        if self._library is None:
            return super().dictate(samples, language)
        recogniser = self._recogniser
        recogniser.config.model_config.whisper.language = self.language_of(language) or ""
        with model_errors(), _stderr_closed():
            recogniser.recognizer.set_config(recogniser.config)
            stream = recogniser.create_stream()
            stream.accept_waveform(self.sample_rate, samples[: self.window_samples])
            recogniser.decode_stream(stream)
            return _dictated(stream.result)


def _dictated(result: Any) -> Dictated:
    """Its attributes raise an error on a part of a character, which a token often is. Its JSON has them all."""
    try:
        written = str(result)
    except UnicodeDecodeError as error:
        written = error.object.decode(errors="replace")
    fields = json.loads(written, strict=False)
    return Dictated(fields["text"].strip(), len(fields["tokens"]))


def _tokens_beside(encoder: Path) -> Path:
    name = GraphName.of(encoder.name)
    own = encoder.with_name(f"{name.prefix if name else ''}{_TOKENS}")
    return own if own.is_file() or not encoder.with_name(_TOKENS).is_file() else encoder.with_name(_TOKENS)


class Sherpa(Consumer):
    name = "sherpa-onnx"
    short_frames = _SHORT_FRAMES
    hides_errors = True

    def __init__(self, encoder: Checkpoint, vocab: Path | None) -> None:
        """`vocab` serves if there is no table of tokens beside the graphs."""
        self._tokens = _tokens_beside(encoder.path)
        if not self._tokens.is_file() and vocab and vocab.suffix in (".txt", ".tiktoken"):
            self._tokens = vocab
        if not self._tokens.is_file():
            evidence = f"There is no {self._tokens.name} beside the graphs, and sherpa-onnx can't start without it."
            self.unreadable = [Divergence(self._tokens.name, "a missing file", "Copy the whole folder.", (evidence,))]
            return
        self.files = (self._tokens,)
        layer, cause = encoder.path.name, "wrong metadata"
        try:
            config = config_in(encoder.metadata)
            assert config.ids is not None
            layer, cause = self._tokens.name, "a damaged table of tokens"
            config = replace(config, tokenizer=read_tokens(self._tokens, config.ids))
        except UnreadableFiles as error:
            self.unreadable = [Divergence(layer, cause, "Export it again.", (str(error),))]
        else:
            self.model = Model(FAMILY, self.name, encoder, config, FrontEnd(), notes=(_NOTE,))

    def settings(self) -> Mapping[str, Setting]:
        return settings_of(self.model.config)

    def defects(self, wirings: Sequence[Wiring]) -> list[Divergence]:
        encoder, decoder = wirings
        faults = []
        for wiring, takes, gives in ((encoder, ["float32"], 2), (decoder, _DECODER_TYPES, 3)):
            file = wiring.checkpoint.path.name
            inputs = [value.dtype for value in wiring.inputs.values()]
            outputs = [value.dtype for value in wiring.outputs.values()]
            evidence = []
            if inputs != takes:
                evidence.append(f"{file} takes {some(inputs, 8)}, and sherpa-onnx gives it {some(takes, 8)}.")
            if outputs[:gives] != ["float32"] * gives:
                evidence.append(f"{file} gives {some(outputs)}, and sherpa-onnx reads {gives} outputs as float32.")
            faults += another_interface(file, evidence)
        return faults or self._other_sizes(encoder, decoder)

    def _other_sizes(self, encoder: Wiring, decoder: Wiring) -> list[Divergence]:
        """sherpa-onnx makes the features and the caches from the metadata."""
        config: Config = self.model.config
        (features,), (_, cache, *_) = encoder.inputs, decoder.inputs
        made = {
            (encoder, features): (1, config.features.mels, _SHORT_FRAMES),
            (decoder, cache): (config.decoder.layers, 1, config.decoder.positions, config.width),
        }
        evidence = tuple(
            f"The input {name} is {wiring.inputs[name]}, and sherpa-onnx will give it {shape}."
            for (wiring, name), shape in made.items()
            if not wiring.inputs[name].allows(shape)
        )
        fix = "Mend the sizes in the encoder's metadata, or export it again with the number of frames left free."
        return [Divergence(encoder.checkpoint.path.name, "another interface", fix, evidence)] if evidence else []

    def whole_text(self, tokens: Array, encoded: Sequence[Array], names: Collection[str]) -> Arrays:
        return _inputs(names, tokens, _empty_caches(self.model.config, len(tokens)), encoded, 0)

    def runtime(self, sessions: Sequence[Session], threads: int) -> GraphRuntime:
        return SherpaRuntime(self.model, sessions, self._tokens, threads)

    def on_trial(self, runtime: GraphRuntime) -> tuple[Encoded, Sequence[Array]]:
        features = np.random.default_rng(0).uniform(-1, 1, (self.model.config.features.mels, _SHORT_FRAMES))
        encoded = runtime.encode(features)
        return encoded, encoded
