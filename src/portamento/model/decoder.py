"""A model that hears a window of audio, and writes its text one token at a time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from portamento.model.runner import Arrays
from portamento.tensors import Array

Encoded = Any
"""What a decoder keeps of one window, in its runtime's own form."""


@dataclass(frozen=True)
class Prompt:
    """What a model is asked to write."""

    language: str | None = None
    """Its code, such as `zh`. None for a model that knows only one."""
    translate: bool = False
    timestamps: bool = False

    def __str__(self) -> str:
        words = ["translated" if self.translate else "transcribed"]
        if self.language:
            words.append(f"{'from' if self.translate else 'as'} {self.language}")
        if self.timestamps:
            words.append("with timestamps")
        return " ".join(words)


@dataclass(frozen=True)
class Dictated:
    text: str
    tokens: int
    """How many it took, without the opening and the end."""


class Decoder(ABC):
    description: str
    """The implementation, for the verdict: `CTranslate2 4.9.4`."""
    stand_in = False
    approximation = ""
    """What it computes in less than float32, in a few words. Empty if nothing."""
    leeway = 0.0
    """With an approximation: the most by which that moves its logits, as a share of their spread."""
    sample_rate: int
    window_samples: int
    end: int
    """The token that ends a text."""
    most_tokens: int
    """In one text, with its opening."""
    text_tokens: int
    """The tokens below this one are text, and the rest are special."""

    @abstractmethod
    def features(self, samples: Array) -> Array:
        """(mels, frames) for at most a window of samples, padded with silence."""

    @abstractmethod
    def network_inputs(self, features: Sequence[Array], tokens: Sequence[Sequence[int]]) -> Arrays:
        """A batch for the model's runner. The items' tokens are of one length."""

    @abstractmethod
    def encode(self, features: Array) -> Encoded:
        """Only the latest result has to stay valid."""

    @abstractmethod
    def prompts(self, encoded: Encoded) -> list[Prompt]:
        """How the model would take this window by itself, and then the other ways in which it can be asked."""

    @abstractmethod
    def opening(self, prompt: Prompt) -> list[int]:
        """The tokens that ask for it, as this runtime works them out."""

    @abstractmethod
    def forced(self, encoded: Encoded, opening: Sequence[int], written: Sequence[int]) -> Array:
        """Raw float32 logits of shape (written, vocabulary). Each row is what the model has before that token."""

    @abstractmethod
    def choose(self, logits: Array, written: Sequence[int], prompt: Prompt) -> int:
        """The token that its settings take from one row of logits, after those `written`."""

    @abstractmethod
    def decode(self, encoded: Encoded, prompt: Prompt, most: int) -> list[int]:
        """Greedily, with its cache: up to `most` tokens after the opening. The last is `end` if it got there."""

    @abstractmethod
    def text(self, tokens: Sequence[int]) -> str:
        """With timestamps, and without the other special tokens."""

    @abstractmethod
    def language_of(self, given: str | None) -> str | None:
        """The code for what --language says. Raises PortamentoError if the model doesn't have it."""

    @abstractmethod
    def most_dictated(self, sample_count: int) -> int:
        """The tokens after which `dictate` stops, whether or not all is said."""

    @abstractmethod
    def dictate(self, samples: Array, language: str | None) -> Dictated:
        """At most a window, greedily, through all that the runtime's users run: its features, prompt and tokenizer."""

    def transcribe(self, samples: Array, language: str | None) -> str:
        return self.dictate(samples, language).text
