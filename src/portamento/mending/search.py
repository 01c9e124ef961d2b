"""Edit a draft, verify it from disk, keep what helps, and go round again."""

import hashlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from portamento.errors import OutOfDisk, OutOfMemory, PortamentoError
from portamento.mending.draft import Draft
from portamento.mending.edits import Edit, NewValues, Remedy, Unwritable
from portamento.mending.progress import fails_sooner, is_as_good, is_better, places
from portamento.mending.proposals import Proposals
from portamento.model import Artifact, Divergence
from portamento.verification.compare import Options, compare
from portamento.verification.probe import Probe
from portamento.verification.verdict import Verdict


@dataclass(frozen=True)
class VerifiedDraft:
    draft: Draft
    verdict: Verdict
    remedies: Sequence[Remedy] = ()
    """What was done to the draft before it."""


def _fingerprint(edit: Edit) -> tuple[object, ...]:
    values = hashlib.sha256(edit.values.tobytes()).digest() if isinstance(edit, NewValues) else None
    return edit.described(), values


@dataclass
class MendSearch:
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

    def run(self, now: VerifiedDraft) -> VerifiedDraft:
        while not now.verdict.passed:
            # A later cause in a layer that was wrong before may be of our own making.
            seen = {fault.layer for fault in self._faults}
            self._faults += [fault for fault in now.verdict.divergences if fault.layer not in seen]
            self.obstacles.clear()
            proposals = Proposals(self.reference, now.draft, now.verdict, self.probe, self.options, self.obstacles)
            if (better := self._proven(now, proposals) or self._guessed(now, proposals)) is None:
                break
            shutil.rmtree(now.draft.folder)
            now = better
            edits = [edit for remedy in now.remedies for edit in remedy]
            self.edits += edits
            self._applied.update(map(_fingerprint, edits))
        return now

    def mended(self, last: Verdict) -> list[Divergence]:
        """The faults that were seen on the way and are gone, each as it was first seen."""
        return [fault for fault in self._faults if fault.layer not in places(last)]

    def _try(
        self, now: VerifiedDraft, remedies: Sequence[Remedy], rival: Verdict | None = None
    ) -> VerifiedDraft | None:
        """None if there is nothing new in them, or if the port then can't be loaded, or fails before the `rival`."""
        edits = [edit for remedy in remedies for edit in remedy]
        if self._applied.issuperset(map(_fingerprint, edits)):
            return None
        folder = self.scratch / f"draft-{next(self._numbers)}"
        try:
            draft = now.draft.edited(edits, folder)
            if rival is None or not fails_sooner(self.reference, draft.artifact, self.probe, self.options, rival):
                return VerifiedDraft(draft, compare(self.reference, draft.artifact, self.probe, self.options), remedies)
        except (OutOfMemory, OutOfDisk):
            raise
        except Unwritable as obstacle:
            self.obstacles.append(str(obstacle))
        except PortamentoError:
            pass
        shutil.rmtree(folder, ignore_errors=True)
        return None

    def _proven(self, now: VerifiedDraft, proposals: Proposals) -> VerifiedDraft | None:
        """What causes have shown. Each was shown on one layer, and other layers may share its weights."""
        shared, apart = proposals.proven(apart=False), proposals.proven(apart=True)
        if any(isinstance(edit, NewValues) and edit.readers for remedy in apart for edit in remedy):
            edited = self._try(now, shared)
            if edited and is_better(edited.verdict, now.verdict) and is_as_good(edited.verdict, now.verdict):
                return edited
            _discard(edited)
        return self._first_better(now, [apart, *([remedy] for remedy in apart if len(apart) > 1)])

    def _guessed(self, now: VerifiedDraft, proposals: Proposals) -> VerifiedDraft | None:
        better = self._first_better(now, proposals.guesses(), now.verdict)
        return better and self._without_idle(now, better, better.remedies)

    def _first_better(
        self, now: VerifiedDraft, batches: Iterable[Sequence[Remedy]], rival: Verdict | None = None
    ) -> VerifiedDraft | None:
        tried = set()
        for batch in batches:
            key = frozenset(_fingerprint(edit) for remedy in batch for edit in remedy)
            edited = None if key in tried else self._try(now, batch, rival)
            if edited and is_better(edited.verdict, now.verdict):
                return edited
            tried.add(key)
            _discard(edited)
        return None

    def _without_idle(self, now: VerifiedDraft, best: VerifiedDraft, suspects: Sequence[Remedy]) -> VerifiedDraft:
        """Take out those of the suspects that mend nothing, by halves."""
        rest = [remedy for remedy in best.remedies if remedy not in suspects]
        edited = self._try(now, rest, best.verdict)
        if edited and is_as_good(edited.verdict, best.verdict):
            _discard(best)
            return edited
        _discard(edited)
        half = len(suspects) // 2
        for part in (suspects[:half], suspects[half:]) if half else ():
            best = self._without_idle(now, best, part)
        return best


def _discard(edited: VerifiedDraft | None) -> None:
    if edited:
        shutil.rmtree(edited.draft.folder)
