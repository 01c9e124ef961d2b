"""Word and character error rates, and how sure a difference between two of them is."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from portamento.tensors import Array

_UNSPACED_SCRIPTS = {
    "Thai and Lao": "\u0e00-\u0eff",
    "Tibetan": "\u0f00-\u0fff",
    "Burmese, Shan and Mon": "\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaa7f",
    "Khmer": "\u1780-\u17ff\u19e0-\u19ff",
    "the Tai scripts": "\u1950-\u19df\u1a20-\u1aaf\uaa80-\uaadf\U00011700-\U0001174f",
    "Balinese and Javanese": "\u1b00-\u1b7f\ua980-\ua9df",
    "kana and Bopomofo": "\u3040-\u312f\u31a0-\u31bf\u31f0-\u31ff",
    "Han": "\u3005-\u3007\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff",
    "Yi": "\ua000-\ua4cf",
}
_UNSPACED = re.compile(f"([{''.join(_UNSPACED_SCRIPTS.values())}])")
_UNSEEN = re.compile("[\u00ad\u2060\ufeff\ufe00-\ufe0f\U000e0100-\U000e01ef]")
"""Soft hyphens, word joiners and variation selectors, which stand inside a word."""
_IN_SINGLE_QUOTES = re.compile(r"(?<!\w)['‘](\S.*?)'(?!\w)")
_RESAMPLES = 2000


def words(text: str) -> list[str]:
    """Without case or punctuation. In scripts that have no spaces, each character is a word."""
    text = unicodedata.normalize("NFKC", _UNSEEN.sub("", text)).casefold().replace("’", "'")
    text = _IN_SINGLE_QUOTES.sub(r"\1", text)  # an apostrophe by itself is part of its word
    kept = "".join(" " if unicodedata.category(char)[0] in "PC" and char != "'" else char for char in text)
    return [word for word in _UNSPACED.sub(r" \1 ", kept).split() if word.strip("'")]


def is_unspaced(character: str) -> bool:
    """Whether it is of a script that has no spaces between words."""
    return bool(_UNSPACED.match(character))


def errors(wanted: Sequence[str], found: Sequence[str]) -> int:
    import jiwer

    if not wanted or not found:
        return len(wanted) + len(found)
    counts = jiwer.process_words(" ".join(wanted), " ".join(found))
    return int(counts.substitutions + counts.deletions + counts.insertions)


def interval(differences: Array, lengths: Array) -> tuple[float, float]:
    """The 95% interval of a difference in error rate, by drawing whole utterances again with replacement."""
    random, rates = np.random.default_rng(0), []
    for _ in range(_RESAMPLES):
        drawn = random.integers(len(lengths), size=len(lengths))
        rates.append(differences[drawn].sum() / max(lengths[drawn].sum(), 1))
    low, high = np.quantile(rates, [0.025, 0.975])
    return float(low), float(high)
