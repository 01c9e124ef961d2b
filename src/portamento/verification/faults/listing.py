"""The faults found so far. A wrong layer joins them only if it is no echo of one, and not the same mistake again."""

import re
from dataclasses import dataclass, field, replace

from portamento.errors import some
from portamento.model import Divergence, Overrides
from portamento.verification.causes.norm_order import NORM_ORDER
from portamento.verification.diagnose import Diagnosis, Pictures
from portamento.verification.faults.kinship import Mark
from portamento.verification.faults.patched import joined
from portamento.verification.pairing import Pair
from portamento.verification.recording import is_output, is_within
from portamento.verification.suspect import Suspect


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


class FaultList:
    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self.in_doubt = False
        """A wrong layer was taken for an echo with no way to be sure."""

    @property
    def _unmended(self) -> list[Fault]:
        return [fault for fault in self.faults if fault.mend is None]

    def _can_tell(self, suspect: Suspect) -> bool:
        return bool(self._unmended) and suspect.parting.compared

    def is_an_echo(self, suspect: Suspect) -> bool:
        """An earlier fault reaches this layer by another way, such as a residual or a mask."""
        marks = (mark for fault in self._unmended for mark in fault.marks)
        return self._can_tell(suspect) and any(mark.reaches(suspect.parting) for mark in marks)

    def add_if_repeated(self, suspect: Suspect) -> Fault | None:
        """The fault that has the very same operations, which saves looking for the cause again."""
        mark = Mark.of(suspect) if self._can_tell(suspect) else None
        for fault in self._unmended if mark and mark.code else ():
            if mark and any(known.code == mark.code for known in fault.marks):
                fault.marks.append(mark)
                fault.repeats.append(suspect.culprit.reference)
                return fault
        return None

    def add(self, diagnosis: Diagnosis, suspect: Suspect | None, victim: Pair) -> None:
        new, mend = diagnosis.divergence, diagnosis.mend
        marks = [Mark.of(suspect)] if suspect and not mend and suspect.parting.compared else []
        same = next((fault for fault in self.faults if _is_same_mistake(fault, diagnosis, victim, bool(marks))), None)
        if same:
            same.repeats.append(new.layer)
            same.marks += marks
            same.mend = joined(same.mend, mend) if same.mend and mend else same.mend
            return
        if self._unmended and not (mend or marks or self._stands_alone(new, suspect)):
            self.in_doubt = True
            return
        whole = next((fault for fault in self._unmended if not mend and _is_one_line(fault.divergence, new)), None)
        if whole:
            whole.marks += marks
            whole.divergence = _only_a_part(whole.divergence, new)
            return
        self.faults.append(Fault(new, victim, diagnosis.pictures, mend, marks))
        self.faults += [Fault(one, victim, diagnosis.pictures, None) for one in diagnosis.following]

    def _stands_alone(self, new: Divergence, suspect: Suspect | None) -> bool:
        """Without the operations, a new fault is known by its cause, or by a layer that is wrong on the right input."""
        if suspect and suspect.own and suspect.reference.weights_of(suspect.victim.reference):
            return True
        return new.cause not in ("unknown", *(fault.divergence.cause for fault in self.faults))

    def in_order(self, layers: list[str]) -> list[Fault]:
        def place(fault: Fault) -> tuple[int, bool]:
            """Code that gives a layer a wrong input runs before that layer's weights are used."""
            layer = fault.victim.reference
            return layers.index(layer) if layer in layers else len(layers), fault.mend is not None

        return sorted(self.faults, key=place)


def in_any_block(text: str) -> str:
    """Without the numbers of blocks in its layers' paths."""
    return re.sub(r"(?<![^.])\d+(?=\.)", "", text)


def _is_same_mistake(fault: Fault, diagnosis: Diagnosis, victim: Pair, has_operations: bool) -> bool:
    old, new = fault.divergence, diagnosis.divergence
    if (old.layer, old.cause, old.operation, old.fix) == (new.layer, new.cause, new.operation, new.fix):
        return True
    if old.cause != new.cause or (new.cause == "unknown" and not new.fix):
        return False
    if is_output(victim.reference) and is_output(fault.victim.reference):
        return True
    if in_any_block(old.fix) != in_any_block(new.fix):
        return False
    if diagnosis.mend or fault.mend:
        # Each weight is a fault of its own, unless one line of code makes them all.
        return bool(diagnosis.mend and fault.mend and (old.fix == new.fix or not diagnosis.mend.weights))
    return _share_a_line(old, new) or not has_operations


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
