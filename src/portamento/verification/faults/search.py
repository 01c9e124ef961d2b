"""Carry on past each fault until the port is right, or nothing more can be learnt."""

import re
import time
from collections import Counter
from dataclasses import dataclass, field, replace

from portamento.errors import PortamentoError, some
from portamento.model import Case, Divergence, Overrides
from portamento.verification.causes.norm_order import NORM_ORDER, PRE_OR_POST
from portamento.verification.diagnose import Diagnosis, Inquiry, Pictures
from portamento.verification.faults.kinship import Mark
from portamento.verification.faults.patched import Patched, Patches, joined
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


@dataclass
class Fault:
    divergence: Divergence
    victim: Pair
    pictures: Pictures
    mend: Overrides | None
    marks: list[Mark] = field(default_factory=list)
    """Its own, and those of its repeats."""
    repeats: list[str] = field(default_factory=list)
    """Other layers with the same mistake."""

    def told(self) -> Divergence:
        repeats = [layer for layer in dict.fromkeys(self.repeats) if layer != self.divergence.layer]
        again = [f"The same mistake is in {some(repeats)}."] if repeats else []
        return replace(self.divergence, evidence=(*self.divergence.evidence, *again))


@dataclass(frozen=True)
class Faults:
    found: list[Fault]
    """In the order that the reference runs."""
    past_them: Comparison | None
    """Of the patched port, if that is right."""
    notes: tuple[str, ...] = ()
    borrowed: bool = False
    """It is right only with some of the reference's values, so the weights behind those reach no output."""


def find_faults(comparison: Comparison) -> Faults:
    return _Search(comparison).run()


