"""Edit a draft, verify it from disk, keep what helps, and go round again."""

import hashlib
import math
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path

from portamento.errors import OutOfDisk, OutOfMemory, PortamentoError
from portamento.mending.config_keys import shown_wrong, usual_values
from portamento.mending.draft import Draft
from portamento.mending.edits import Edit, NewValues, Remedy, Unwritable
from portamento.mending.settings import differing_settings, unmatched_config
from portamento.mending.weights import reference_weights
from portamento.model import Artifact, Divergence, Overrides
from portamento.verification.compare import Options, compare
from portamento.verification.probe import Probe
from portamento.verification.verdict import Verdict


@dataclass(frozen=True)
class Trial:
    draft: Draft
    verdict: Verdict
    remedies: Sequence[Remedy] = ()
    """What was done to the draft before it."""


def _reach(verdict: Verdict) -> tuple[float, float]:
    """How far the port is right: the cases that it got to, and the layers before the first wrong one."""
    wrong = next((index for index, row in enumerate(verdict.layers) if not row.passed), None)
    if wrong is None:
        return math.inf if verdict.cases else 0, 0
    return len(verdict.cases), wrong


def _places(verdict: Verdict) -> set[str]:
    return {fault.layer for fault in verdict.divergences}


def _failed(verdict: Verdict) -> set[str]:
    return {level for level, status in vars(verdict.levels).items() if status == "failed"}


def _is_better(new: Verdict, old: Verdict) -> bool:
    """One fault may have hidden others, so a better port can have more of them listed."""
    if new.passed or old.passed:
        return not old.passed
    if _reach(new) != _reach(old):
        return _reach(new) > _reach(old)
    return _failed(new) < _failed(old) or (bool(_places(old) - _places(new)) and len(_places(new)) <= len(_places(old)))


def _is_as_good(new: Verdict, old: Verdict) -> bool:
    same_faults = _places(new) <= _places(old) and _failed(new) <= _failed(old) and _reach(new) >= _reach(old)
    return bool(new.passed) or (same_faults and not old.passed)


def _fingerprint(edit: Edit) -> tuple[object, ...]:
    values = hashlib.sha256(edit.values.tobytes()).digest() if isinstance(edit, NewValues) else None
    return edit.described(), values


