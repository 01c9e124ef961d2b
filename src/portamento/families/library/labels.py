"""What the columns of a transformers CTC model mean, and how its tokenizer joins them into text."""

import inspect
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from portamento.families.companions import has_tokenizer
from portamento.families.library.processors import load_tokenizer
from portamento.families.wav2vec2 import tokenizer_files, transformers_files
from portamento.model import LoadOptions, Vocabulary
from portamento.model.vocabulary import WORD_START
from portamento.speech.vocabularies import from_tokens, read_tokens

_BYTE_LEVEL_SPACE = "Ġ"


def vocabulary_of(folder: Path | None, config: Mapping[str, Any], load_options: LoadOptions) -> Vocabulary | None:
    """None if its labels aren't known. Raises CannotRun or a PortamentoError if its tokenizer can't be read."""
    labels, blank = config.get("vocab_size"), config.get("pad_token_id")
    own = folder is not None and has_tokenizer(folder)
    if not isinstance(labels, int):
        return None
    if load_options.vocab and not (own and load_options.gaps_only):
        return from_tokens(read_tokens(load_options.vocab, labels))
    if folder is None or not own:
        return None
    if (folder / "vocab.json").is_file() and not (folder / "tokenizer.json").is_file():
        arguments = transformers_files.tokenizer_arguments(folder)
        if tokenizer_files.class_of(arguments) in (tokenizer_files.CHARACTERS, tokenizer_files.PHONEMES):
            return tokenizer_files.read_vocabulary(folder, arguments, labels, blank)
    return _of_pieces(load_tokenizer(folder), labels, blank)


def _of_pieces(tokenizer: Any, labels: int, loss_blank: Any) -> Vocabulary | None:
    """Pieces may be bytes, or be marked in any way, so the tokenizer itself writes the text."""
    blank = next((index for index in (tokenizer.pad_token_id, loss_blank) if index in range(labels)), None)
    if blank is None:
        return None
    by_id = {index: token for token, index in tokenizer.get_vocab().items()}
    tokens = (by_id.get(index, f"<unused{index}>").replace(_BYTE_LEVEL_SPACE, WORD_START) for index in range(labels))
    # Repeats have been merged by the time that it gets them, and those that are left were both said.
    merges = "group_tokens" in inspect.signature(tokenizer._decode).parameters
    options = {"group_tokens": False} if merges else {}

    class Pieces(Vocabulary):
        def text(self, indices: Iterable[int]) -> str:
            known = [int(index) for index in indices if index != self.blank and index in by_id]
            return " ".join(tokenizer.decode(known, skip_special_tokens=True, **options).split())

    return Pieces(tuple(tokens), blank, None)
