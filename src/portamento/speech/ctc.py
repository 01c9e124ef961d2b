"""From frame labels to text and word times."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from portamento.model import Vocabulary
from portamento.tensors import Array


@dataclass(frozen=True)
class TokenRun:
    """One token, held from frame `start` up to `stop`."""

    token: int
    start: int
    stop: int


def log_softmax(scores: Array) -> Array:
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


def runs(labels: Array, blank: int) -> list[TokenRun]:
    """CTC's collapse of (frames,) labels: repeats merge, then blanks go."""
    edges = np.flatnonzero(np.diff(labels, prepend=-1, append=-1)).tolist()
    return [TokenRun(int(labels[a]), a, b) for a, b in pairwise(edges) if labels[a] != blank]


def greedy_text(labels: Array, vocabulary: Vocabulary) -> str:
    return vocabulary.text(run.token for run in runs(labels, vocabulary.blank))


def greedy_words(labels: Array, vocabulary: Vocabulary) -> list[tuple[str, int, int]]:
    """Each word, with its first frame and the frame after its last."""
    words: list[tuple[str, int, int]] = []
    inside = False
    for run in runs(labels, vocabulary.blank):
        spelling = vocabulary.spelling(run.token)
        inside &= not spelling.startswith(" ")
        if letters := spelling.strip():
            text, start, _ = words.pop() if inside else ("", run.start, 0)
            words.append((text + letters, start, run.stop))
            inside = True
    return words
