"""A model's word pieces, and the files that NeMo and the ONNX runtimes keep them in."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from portamento.errors import PortamentoError
from portamento.formats import sentencepiece
from portamento.formats.sentencepiece import PieceKind, SentencePieces
from portamento.model import Vocabulary
from portamento.model.vocabulary import WORD_START

MODEL_FILE = "tokenizer.model"
BLANK = "<blk>"
BYTE = re.compile(r"<0x[0-9A-F]{2}>")
"""How sentencepiece spells a letter that it has no piece for."""


@dataclass(frozen=True)
class Tokenizer:
    model: SentencePieces
    blank: int
    """After the pieces, unless a port has it wrong."""
    original: bytes = b""
    """The sentencepiece model that it was read from, if it was."""

    @classmethod
    def parse(cls, data: bytes, name: str) -> "Tokenizer":
        model = sentencepiece.parse(data, name)
        return cls(model, len(model.pieces), data)

    @property
    def model_bytes(self) -> bytes:
        return self.original or sentencepiece.serialise(self.model)

    def vocabulary(self) -> Vocabulary:
        return vocabulary_of([*self.model.texts, BLANK], self.blank)

    def table(self, target: str) -> str:
        """A line of `piece id` for each label."""
        texts = [*self.model.texts, BLANK]
        if spaced := [text for text in texts if text.split() != [text]]:
            raise PortamentoError(
                f"--to {target} can't hold the piece {spaced[0]!r}: its table of labels is cut at white space",
                "Use --to transformers or --to nemo.",
            )
        return "".join(f"{text} {index}\n" for index, text in enumerate(texts))

    def scores_listing(self) -> str:
        """sentencepiece's tokenizer.vocab."""
        return "".join(f"{piece.text}\t{piece.score:g}\n" for piece in self.model.pieces)

    def word_piece_listing(self) -> str:
        """NeMo's vocab.txt, which it asks for and doesn't use."""
        texts = (piece.text for piece in self.model.pieces if piece.kind not in (PieceKind.UNKNOWN, PieceKind.CONTROL))
        spelled = (text.removeprefix(WORD_START) if text.startswith(WORD_START) else f"##{text}" for text in texts)
        return "".join(f"{text or WORD_START}\n" for text in spelled)


class _Pieces(Vocabulary):
    """Joined as NeMo joins them."""

    @cached_property
    def _marks(self) -> set[str]:
        inner = "".join(token for token in self.tokens if not token.startswith((WORD_START, "<", "[")))
        return {char for char in inner if unicodedata.category(char).startswith("P")}

    def text(self, indices: Iterable[int]) -> str:
        spellings = map(self.spelling, indices)
        data = b"".join(bytes.fromhex(text[3:5]) if BYTE.fullmatch(text) else text.encode() for text in spellings)
        text = " ".join(data.decode(errors="replace").split())
        for mark in self._marks:
            text = text.replace(f" {mark}", mark)
        return text


def vocabulary_of(labels: Sequence[str], blank: int) -> Vocabulary:
    return _Pieces(tuple(labels), blank, None)
