"""Carry on past each fault until the port is right, or nothing more can be learnt."""

import time
from collections import Counter
from dataclasses import dataclass, replace

from portamento.errors import PortamentoError
from portamento.model import Case
from portamento.verification.causes.norm_order import PRE_OR_POST
from portamento.verification.diagnose import Diagnosis, Inquiry
from portamento.verification.faults.listing import Fault, FaultList, in_any_block
from portamento.verification.faults.patched import Patched, Patches
from portamento.verification.layers import Comparison, Failure
from portamento.verification.pairing import Pair
from portamento.verification.recording import is_output, is_within
from portamento.verification.runs import Replay
from portamento.verification.suspect import Suspect
from portamento.verification.unrounding import MeasuredBy, unbounded

MOST_FAULTS = 12
_MOST_ROUNDS = 40
_MOST_FRUITLESS_SECONDS = 90  # of the processor, on rounds that only meet an earlier fault again
_MOST_ROUNDS_IN_A_BLOCK = 4
_REPEATS_SEEN = 2  # after so many, a mistake is taken to be in every block
_MAY_BE_MORE = "There may be more faults than those listed. Mend these, and verify again."
_ANOTHER_CHECKPOINT = "Many layers have other weights. Was it made from another checkpoint, such as a fine-tune's base?"


@dataclass(frozen=True)
class Faults:
    found: list[Fault]
    """In the order that the reference runs."""
    past_them: Comparison | None
    """Of the patched port, if that is right."""
    notes: tuple[str, ...] = ()
    borrowed: bool = False
    """It is right only with some of the reference's values, so the weights behind those reach no output."""


def find_faults(comparison: Comparison, differing: int = 0) -> Faults:
    """`differing` layers are already known to have other weights."""
    return _Search(comparison).run(differing)


