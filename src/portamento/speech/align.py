"""CTC forced alignment: when each word of a known text is said."""

import math
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from portamento.errors import PortamentoError, some
from portamento.model import Vocabulary
from portamento.tensors import Array

BAND = 4001
"""States kept for each frame, around the best. A text of up to 2,000 labels is searched in full."""


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    """In seconds."""
    end: float
    score: float
    """The mean probability of its labels, over their frames."""


@dataclass(frozen=True)
class Spelled:
    words: list[str]
    labels: list[int]
    owners: list[int]
    """Each label's word; -1 for a space between two."""
    skipped: list[str]


@cache
def _romaniser() -> Callable[[str], str]:
    import uroman

    return uroman.Uroman().romanize_string


def spell(text: str, vocabulary: Vocabulary) -> Spelled:
    """Words that the vocabulary lacks letters for are romanised, as the MMS aligner expects."""
    known = set("".join(map(vocabulary.spelling, range(len(vocabulary.tokens)))).casefold())
    space = vocabulary.tokens.index(vocabulary.delimiter) if vocabulary.delimiter in vocabulary.tokens else None
    spelled = Spelled([], [], [], [])
    for word in unicodedata.normalize("NFC", text).split():
        plain = word.replace("’", "'")
        if any(char.isalpha() and not char.isascii() and char.casefold() not in known for char in plain):
            plain = _romaniser()(plain)
        labels = [label for label in vocabulary.encode(plain) if label != space]
        if not labels:
            if any(char.isalnum() for char in word):
                spelled.skipped.append(word)
            continue
        gap = [space] if spelled.words and space is not None else []
        spelled.labels.extend(gap + labels)
        spelled.owners.extend([-1] * len(gap) + [len(spelled.words)] * len(labels))
        spelled.words.append(word)
    if not spelled.words:
        raise PortamentoError(
            f"the text has nothing that the model's labels can spell ({some(spelled.skipped) or 'it is empty'})",
            "Write numbers out as words.",
        )
    return spelled


def best_path(
    frames: Callable[[], Iterable[Array]], labels: Sequence[int], blank: int, band: int = BAND
) -> tuple[Array, Array]:
    """Viterbi through blank, label, blank, ... `frames` gives stretches of (frames, labels) log-probabilities.

    Returns each frame's place in `labels`, or -1 on a blank, and its log-probability. It is called twice.
    """
    states = np.full(2 * len(labels) + 1, blank)
    states[1::2] = labels
    leaps = np.where(np.r_[False, False, states[2:] != states[:-2]][: len(states)], 0.0, -np.inf)
    width = min(band, len(states))
    scores, start, history = np.r_[0.0, np.full(width - 1, -np.inf)], 0, []
    for frame in (frame for stretch in frames() for frame in stretch):
        moved = min(max(int(scores.argmax()) - width // 2, 0), len(states) - width - start)
        before = np.r_[-np.inf, -np.inf, scores, np.full(moved, -np.inf)][moved:]
        start += moved
        ways = np.stack([before[2:], before[1:-1], before[:-2] + leaps[start : start + width]])
        stepped, leapt = ways[1] > ways[0], ways[2] > np.maximum(ways[0], ways[1])
        scores = ways.max(axis=0) + frame[states[start : start + width]]
        history.append((start, np.packbits(stepped).tobytes(), np.packbits(leapt).tobytes()))
    ends = scores[-2:] if start + width == len(states) else np.full(2, -np.inf)
    if not np.isfinite(ends.max()):
        raise PortamentoError(
            f"the text doesn't fit the audio: its {len(labels):,} labels can't be placed in {len(history):,} frames",
            "Give the words that are spoken in this recording, and only those.",
        )
    state, path = len(states) - 2 + int(ends.argmax()), np.empty(len(history), np.int64)
    for index, (start, *packed) in reversed(list(enumerate(history))):
        path[index] = state
        step, leap = (bits[(state - start) // 8] >> (7 - (state - start) % 8) & 1 for bits in packed)
        state -= 2 if leap else step
    chosen, done = [], 0
    for stretch in frames():
        chosen.append(stretch[np.arange(len(stretch)), states[path[done : done + len(stretch)]]])
        done += len(stretch)
    return np.where(path % 2, path // 2, -1), np.concatenate(chosen)


def align_words(
    frames: Callable[[], Iterable[Array]], spelled: Spelled, blank: int, frame_seconds: float
) -> list[Word]:
    places, log_probs = best_path(frames, spelled.labels, blank)
    owners = np.where(places >= 0, np.array(spelled.owners)[places], -1)
    spoken = np.flatnonzero(owners >= 0)
    groups = np.split(spoken, np.flatnonzero(np.diff(owners[spoken])) + 1)
    return [
        Word(
            word,
            round(int(own[0]) * frame_seconds, 4),
            round(int(own[-1] + 1) * frame_seconds, 4),
            math.fsum(np.exp(log_probs[own])) / len(own),
        )
        for word, own in zip(spelled.words, groups, strict=True)
    ]
