"""CTC prefix beam search, and rescoring of its results with attention decoders."""

import math
from collections.abc import Sequence

import numpy as np

from portamento.model import Runner
from portamento.speech.ctc import log_softmax
from portamento.speech.features import pad
from portamento.tensors import Array

BEAM = 10
CTC_WEIGHT = 0.5
"""The share of its CTC score that a hypothesis keeps when it is rescored, as in WeNet's runtime."""

Hypothesis = tuple[tuple[int, ...], float]


def _add(a: float, b: float) -> float:
    high, low = max(a, b), min(a, b)
    return high if low == -math.inf else high + math.log1p(math.exp(low - high))


def prefix_beam_search(log_probs: Array, blank: int, beam: int = BEAM) -> list[Hypothesis]:
    """From (frames, labels): the likeliest label sequences, best first, each with its log-probability."""
    # For each prefix: the paths that end in a blank, and those that end in its last label.
    prefixes: dict[tuple[int, ...], list[float]] = {(): [0.0, -math.inf]}
    for frame, labels in zip(log_probs, np.argsort(-log_probs, axis=-1)[:, :beam].tolist(), strict=True):
        grown: dict[tuple[int, ...], list[float]] = {}
        for label, score in zip(labels, frame[labels].tolist(), strict=True):
            for prefix, (after_blank, after_label) in prefixes.items():
                if label == blank:
                    steps = [(prefix, 0, _add(after_blank, after_label))]
                elif prefix and label == prefix[-1]:
                    steps = [(prefix, 1, after_label), ((*prefix, label), 1, after_blank)]
                else:
                    steps = [((*prefix, label), 1, _add(after_blank, after_label))]
                for result, ending, before in steps:
                    if before > -math.inf:
                        scores = grown.setdefault(result, [-math.inf, -math.inf])
                        scores[ending] = _add(scores[ending], before + score)
        prefixes = dict(sorted(grown.items(), key=lambda item: -_add(*item[1]))[:beam])
    return [(prefix, _add(*scores)) for prefix, scores in prefixes.items()]


def rescore(
    runner: Runner, hidden: Array, hypotheses: Sequence[Hypothesis], eos: int, reverse_weight: float
) -> tuple[int, ...]:
    """The best hypothesis by the decoders and CTC together. `hidden` is (frames, width)."""
    targets, lengths = pad([np.array(labels, np.int64) for labels, _ in hypotheses], -1)
    logits = runner.run({"encoder_out": hidden[None], "targets": targets, "target_lengths": lengths})

    def total(index: int) -> float:
        labels, score = hypotheses[index]
        score *= CTC_WEIGHT
        for name, weight, order in (
            ("decoder_logits", 1 - reverse_weight, 1),
            ("r_decoder_logits", reverse_weight, -1),
        ):
            if weight:
                answers = [*labels[::order], eos]
                score += weight * float(log_softmax(logits[name][index])[np.arange(len(answers)), answers].sum())
        return score

    return hypotheses[max(range(len(hypotheses)), key=total)][0]