class _Search:
    def __init__(self, first: Comparison) -> None:
        self._first, self._cases = first, first.cases
        self._pairs = dict(first.given_pairs)
        self._patches = Patches()
        self._listing = FaultList()
        self._rounds_in: Counter[str] = Counter()
        self._mended: set[tuple[str, str]] = set()
        """Each layer and its cause."""
        self._gave_up = False
        """On a case, or on the inside of a block."""

    def run(self, differing: int) -> Faults:
        comparison: Comparison | None = self._first
        faults, fruitless_seconds = self._listing.faults, 0.0
        for _ in range(_MOST_ROUNDS):
            enough = len(faults) >= MOST_FAULTS or fruitless_seconds > _MOST_FRUITLESS_SECONDS
            if comparison is None or comparison.failure is None or enough:
                break
            known, start = len(faults), time.process_time()
            self._look_into(comparison, comparison.failure)
            # Every further round would find one more of them.
            if differing > MOST_FAULTS and [fault.divergence.cause for fault in faults] == ["different weights"]:
                return Faults(list(faults), None, (_ANOTHER_CHECKPOINT,))
            comparison = self._again(self._patches, self._cases)
            if len(faults) == known:
                fruitless_seconds += time.process_time() - start
        found = self._listing.in_order(list(next(iter(self._first.reference_runs.values())).values))
        past_them = None if comparison is None or comparison.failure else comparison
        complete = past_them and not (self._gave_up or self._listing.in_doubt)
        return Faults(found, past_them, () if complete else (_MAY_BE_MORE,), self._patches.borrows)

    def _again(self, patches: Patches, cases: list[Case]) -> Comparison | None:
        """None if the patched port can't be run."""
        first = self._first
        if isinstance(first.port, Replay) or unbounded in first.leftovers or not cases:
            return None
        # Copies that were not patched would be as far from it as the faults are, and allow for any other.
        in_reference, in_port = first.leftovers
        if isinstance(in_port, MeasuredBy):
            in_port = MeasuredBy([Patched(copy, first.reference, patches) for copy in in_port.others])
        port = Patched(first.port, first.reference, patches)
        measured = dict(list(first.reference_runs.items())[:1])
        again = Comparison(first.reference, port, first.spool, self._pairs, (in_reference, in_port), measured)
        try:
            return again.run(cases)
        except PortamentoError:
            return None

    def _look_into(self, comparison: Comparison, failure: Failure) -> None:
        """List what is wrong there, and patch the port so that it is right."""
        case = failure.reference.case
        victim = next(pair for pair in comparison.pairs if pair.reference == failure.first.name)
        self._drop_those_that_passed(case)
        substituted = any(pair.port == victim.port for pair in self._patches.substituted)
        if substituted or (failure.port.error and self._patches.borrows):
            return self._give_up(case)  # the reference's value doesn't fit in there
        # An earlier fault's steps have to be on the tapes. Those of a layer that is only fed are not among them.
        unsealed = [pair.reference.rpartition(".")[0] for pair in self._patches.fed]
        unsealed += [pair.reference for pair in self._patches.substituted]
        inquiry = Inquiry(comparison, failure, unsealed)
        suspect = inquiry.suspect
        known = suspect is not None and self._is_known(suspect)
        diagnosis = None if known else inquiry.diagnosis()
        if suspect and (diagnosis is None or diagnosis.divergence.cause == "unknown"):
            diagnosis = self._own_fault(suspect, case, known) or diagnosis
        if diagnosis is None:
            return self._borrow(suspect, victim, case)
        self._listing.add(diagnosis, suspect, victim)
        mended = victim.reference, diagnosis.divergence.cause
        if diagnosis.last:
            self._cases = []
        elif diagnosis.mend and mended not in self._mended:
            self._mended.add(mended)
            self._patches = self._patches.mended(diagnosis.mend)
        else:
            self._borrow(suspect, victim, case)
        return None

    def _own_fault(self, suspect: Suspect, case: Case, beside_a_known_one: bool) -> Diagnosis | None:
        """A layer that is given a wrong input may have a wrong weight too. That is mended first."""
        victim = suspect.victim
        if suspect.right_when_fed or not (suspect.given_a_wrong_input or beside_a_known_one):
            return None
        if case.outputs_only or not suspect.port.weights_of(victim.port):
            return None
        fed = self._again(replace(self._patches, fed=self._patches.fed | {victim}), [case])
        if fed is None or fed.failure is None or fed.failure.first.name != victim.reference:
            return None
        diagnosis = Inquiry(fed, fed.failure).diagnosis()
        if beside_a_known_one and suspect.given_a_wrong_input and not diagnosis.mend:
            self._gave_up = True
        return diagnosis if diagnosis.mend else None

    def _is_known(self, suspect: Suspect) -> bool:
        if self._listing.is_an_echo(suspect):
            if "#" in suspect.victim.reference:
                self._borrow_for_all_like(suspect)  # or each frame of a loop would take a round
            return True
        repeated = self._listing.add_if_repeated(suspect)
        if repeated and len(repeated.repeats) >= _REPEATS_SEEN and suspect.right_when_fed:
            self._borrow_for_all_like(suspect)
        return repeated is not None

    def _borrow_for_all_like(self, suspect: Suspect) -> None:
        victim, patches = suspect.victim, self._patches
        alike = {pair for pair in suspect.pairs if _kind_of_place(pair) == _kind_of_place(victim)} - {victim}
        if suspect.right_when_fed:
            self._patches = replace(patches, fed=patches.fed | alike)
        else:
            self._patches = replace(patches, substituted=patches.substituted | alike)

    def _borrow(self, suspect: Suspect | None, victim: Pair, case: Case) -> None:
        patches = self._patches
        if is_output(victim.reference):
            self._pairs[victim.reference] = None
        elif case.outputs_only and not case.derived:
            self._cases = []  # the reference would have to run beside every further run of a long recording
        elif suspect is None or case.outputs_only:
            self._give_up(case)
        elif self._is_hopeless(suspect):
            block = suspect.culprit
            inside = [layer for layer in suspect.reference.layers if layer.startswith(f"{block.reference}.")]
            self._pairs |= dict.fromkeys(inside) | {block.reference: block.port}
            self._patches = replace(patches, substituted=patches.substituted | {block})
            self._gave_up = True
        elif suspect.right_when_fed and victim not in patches.fed:
            self._patches = replace(patches, fed=patches.fed | {victim})
        else:
            self._patches = replace(patches, substituted=patches.substituted | {victim})

    def _is_hopeless(self, suspect: Suspect) -> bool:
        """With its steps in another order, or after many echoes, nothing more can be learnt inside a block."""
        block = suspect.culprit.reference
        if suspect.culprit == suspect.victim or not is_within(suspect.victim.reference, block):
            return False
        self._rounds_in[block] += 1
        in_it = (fault for fault in self._listing.faults if block in (fault.divergence.layer, *fault.repeats))
        reordered = any(fault.divergence.cause == PRE_OR_POST for fault in in_it)
        return reordered or self._rounds_in[block] > _MOST_ROUNDS_IN_A_BLOCK

    def _give_up(self, case: Case) -> None:
        self._cases = [other for other in self._cases if other is not case]
        self._gave_up = True

    def _drop_those_that_passed(self, failed: Case) -> None:
        """But for the first, on which layers are paired, and the items of a padded batch."""
        place = next(index for index, case in enumerate(self._cases) if case.name == failed.name)
        items = {name for case in self._cases[place:] for name in case.items}
        self._cases = [case for at, case in enumerate(self._cases) if at == 0 or at >= place or case.name in items]


def _kind_of_place(pair: Pair) -> str:
    """The same for all the calls of a layer that has several, and otherwise for a layer of every block."""
    layer, call, _ = pair.reference.partition("#")
    return layer + call if call else in_any_block(layer)
