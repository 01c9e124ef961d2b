"""Find the branches that a trace on one example holds one side of."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath

from portamento.backends.export import BATCH, FreeAxis
from portamento.backends.paths import Change, Path, Reading, Site
from portamento.backends.torch.export.hearing.runs import Hearing
from portamento.exporting.axes import Shapes
from portamento.exporting.branches.culprit import culprit
from portamento.exporting.branches.dials import Dial, dials_of, padding_dials
from portamento.exporting.branches.found import Branch, Branches
from portamento.exporting.branches.sweep import MOST_OPERATIONS, Sweep, can_be_verified
from portamento.exporting.branches.values import other_sides, questions_in, variants
from portamento.model import Arrays, Case, Variation
from portamento.verification.timing import is_mask

_VALUES = "its input's values"
_SHARE_IN_USE = 6  # of the hour that is swept: few give a model more than ten minutes at once
_LARGE_TABLE = 2048  # frames
_MOST_KEPT_VALUES = 2**24  # of a case whose layers are compared too
_MOST_VARIANTS = 6
_MOST_STARTS = 4


def find_branches(hearing: Hearing, shapes: Shapes, example: Arrays, axes: Sequence[FreeAxis]) -> Branches:
    names = shapes.reference.input_names(example)
    markers = {length.timing.marker for length in shapes.lengths}
    masks = {name for name, values in example.items() if values.ndim > 1 and is_mask(names[name], values)}
    signals = set(example) - markers - (masks - {shapes.main})
    return _Finder(hearing, shapes, axes, signals, hearing.run(example, MOST_OPERATIONS)).run(example)


@dataclass
class _Finder:
    hearing: Hearing
    shapes: Shapes
    axes: Sequence[FreeAxis]
    signals: set[str]
    traced: Path
    result: Branches = field(default_factory=Branches)
    covered: set[Change] = field(default_factory=set)
    """What the witnesses so far do otherwise than the example."""
    asked: set[tuple[object, ...]] = field(default_factory=set)
    """Places in the code whose conditions have been looked into."""
    starts: list[tuple[str, Arrays, Path]] = field(default_factory=list)
    """Inputs that may bring out conditions which the example doesn't."""

    def run(self, example: Arrays) -> Branches:
        self._look_into_values("", example, self.traced)
        self._sweep_from("", example)
        reads_padding = any(reading.inputs - self.signals for reading in self.traced.readings)
        for dial in padding_dials(self.shapes, example) if reads_padding else ():
            self._sweep("", dial)
        left = _MOST_STARTS
        for words, inputs, path in self.starts:
            self._look_into_values(f"{words}, ", inputs, path)
            if left and _conditions(path) - self.asked:
                left -= 1
                self._sweep_from(f"{words}, ", inputs)
        return self.result

    def _sweep_from(self, words: str, inputs: Arrays) -> None:
        for dial in dials_of(self.shapes, self.axes, inputs):
            self._sweep(words, dial)

    def _news(self, path: Path) -> set[Change]:
        return path.changes_from(self.traced) - self.covered if path.end == "returned" else set()

    def _sweep(self, words: str, dial: Dial) -> None:
        sweep = Sweep(self.hearing, dial, self.signals).run()
        self.asked |= _conditions(sweep.first)
        most = sweep.most() if dial.axis not in ("", BATCH) and not words else None
        if most:
            self.result.most[dial.axis] = most
        known = len(self.result.witnesses)
        for size in sorted(sweep.paths):
            if size <= self.result.most.get(dial.axis, size):
                self._consider(words, sweep, size)
        for size, site in sorted(sweep.unheard.items())[:1]:
            self._out_of_reach(sweep, size, site)
        taken = {case.name for case in self.result.witnesses[known:]}
        usual = [*sweep.usual_sizes()[1:], *([most] if most else [])] if dial.axis and not words else []
        for size in dict.fromkeys(usual):
            cheap = sweep.at(size).values <= max(_MOST_KEPT_VALUES, 3 * sweep.first.values)
            if cheap and can_be_verified(sweep.at(size)) and dial.words(size) not in taken:
                self.result.cases.append(self._case("", sweep, size))

    def _consider(self, words: str, sweep: Sweep, size: int) -> None:
        path, dial = sweep.at(size), sweep.dial

        def differs(one: Path) -> bool:
            return any(change.how != "other extent" for change in self._news(one))

        if not can_be_verified(path) and size > dial.start:
            loops = path.end == "cut short" and not any(change.how == "more" for change in self.covered)
            if not loops and not differs(path):
                return
            size = sweep.first_where(lambda one: one.end == "cut short" or differs(one), size)
            path = sweep.at(size)
        if can_be_verified(path) or size <= dial.start:
            self._witness(words, sweep, size)
        else:
            self._out_of_reach(sweep, size, culprit(sweep.first, path, self._news(path)))

    def _witness(self, words: str, sweep: Sweep, size: int) -> None:
        path, dial = sweep.at(size), sweep.dial
        if path.end == "returned" and _all_sites(path) - _all_sites(sweep.first) - self.asked:
            if not any(_all_sites(path) <= _all_sites(other) for _, _, other in self.starts):
                self.starts.append((words + dial.words(size), dial.turned(size), path))
        if not (news := self._news(path)):
            return
        # Just past where it flips, both sides of a branch may still give the same.
        farther = dial.sizes.up(size * 3 // 2 + 1 if size > dial.start else (size + dial.start) // 2)
        alike = (one for one in (farther, *sorted(sweep.paths)) if one != size and news & self._news(sweep.at(one)))
        sizes = [size, *[one for one in alike if one <= 4 * size + dial.start and can_be_verified(sweep.at(one))][:1]]
        cases = tuple(self._case(words, sweep, one) for one in sizes)
        site = culprit(self.traced, path, news)
        for one in sizes:
            self.covered |= self._news(sweep.at(one))
        degenerate = size == dial.sizes.least and dial.axis != BATCH
        self.result.found.append(Branch(site, _on(dial), cases, degenerate=degenerate))

    def _out_of_reach(self, sweep: Sweep, size: int, site: Site) -> None:
        """A bound, if ordinary use stays within it. A table of positions says itself how far ordinary use goes."""
        dial, path = sweep.dial, sweep.at(size)
        if size > self.result.most.get(dial.axis, size):
            return
        self.covered |= self._news(path)
        # Attention's scores are what makes a table of thousands of frames too costly to pass.
        past_a_table = path.stores and not sweep.first.stores and path.largest > _LARGE_TABLE**2
        if dial.axis and (size * _SHARE_IN_USE >= dial.farthest or past_a_table):
            most = self.result.most[dial.axis] = size - dial.sizes.step
            self.result.notes.append(
                f"Give it at most {dial.words(most)}. Past that the model goes another way, "
                f"at {_shown(site)}, which is too long to verify."
            )
        else:
            self.result.found.append(Branch(site, _on(dial), beyond=(dial.words(size), dial.outline(size))))

    def _case(self, words: str, sweep: Sweep, size: int) -> Case:
        dial = sweep.dial
        variation: Variation = "batch" if dial.axis in ("", BATCH) else "length"
        return self._case_of(words + dial.words(size), dial.turned(size), sweep.at(size), variation)

    def _case_of(self, name: str, inputs: Arrays, path: Path, variation: Variation) -> Case:
        length = self.shapes.along.of(inputs) if self.shapes.along else 0
        case = Case(name, inputs, variation=variation, extreme=True, length=length)
        taken = [one.name for one in (*self.result.witnesses, *self.result.cases)]
        if name in taken:
            case = replace(case, name=f"{name} ({len(taken)})")
        return replace(case, outputs_only=path.values > _MOST_KEPT_VALUES)

    def _look_into_values(self, words: str, inputs: Arrays, path: Path) -> None:
        for question in questions_in(path, self.signals):
            if question.site[1:] in self.asked:
                continue
            self.asked.add(question.site[1:])
            changes = other_sides(self.hearing, inputs, path, question, self.signals)
            if changes is None or changes or self._hides_a_condition(inputs, path, question):
                self._reach(words, inputs, path, question, changes)

    def _hides_a_condition(self, inputs: Arrays, path: Path, question: Reading) -> bool:
        """As in `if loud and length > 1000`."""
        if question.kind != "truth" or not self.axes:
            return False
        other = self.hearing.run(inputs, 4 * path.operations + 1000, {question.site: not question.outcome})
        return other.end == "returned" and bool(_conditions(other) - _conditions(path))

    def _reach(self, words: str, inputs: Arrays, path: Path, question: Reading, changes: set[Change] | None) -> None:
        near = [one.value for one in path.readings if one.kind == "comparison" and one.inputs and one.value][:4]
        seen: set[Change] = set()
        cases = []
        flipped = False
        for name, variant in variants(inputs, question.inputs & self.signals, [*near, *question.constants]):
            other = self.hearing.run(variant, 4 * path.operations + 1000)
            answers = [one.outcome for one in other.readings if one.site == question.site and one.kind == "truth"]
            flips = (not question.outcome) in answers[:1] if question.kind == "truth" else False
            news = other.changes_from(path) if other.end == "returned" else set()
            if flips and other.end == "returned" and not flipped:
                self.starts.append((words + name, variant, other))
                flipped = True
            if (flips or question.kind != "truth") and news:
                cases.append((bool(news - seen), self._case_of(words + name, variant, other, "level")))
                seen |= news
        if changes == set():
            return
        if flipped or (changes and changes <= seen):
            kept = [case for index, (is_new, case) in enumerate(cases) if is_new or index >= len(cases) - 3 or index < 3]
            self.result.found.append(Branch(question.site, _VALUES, tuple(kept[: 2 * _MOST_VARIANTS])))
        elif question.of_finiteness:
            self.result.notes.append(
                f"At {_shown(question.site)}, the model deals with NaN or infinity, which no input that was tried gave. "
                "The export may not."
            )
        else:
            self.result.found.append(Branch(question.site, _VALUES))


def _on(dial: Dial) -> str:
    return "its batch" if dial.axis == BATCH else "its length"


def _conditions(path: Path) -> set[tuple[object, ...]]:
    return {one.site[1:] for one in path.readings if one.kind in ("comparison", "number") and not one.inputs}


def _all_sites(path: Path) -> set[tuple[object, ...]]:
    return {reading.site[1:] for reading in path.readings}


def _shown(site: Site) -> str:
    return f"{PurePath(site.file).name}:{site.line}" + (f" in {site.layer}" if site.layer else "")
