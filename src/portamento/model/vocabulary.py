"""What a model's output columns mean."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

WORD_START = "▁"  # sentencepiece's mark

_SPECIAL = re.compile(r"<[^<>\s]+>|\[(PAD|UNK|BLANK|CLS|SEP|MASK)\]", re.IGNORECASE)


def is_special(token: str) -> bool:
    return _SPECIAL.fullmatch(token) is not None


@dataclass(frozen=True)
class Vocabulary:
    tokens: tuple[str, ...]
    blank: int
    delimiter: str | None = "|"
    """The token that stands for a space."""
    lower_case: bool = False
    """Text is lower-cased after decoding."""
    conflict: str = ""
    """How the model's own files disagree about the blank, if they do."""

    def spelling(self, index: int) -> str:
        """What a token adds to a transcript: nothing, for the blank and for special tokens."""
        token = self.tokens[index]
        if index == self.blank or (is_special(token) and token != self.delimiter):
            return ""
        text = " " if token == self.delimiter else token.replace(WORD_START, " ")
        return text.lower() if self.lower_case else text

    def text(self, indices: Iterable[int]) -> str:
        return " ".join("".join(map(self.spelling, indices)).split())
