"""The names of Whisper's special tokens: from names to ids, and back."""

import re
from dataclasses import replace

from portamento.families.whisper.ids import LANGUAGES, TIMESTAMP_SECONDS, TIMESTAMPS, SpecialIds
from portamento.families.whisper.tokenizer import Tokenizer

END, START, NO_TIMESTAMPS = "<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"
NAMES = {
    "end": END,
    "start": START,
    "translate": "<|translate|>",
    "transcribe": "<|transcribe|>",
    "previous": "<|startofprev|>",
    "no_timestamps": NO_TIMESTAMPS,
}
"""By their fields in SpecialIds."""
ENGLISH_END = 50_256
"""The end of text in GPT-2's vocabulary, which only the English models have."""

_NO_SPEECH, _OLDER_NO_SPEECH = "<|nospeech|>", "<|nocaptions|>"
_MARK = re.compile(r"<\|([^|]+)\|>")
_LANGUAGE_CODE = re.compile(r"[a-z]{2,3}([-_][A-Za-z0-9]+)*")
_TIMESTAMP = re.compile(r"<\|\d+\.\d\d\|>")


def is_timestamp(name: str) -> bool:
    return bool(_TIMESTAMP.fullmatch(name))


def is_special(name: str) -> bool:
    """Whether decoding leaves it out. Timestamps are not special to transformers."""
    return bool(_MARK.fullmatch(name)) and not is_timestamp(name)


def code_in(name: str) -> str:
    """`zh` for `<|zh|>`."""
    code = name.removeprefix("<|").removesuffix("|>")
    return "he" if code == "iw" else code  # the first release had Hebrew's former code


def ids_in(tokenizer: Tokenizer, multilingual: bool | None = None) -> SpecialIds | None:
    """None if it doesn't name them all. An English model's tokenizer names the languages too, and never uses them."""
    id_of = {name: token for token, name in tokenizer.added.items()}
    if not set(NAMES.values()) <= set(id_of):
        return None
    found = {role: id_of[name] for role, name in NAMES.items()}
    no_speech = id_of.get(_NO_SPEECH, id_of.get(_OLDER_NO_SPEECH, found["no_timestamps"] - 1))
    if multilingual is None:
        multilingual = found["end"] != ENGLISH_END
    languages = {
        code_in(name): token
        for token, name in sorted(tokenizer.added.items())
        if _MARK.fullmatch(name)
        if found["start"] < token < found["translate"] or _LANGUAGE_CODE.fullmatch(code_in(name))
    }
    return SpecialIds(**found, no_speech=no_speech, languages=languages if multilingual else {})


def names_of(ids: SpecialIds, vocabulary: int) -> dict[int, str]:
    """Each special token and timestamp that a model of this many tokens has, as the Hub's tokenizers call them."""
    names = {token: f"<|{code}|>" for token, code in zip(range(ids.start + 1, ids.translate), LANGUAGES, strict=False)}
    if ids.languages:
        names = {token: f"<|{code}|>" for code, token in ids.languages.items()}
    for step in range(TIMESTAMPS):
        names.setdefault(ids.first_timestamp + step, f"<|{step * TIMESTAMP_SECONDS:.2f}|>")
    names[ids.previous - 1] = "<|startoflm|>"
    names[ids.no_speech] = _NO_SPEECH if LANGUAGES[-1] in ids.languages else _OLDER_NO_SPEECH
    names |= {getattr(ids, role): name for role, name in NAMES.items()}
    return {token: names[token] for token in sorted(names) if token < vocabulary}


def with_names(tokenizer: Tokenizer, ids: SpecialIds, vocabulary: int) -> Tokenizer:
    """With a name for each special token that its files leave out, as ggml's and tiktoken's do."""
    taken = set(tokenizer.added.values())
    names = {token: name for token, name in names_of(ids, vocabulary).items() if name not in taken}
    added = {token: name for token, name in names.items() if token >= len(tokenizer.pieces)} | dict(tokenizer.added)
    return replace(tokenizer, added=dict(sorted(added.items())))
