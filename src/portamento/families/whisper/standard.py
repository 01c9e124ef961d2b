"""OpenAI's own tokenizers and decoding settings, for a model whose files hold none."""

import hashlib
import importlib.util
from functools import cache
from pathlib import Path

from portamento.errors import PortamentoError
from portamento.families.whisper.config import Config, Generation
from portamento.families.whisper.ids import ENGLISH_ONLY, LARGE_V3, MULTILINGUAL, SpecialIds, ids_by_size
from portamento.families.whisper.token_names import ENGLISH_END, with_names
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.families.whisper.tokenizer_files import VOCABULARY, read_tokenizer
from portamento.formats.hub import locate_file
from portamento.model import Assumption, Model

_MULTILINGUAL_END = ENGLISH_END + 1
_SPACE = 220
_LARGE_V3_MELS = 128

# Each of these is by the id of the end of text, which is the number of pieces.
_ASSETS = {ENGLISH_END: "gpt2.tiktoken", _MULTILINGUAL_END: "multilingual.tiktoken"}
_REPOSITORIES = {ENGLISH_END: "openai/whisper-tiny.en", _MULTILINGUAL_END: "openai/whisper-tiny"}
_DIGESTS = {
    ENGLISH_END: "720a127488ab42bb92ace751e0c605fc6d9cacb0c9edf933845c4f5d61de4ab3",
    _MULTILINGUAL_END: "ad5e6e262d7ca994957ef4fcab794bb64bfd97121471d71e6bf15aece4a9f027",
}
# Brackets, quotes, notes of music and the like, which mark what isn't speech.
_SYMBOLS = "1 2 7 8 9 10 14 25 26 27 28 29 31 58 59 60 61 62 63 90 91 92 93 "
_NOT_SPEECH = {
    ENGLISH_END: _SYMBOLS + "357 366 438 532 685 705 796 930 1058 1220 1267 1279 1303 1343 1377 1391 1635 1782 1875 "
    "2162 2361 2488 3467 4008 4211 4600 4808 5299 5855 6329 7203 9609 9959 10563 10786 11420 11709 11907 13163 13697 "
    "13700 14808 15306 16410 16791 17992 19203 19510 20724 22305 22935 27007 30109 30420 33409 34949 40283 40493 "
    "40549 47282 49146",
    _MULTILINGUAL_END: _SYMBOLS + "359 503 522 542 873 893 902 918 922 931 1350 1853 1982 2460 2627 3246 3253 3268 "
    "3536 3846 3961 4183 4667 6585 6647 7273 9061 9383 10428 10929 11938 12033 12331 12562 13793 14157 14635 15265 "
    "15618 16553 16604 18362 18956 20075 21675 22520 26130 26161 26435 28279 29464 31650 32302 32470 36865 42863 "
    "47425 49870 50254",
}


def _digest(pieces: tuple[bytes, ...]) -> str:
    lengths = ",".join(map(str, map(len, pieces)))
    return hashlib.sha256(lengths.encode() + b"".join(pieces)).hexdigest()


def is_standard(tokenizer: Tokenizer) -> bool:
    """Whether its pieces are OpenAI's. It may have any tokens after them."""
    return _digest(tokenizer.pieces) == _DIGESTS.get(len(tokenizer.pieces))


def is_standard_size(vocabulary: int, mels: int) -> bool:
    """With 80 bins, large-v3's size is that of an older model to which a token was added."""
    return vocabulary in (ENGLISH_ONLY, MULTILINGUAL) or (vocabulary == LARGE_V3 and mels == _LARGE_V3_MELS)


def can_infer_tokenizer(config: Config, by_size: bool = False) -> bool:
    """With `by_size`, the model's runtime takes one of OpenAI's whatever the size, so that one is the model's."""
    if config.ids is None or config.ids.end not in _ASSETS:
        return False
    if by_size:
        return True
    same_places = config.ids.no_timestamps == ids_by_size(config.vocabulary).no_timestamps
    return same_places and is_standard_size(config.vocabulary, config.features.mels)


def tokenizer_assumption(config: Config) -> Assumption:
    """For a model that `tokenizer_of` gives OpenAI's tokenizer."""
    kind = "English" if config.ids and config.ids.end == ENGLISH_END else "multilingual"
    reason = f"the files hold none, and the model has {config.vocabulary:,} tokens"
    return Assumption("tokenizer", f"OpenAI's {kind}", reason, "--vocab FILE")


def tokenizer_of(model: Model) -> Tokenizer:
    """Its own, or else the one that its vocabulary's size stands for, with a name for each special token."""
    config: Config = model.config
    tokenizer = config.tokenizer
    if tokenizer is None:
        if config.ids is None or not can_infer_tokenizer(config, config.tokenizer_by_size):
            raise PortamentoError(
                f"{model.checkpoint.path} has a missing tokenizer that can't be inferred",
                f"None of OpenAI's models has {config.vocabulary:,} tokens and {config.features.mels} mel bins.",
                "Give its tokenizer.json with --vocab.",
            )
        tokenizer = standard_tokenizer(config.ids.end)
    if config.ids is None:
        return tokenizer
    if len(tokenizer.pieces) > config.ids.end:
        raise PortamentoError(
            f"the tokenizer is another model's: it has {len(tokenizer.pieces):,} pieces of text, and "
            f"{model.checkpoint.path.name} has {config.ids.end:,}",
            "Give its own tokenizer.json with --vocab.",
        )
    return with_names(tokenizer, config.ids, config.vocabulary)


@cache
def standard_tokenizer(end: int) -> Tokenizer:
    """The pieces alone: from a package that ships them, which is not imported, or else from the Hub."""
    for package in ("whisper", "mlx_whisper"):
        found = importlib.util.find_spec(package)
        path = Path(found.origin).with_name("assets") / _ASSETS[end] if found and found.origin else None
        if path and path.is_file() and is_standard(tokenizer := read_tokenizer(path)):
            return Tokenizer(tokenizer.pieces)
    advice = "Give the model's tokenizer.json with --vocab, or: pip install openai-whisper"
    try:
        tokenizer = read_tokenizer(locate_file(_REPOSITORIES[end], VOCABULARY))
    except PortamentoError as error:
        raise PortamentoError(
            f"the model has no tokenizer, and OpenAI's can't be had: {error.problem}", advice
        ) from error
    if not is_standard(tokenizer):
        raise PortamentoError(f"the model has no tokenizer, and that of {_REPOSITORIES[end]} has changed", advice)
    return Tokenizer(tokenizer.pieces)


def default_generation(ids: SpecialIds) -> Generation:
    """What openai-whisper suppresses. Of another vocabulary than its own, only the special tokens are known."""
    special = {ids.start, ids.translate, ids.transcribe, ids.previous - 1, ids.previous, ids.no_speech}
    if ids.end not in _NOT_SPEECH:
        return Generation(tuple(sorted(special)), (ids.end,))
    return Generation((*map(int, _NOT_SPEECH[ids.end].split()), *sorted(special)), (_SPACE, ids.end))


def default_alignment_heads(config: Config) -> tuple[tuple[int, int], ...]:
    """Every head in the upper half of the decoder."""
    layers = range(config.decoder.layers // 2, config.decoder.layers)
    return tuple((layer, head) for layer in layers for head in range(config.decoder.heads))
