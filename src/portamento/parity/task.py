"""Level 3: do the two models say the same words at the same times? And what does a lossy port cost?"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from portamento.errors import PortamentoError
from portamento.model import Vocabulary
from portamento.parity.tolerance import numeric, size_of
from portamento.parity.verdict import Cost, Divergence, Transcript, Verdict
from portamento.speech.align import align_words, spell
from portamento.speech.ctc import greedy_text, greedy_words, log_softmax
from portamento.tensors import Array

LABEL_BUDGET = 0.05
"""Most changed labels only move a letter by a frame. About this many go with one point of word error rate."""
SIGNAL_BUDGET = 0.1
NEAR_TIE = 0.1
"""In log-probability: a label that the reference itself rates this close to its best is no real change."""


def vocabulary_fault(ours: Vocabulary, theirs: Vocabulary) -> Divergence | None:
    """Compared whole, since a probe uses only some of the labels."""
    if ours.blank != theirs.blank or (theirs.conflict and not ours.conflict):
        found = theirs.conflict if ours.blank == theirs.blank else f"The port's blank is label {theirs.blank}."
        return Divergence(
            "vocabulary",
            "wrong blank",
            f"Make label {ours.blank} the port's blank: in transformers, its pad_token and pad_token_id.",
            (f"The reference's blank is label {ours.blank}.", found),
        )
    if len(ours.tokens) != len(theirs.tokens):
        counts = f"The reference has {len(ours.tokens)} labels and the port {len(theirs.tokens)}."
        return Divergence("vocabulary", "another vocabulary", "Copy the reference's labels.", (counts,))
    spelled = [(n, ours.spelling(n), theirs.spelling(n)) for n in range(len(ours.tokens))]
    wrong = [f"Label {n} is {a!r} in the reference and {b!r} in the port." for n, a, b in spelled if a != b]
    if not wrong:
        return None
    permuted = sorted(a for _, a, _ in spelled) == sorted(b for _, _, b in spelled)
    cause = "permuted vocabulary" if permuted else "another vocabulary"
    return Divergence("vocabulary", cause, "Give the port the reference's labels, in their order.", tuple(wrong[:3]))


def _lead(scores: Array, labels: Array) -> Array:
    """How far each frame's best score is ahead of the score of `labels`. `scores` is (frames, labels)."""
    return np.asarray(scores.max(axis=-1) - np.take_along_axis(scores, labels[:, None], axis=-1)[:, 0])


def transcript(name: str, ours: Array, theirs: Array, words: tuple[Vocabulary, Vocabulary], tie: float) -> Transcript:
    """Frames whose two labels are within `tie`, the outputs' own tolerance, count as the reference has them."""
    our_labels, their_labels = ours.argmax(axis=-1), theirs.argmax(axis=-1)
    if ours.shape == theirs.shape:
        their_labels = np.where(_lead(numeric(ours), their_labels) <= tie, our_labels, their_labels)
    equal = greedy_words(our_labels, words[0]) == greedy_words(their_labels, words[1])
    return Transcript(name, greedy_text(our_labels, words[0]), greedy_text(their_labels, words[1]), equal)


def aligned_within(text: str, ours: Array, theirs: Array, words: tuple[Vocabulary, Vocabulary]) -> int | None:
    """The most frames by which a word's start or end differs. None if the text can't be aligned at all."""
    try:
        times = [
            [
                (word.start, word.end)
                for word in align_words(partial(iter, [log_softmax(scores)]), spell(text, known), known.blank, 1)
            ]
            for scores, known in zip((ours, theirs), words, strict=True)
        ]
    except PortamentoError:
        return None
    return int(np.abs(np.subtract(times[0], times[1])).max()) if len(times[0]) == len(times[1]) else len(ours)


def cost(ours: Sequence[Array], theirs: Sequence[Array], labelled: bool, budget: float | None) -> Cost:
    """From each side's main output on each case. With `labelled`, its last axis holds label scores."""
    rows = [
        np.concatenate([numeric(a).reshape(-1, a.shape[-1] if labelled else 1) for a in side])
        for side in (ours, theirs)
    ]
    with np.errstate(invalid="ignore"):
        if labelled and rows[0].shape[1] > 1:  # what all labels share says nothing, and would hide the error
            rows = [side - side.mean(axis=1, keepdims=True) for side in rows]
        signal, error = size_of(rows[0]).rms, size_of(rows[1] - rows[0]).rms
    ratio = error / signal if signal and math.isfinite(signal) else math.inf if error else 0.0
    snr_db = -20 * math.log10(ratio) if ratio else math.inf
    # Where nearly every frame is a near-tie, as with untrained weights, labels can't show any damage.
    if labelled and rows[0].shape[1] > 1 and math.isfinite(ratio):
        best = np.partition(rows[0], -2, axis=-1)
        if np.mean(best[:, -1] - best[:, -2] > NEAR_TIE) > 0.25:
            changed = float(np.mean(_lead(rows[0], rows[1].argmax(axis=-1)) > NEAR_TIE))
            limit = LABEL_BUDGET if budget is None else budget
            return Cost("labels", changed, snr_db, limit, changed <= limit)
    limit = SIGNAL_BUDGET if budget is None else budget
    return Cost("signal", ratio, snr_db, limit, ratio <= limit)


def settle_cost(verdict: Verdict, found: Cost, output: str) -> None:
    """For a lossy port, the cost takes the place of equal transcripts."""
    verdict.cost = found
    if not found.passed:
        what = "of frame labels changed" if found.measure == "labels" else "of the signal's amplitude is error"
        evidence = f"{found.fraction:.2%} {what}, and the budget is {found.budget:.2%}."
        fix = "Keep more precision, or accept the cost with a larger --budget."
        verdict.fail("task", Divergence(output, "cost over budget", fix, (evidence,)))
    elif verdict.levels.task == "not_run":
        verdict.levels.task = "passed"
