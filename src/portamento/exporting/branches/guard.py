"""Hold each candidate to the other sides of the model's branches, and name the one that it is wrong at."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from portamento import progress
from portamento.backends.export import BATCH
from portamento.errors import PortamentoError
from portamento.exporting.attempts import Attempt
from portamento.exporting.axes import Shapes
from portamento.exporting.branches.found import Branch, Branches
from portamento.exporting.source import ExportSource
from portamento.model import VARIATIONS, Arrays, CannotRun, Case
from portamento.verification.pairing import kind_of
from portamento.verification.probe import Probe
from portamento.verification.verdict import Verdict

_MOST_RETRACES = 2
_MOST_UNROLLED = 4  # times the example's size, for a model with a recurrent layer

Fault = tuple[Branch, str]
"""A branch, and what is wrong at it."""


def with_witnesses(attempts: Iterable[Attempt], source: ExportSource, shapes: Shapes) -> Iterator[Attempt]:
    """After one that was wrong at a branch comes the same, traced on the other side: that may serve both."""
    for attempt in attempts:
        for _ in range(1 + _MOST_RETRACES):
            guarded = _guarded(attempt, source, shapes)
            yield guarded
            example = _other_side(guarded, shapes)
            if example is None:
                break
            attempt = replace(attempt, example=example, earlier=(*attempt.earlier, guarded.branches.blamed[0].site))


def _guarded(attempt: Attempt, source: ExportSource, shapes: Shapes) -> Attempt:
    from portamento.backends.torch.export.hearing.runs import Hearing
    from portamento.exporting.branches.finding import find_branches
    from portamento.exporting.silence import silenced

    probe = attempt.probe
    with progress.task("Looking for branches"), silenced():
        hearing = Hearing(source.reference.native(), probe.constants)
        branches = find_branches(hearing, shapes, attempt.example, attempt.axes)
    axes = tuple(replace(axis, most=branches.most.get(axis.name, axis.most)) for axis in attempt.axes)
    # An axis can't be called free without being varied.
    needed = {"batch" if axis.name == BATCH else "length" for axis in axes}
    vary = tuple(variation for variation in VARIATIONS if variation in (*probe.vary, *needed))
    probe = replace(probe, vary=vary, further=[*probe.further, *branches.witnesses, *branches.cases])
    return replace(attempt, axes=axes, probe=probe, branches=branches)


def _other_side(attempt: Attempt, shapes: Shapes) -> Arrays | None:
    branch = next(iter(attempt.branches.blamed), None)
    if branch is None or branch.site in attempt.earlier:
        return None
    reference, size = shapes.reference, attempt.example[shapes.main].size
    recurrent = any(kind_of(layer.kind) == "recurrent" for layer in reference.layers.values())
    for case in branch.witnesses[1::-1]:
        free = [case.inputs[name].shape[at] for axis in attempt.axes for name, at in axis.places.items()]
        if 1 not in free and not (recurrent and case.inputs[shapes.main].size > _MOST_UNROLLED * size):
            return case.inputs
    return None


def unreached(branches: Branches) -> Fault | None:
    """No export can be called right then."""
    branch = next((one for one in branches.found if not one.witnesses and not one.beyond), None)
    return branch and (branch, f"the model branches on {branch.on}, and no input was found for the other side")


def unverified(branches: Branches, verdict: Verdict, declines: Callable[[Arrays], str]) -> Fault | None:
    """For a candidate that has passed. A file that declares it doesn't take an input isn't wrong on it."""
    for branch in branches.found:
        if branch.beyond and not declines(branch.beyond[1]):
            return branch, f"the model branches on {branch.on} at {branch.beyond[0]}, which is too long to verify"
        if branch.witnesses and not branch.degenerate:
            if not any(case.name in verdict.cases or declines(case.inputs) for case in branch.witnesses):
                return branch, f"the model branches on {branch.on}, and {branch.witnesses[0].name} can't be verified"
    return None


def blame(attempt: Attempt, verdict: Verdict | None, verify: Callable[[Probe], Verdict]) -> Fault | None:
    """For a candidate that has failed: the branch past which it is wrong, if it is right where it was traced."""
    branches = attempt.branches
    if not branches.witnesses:
        return None
    names = [case.name for case in branches.witnesses]
    if _wrong_on(verdict) not in names:
        traced = [Case("the example", attempt.example)]
        try:
            verdict = verify(replace(attempt.probe, traced=traced, further=branches.witnesses))
        except (PortamentoError, CannotRun):
            return None
    name = _wrong_on(verdict)
    branch = next((one for one in branches.found if name in (case.name for case in one.witnesses)), None)
    if branch is None:
        return None
    branches.blamed.append(branch)
    return branch, f"it exports, and is wrong on {name}, since the model branches on {branch.on}"


def _wrong_on(verdict: Verdict | None) -> str:
    return verdict.first_divergence.case if verdict and verdict.first_divergence else ""
