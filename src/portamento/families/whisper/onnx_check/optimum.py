"""Graphs with Optimum's inputs and outputs, as it and transformers.js call them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from portamento.backends.onnx.interface import another_interface
from portamento.backends.onnx.wiring import Wiring
from portamento.families.companions import find_preprocessor
from portamento.families.whisper.config import FAMILY, Config
from portamento.families.whisper.onnx_check.consumer import Consumer, GraphRuntime
from portamento.families.whisper.onnx_check.session import Session
from portamento.families.whisper.runtime import FEATURES, LOGITS, Step
from portamento.families.whisper.settings import settings_of
from portamento.families.whisper.transformers.reading import config_in
from portamento.model import Arrays, CannotRun, Divergence, FrontEnd, LoadOptions, Model, Setting
from portamento.model.decoder import Dictated, Encoded
from portamento.tensors import Array, Checkpoint

AUDIO = "encoder_hidden_states"
PAST, PRESENT = "past_key_values.", "present."

_ENCODED = "last_hidden_state"
_NEEDED = ("generation_config.json", "tokenizer.json", "tokenizer_config.json")  # by transformers.js


def _cache_names(config: Config) -> list[str]:
    layers, sides = range(config.decoder.layers), ("decoder", "encoder")
    return [f"{layer}.{side}.{part}" for layer in layers for side in sides for part in ("key", "value")]


def _inputs(tokens: Array, audio: Array, seen: int) -> Arrays:
    """All but the caches. Some versions of the exporter have inputs for the positions."""
    places = np.arange(seen, seen + tokens.shape[1])
    return {
        "input_ids": tokens,
        AUDIO: audio,
        "use_cache_branch": np.array([seen > 0]),
        "cache_position": places,
        "position_ids": np.broadcast_to(places, tokens.shape),
    }


def _empty_caches(config: Config, batch: int) -> Arrays:
    heads = config.decoder.heads
    nothing = np.zeros((batch, heads, 0, config.width // heads), np.float32)
    return {PAST + name: nothing for name in _cache_names(config)}


@dataclass(frozen=True)
class _Text:
    tokens: tuple[int, ...] = ()
    caches: Arrays = field(default_factory=dict)


@dataclass
class _Window:
    audio: Array
    begun: _Text | None = None
    """If texts may go on from an earlier one: the latest beginning, whose caches hold the audio's keys and values."""


class OptimumRuntime(GraphRuntime):
    def __init__(self, model: Model, sessions: Sequence[Session]) -> None:
        super().__init__(model, sessions)
        self._names = _cache_names(self.config)
        self._own_names = [name for name in self._names if ".decoder." in name]

    def encode(self, features: Array) -> Encoded:
        return _Window(self.sessions[0].run({FEATURES: features[None]}, [_ENCODED])[0])

    def _begin(self, audio: Array, tokens: Sequence[int]) -> tuple[Array, _Text]:
        session = self.sessions[1]
        has_caches = any(name.startswith(PAST) for name in self.sessions[-1].inputs)
        names = self._names if has_caches else []
        given = _inputs(np.array([tokens]), audio, 0) | _empty_caches(self.config, 1)
        logits, *present = session.run(given, [LOGITS, *(PRESENT + name for name in names)])
        return logits, _Text(tuple(tokens), {PAST + name: cache for name, cache in zip(names, present, strict=True)})

    def _extend(self, audio: Array, text: _Text, token: int) -> tuple[Array, _Text]:
        """The audio's keys and values stay those of the first step: later steps give none."""
        if not text.caches:
            return self._begin(audio, [*text.tokens, token])
        given = _inputs(np.array([[token]]), audio, len(text.tokens)) | text.caches
        logits, *present = self.sessions[-1].run(given, [LOGITS, *(PRESENT + name for name in self._own_names)])
        grown = {PAST + name: cache for name, cache in zip(self._own_names, present, strict=True)}
        return logits, _Text((*text.tokens, token), text.caches | grown)

    def steps(self, encoded: Encoded) -> Step:
        text = _Text()

        def step(tokens: Sequence[int]) -> Array:
            nonlocal text
            begun = encoded.begun
            if not text.tokens and begun and tuple(tokens[:-1])[: len(begun.tokens)] == begun.tokens:
                text, tokens = begun, tokens[len(begun.tokens) :]
            if not text.tokens:
                logits, text = self._begin(encoded.audio, tokens)
                encoded.begun = begun and text
            else:
                for token in tokens:  # most exports have no mask for several at once
                    logits, text = self._extend(encoded.audio, text, token)
            if logits.shape[2:] != (self.config.vocabulary,):
                raise CannotRun(f"its logits have shape {logits.shape}, for {self.config.vocabulary:,} tokens")
            return logits[0, -1].astype(np.float32, copy=False)

        return step

    def dictate(self, samples: Array, language: str | None) -> Dictated:
        """The text goes on from the step that detects its language, which spares projecting the audio again."""
        encoded = self.encode(self.features(samples))
        encoded.begun = _Text()
        return self.dictate_encoded(encoded, language)


