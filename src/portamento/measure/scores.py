"""From what each model heard to error rates, their differences, and the utterances behind them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from portamento.errors import PortamentoError
from portamento.measure.corpus import Heard
from portamento.speech.error_rates import errors, interval, words
from portamento.speech.manifests import Utterance

_SHOWN = 5


@dataclass(frozen=True)
class RateDifference:
    """In word error rate, from the first model's, with its 95% interval."""

    wer: float
    low: float
    high: float


@dataclass(frozen=True)
class Score:
    model: str
    wer: float
    cer: float
    errors: int
    words: int
    speed: float
    """Seconds of audio for each second of one worker's time."""
    bytes: int
    difference: RateDifference | None


@dataclass(frozen=True)
class Disagreement:
    key: str
    reference: str
    texts: list[str]
    errors: list[int]


@dataclass(frozen=True)
class Unreadable:
    key: str
    audio: str
    reason: str


@dataclass(frozen=True)
class Evaluation:
    models: list[Score]
    utterances: int
    """Those that were scored. Every model is scored on the same ones."""
    unreadable: list[Unreadable]
    disagreements: list[Disagreement]
    resumed: int
    notes: list[str]
    """What was assumed in running each model."""


def score(
    models: Sequence[tuple[str, int]], utterances: Sequence[Utterance], heard: Sequence[Sequence[Heard]], resumed: int
) -> Evaluation:
    """`models` are names and sizes. `heard` is by model, and then by utterance."""
    reasons = [next((run[n].error for run in heard if run[n].error), "") for n in range(len(utterances))]
    unreadable = [Unreadable(one.key, str(one.audio), why) for one, why in zip(utterances, reasons, strict=True) if why]
    kept = [n for n, why in enumerate(reasons) if not why]
    wanted = [words(utterances[n].text) for n in kept]
    lengths, letters = np.array(list(map(len, wanted))), sum(len("".join(said)) for said in wanted)
    if not letters:
        raise PortamentoError(
            f"nothing could be scored: {len(unreadable)} of {len(utterances)} clips are unreadable, the rest wordless",
            unreadable[0].reason if unreadable else "Give each clip its transcript.",
        )
    found = [[words(run[n].text) for n in kept] for run in heard]
    wrong, scores = np.array([list(map(errors, wanted, said)) for said in found]), []
    for index, ((name, size), run) in enumerate(zip(models, heard, strict=True)):
        moved, total = wrong[index] - wrong[0], int(lengths.sum())
        cer = sum(errors("".join(a), "".join(b)) for a, b in zip(wanted, found[index], strict=True)) / letters
        speed = sum(run[n].audio_seconds for n in kept) / max(sum(run[n].seconds for n in kept), 1e-9)
        difference = RateDifference(int(moved.sum()) / total, *interval(moved, lengths)) if index else None
        scores.append(
            Score(name, int(wrong[index].sum()) / total, cer, int(wrong[index].sum()), total, speed, size, difference)
        )
    # Between the models where there are several, and with the transcript where there is one.
    apart = wrong[0] if len(models) == 1 else np.max([list(map(errors, found[0], said)) for said in found[1:]], axis=0)
    worst = [
        Disagreement(
            utterances[kept[n]].key,
            utterances[kept[n]].text,
            [run[kept[n]].text for run in heard],
            wrong[:, n].tolist(),
        )
        for n in np.argsort(-apart, kind="stable")[:_SHOWN]
        if apart[n]
    ]
    notes = [
        f"{name}: {line}"
        for (name, _), run in zip(models, heard, strict=True)
        for line in dict.fromkeys(line for one in run for line in one.assumed)
    ]
    return Evaluation(scores, len(kept), unreadable, worst, resumed, notes)
