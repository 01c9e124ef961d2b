"""What a model's output columns mean."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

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

    @cached_property
    def _speller(self) -> tuple[dict[str, int], Callable[[str], str], str, int]:
        """Each spelling's token, the case that they are in, what a text starts with, and the longest's length."""
        ids = {spelling: index for index in range(len(self.tokens)) if (spelling := self.spelling(index))}
        letters = "".join(ids)
        recase = str.lower if letters.islower() else str.upper if letters.isupper() else str
        return (
            ids,
            recase,
            " " * any(key.startswith(" ") and len(key) > 1 for key in ids),
            max(map(len, ids), default=1),
        )

    def encode(self, text: str) -> list[int]:
        """The longest tokens that spell the text, in the vocabulary's own case. What none spells is left out."""
        ids, recase, lead, longest = self._speller
        text, start = lead + " ".join(recase(text).split()), 0
        found: list[int] = []
        while start < len(text):
            size = next((n for n in range(longest, 0, -1) if text[start : start + n] in ids), 0)
            found += [ids[text[start : start + size]]] if size else []
            start += size or 1
        return found
