"""Find the branches that a trace on one example holds one side of."""

from collections import Counter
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
from portamento.exporting.branches.sweep import MOST_OPERATIONS, Sweep, can_be_verified, is_costly
from portamento.exporting.branches.values import other_sides, questions_in, variants
from portamento.model import Arrays, Case, Variation
from portamento.verification.timing import is_mask

_VALUES = "its input's values"
_SHARE_IN_USE = 6  # of the hour that is swept: few give a model more than ten minutes at once
_LARGE_TABLE = 4096  # rows
_MOST_KEPT_VALUES = 2**24  # of a case whose layers are compared too
_MOST_VARIANTS = 12
_MOST_STARTS = 4


def find_branches(hearing: Hearing, shapes: Shapes, example: Arrays, axes: Sequence[FreeAxis]) -> Branches:
    names = shapes.reference.input_names(example)
    markers = {length.timing.marker for length in shapes.lengths}
    masks = {name for name, values in example.items() if values.ndim > 1 and is_mask(names[name], values)}
    signals = set(example) - markers - (masks - {shapes.main})
    return _Finder(hearing, shapes, axes, signals, example, hearing.run(example, MOST_OPERATIONS)).run()


@dataclass
class _Finder:
    hearing: Hearing
    shapes: Shapes
    axes: Sequence[FreeAxis]
    signals: set[str]
    example: Arrays
    traced: Path
    result: Branches = field(default_factory=Branches)
    covered: set[Change] = field(default_factory=set)
    """What the witnesses so far do otherwise than the example."""
    asked: set[tuple[object, ...]] = field(default_factory=set)
    """Places in the code whose conditions have been looked into."""
    starts: list[tuple[str, Arrays, Path]] = field(default_factory=list)
    """Inputs that may bring out conditions which the example doesn't."""
    loops: bool = False
    """Some operation is made more often on a witness than on the example."""

    def run(self) -> Branches:
        example = self.example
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
        usual = [*sweep.usual_sizes()[1:], *([most] if most else [])] if dial.axis and not words else []
        cheap = max(_MOST_KEPT_VALUES, 5 * sweep.first.values)
        usual = [size for size in usual if can_be_verified(sweep.at(size)) and sweep.at(size).values <= cheap]
        for size in usual:
            self.covered |= {change for change in self._news(sweep.at(size)) if change.how == "other lengths"}
        for size in dict.fromkeys((dial.start, *sorted(sweep.paths))):
            if size <= self.result.most.get(dial.axis, size):
                self._note_a_start(words, sweep, size)
                self._consider(words, sweep, size)
        self._past_hearing(sweep, told=not words)
        taken = {case.name for case in self.result.witnesses}
        for size in dict.fromkeys(usual):
            if dial.words(size) not in taken:
                self.result.cases.append(self._case("", sweep, size))

    def _note_a_start(self, words: str, sweep: Sweep, size: int) -> None:
        """As in `if length > 1000 and loud`."""
        path = sweep.at(size)
        sites = _all_sites(path)
        is_new = sites - _all_sites(sweep.first) - self.asked and not is_costly(path)
        if is_new and not any(sites <= _all_sites(other) for _, _, other in self.starts):
            self.starts.append((words + sweep.dial.words(size), sweep.dial.turned(size), path))

    def _consider(self, words: str, sweep: Sweep, size: int) -> None:
        path, dial = sweep.at(size), sweep.dial

        def differs(one: Path) -> bool:
            """A slice that starts to cut is worth a cheap witness, and no more."""
            news = self._news(one)
            return one.end == "cut short" or any(change.how != "other extent" or not is_costly(one) for change in news)

        if not differs(path):
            return
        if size > 4 * sweep.dial.start:
            # A loop that has a witness goes round more often at every greater size.
            if self.loops and (path.end == "cut short" or _loops(path, sweep.first)):
                self.covered |= self._news(path)
                return
            nearest = sweep.first_where(differs, size, exactly=not can_be_verified(path) or bool(path.outgrown))
            if nearest < size:
                known = len(self.covered)
                self._consider(words, sweep, nearest)
                if len(self.covered) > known and size <= self.result.most.get(sweep.dial.axis, size):
                    self._consider(words, sweep, size)  # a second branch may lie between them
                return
        past_a_table = path.outgrown >= _LARGE_TABLE and is_costly(path)
        if size <= sweep.dial.start or (can_be_verified(path) and not past_a_table):
            self._witness(words, sweep, size)
        else:
            self._out_of_reach(dial, size, path, culprit(sweep.first, path, self._news(path)))
        self.loops = self.loops or _loops(path, sweep.first)

    def _witness(self, words: str, sweep: Sweep, size: int) -> None:
        path, dial = sweep.at(size), sweep.dial
        if not (news := self._news(path)):
            return
        # Just past where it flips, both sides of a branch may still give the same.
        past = size // 16 if is_costly(path) else size // 2
        farther = dial.sizes.up(size + past + 1 if size > dial.start else (size + dial.start) // 2)
        near = (one for one in (farther, *sorted(sweep.paths)) if one != size and one <= max(farther, 2 * dial.start))
        alike = [one for one in near if news & self._news(sweep.at(one)) and can_be_verified(sweep.at(one))]
        sizes = [size, *alike[:1]]
        if is_costly(path) and news <= self._news(sweep.at(sizes[-1])):
            sizes = sizes[-1:]
        cases = tuple(self._case(words, sweep, one) for one in sizes)
        site = culprit(self.traced, path, news)
        for one in sizes:
            self.covered |= self._news(sweep.at(one))
        degenerate = sizes == [dial.sizes.least] and dial.axis != BATCH
        serves = not is_costly(path) and self._may_serve_both(site)
        self.result.found.append(Branch(site, _on(dial), cases, degenerate=degenerate, may_serve_both=serves))

    def _may_serve_both(self, site: Site) -> bool:
        outcome = next((one.outcome for one in self.traced.readings if one.site == site), None)
        if not isinstance(outcome, bool):
            return False
        other = self.hearing.run(self.example, 4 * self.traced.operations + 1000, {site: not outcome})
        return other.end == "returned" and other.gives_the_same_as(self.traced)

    def _past_hearing(self, sweep: Sweep, told: bool) -> None:
        """For a model that can't be run on shapes alone. `told` asks for a note of how far it was heard."""
        dial = sweep.dial
        for site, size in sorted(sweep.unheard.items(), key=lambda item: item[1]):
            other = sweep.forced(site)
            if other.end == "refused" and dial.axis:
                self.result.most[dial.axis] = min(size - dial.sizes.step, self.result.most.get(dial.axis, size))
            elif other.end != "returned" or other.outgrown or other.changes_from(sweep.first):
                self._out_of_reach(dial, size, other, site)
        heard = max((size for size, path in sweep.paths.items() if path.end == "returned"), default=dial.start)
        deaf = any(path.end == "needs values" for path in sweep.paths.values())
        if told and deaf and dial.axis not in ("", BATCH, *self.result.most) and heard * _SHARE_IN_USE < dial.farthest:
            self.result.notes.append(
                f"The model's code was followed up to {dial.words(heard)}. "
                "Past that, only its direct comparisons of a length were looked into."
            )

    def _out_of_reach(self, dial: Dial, size: int, path: Path, site: Site) -> None:
        """A bound, if ordinary use stays within it. A table of positions says itself how far ordinary use goes."""
        if size > self.result.most.get(dial.axis, size):
            return
        self.covered |= self._news(path)
        if dial.axis and (size * _SHARE_IN_USE >= dial.farthest or path.outgrown >= _LARGE_TABLE):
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
            kept = [
                case for index, (is_new, case) in enumerate(cases) if is_new or index >= len(cases) - 3 or index < 3
            ]
            serves = self._may_serve_both(question.site)
            self.result.found.append(
                Branch(question.site, _VALUES, tuple(kept[:_MOST_VARIANTS]), may_serve_both=serves)
            )
        elif question.of_finiteness:
            self.result.notes.append(
                f"At {_shown(question.site)}, the model deals with NaN or infinity, "
                "which no input that was tried gave. The export may not."
            )
        else:
            self.result.found.append(Branch(question.site, _VALUES))


def _on(dial: Dial) -> str:
    return "its batch" if dial.axis == BATCH else "its length"


def _loops(path: Path, first: Path) -> bool:
    now, before = (Counter((step.operation, step.site) for _, step in one.steps) for one in (path, first))
    return any(call in before for call in now - before)


def _conditions(path: Path) -> set[tuple[object, ...]]:
    return {one.site[1:] for one in path.readings if one.kind in ("comparison", "number") and not one.inputs}


def _all_sites(path: Path) -> set[tuple[object, ...]]:
    return {reading.site[1:] for reading in path.readings}


def _shown(site: Site) -> str:
    return f"{PurePath(site.file).name}:{site.line}" + (f" in {site.layer}" if site.layer else "")