class _Search:
    def __init__(self, first: Comparison) -> None:
        self._first, self._cases = first, first.cases
        self._pairs = dict(first.given_pairs)
        self._patches = Patches()
        self._faults: list[Fault] = []
        self._rounds_in: Counter[str] = Counter()

    def run(self) -> Faults:
        comparison: Comparison | None = self._first
        fruitless_seconds = 0.0
        for _ in range(_MOST_ROUNDS):
            enough = len(self._faults) >= MOST_FAULTS or fruitless_seconds > _MOST_FRUITLESS_SECONDS
            if comparison is None or comparison.failure is None or enough:
                break
            known, start = len(self._faults), time.process_time()
            self._look_into(comparison, comparison.failure)
            comparison = self._again(self._patches, self._cases)
            if len(self._faults) == known:
                fruitless_seconds += time.process_time() - start
        order = list(next(iter(self._first.reference_runs.values())).values)
        found = sorted(self._faults, key=lambda fault: _place(fault, order))
        if comparison and not comparison.failure:
            return Faults(found, comparison, borrowed=self._patches.borrows)
        note = f"There may be more faults past {found[-1].divergence.layer}. Mend those listed, and verify again."
        return Faults(found, None, () if self._left_out_every_output() else (note,))

    def _left_out_every_output(self) -> bool:
        """Then every layer was right on that case, and there was nothing left to run for."""
        return all(self._pairs.get(name, name) is None for name in self._first.output_pairs)

    def _again(self, patches: Patches, cases: list[Case]) -> Comparison | None:
        """None if the patched port can't be run."""
        first = self._first
        if isinstance(first.port, Replay) or unbounded in first.leftovers or not cases:
            return None
        port = Patched(first.port, first.reference, patches)
        # Copies that were not patched would be as far from it as the faults are, and allow for any other.
        in_reference, in_port = first.leftovers
        if isinstance(in_port, MeasuredBy):
            in_port = MeasuredBy([Patched(copy, first.reference, patches) for copy in in_port.others])
        measured = dict(list(first.reference_runs.items())[:1])
        try:
            return Comparison(first.reference, port, first.spool, self._pairs, (in_reference, in_port), measured).run(
                cases
            )
        except PortamentoError:
            return None

    def _look_into(self, comparison: Comparison, failure: Failure) -> None:
        case = failure.reference.case
        victim = next(pair for pair in comparison.pairs if pair.reference == failure.first.name)
        self._drop_those_that_passed(case)
        if victim.port in {pair.port for pair in self._patches.substituted} or (
            failure.port.error and self._patches.borrows
        ):
            return self._drop(case)  # the reference's value doesn't fit in there
        unmended = [fault for fault in self._faults if fault.mend is None]
        # An earlier fault's steps have to be on the tapes. Those of a layer that is only fed are not among them.
        unsealed = [pair.reference.rpartition(".")[0] for pair in self._patches.fed]
        unsealed += [pair.reference for pair in self._patches.substituted]
        inquiry = Inquiry(comparison, failure, unsealed)
        if not self._is_known(inquiry, victim, unmended):
            diagnosis = inquiry.diagnosis()
            if diagnosis.divergence.cause == "unknown" and inquiry.suspect and inquiry.suspect.given_a_wrong_input:
                diagnosis = self._own_fault(victim, case) or diagnosis
            self._note(diagnosis, inquiry, victim)
            if diagnosis.last:
                self._cases = []
                return None
            if diagnosis.mend:
                self._patches = self._patches.mended(diagnosis.mend)
                return None
        return self._borrow(inquiry, victim, case)

    def _block_to_give_up(self, inquiry: Inquiry) -> Pair | None:
        """With its steps in another order, or after many echoes, nothing more can be learnt inside a block."""
        suspect = inquiry.suspect
        if suspect is None or suspect.culprit == suspect.victim:
            return None
        block = suspect.culprit.reference
        self._rounds_in[block] += 1
        holding = (fault for fault in self._faults if block in (fault.divergence.layer, *fault.repeats))
        reordered = any(fault.divergence.cause.startswith(PRE_OR_POST) for fault in holding)
        inside = is_within(suspect.victim.reference, block)
        return suspect.culprit if inside and (reordered or self._rounds_in[block] > _MOST_ROUNDS_IN_A_BLOCK) else None

    def _own_fault(self, victim: Pair, case: Case) -> Diagnosis | None:
        """A layer that is given a wrong input may have a wrong weight too. That is mended first."""
        fed = self._again(replace(self._patches, fed=self._patches.fed | {victim}), [case])
        if fed is None or fed.failure is None or fed.failure.first.name != victim.reference:
            return None
        diagnosis = Inquiry(fed, fed.failure).diagnosis()
        return diagnosis if diagnosis.mend else None

    def _is_known(self, inquiry: Inquiry, victim: Pair, unmended: list[Fault]) -> bool:
        if not (unmended and inquiry.suspect and inquiry.suspect.parting.compared):
            return False
        suspect, mark = inquiry.suspect, _mark_of(inquiry)
        if any(known.reaches(suspect.parting) for fault in unmended for known in fault.marks):
            if "#" in victim.reference:
                self._borrow_for_all_like(victim, suspect)  # or each frame of a loop would take a round
            return True
        for fault in unmended:
            if mark.code is not None and any(known.code == mark.code for known in fault.marks):
                fault.marks.append(mark)
                fault.repeats.append(suspect.culprit.reference)
                if len(fault.repeats) >= _REPEATS_SEEN and suspect.at_entrance:
                    self._borrow_for_all_like(victim, suspect)
                return True
        return False

    def _borrow_for_all_like(self, victim: Pair, suspect: Suspect) -> None:
        alike = {pair for pair in suspect.pairs if _kind_of_place(pair) == _kind_of_place(victim)} - {victim}
        if suspect.right_when_fed:
            self._patches = replace(self._patches, fed=self._patches.fed | alike)
        else:
            self._patches = replace(self._patches, substituted=self._patches.substituted | alike)

    def _note(self, diagnosis: Diagnosis, inquiry: Inquiry, victim: Pair) -> None:
        new, mend, suspect = diagnosis.divergence, diagnosis.mend, inquiry.suspect
        for fault in self._faults:
            old = fault.divergence
            outputs = is_output(victim.reference) and is_output(fault.victim.reference)
            in_settings = bool(mend and fault.mend and not mend.weights)
            one_line = not (mend or fault.mend) and _share_a_line(old, new)
            unseen = not (mend or (suspect and suspect.parting.compared))
            same = old.cause == new.cause != "unknown" and (
                outputs or (_in_any_block(old.fix) == _in_any_block(new.fix) and (in_settings or unseen or one_line))
            )
            if same or (old.layer, old.cause, old.operation, old.fix) == (new.layer, new.cause, new.operation, new.fix):
                fault.repeats.append(new.layer)
                fault.mend = joined(fault.mend, mend) if fault.mend and mend else fault.mend
                return
        if self._patches.borrows and not _stands_alone(diagnosis, inquiry):
            return
        marks = [_mark_of(inquiry)] if suspect and not mend and suspect.parting.compared else []
        for fault in (fault for fault in self._faults if not (mend or fault.mend)):
            if _is_one_line(fault.divergence, new):
                fault.marks += marks
                fault.divergence = _only_a_part(fault.divergence, new)
                return
        self._faults.append(Fault(new, victim, diagnosis.pictures, mend, marks))
        self._faults += [Fault(one, victim, diagnosis.pictures, None) for one in diagnosis.following]

    def _borrow(self, inquiry: Inquiry, victim: Pair, case: Case) -> None:
        suspect, patches = inquiry.suspect, self._patches
        if is_output(victim.reference):
            self._pairs[victim.reference] = None
        elif suspect is None:
            self._drop(case)
        elif block := self._block_to_give_up(inquiry):
            inside = [layer for layer in suspect.reference.layers if layer.startswith(f"{block.reference}.")]
            self._pairs |= dict.fromkeys(inside) | {block.reference: block.port}
            self._patches = replace(patches, substituted=patches.substituted | {block})
        elif suspect.right_when_fed and victim not in patches.fed:
            self._patches = replace(patches, fed=patches.fed | {victim})
        else:
            self._patches = replace(patches, substituted=patches.substituted | {victim})

    def _drop(self, case: Case) -> None:
        self._cases = [other for other in self._cases if other is not case]

    def _drop_those_that_passed(self, failed: Case) -> None:
        """But for the first, on which layers are paired, and the items of a padded batch."""
        place = next(index for index, case in enumerate(self._cases) if case.name == failed.name)
        items = {name for case in self._cases[place:] for name in case.items}
        self._cases = [case for at, case in enumerate(self._cases) if at == 0 or at >= place or case.name in items]


