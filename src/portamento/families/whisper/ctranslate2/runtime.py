"""Run a Whisper model in CTranslate2 itself, and from samples to text in faster-whisper."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from itertools import takewhile
from typing import Any

import ctranslate2
import numpy as np
from faster_whisper.tokenizer import Tokenizer as TheirTokenizer

from portamento.families.whisper.ctranslate2.names import STORED_OUTPUT_LAYER
from portamento.families.whisper.ctranslate2.network import has_the_early_gelu
from portamento.families.whisper.ctranslate2.starting import CannotStart, compute_type, started
from portamento.families.whisper.ids import TIMESTAMPS, SpecialIds
from portamento.families.whisper.runtime import NOT_SPEECH, Step, WhisperRuntime
from portamento.families.whisper.standard import tokenizer_of
from portamento.families.whisper.token_names import code_in
from portamento.model import CannotRun, Model, Prompt
from portamento.model.decoder import Dictated, Encoded
from portamento.model.runner import model_errors
from portamento.tensors import Array

# Each leeway is three times the worst seen on whisper-tiny and whisper-base. int16 is given int8's.
_APPROXIMATIONS = {"int8_float32": ("8-bit activations", 0.65), "int16": ("16-bit activations", 0.65)}
_EARLY_GELU = ("the tanh GELU in its decoder", 0.015)
_ANY_TEXT = 0
_ROWS_PER_UNKNOWN = 4


def _ids_of(whisper: Any, model: Model) -> SpecialIds:
    """As faster-whisper looks them up."""
    names = TheirTokenizer(whisper.hf_tokenizer, multilingual=False)
    special = (names.eot, names.sot, names.translate, names.transcribe, names.sot_prev, names.no_speech)
    codes = whisper.supported_languages if whisper.model.is_multilingual else []
    named = {code: whisper.hf_tokenizer.token_to_id(f"<|{code}|>") for code in codes}
    languages = dict(sorted(((code, token) for code, token in named.items() if token is not None), key=lambda x: x[1]))
    every = (*special, names.no_timestamps, names.sot_lm, *languages.values())
    if not all(token is not None and token < model.config.vocabulary for token in every):
        raise CannotStart(
            f"faster-whisper's tokenizer for {model.checkpoint.path} lacks that model's special tokens",
            "Put the model's own tokenizer.json in the folder.",
        )
    return SpecialIds(*special, no_timestamps=names.no_timestamps, languages=languages)


class InCTranslate2(WhisperRuntime):
    def __init__(self, model: Model, threads: int) -> None:
        self._model = model
        self._whisper = started(model, threads)
        self._whisper.max_length = min(self._whisper.max_length, model.config.decoder.positions)
        super().__init__(model.config, _ids_of(self._whisper, model), cache(partial(tokenizer_of, model)))
        self.description = f"CTranslate2 {ctranslate2.__version__}"
        exact = _EARLY_GELU if has_the_early_gelu(model.checkpoint) else ("", 0.0)
        self.approximation, self.leeway = _APPROXIMATIONS.get(compute_type(model), exact)

    def encode(self, features: Array) -> Encoded:
        with model_errors():
            batch = np.ascontiguousarray(features[None], np.float32)
            return self._whisper.model.encode(ctranslate2.StorageView.from_array(batch))

    def detect_language(self, encoded: Encoded) -> str:
        with model_errors():
            likeliest, _ = self._whisper.model.detect_language(encoded)[0][0]
        return code_in(likeliest)

    def _generate(
        self, encoded: Encoded, opening: Sequence[int], text: Sequence[int], most: int, **options: Any
    ) -> Any:
        """Greedily, for `most` tokens after the opening, of which `text` is forced."""
        # It stops at half of max_length, and where the opening and the text together come to it.
        max_length = max(2 * most, most + len(opening) - 1)
        with model_errors():
            prompts = [[*opening, *text]]
            return self._whisper.model.generate(encoded, prompts, beam_size=1, max_length=max_length, **options)[0]

    def decode(self, encoded: Encoded, prompt: Prompt, most: int) -> list[int]:
        opening = self.opening(prompt)
        most = min(most, self.most_tokens - len(opening))
        if most < 1:
            return []
        suppressed = list(self.config.generation.suppressed or ())
        written: list[int] = self._generate(encoded, opening, (), most, suppress_tokens=suppressed).sequences_ids[0]
        return [*written, self.end][:most]

    def forced(self, encoded: Encoded, opening: Sequence[int], written: Sequence[int]) -> Array:
        # It takes special tokens at the start of a text for part of the opening, and gives no logits before those.
        special = list(takewhile(lambda token: self.ids.start <= token <= self.ids.no_timestamps, written))
        rows = [self._rows(encoded, [*opening, *special[:count]], [_ANY_TEXT]) for count in range(len(special))]
        if text := written[len(special) :]:
            rows.append(self._rows(encoded, [*opening, *special], text))
        return np.concatenate(rows)

    def _rows(self, encoded: Encoded, opening: Sequence[int], text: Sequence[int]) -> Array:
        raw = {"return_logits_vocab": True, "suppress_blank": False, "suppress_tokens": []}
        # The last token is never heard, and if it were the end, the runtime would choose another.
        steps = self._generate(encoded, opening, [*text[:-1], _ANY_TEXT], len(text), **raw).logits[0]
        if len(steps) < len(text):
            raise CannotRun(f"it gives logits for {len(steps)} of {len(text)} forced tokens")
        rows = np.stack([np.array(step).reshape(-1)[: self.config.vocabulary] for step in steps[: len(text)]])
        if opening[-1] != self.ids.no_timestamps:
            mixture = self._no_timestamps_mixture
            rows[:, self.ids.no_timestamps] = rows[:, : mixture.size] @ mixture
        return rows

    @cached_property
    def _no_timestamps_mixture(self) -> Array:
        """With timestamps on, CTranslate2 always masks the one logit of <|notimestamps|>.

        The output layer has far more rows than columns. So that token's row is a mixture of the first rows, and its
        logit is the same mixture of their logits.
        """
        weight = self._model.checkpoint[STORED_OUTPUT_LAYER].read()
        known = weight[: min(_ROWS_PER_UNKNOWN * self.config.width, self.ids.no_timestamps)].astype(np.float64)
        return np.linalg.lstsq(known.T, weight[self.ids.no_timestamps].astype(np.float64), rcond=None)[0]

    def steps(self, encoded: Encoded) -> Step:
        """CTranslate2 keeps no cache between calls, so each step runs the whole text."""
        heard: list[int] = []

        def step(tokens: Sequence[int]) -> Array:
            heard.extend(tokens)
            return np.asarray(self.forced(encoded, heard[:1], [*heard[1:], _ANY_TEXT])[-1])

        return step

    def most_dictated(self, sample_count: int) -> int:
        return int(self._whisper.max_length) // 2

    def dictate(self, samples: Array, language: str | None) -> Dictated:
        generation = self.config.generation
        # A timestamp would send it back to that time, and a broken model's <|0.00|> would do so for ever.
        timestamps = range(self.ids.first_timestamp, self.config.vocabulary)[:TIMESTAMPS]
        with model_errors():
            lazy_segments, _ = self._whisper.transcribe(
                samples[: self.window_samples].astype(np.float32),
                language=self.language_of(language or generation.language),
                task="translate" if generation.translate else "transcribe",
                beam_size=1,
                temperature=0.0,
                without_timestamps=True,
                suppress_tokens=[NOT_SPEECH, *timestamps],
                condition_on_previous_text=False,
                vad_filter=False,
                no_speech_threshold=None,
                log_prob_threshold=None,
                compression_ratio_threshold=None,
            )
            segments = list(lazy_segments)
        text = "".join(segment.text for segment in segments)
        return Dictated(text.strip(), sum(len(segment.tokens) for segment in segments))
