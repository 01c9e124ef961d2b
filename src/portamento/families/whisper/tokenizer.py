"""Whisper's tokens, whichever file they came from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Tokenizer:
    pieces: tuple[bytes, ...] = field(repr=False)
    """The byte pairs, by id, which is their rank. They end before the end-of-text token."""
    added: Mapping[int, str] = field(default_factory=dict, repr=False, hash=False)
    """Every later token that the files name: the special ones, the timestamps, and any that a fine-tune added."""

    def text(self, tokens: Iterable[int]) -> str:
        """Tokens that the files don't name add nothing."""
        spelled = (self.pieces[n] if n < len(self.pieces) else self.added.get(n, "").encode() for n in tokens)
        return b"".join(spelled).decode(errors="replace")
