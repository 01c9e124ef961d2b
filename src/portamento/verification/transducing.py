"""For a transducer whose layers have agreed: let both decode, and measure a lossy port on the reference's path."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from portamento.model import CannotRun, Case, Divergence, LoadedModel, Outcome, Transcript
from portamento.model.findings import failed
from portamento.model.transducer import ENCODED, Transducer
from portamento.speech.transducing import Decision, decide, forced, written
from portamento.tasks import CTC, TRANSDUCER
from portamento.tensors import Array
from portamento.verification.cost import over_budget
from portamento.verification.in_use import InUse
from portamento.verification.networks import REFERENCE, Models, UnroundedRun
from portamento.verification.recording import OUTPUT

DECODING = "decoding"


@dataclass(frozen=True)
class _Hearing:
    """One model on one item."""

    transducer: Transducer
    encoded: Array
    decisions: list[Decision]

    @classmethod
    def of(cls, model: LoadedModel, case: Case) -> "_Hearing":
        assert model.transducer is not None
        encoded = model.runner.run(case.inputs)[ENCODED][0]
        return cls(model.transducer, encoded, list(decide(model.transducer, [encoded])))

    def text(self, model: LoadedModel) -> str:
        tokens = written(self.decisions, self.transducer.rules.blank)
        return model.vocabulary.text(tokens) if model.vocabulary else " ".join(map(str, tokens))


def _spoken_cases(attempt: UnroundedRun) -> list[Case]:
    """What the user gave, with each item of a padded batch alone."""
    runs = attempt.main.reference_runs
    given = [run.case for run in runs.values() if not run.case.derived and not run.case.excerpt]
    cases = [runs[name].case for case in given for name in case.items or [case.name]]
    return list({case.name: case for case in cases}.values())


def _margin(decision: Decision, labels: int) -> float:
    """By how much the closer of its two choices was made: of a token, and of a duration."""
    parts = (decision.logits[:labels], decision.logits[labels:])
    return min(float(np.diff(np.sort(part)[-2:])[0]) for part in parts if len(part) > 1)


def _parting(case: Case, reference: _Hearing, port: _Hearing, tie: float) -> Divergence | None:
    """Paths may part at a decision that is closer than `tie`, the tolerance of the logits."""
    wanted, found = ([(one.frame, one.token) for one in side.decisions] for side in (reference, port))
    if wanted == found:
        return None
    place = next((n for n, pair in enumerate(zip(wanted, found, strict=False)) if pair[0] != pair[1]), None)
    place = min(len(wanted), len(found)) if place is None else place
    deciding = reference.decisions[max(place - 1, 0) : place + 1]
    if any(_margin(decision, reference.transducer.rules.labels) <= tie for decision in deciding):
        return None
    fix = "Its logits are right, so check its durations, its blank and its limit of tokens on a frame."
    evidence = f"After {place} equal decisions, it takes another token or goes to another frame."
    return Divergence(DECODING, "another text", fix, (evidence,), case=case.name)


def _past_its_own_limit(case: Case, reference: _Hearing, port: Transducer) -> tuple[str, ...]:
    """No file can change that limit, so this is told, and fails nothing."""
    own, rules = port.own_limit, reference.transducer.rules
    if own is None or own.most_symbols == rules.most_symbols:
        return ()
    on_a_frame = Counter(one.frame for one in reference.decisions if one.token != rules.blank)
    most = max(on_a_frame.values(), default=0)
    if most < min(own.most_symbols or rules.most_symbols, rules.most_symbols):
        return ()
    limit = f"allows {own.most_symbols}" if own.most_symbols else "has no limit"
    return (
        f"{own.runtime} may write another text for {case.name}. The model writes {most} tokens on one frame of it, "
        f"of at most {rules.most_symbols}, and {own.runtime} {limit}.",
    )


def _tie(attempt: UnroundedRun) -> float:
    rows = (one.worst.get(f"{OUTPUT}joint_logits") for one in attempt.networks.values())
    return 2 * max((row.tolerance for row in rows if row), default=0.0)


def _costed(pairs: Sequence[tuple[_Hearing, _Hearing]], budget: float | None) -> InUse:
    labels = pairs[0][0].transducer.rules.labels
    wanted = np.stack([one.logits for reference, _ in pairs for one in reference.decisions])
    found = np.concatenate([forced(port.transducer, port.encoded, reference.decisions) for reference, port in pairs])
    cost = replace(TRANSDUCER.cost([wanted[:, :labels]], [found[:, :labels]], budget), output=f"{OUTPUT}joint_logits")
    notes = []
    if wanted.shape[1] > labels:
        changed = np.mean(wanted[:, labels:].argmax(axis=1) != found[:, labels:].argmax(axis=1))
        notes.append(f"{changed:.0%} of the durations change too. Several are often right, so that is not bounded.")
    outcome = Outcome("passed", notes=tuple(notes)) if cost.passed else failed(over_budget(cost, DECODING), *notes)
    return InUse(costed=outcome, cost=cost)


def check_transducer(models: Models, attempt: UnroundedRun, budget: float | None, others: InUse) -> InUse:
    """`others` is what was found of the main runner's outputs: of a CTC head, if the model has that too."""
    if not (models.reference.transducer and models.port.transducer) or attempt.wrong:
        return others
    lossy = bool(attempt.port.rounding or attempt.reference.rounding or attempt.still_rounded)
    reference, port = models.load(REFERENCE, attempt.reference.artifact), models.port
    cases = _spoken_cases(attempt)
    try:
        pairs = [(_Hearing.of(reference, case), _Hearing.of(port, case)) for case in cases]
        found = _costed(pairs, budget) if lossy else InUse()
    except CannotRun as error:
        raised = Divergence(DECODING, "the runtime fails", "Check its states and its labels.", (f"It raises: {error}",))
        return replace(others, words=failed(raised))
    faults = [TRANSDUCER.judge("", [], reference.vocabulary, port.vocabulary).outcome.fault]
    transcripts = []
    notes: list[str] = []
    for case, (wanted, heard) in zip(cases, pairs, strict=True):
        texts = wanted.text(reference), heard.text(port)
        transcripts.append(Transcript(case.name, *texts, equal=texts[0] == texts[1]))
        faults.append(None if lossy else _parting(case, wanted, heard, _tie(attempt)))
        notes += _past_its_own_limit(case, wanted, heard.transducer)
    fault = next(filter(None, faults), None)
    words = Outcome("failed" if fault else "passed", fault, tuple(notes))
    found = replace(found, words=words, own_runtime=others.own_runtime, transcripts=tuple(transcripts))
    return _with_the_ctc_heads(found, others) if reference.task is CTC else found


def _with_the_ctc_heads(found: InUse, ctc: InUse) -> InUse:
    """For a hybrid, the worse of its two heads counts."""
    by_ctc = tuple(replace(said, audio=f"{said.audio}, by CTC") for said in ctc.transcripts)
    found = replace(found, transcripts=found.transcripts + by_ctc, words=ctc.words if ctc.words.fault else found.words)
    return replace(found, costed=ctc.costed, cost=ctc.cost) if ctc.costed.fault else found
