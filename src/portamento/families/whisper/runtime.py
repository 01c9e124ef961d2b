"""A Whisper model in some runtime. Each gives its network a step at a time, and overrides what it does by itself."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from portamento.errors import PortamentoError, some, suggest
from portamento.families.whisper.config import Config
from portamento.families.whisper.ids import TIMESTAMP_SECONDS, TIMESTAMPS, SpecialIds
from portamento.families.whisper.languages import language_code
from portamento.families.whisper.search import allowed_scores
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.model import Arrays, Decoder, Prompt
from portamento.model.decoder import Dictated, Encoded
from portamento.speech.log_mel import log_mel
from portamento.tensors import Array

FEATURES, TOKENS, LOGITS = "input_features", "decoder_input_ids", "logits"
"""What every runner of the family calls its inputs and its output, as transformers does."""

NOT_SPEECH = -1
"""In `suppress_tokens`, for openai-whisper and the packages that follow it: their own list."""

Step = Callable[[Sequence[int]], Array]
"""Takes the next tokens of one text, and gives the float32 logits after the last of them."""


class WhisperRuntime(Decoder):
    def __init__(self, config: Config, ids: SpecialIds, tokenizer: Callable[[], Tokenizer]) -> None:
        """`ids` are those that the runtime itself reports, where it can be asked."""
        self.config = config
        self.ids = ids
        self._tokenizer = tokenizer
        self.sample_rate = config.features.sample_rate
        self.window_samples = config.features.window_samples
        self.end = ids.end
        self.text_tokens = ids.end
        self.most_tokens = config.decoder.positions

    @abstractmethod
    def steps(self, encoded: Encoded) -> Step:
        """Begins a text, with an empty cache."""

    def features(self, samples: Array) -> Array:
        return log_mel(samples, self.config.features)

    def network_inputs(self, features: Sequence[Array], tokens: Sequence[Sequence[int]]) -> Arrays:
        return {FEATURES: np.stack(features), TOKENS: np.array(tokens, np.int64)}

    def detect_language(self, encoded: Encoded) -> str:
        scores = self.steps(encoded)([self.ids.start])
        return max(self.ids.languages, key=lambda code: scores[self.ids.languages[code]])

    def prompt_for(self, encoded: Encoded, language: str | None) -> Prompt:
        if not self.ids.languages:
            return Prompt()
        generation = self.config.generation
        return Prompt(language or generation.language or self.detect_language(encoded), generation.translate)

    def prompts(self, encoded: Encoded) -> list[Prompt]:
        own = self.prompt_for(encoded, None)
        prompts = [own]
        if self.ids.first_timestamp + TIMESTAMPS <= self.config.vocabulary:
            prompts.append(Prompt(own.language, own.translate, timestamps=True))
        others = [code for code in self.ids.languages if code not in (own.language, "en")]
        if others:
            # The task's token is ignored for English, where translating is transcribing.
            prompts += [Prompt(others[0]), Prompt(others[0], translate=True)]
        return list(dict.fromkeys(prompts))

    def opening(self, prompt: Prompt) -> list[int]:
        self.language_of(prompt.language)
        return self.ids.opening(prompt)

    def forced(self, encoded: Encoded, opening: Sequence[int], written: Sequence[int]) -> Array:
        step = self.steps(encoded)
        return np.stack([step(opening), *(step([token]) for token in written[:-1])])

    def choose(self, logits: Array, written: Sequence[int], prompt: Prompt) -> int:
        return int(allowed_scores(logits, written, prompt.timestamps, self.ids, self.config.generation).argmax())

    def decode(self, encoded: Encoded, prompt: Prompt, most: int) -> list[int]:
        step, opening = self.steps(encoded), self.opening(prompt)
        written: list[int] = []
        while len(written) < min(most, self.most_tokens - len(opening)) and written[-1:] != [self.end]:
            written.append(self.choose(step(written[-1:] or opening), written, prompt))
        return written

    def text(self, tokens: Sequence[int]) -> str:
        first = self.ids.first_timestamp
        text = ""
        run: list[int] = []
        for token in tokens:
            if first <= token < first + TIMESTAMPS:
                text += f"{self._tokenizer().text(run)}<|{(token - first) * TIMESTAMP_SECONDS:.2f}|>"
                run = []
            elif not self.end <= token < first:
                run.append(token)
        return (text + self._tokenizer().text(run)).strip()

    def language_of(self, given: str | None) -> str | None:
        if given is None:
            return None
        code = given.strip().lower()
        if code not in self.ids.languages:
            code = language_code(given)
        if code in self.ids.languages:
            return code
        if self.ids.languages:
            raise PortamentoError(
                f"this model has no language {given}",
                suggest(code, self.ids.languages),
                f"Give its code: {some(self.ids.languages, 12)}.",
            )
        if code != "en":
            raise PortamentoError(f"this model knows only English, and not {given}", "Leave --language out.")
        return None

    def most_dictated(self, sample_count: int) -> int:
        return self.most_tokens - len(self.ids.opening(Prompt(next(iter(self.ids.languages), None))))

    def dictate(self, samples: Array, language: str | None) -> Dictated:
        return self.dictate_encoded(self.encode(self.features(samples)), language)

    def dictate_encoded(self, encoded: Encoded, language: str | None) -> Dictated:
        written = self.decode(encoded, self.prompt_for(encoded, language), self.most_tokens)
        return Dictated(self.text(written), len(written) - written.count(self.end))
