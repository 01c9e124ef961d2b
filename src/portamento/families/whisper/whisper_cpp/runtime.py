"""Run a ggml file in whisper.cpp."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property, partial

from portamento.families.whisper.config import Generation
from portamento.families.whisper.ids import SpecialIds
from portamento.families.whisper.runtime import Step, WhisperRuntime
from portamento.families.whisper.standard import tokenizer_of
from portamento.families.whisper.whisper_cpp import library
from portamento.families.whisper.whisper_cpp.stored import contents_of
from portamento.model import Model
from portamento.model.decoder import Dictated, Encoded
from portamento.tensors import Array
from portamento.tensors.parallel import cores

_MOST_THREADS = 4  # whisper.cpp's default
_SPARE_TOKENS = 4
_SHORTEST_SECONDS = 0.1  # it writes nothing for less, and reads past the end of a very short clip

# On speech, whisper-tiny and -small reach 0.0053 in float16, and 0.07 when quantised.
_FLOAT16_LEEWAY = 0.02
_QUANTISED_LEEWAY = 0.2


def _ids(pipeline: library.Pipeline) -> SpecialIds:
    translate = pipeline.token("translate")
    languages = {code: token for code, token in pipeline.languages().items() if token < translate}
    return SpecialIds(
        end=pipeline.token("eot"),
        start=pipeline.token("sot"),
        translate=translate,
        transcribe=pipeline.token("transcribe"),
        previous=pipeline.token("prev"),
        no_speech=pipeline.token("prev") + 1,  # the binding doesn't give it
        no_timestamps=pipeline.token("not"),
        languages=languages if pipeline.multilingual else {},
    )


class InWhisperCpp(WhisperRuntime):
    def __init__(self, model: Model, threads: int) -> None:
        contents = contents_of(model)
        self._path = model.checkpoint.path
        # Its threads spin while they wait for each other, so one that has to share a core stalls them all.
        self._threads = threads or min(max(cores() - 1, 1), _MOST_THREADS)
        self._pipeline = library.Pipeline(self._path, self._threads)
        ids = _ids(self._pipeline)
        # What its own search never writes. It suppresses no text but a first space.
        generation: Generation = replace(
            model.config.generation,
            suppressed=tuple(range(ids.start, ids.first_timestamp)),
            suppressed_first=(contents.tokens.index(b" "), ids.end),
        )
        super().__init__(replace(model.config, generation=generation), ids, cache(partial(tokenizer_of, model)))
        self.description = f"whisper.cpp {library.version()}"
        self.approximation = "float16 activations, GELU table and caches"
        self.leeway = _FLOAT16_LEEWAY
        if any(kind.quantised for kind in contents.types.values()):
            self.approximation = "8-bit activations, and a float16 GELU table and caches"
            self.leeway = _QUANTISED_LEEWAY

    @cached_property
    def _network(self) -> library.NativeNetwork:
        return library.NativeNetwork(self._path, self._threads)

    def encode(self, features: Array) -> Encoded:
        self._network.encode(features)
        return self._network

    def steps(self, encoded: Encoded) -> Step:
        past = 0

        def step(tokens: Sequence[int]) -> Array:
            nonlocal past
            logits: Array = encoded.logits(tokens, past)
            past += len(tokens)
            return logits

        return step

    def most_dictated(self, sample_count: int) -> int:
        return self.most_tokens // 2 - _SPARE_TOKENS

    def dictate(self, samples: Array, language: str | None) -> Dictated:
        if samples.size < _SHORTEST_SECONDS * self.sample_rate:
            return Dictated("", 0)
        generation = self.config.generation
        language = (language or generation.language) if self.ids.languages else "en"
        return self._pipeline.dictate(samples, language, generation.translate)
