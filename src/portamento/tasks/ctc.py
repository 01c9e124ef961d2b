"""A model that gives (batch, frames, labels): do both say the same words at the same times?"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from portamento.errors import PortamentoError
from portamento.model import Cost, Divergence, Outcome, Task, Transcript, Vocabulary
from portamento.model.findings import NOT_RUN, PASSED, failed
from portamento.model.task import Answers, Judgement
from portamento.speech import error_rates
from portamento.speech.align import align_words, spell
from portamento.speech.ctc import greedy_text, greedy_words, log_softmax
from portamento.tasks.labels import label_cost, lead
from portamento.tensors import Array
from portamento.tensors.size import numeric

BUDGET = 0.05
"""Most changed labels only move a letter by a frame. About this many go with one point of word error rate."""


def vocabulary_fault(reference: Vocabulary, port: Vocabulary) -> Divergence | None:
    """Compared whole, since a probe uses only some of the labels."""
    if reference.blank != port.blank or (port.conflict and not reference.conflict):
        found = port.conflict if reference.blank == port.blank else f"The port's blank is label {port.blank}."
        return Divergence(
            "vocabulary",
            "wrong blank",
            f"Make label {reference.blank} the port's blank: in transformers, its pad_token and pad_token_id.",
            (f"The reference's blank is label {reference.blank}.", found),
        )
    if len(reference.tokens) != len(port.tokens):
        counts = f"The reference has {len(reference.tokens)} labels and the port {len(port.tokens)}."
        return Divergence("vocabulary", "another vocabulary", "Copy the reference's labels.", (counts,))
    spelled = [(n, reference.spelling(n), port.spelling(n)) for n in range(len(reference.tokens))]
    wrong = [f"Label {n} is {a!r} in the reference and {b!r} in the port." for n, a, b in spelled if a != b]
    if not wrong:
        return None
    permuted = sorted(a for _, a, _ in spelled) == sorted(b for _, _, b in spelled)
    cause = "permuted vocabulary" if permuted else "another vocabulary"
    return Divergence("vocabulary", cause, "Give the port the reference's labels, in their order.", tuple(wrong[:3]))


def _transcript(
    name: str, reference: Array, port: Array, words: tuple[Vocabulary, Vocabulary], tie: float
) -> Transcript:
    """Frames whose two labels are within `tie`, the outputs' own tolerance, count as the reference has them."""
    wanted, found = reference.argmax(axis=-1), port.argmax(axis=-1)
    if reference.shape == port.shape:
        found = np.where(lead(numeric(reference), found) <= tie, wanted, found)
    equal = greedy_words(wanted, words[0]) == greedy_words(found, words[1])
    return Transcript(name, greedy_text(wanted, words[0]), greedy_text(found, words[1]), equal)


def _aligned_within(text: str, reference: Array, port: Array, words: tuple[Vocabulary, Vocabulary]) -> int | None:
    """The most frames by which a word's start or end differs. None if the text can't be aligned at all."""
    try:
        times = [
            [
                (word.start, word.end)
                for word in align_words(partial(iter, [log_softmax(scores)]), spell(text, known), known.blank, 1)
            ]
            for scores, known in zip((reference, port), words, strict=True)
        ]
    except PortamentoError:
        return None
    return int(np.abs(np.subtract(times[0], times[1])).max()) if len(times[0]) == len(times[1]) else len(reference)


def _transcripts(answers: Answers, words: tuple[Vocabulary, Vocabulary]) -> Iterator[Transcript]:
    case = answers.case
    for item, (reference, port) in enumerate(zip(answers.reference, answers.port, strict=True)):
        name = case.name if len(answers.reference) == 1 else f"{case.name}, item {item}"
        said = _transcript(name, reference, port, words, answers.tie)
        if case.text:
            frames, known = _aligned_within(case.text, reference, port, words), error_rates.words(case.text)
            # Forcing a text on a model that hears another is a choice among near-ties, and is only reported.
            hears_it = 2 * error_rates.errors(known, error_rates.words(said.reference)) <= len(known)
            times_differ = hears_it and (frames or 0) > 1
            said = replace(said, aligned_within=frames, equal=said.equal and not times_differ)
        yield said


class Ctc(Task):
    name = "ctc"

    def judge(
        self, output: str, answers: Sequence[Answers], reference: Vocabulary | None, port: Vocabulary | None
    ) -> Judgement:
        if reference is None or port is None:
            side = "reference" if reference is None else "port"
            note = f"No transcripts: the {side}'s labels are not known. Give them with --vocab FILE."
            return Judgement(Outcome(notes=(note,)))
        scored = (one for one in answers if one.reference.ndim == 3)
        transcripts = tuple(said for one in scored for said in _transcripts(one, (reference, port)))
        if fault := vocabulary_fault(reference, port):
            return Judgement(failed(fault), transcripts)
        if wrong := [said.audio for said in transcripts if not said.equal]:
            fault = Divergence(output, evidence=(f"Words or word times differ on {wrong[0]}.",))
            return Judgement(failed(fault), transcripts)
        return Judgement(PASSED if transcripts else NOT_RUN, transcripts)

    def cost(self, reference: Sequence[Array], port: Sequence[Array], budget: float | None) -> Cost:
        return label_cost(reference, port, budget, BUDGET)
