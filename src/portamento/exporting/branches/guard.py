"""Hold each candidate to the other sides of the model's branches, and name the one that it is wrong at."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from portamento import progress
from portamento.backends.export import BATCH, FreeAxis
from portamento.conversion.exported import Stop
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
        example: Arrays | None = attempt.example
        crossed: list[tuple[str, int]] = []
        while example is not None:
            guarded = _guarded(replace(attempt, example=example), source, shapes)
            yield guarded
            branch = next(
                (one for one in guarded.branches.blamed if one.line not in crossed and one.may_serve_both), None
            )
            if branch is None or len(crossed) == _MOST_RETRACES:
                break
            crossed.append(branch.line)
            example = _other_side(branch, guarded, shapes)


def _guarded(attempt: Attempt, source: ExportSource, shapes: Shapes) -> Attempt:
    from portamento.backends.torch.export.hearing.runs import Hearing
    from portamento.exporting.branches.finding import find_branches
    from portamento.silence import silenced

    probe = attempt.probe
    with progress.task("Looking for branches"), silenced():
        hearing = Hearing(source.reference.native(), probe.constants)
        branches = find_branches(hearing, shapes, attempt.example, attempt.axes)
    axes = tuple(replace(axis, most=branches.most.get(axis.name, axis.most)) for axis in attempt.axes)
    # An axis can't be called free without being varied.
    needed = {"batch" if axis.name == BATCH else "length" for axis in axes}
    vary = tuple(variation for variation in VARIATIONS if variation in (*probe.vary, *needed))
    return replace(attempt, axes=axes, probe=replace(probe, vary=vary), branches=branches)


def probe_for(attempt: Attempt, written: Sequence[FreeAxis]) -> Probe:
    """With the witnesses. A route may narrow an axis by a few frames, and can't narrow a branch away."""
    places = {axis.name: next(iter(axis.places.items())) for axis in attempt.axes}

    def is_taken(case: Case) -> bool:
        sizes = {axis: case.inputs[name].shape[at] for axis, (name, at) in places.items()}
        bounds = ((sizes[axis.name], axis) for axis in written if axis.name in sizes)
        return all(axis.least <= size <= (axis.most or size) and size % axis.multiple == 0 for size, axis in bounds)

    branches = attempt.branches
    witnesses = [case for one in branches.found for case in one.witnesses if not one.degenerate or is_taken(case)]
    return replace(attempt.probe, further=[*attempt.probe.further, *witnesses, *filter(is_taken, branches.cases)])


def note_stop(branches: Branches, stop: Stop) -> None:
    """An exporter that stopped at a branch may get through on its other side."""
    at_stop = (one for one in branches.found if one.site.line == stop.line and one.site.file.endswith(stop.file))
    branches.blamed += at_stop


def _other_side(branch: Branch, attempt: Attempt, shapes: Shapes) -> Arrays | None:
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
    if branch is None:
        return None
    return branch, f"the model branches on {branch.on}, and no input was found for the other side"


def fault_of(
    attempt: Attempt,
    probe: Probe,
    verdict: Verdict | None,
    verify: Callable[[Probe], Verdict],
    declines: Callable[[Arrays], str],
) -> Fault | None:
    """`verdict` is the candidate's on `probe`, or None if it didn't run."""
    if verdict is not None and verdict.passed:
        return _unverified(attempt.branches, verdict, declines)
    return _blame(attempt, probe, verdict, verify)


def stop_for(route: str, attempt: Attempt, fault: Fault) -> Stop:
    from portamento.backends.torch.export.places import Place
    from portamento.exporting.stops import stop_of

    branch, problem = fault
    site = branch.site
    return stop_of(route, attempt.axes, problem, Place(site.layer, site.file, site.line or None))


def _unverified(branches: Branches, verdict: Verdict, declines: Callable[[Arrays], str]) -> Fault | None:
    """For a candidate that has passed. A file that declares it doesn't take an input isn't wrong on it."""
    for branch in branches.found:
        if branch.beyond and not declines(branch.beyond[1]):
            return branch, f"the model branches on {branch.on} at {branch.beyond[0]}, which is too long to verify"
        settled = (case.name in verdict.cases or declines(case.inputs) for case in branch.witnesses)
        if branch.witnesses and not branch.degenerate and not any(settled):
            return branch, f"the model branches on {branch.on}, and {branch.witnesses[0].name} can't be verified"
    return None


def _blame(attempt: Attempt, probe: Probe, verdict: Verdict | None, verify: Callable[[Probe], Verdict]) -> Fault | None:
    """For a candidate that has failed: the branch past which it is wrong, if it is right where it was traced."""
    branches = attempt.branches
    names = [case.name for case in branches.witnesses]
    if not names:
        return None
    if _wrong_on(verdict) not in names:
        traced = [Case("the example", attempt.example)]
        try:
            verdict = verify(replace(probe, traced=traced, further=[one for one in probe.further if one.name in names]))
        except (PortamentoError, CannotRun):
            return None
    name = _wrong_on(verdict)
    branch = next((one for one in branches.found if name in (case.name for case in one.witnesses)), None)
    if branch is None:
        return None
    return branch, f"it exports, and is wrong on {name}, since the model branches on {branch.on}"


def _wrong_on(verdict: Verdict | None) -> str:
    """The name of the case."""
    if verdict is None or verdict.first_divergence is None:
        return ""
    return next((row.case for row in verdict.layers if not row.passed), verdict.first_divergence.case)