@dataclass
class Search:
    reference: Artifact
    probe: Probe
    options: Options
    scratch: Path
    edits: list[Edit] = field(default_factory=list)
    obstacles: list[str] = field(default_factory=list)
    """Why mends of the last draft could not be written."""
    _faults: list[Divergence] = field(default_factory=list)
    _numbers: Iterator[int] = field(default_factory=count)
    _applied: set[tuple[object, ...]] = field(default_factory=set)

    def run(self, now: Trial) -> Trial:
        while not now.verdict.passed:
            self._faults += now.verdict.divergences
            self.obstacles.clear()
            if (better := self._proven(now) or self._guessed(now)) is None:
                break
            shutil.rmtree(now.draft.folder)
            now = better
            edits = [edit for remedy in now.remedies for edit in remedy]
            self.edits += edits
            self._applied.update(map(_fingerprint, edits))
        return now

    def mended(self, last: Verdict) -> list[Divergence]:
        """The faults that were seen on the way and are gone, each as it was first seen."""
        gone: dict[tuple[str, str], Divergence] = {}
        for fault in self._faults:
            if fault.layer not in _places(last):
                gone.setdefault((fault.layer, fault.cause), fault)
        return list(gone.values())

    def _try(self, now: Trial, remedies: Sequence[Remedy]) -> Trial | None:
        """None if there is nothing new in them, or if they leave a port that can't be loaded."""
        edits = [edit for remedy in remedies for edit in remedy]
        if self._applied.issuperset(map(_fingerprint, edits)):
            return None
        folder = self.scratch / f"draft-{next(self._numbers)}"
        try:
            draft = now.draft.edited(edits, folder)
            return Trial(draft, compare(self.reference, draft.artifact, self.probe, self.options), remedies)
        except (OutOfMemory, OutOfDisk):
            raise
        except Unwritable as obstacle:
            self.obstacles.append(str(obstacle))
        except PortamentoError:
            pass
        shutil.rmtree(folder, ignore_errors=True)
        return None

    def _remedy(self, now: Trial, mend: Overrides, layer: str = "") -> Remedy:
        try:
            return now.draft.remedy(mend, layer)
        except Unwritable as obstacle:
            self.obstacles.append(str(obstacle))
            return ()

    def _proven(self, now: Trial) -> Trial | None:
        """What causes have shown. Each was shown on one layer, and other layers may share its weights."""
        mends = [(now.verdict._mends[fault], fault) for fault in now.verdict.divergences if fault in now.verdict._mends]
        shared = list(filter(None, (self._remedy(now, mend) for mend, _ in mends)))
        apart = list(filter(None, (self._remedy(now, mend, fault.port_layer) for mend, fault in mends)))
        if any(isinstance(edit, NewValues) and edit.readers for remedy in apart for edit in remedy):
            trial = self._try(now, shared)
            if trial and _is_better(trial.verdict, now.verdict) and _is_as_good(trial.verdict, now.verdict):
                return trial
            _discard(trial)
        return self._first_better(now, [apart, *([remedy] for remedy in apart if len(apart) > 1)])

    def _guessed(self, now: Trial) -> Trial | None:
        better = self._first_better(now, self._guesses(now))
        return better and self._without_idle(now, better, better.remedies)

    def _first_better(self, now: Trial, batches: Iterable[Sequence[Remedy]]) -> Trial | None:
        tried = set()
        for batch in batches:
            key = frozenset(_fingerprint(edit) for remedy in batch for edit in remedy)
            trial = None if key in tried else self._try(now, batch)
            if trial and _is_better(trial.verdict, now.verdict):
                return trial
            tried.add(key)
            _discard(trial)
        return None

    def _without_idle(self, now: Trial, best: Trial, suspects: Sequence[Remedy]) -> Trial:
        """Take out those of the suspects that mend nothing, by halves."""
        rest = [remedy for remedy in best.remedies if remedy not in suspects]
        trial = self._try(now, rest)
        if trial and _is_as_good(trial.verdict, best.verdict):
            _discard(best)
            return trial
        _discard(trial)
        half = len(suspects) // 2
        for part in (suspects[:half], suspects[half:]) if half else ():
            best = self._without_idle(now, best, part)
        return best

    def _guesses(self, now: Trial) -> Iterator[Sequence[Remedy]]:
        """Batches of what the reference has, the least intrusive first."""
        draft, verdict = now.draft, now.verdict
        settings = differing_settings(self.reference, draft.artifact, draft.folder) if draft.holds_settings else []
        yield settings
        reference, port = self.reference.load().runner, draft.artifact.load().runner
        config = unmatched_config(self.reference, draft.artifact, draft.folder) if draft.holds_settings else {}
        yield from ([remedy] for remedy in shown_wrong(config, port, verdict))
        accounted = self._unless_unwritable(partial(draft.accounted, self.reference))
        if accounted:
            yield [*settings, *accounted]
            yield accounted
        pairs = {row.name: row.port_name for row in verdict.layers}
        for fault in verdict.divergences:
            layer = fault.port_layer or pairs.get(fault.layer, fault.layer)
            own = self._unless_unwritable(
                partial(draft.guesses, self.reference, fault, verdict, self.probe, self.options)
            )
            yield from ([remedy] for remedy in own)
            for weights in reference_weights(reference, port, fault, layer):
                remedy = self._remedy(now, Overrides(weights=weights), layer)
                yield [remedy]
                # A layer with two faults is right only with both mends.
                yield from ([remedy, *others] for others in (settings, own[:1]) if remedy and others)
        yield from ([remedy] for remedy in (*settings, *usual_values(config, verdict)))

    def _unless_unwritable(self, remedies: Callable[[], Iterable[Remedy]]) -> list[Remedy]:
        found: list[Remedy] = []
        try:
            found.extend(filter(None, remedies()))
        except Unwritable as obstacle:
            self.obstacles.append(str(obstacle))
        return found


def _discard(trial: Trial | None) -> None:
    if trial:
        shutil.rmtree(trial.draft.folder)
