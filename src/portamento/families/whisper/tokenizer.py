"""Whisper's tokens, whichever file they came from."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

# A byte-level tokenizer's files spell each byte as one visible character.
_VISIBLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
_LETTER_OF = {byte: 256 + n for n, byte in enumerate(byte for byte in range(256) if byte not in _VISIBLE)}
_BYTE_OF = {letter: byte for byte, letter in _LETTER_OF.items()} | dict.fromkeys(_LETTER_OF, 0xFFFD)

_HIDDEN = {"hidden": True}  # too long for a report


def spelling_of(piece: bytes) -> str:
    """As vocab.json has it: `Ġthe` for b" the"."""
    return piece.decode("latin-1").translate(_LETTER_OF)


def piece_of(spelling: str) -> bytes:
    """A token with any other character than those stands for its own text, as it does in `tokenizers`."""
    try:
        return spelling.translate(_BYTE_OF).encode("latin-1")
    except UnicodeEncodeError:
        return spelling.encode(errors="replace")


@dataclass(frozen=True)
class Tokenizer:
    pieces: tuple[bytes, ...] = field(repr=False, metadata=_HIDDEN)
    """The byte pairs, by id, which is their rank. They end before the end-of-text token."""
    added: Mapping[int, str] = field(default_factory=dict, repr=False, hash=False, metadata=_HIDDEN)
    """Every later token that the files name: the special ones, the timestamps, and any that a fine-tune added."""
    late_pieces: frozenset[int] = field(default=frozenset(), repr=False, compare=False, metadata=_HIDDEN)
    """Those of `added` that are byte pairs too, and are spelled as such."""
    files: tuple[Path, ...] = field(default=(), compare=False)
    """What it was read from, if those are a tokenizer's own files."""
    in_one_file: bool = field(default=False, compare=False, metadata=_HIDDEN)
    """The first of those is a tokenizer.json that has every token. Some runtimes read no other."""

    @property
    def size(self) -> int:
        return max(self.added, default=len(self.pieces) - 1) + 1

    def bytes_of(self, token: int) -> bytes:
        """Empty for one that the files don't name."""
        if token < len(self.pieces):
            return self.pieces[token]
        name = self.added.get(token, "")
        return piece_of(name) if token in self.late_pieces else name.encode(errors="replace")

    def spellings(self, count: int) -> list[str]:
        """The first `count` tokens, as vocab.json has them. One that has no name is given one."""
        later = (self.added.get(token, f"<|unused_{token}|>") for token in range(len(self.pieces), count))
        return [*map(spelling_of, self.pieces[:count]), *later]

    def text(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")
