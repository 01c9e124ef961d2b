"""What running openai-whisper and mlx-whisper have in common: one is a translation of the other."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

from portamento.families.whisper.config import Config
from portamento.families.whisper.ids import SpecialIds
from portamento.families.whisper.runtime import NOT_SPEECH, WhisperRuntime
from portamento.families.whisper.standard import tokenizer_of
from portamento.model import Model, Prompt
from portamento.model.decoder import Dictated
from portamento.model.runner import model_errors
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32


def _ids_of(tokenizer: Any, multilingual: bool) -> SpecialIds:
    languages = sorted(zip(tokenizer.all_language_tokens, tokenizer.all_language_codes, strict=True))
    return SpecialIds(
        end=tokenizer.eot,
        start=tokenizer.sot,
        translate=tokenizer.translate,
        transcribe=tokenizer.transcribe,
        previous=tokenizer.sot_prev,
        no_speech=tokenizer.no_speech,
        no_timestamps=tokenizer.no_timestamps,
        languages={code: token for token, code in languages} if multilingual else {},
    )


class PackageRuntime(WhisperRuntime):
    def __init__(self, model: Model, get_tokenizer: Callable[..., Any]) -> None:
        """`get_tokenizer` is the package's, with the arguments that the package gives it for this model."""
        config: Config = model.config
        assert config.ids is not None
        self._get_tokenizer = get_tokenizer
        # With --vocab, the user has said that the package's tokenizer is not the model's.
        self._has_its_own_tokenizer = config.tokenizer is not None
        with model_errors():
            own = get_tokenizer()
            ids = config.ids if self._has_its_own_tokenizer else _ids_of(own, own.language is not None)
            special = (ids.start, ids.translate, ids.transcribe, own.sot_lm, ids.previous, ids.no_speech)
            generation = replace(
                config.generation,
                suppressed=(*own.non_speech_tokens, *special),
                suppressed_first=(*own.encode(" "), ids.end),
            )
        super().__init__(replace(config, generation=generation), ids, cache(partial(tokenizer_of, model)))

    @abstractmethod
    def run_transcribe(self, samples: Array, **options: Any) -> Any:
        """The package's `transcribe`."""

    def opening(self, prompt: Prompt) -> list[int]:
        if self._has_its_own_tokenizer:
            return super().opening(prompt)
        task = "translate" if prompt.translate else "transcribe"
        tokenizer = self._get_tokenizer(language=self.language_of(prompt.language), task=task)
        return list(tokenizer.sot_sequence if prompt.timestamps else tokenizer.sot_sequence_including_notimestamps)

    def most_dictated(self, sample_count: int) -> int:
        return super().most_dictated(sample_count) if self._has_its_own_tokenizer else self.most_tokens // 2

    def dictate(self, samples: Array, language: str | None) -> Dictated:
        if self._has_its_own_tokenizer:
            return super().dictate(samples, language)
        # A timestamp would send it back to that time, and a broken model's <|0.00|> would do so for ever.
        timestamps = range(self.ids.first_timestamp, self.config.vocabulary)
        with model_errors():
            result = self.run_transcribe(
                samples[: self.window_samples].astype(FLOAT32),
                language=language,
                temperature=0.0,
                without_timestamps=True,
                suppress_tokens=[NOT_SPEECH, *timestamps],
                no_speech_threshold=None,
            )
        return Dictated(str(result["text"]).strip(), sum(len(segment["tokens"]) for segment in result["segments"]))
