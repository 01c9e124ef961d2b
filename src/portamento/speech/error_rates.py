"""Word and character error rates, and how sure a difference between two of them is."""

import re
import unicodedata
from collections.abc import Sequence

import numpy as np

from portamento.tensors import Array

_UNSPACED = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff])")  # Thai, Lao, kana and Han
_RESAMPLES = 2000


def words(text: str) -> list[str]:
    """Without case or punctuation. In scripts that have no spaces, each character is a word."""
    text = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    kept = "".join(" " if unicodedata.category(char)[0] in "PC" and char != "'" else char for char in text)
    return [word for word in _UNSPACED.sub(r" \1 ", kept).split() if word.strip("'")]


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
