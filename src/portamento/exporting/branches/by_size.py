"""Branches on a length or on the batch: witnesses where they can be run, and a bound or a refusal where not."""

from collections import Counter
from dataclasses import dataclass

from portamento.backends.export import BATCH
from portamento.backends.paths import Path, Site
from portamento.exporting.branches.culprit import culprit
from portamento.exporting.branches.dials import Dial
from portamento.exporting.branches.evidence import MOST_KEPT_VALUES, Evidence, conditions_in, shown
from portamento.exporting.branches.found import Branch
from portamento.exporting.branches.sweep import Sweep, can_be_verified, is_costly
from portamento.model import Case, Variation

_SHARE_IN_USE = 6  # of the hour that is swept: few give a model more than ten minutes at once
_LARGE_TABLE = 4096  # rows


@dataclass
class SizeBranches:
    evidence: Evidence
    loops: bool = False
    """Some operation is made more often on a witness than on the example."""

    def look_along(self, words: str, dial: Dial) -> None:
        """`words` begin the names of its cases. They are empty where the dial starts from the example."""
        sweep = Sweep(self.evidence.hearing, dial, self.evidence.signals)
        if sweep.first.end != "returned":
            return
        sweep.run()
        self.evidence.asked |= conditions_in(sweep.first)
        most = sweep.most() if dial.axis not in ("", BATCH) and not words else None
        if most:
            self.evidence.result.most[dial.axis] = most
        usual = [*sweep.usual_sizes()[1:], *([most] if most else [])] if dial.axis and not words else []
        cheap = max(MOST_KEPT_VALUES, 5 * sweep.first.values)
        usual = [size for size in usual if can_be_verified(sweep.at(size)) and sweep.at(size).values <= cheap]
        for size in usual:
            self.evidence.covered |= {
                change for change in self.evidence.news(sweep.at(size)) if change.how == "other lengths"
            }
        for size in dict.fromkeys((dial.start, *sorted(sweep.paths))):
            if size <= self.evidence.result.most.get(dial.axis, size):
                self._note_a_start(words, sweep, size)
                self._consider(words, sweep, size)
        self._past_hearing(sweep, told=not words)
        taken = {case.name for case in self.evidence.result.witnesses}
        for size in dict.fromkeys(usual):
            if dial.words(size) not in taken:
                self.evidence.result.cases.append(self._case("", sweep, size))

    def _note_a_start(self, words: str, sweep: Sweep, size: int) -> None:
        """As in `if length > 1000 and loud`."""
        path = sweep.at(size)
        sites = _all_sites(path)
        is_new = sites - _all_sites(sweep.first) - self.evidence.asked and not is_costly(path)
        if is_new and not any(sites <= _all_sites(other) for _, _, other in self.evidence.starts):
            self.evidence.starts.append((words + sweep.dial.words(size), sweep.dial.turned(size), path))

    def _consider(self, words: str, sweep: Sweep, size: int) -> None:
        path, dial = sweep.at(size), sweep.dial

        def differs(one: Path) -> bool:
            """A slice that starts to cut is worth a cheap witness, and no more."""
            news = self.evidence.news(one)
            return one.end == "cut short" or any(change.how != "other extent" or not is_costly(one) for change in news)

        if not differs(path):
            return
        if size > 4 * sweep.dial.start:
            # A loop that has a witness goes round more often at every greater size.
            if self.loops and (path.end == "cut short" or _loops(path, sweep.first)):
                self.evidence.covered |= self.evidence.news(path)
                return
            nearest = sweep.first_where(differs, size, exactly=not can_be_verified(path) or bool(path.outgrown))
            if nearest < size:
                known = len(self.evidence.covered)
                self._consider(words, sweep, nearest)
                if len(self.evidence.covered) > known and size <= self.evidence.result.most.get(sweep.dial.axis, size):
                    self._consider(words, sweep, size)  # a second branch may lie between them
                return
        past_a_table = path.outgrown >= _LARGE_TABLE and is_costly(path)
        if size <= sweep.dial.start or (can_be_verified(path) and not past_a_table):
            self._witness(words, sweep, size)
        else:
            self._out_of_reach(dial, size, path, culprit(sweep.first, path, self.evidence.news(path)))
        self.loops = self.loops or _loops(path, sweep.first)

    def _witness(self, words: str, sweep: Sweep, size: int) -> None:
        path, dial = sweep.at(size), sweep.dial
        if not (news := self.evidence.news(path)):
            return
        # Just past where it flips, both sides of a branch may still give the same.
        past = size // 16 if is_costly(path) else size // 2
        farther = dial.sizes.up(size + past + 1 if size > dial.start else (size + dial.start) // 2)
        near = (one for one in (farther, *sorted(sweep.paths)) if one != size and one <= max(farther, 2 * dial.start))
        alike = [one for one in near if news & self.evidence.news(sweep.at(one)) and can_be_verified(sweep.at(one))]
        sizes = [size, *alike[:1]]
        if is_costly(path) and news <= self.evidence.news(sweep.at(sizes[-1])):
            sizes = sizes[-1:]
        cases = tuple(self._case(words, sweep, one) for one in sizes)
        site = culprit(self.evidence.traced, path, news)
        for one in sizes:
            self.evidence.covered |= self.evidence.news(sweep.at(one))
        degenerate = sizes == [dial.sizes.least] and dial.axis != BATCH
        serves = not is_costly(path) and self.evidence.may_serve_both(site)
        self.evidence.result.found.append(Branch(site, _on(dial), cases, degenerate=degenerate, may_serve_both=serves))

    def _past_hearing(self, sweep: Sweep, told: bool) -> None:
        """For a model that can't be run on shapes alone. `told` asks for a note of how far it was heard."""
        dial, most = sweep.dial, self.evidence.result.most
        for site, size in sorted(sweep.unheard.items(), key=lambda item: item[1]):
            other = sweep.forced(site)
            if other.end == "refused" and dial.axis:
                most[dial.axis] = min(size - dial.sizes.step, most.get(dial.axis, size))
            elif other.end != "returned" or other.outgrown or other.changes_from(sweep.first):
                self._out_of_reach(dial, size, other, site)
        heard = max((size for size, path in sweep.paths.items() if path.end == "returned"), default=dial.start)
        deaf = any(path.end == "needs values" for path in sweep.paths.values())
        if told and deaf and dial.axis not in ("", BATCH, *most) and heard * _SHARE_IN_USE < dial.farthest:
            self.evidence.result.notes.append(
                f"The model's code was followed up to {dial.words(heard)}. "
                "Past that, only its direct comparisons of a length were looked into."
            )

    def _out_of_reach(self, dial: Dial, size: int, path: Path, site: Site) -> None:
        """A bound, if ordinary use stays within it. A table of positions says itself how far ordinary use goes."""
        if size > self.evidence.result.most.get(dial.axis, size):
            return
        self.evidence.covered |= self.evidence.news(path)
        if dial.axis and (size * _SHARE_IN_USE >= dial.farthest or path.outgrown >= _LARGE_TABLE):
            most = self.evidence.result.most[dial.axis] = size - dial.sizes.step
            self.evidence.result.notes.append(
                f"Give it at most {dial.words(most)}. Past that the model goes another way, "
                f"at {shown(site)}, which is too long to verify."
            )
        else:
            self.evidence.result.found.append(Branch(site, _on(dial), beyond=(dial.words(size), dial.outline(size))))

    def _case(self, words: str, sweep: Sweep, size: int) -> Case:
        dial = sweep.dial
        variation: Variation = "batch" if dial.axis in ("", BATCH) else "length"
        return self.evidence.case(words + dial.words(size), dial.turned(size), sweep.at(size), variation)


def _on(dial: Dial) -> str:
    return "its batch" if dial.axis == BATCH else "its length"


def _loops(path: Path, first: Path) -> bool:
    now, before = (Counter((step.operation, step.site) for _, step in one.steps) for one in (path, first))
    return any(call in before for call in now - before)


def _all_sites(path: Path) -> set[tuple[object, ...]]:
    return {reading.site[1:] for reading in path.readings}
