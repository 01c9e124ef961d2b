"""Branches on what the inputs hold: witnesses where an input reaches the other side, and else a refusal."""

from dataclasses import dataclass

from portamento.backends.paths import Path, PathChange, ValueRead
from portamento.exporting.branches.evidence import Evidence, conditions_in, shown
from portamento.exporting.branches.found import Branch
from portamento.exporting.branches.values import other_sides, questions_in, variants
from portamento.model import Arrays

_VALUES = "its input's values"
_MOST_VARIANTS = 12


@dataclass
class ValueBranches:
    evidence: Evidence

    def look_into(self, words: str, inputs: Arrays, path: Path) -> None:
        for question in questions_in(path, self.evidence.signals):
            if question.site[1:] in self.evidence.asked:
                continue
            self.evidence.asked.add(question.site[1:])
            changes = other_sides(self.evidence.hearing, inputs, path, question, self.evidence.signals)
            if changes is None or changes or self._hides_a_condition(inputs, path, question):
                self._reach(words, inputs, path, question, changes)

    def _hides_a_condition(self, inputs: Arrays, path: Path, question: ValueRead) -> bool:
        """As in `if loud and length > 1000`."""
        if question.kind != "truth" or not self.evidence.axes:
            return False
        other = self.evidence.hearing.run(inputs, path.room_for_another_way, {question.site: not question.outcome})
        return other.end == "returned" and bool(conditions_in(other) - conditions_in(path))

    def _reach(
        self, words: str, inputs: Arrays, path: Path, question: ValueRead, changes: set[PathChange] | None
    ) -> None:
        near = [one.value for one in path.readings if one.kind == "comparison" and one.inputs and one.value][:4]
        seen: set[PathChange] = set()
        cases = []
        flipped = False
        for name, variant in variants(inputs, question.inputs & self.evidence.signals, [*near, *question.constants]):
            other = self.evidence.hearing.run(variant, path.room_for_another_way)
            answers = [one.outcome for one in other.readings if one.site == question.site and one.kind == "truth"]
            flips = (not question.outcome) in answers[:1] if question.kind == "truth" else False
            news = other.changes_from(path) if other.end == "returned" else set()
            if flips and other.end == "returned" and not flipped:
                self.evidence.starts.append((words + name, variant, other))
                flipped = True
            if (flips or question.kind != "truth") and news:
                cases.append((bool(news - seen), self.evidence.case(words + name, variant, other, "level")))
                seen |= news
        if changes == set():
            return
        if flipped or (changes and changes <= seen):
            # The mildest and the most extreme, and any that goes a way of its own.
            kept = [case for at, (is_new, case) in enumerate(cases) if is_new or not 3 <= at < len(cases) - 3]
            serves = self.evidence.may_serve_both(question.site)
            self.evidence.result.found.append(
                Branch(question.site, _VALUES, tuple(kept[:_MOST_VARIANTS]), may_serve_both=serves)
            )
        elif question.of_finiteness:
            self.evidence.result.notes.append(
                f"At {shown(question.site)}, the model deals with NaN or infinity, "
                "which no input that was tried gave. The export may not."
            )
        else:
            self.evidence.result.found.append(Branch(question.site, _VALUES))
