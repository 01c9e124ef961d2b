"""What a decoder makes of one window of speech."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from portamento.errors import PortamentoError
from portamento.model import Decoder, Prompt
from portamento.model.decoder import Encoded
from portamento.tensors import Array


@dataclass(frozen=True)
class Text:
    """Tokens to force on a model."""

    name: str
    prompt: Prompt
    opening: list[int]
    written: list[int]


class WindowDecoding:
    """One decoder on one window. Its encoder runs once, and only if it is needed."""

    def __init__(self, decoder: Decoder, features: Array) -> None:
        self.decoder = decoder
        self.features = features
        self._forced: dict[str, Array] = {}

    @cached_property
    def encoded(self) -> Encoded:
        return self.decoder.encode(self.features)

    def writes(self, name: str, prompt: Prompt, most: int) -> Text:
        return Text(name, prompt, self.decoder.opening(prompt), self.decoder.decode(self.encoded, prompt, most))

    def logits(self, text: Text) -> Array:
        """(written, vocabulary)."""
        if text.name not in self._forced:
            self._forced[text.name] = self.decoder.forced(self.encoded, text.opening, text.written)
        return self._forced[text.name]


def spelled(decoder: Decoder, tokens: Sequence[int]) -> str:
    """By their ids, where the model has no tokenizer."""
    try:
        return decoder.text(tokens)
    except PortamentoError:
        return " ".join(map(str, tokens))