class Optimum(Consumer):
    name = "Optimum"

    def __init__(self, encoder: Checkpoint, folder: Path, load_options: LoadOptions, built_by_us: bool) -> None:
        """`folder` has the JSON files."""
        config, remarks = config_in(folder, load_options)
        assumptions, notes = tuple(remarks.assumptions), tuple(remarks.notes)
        self.model = Model(FAMILY, "onnx", encoder, config, FrontEnd(), assumptions=assumptions, notes=notes)
        self.files = tuple(dict.fromkeys(remarks.files))
        self._flaws = remarks.defects
        self._folder = folder
        self._built_by_us = built_by_us

    def settings(self) -> Mapping[str, Setting]:
        settings = settings_of(self.model.config, in_transformers_files=True)
        stated = find_preprocessor(self._folder) is not None
        return {
            name: setting if stated or setting.part != "input" else replace(setting, presumed=True)
            for name, setting in settings.items()
        }

    def defects(self, wirings: Sequence[Wiring]) -> list[Divergence]:
        return (self._missing_files() or self._flaws) + self._other_interface(wirings[0])

    def _missing_files(self) -> list[Divergence]:
        """Anyone else's graphs may be meant for use with the source's files."""
        missing = [name for name in _NEEDED if not (self._folder / name).is_file()]
        if find_preprocessor(self._folder) is None:
            missing.append("preprocessor_config.json")
        if not missing or not self._built_by_us:
            return []
        evidence = f"The folder has no {' and no '.join(missing)}, which transformers.js needs."
        return [Divergence(missing[0], "a missing file", "Copy the whole folder, or export it again.", (evidence,))]

    def _other_interface(self, encoder: Wiring) -> list[Divergence]:
        config: Config = self.model.config
        file = encoder.checkpoint.path.name
        declared = encoder.inputs | encoder.outputs
        wanted = {
            FEATURES: (config.features.mels, config.features.frames),
            _ENCODED: (config.encoder.positions, config.width),
        }
        evidence = [
            f"{file} has an input {name}, which it is not given." for name in encoder.inputs if name != FEATURES
        ]
        for name, shape in wanted.items():
            if name not in declared:
                evidence.append(f"{file} has no {name}.")
            elif not declared[name].allows((1, *shape)):
                evidence.append(f"{file} has {name} of {declared[name]}, and the JSON files make each item {shape}.")
        return another_interface(file, evidence)

    def whole_text(self, tokens: Array, encoded: Sequence[Array], names: Collection[str]) -> Arrays:
        return _inputs(tokens, encoded[0], 0) | _empty_caches(self.model.config, len(tokens))

    def runtime(self, sessions: Sequence[Session], threads: int) -> GraphRuntime:
        return OptimumRuntime(self.model, sessions)

    def on_trial(self, runtime: GraphRuntime) -> tuple[Encoded, Sequence[Array]]:
        config: Config = self.model.config
        audio = np.random.default_rng(0).standard_normal((1, config.encoder.positions, config.width), np.float32)
        return _Window(audio), [audio]
