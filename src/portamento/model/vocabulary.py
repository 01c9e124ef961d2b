"""What a model's output columns mean."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

WORD_START = "▁"  # sentencepiece's mark

_ROLES = (
    r"pad(ding)?|unk(nown)?|oov|(ctc_)?blank|blk|b|eps(ilon)?|ctc|none|space|star|/?s|[bse]os|sos/eos|start|end|cls|sep"
    r"|mask|(unused|extra_id_|dummy)\d*"
)
_SPECIAL = re.compile(rf"<({_ROLES})>|<\|[^<>\s]+\|>|\[(PAD|UNK|BLANK|CLS|SEP|MASK)\]", re.IGNORECASE)
_EVENT = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
# What transformers' clean_up_tokenization_spaces joins to the word before, in its order.
_JOINED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


def is_special(token: str) -> bool:
    """A token that stands for nothing that was heard. Others in brackets, such as <laugh>, are part of the text."""
    return _SPECIAL.fullmatch(token) is not None


@dataclass(frozen=True)
class TextStyle:
    """How tokens are joined into a transcript. It moves no word in time."""

    spaced: bool = False
    """The tokens are phonemes, and are written apart, since t and ʃ are not tʃ."""
    space: str = " "
    """What is written between words."""
    tidied: bool = False
    """No space is left before punctuation and English contractions."""

    def join(self, spellings: Iterable[str]) -> str:
        between_tokens = " " if self.spaced else ""
        text = self.space.join(between_tokens.join(spellings).split())
        for ending in _JOINED if self.tidied else ():
            text = text.replace(ending, ending.strip())
        return text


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
    style: TextStyle = TextStyle()

    def spelling(self, index: int) -> str:
        """What a token adds to a transcript: nothing, for the blank and for special tokens."""
        token = self.tokens[index]
        if index == self.blank or (is_special(token) and token != self.delimiter):
            return ""
        text = " " if token == self.delimiter else token.replace(WORD_START, " ")
        return text.lower() if self.lower_case else text

    def text(self, indices: Iterable[int]) -> str:
        return self.style.join(map(self.spelling, indices))

    @cached_property
    def _speller(self) -> tuple[dict[str, int], Callable[[str], str], str, int]:
        """Each spelling's token, the case that they are in, what a text starts with, and the longest's length."""
        ids = {spelling: index for index in range(len(self.tokens)) if (spelling := self.spelling(index))}
        letters = "".join(spelling for spelling in ids if not _EVENT.fullmatch(spelling))
        recase = str.lower if letters.islower() else str.upper if letters.isupper() else str
        ids = {recase(spelling): index for spelling, index in ids.items()}
        return (
            ids,
            recase,
            " " if any(key.startswith(" ") and len(key) > 1 for key in ids) else "",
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