def _is_one_line(old: Divergence, new: Divergence) -> bool:
    """Two steps that are exchanged make two layers wrong."""
    if old.layer == new.layer and old.cause.startswith(NORM_ORDER) and new.cause.startswith((NORM_ORDER, "unknown")):
        return True
    return is_within(new.layer, old.layer) and _share_a_line(old, new)


def _share_a_line(old: Divergence, new: Divergence) -> bool:
    if not (old.operation and new.operation):
        return False
    sides = (old.operation.reference, new.operation.reference), (old.operation.port, new.operation.port)
    return any(a and b and a.line is not None and (a.file, a.line) == (b.file, b.line) for a, b in sides)


def _only_a_part(old: Divergence, new: Divergence) -> Divergence:
    """Its fix would leave the same line wrong, so its cause doesn't stand."""
    if old.cause.startswith(NORM_ORDER) or (old.cause, old.fix) == (new.cause, new.fix):
        return old
    evidence = f"With that layer given the reference's value, the same line makes another wrong: {new.evidence[0]}"
    return replace(old, cause="unknown", fix="", evidence=(*old.evidence, evidence))


def _stands_alone(diagnosis: Diagnosis, inquiry: Inquiry) -> bool:
    """Without the operations, an earlier fault's echo can be told from a new fault only by its cause."""
    suspect = inquiry.suspect
    if suspect and (
        suspect.parting.compared or (suspect.own and suspect.reference.weights_of(suspect.victim.reference))
    ):
        return True
    return bool(diagnosis.mend) or (suspect is None and diagnosis.divergence.cause != "unknown")


def _mark_of(inquiry: Inquiry) -> Mark:
    suspect = inquiry.suspect
    assert suspect is not None
    return Mark.of(suspect.parting, (suspect.victim.reference, suspect.victim.port) if suspect.right_when_fed else None)


def _kind_of_place(pair: Pair) -> str:
    """The same for all the calls of a layer that has several, and otherwise for a layer of every block."""
    layer, call, _ = pair.reference.partition("#")
    return layer + call if call else _in_any_block(layer)


def _in_any_block(text: str) -> str:
    """Without the numbers of blocks in its layers' paths."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "", text)


def _place(fault: Fault, order: list[str]) -> tuple[int, bool]:
    """Code that gives a layer a wrong input runs before that layer's weights are used."""
    layer = fault.victim.reference
    return order.index(layer) if layer in order else len(order), fault.mend is not None
