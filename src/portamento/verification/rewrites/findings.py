"""Try rewrites, one at a time or one after another, and say what a successful one shows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

from portamento.model import CannotRun
from portamento.model.tape import Edits
from portamento.verification.operations.equals import ValuePool
from portamento.verification.pairing import Pair
from portamento.verification.rewrites import IN_A_ROW, Rewrites
from portamento.verification.rewrites.experiment import Experiment, Rewrite
from portamento.verification.suspect import Finding, Suspect

_MOST_IN_A_ROW = 5
_NEXT_STEPS = 3


def findings(suspect: Suspect, kinds: Sequence[Rewrites]) -> Iterator[Finding]:
    """Each of these alone removes the error."""
    return (_finding(*found) for found in _successes(suspect, kinds, Experiment))


def findings_in_a_row(suspect: Suspect, most: int = _MOST_IN_A_ROW) -> Iterator[Finding]:
    """Several faults before one layer. Each makes the models agree for longer, and only together do they count."""
    if most < 2 or not suspect.parting.compared:
        return
    experiment, rewrite = next(_successes(suspect, IN_A_ROW, _Partial), (None, None))
    past = experiment and rewrite and _past(experiment.on_port, rewrite, suspect)
    if experiment and rewrite and past:
        for rest in (findings(past, IN_A_ROW), findings_in_a_row(past, most - 1)):
            # One change that undoes another of its kind is a step that has moved, and neither fix is true.
            for following in (finding for finding in rest if finding.cause != rewrite.cause):
                holds = partial(_hold_together, experiment.on_port, rewrite, following)
                evidence = f"{rewrite.change}, the two agree up to the next fault. With that one too, the error goes."
                first = _finding(experiment, rewrite)
                yield replace(first, evidence=evidence, holds=holds, following=(past, following))


def _successes(
    suspect: Suspect, kinds: Sequence[Rewrites], kind: type[Experiment]
) -> Iterator[tuple[Experiment, Rewrite]]:
    experiments = []
    for on_port in (False, True):
        with suppress(CannotRun):
            experiments.append(kind(suspect, on_port))
    for rewrites in kinds:
        for experiment in experiments:
            # A function can be called in more forms than a rewrite knows. That is no cause, and no error either.
            with suppress(LookupError, TypeError, ValueError):
                for rewrite in rewrites(experiment):
                    if experiment.succeeds(rewrite.edits):
                        yield experiment, rewrite


class _Partial(Experiment):
    """An edit succeeds if it gives one of the values that only the other model had."""

    @cached_property
    def _lacked(self) -> ValuePool:
        other = self.other
        assert other is not None
        keys = [key for index in other.unequal for key in other.steps[index].writes if key in other.tape.values]
        lacked = {key: other.tape.values[key] for key in keys if key in other.varying and not other.has_equal(key)}
        return ValuePool(lacked, self.suspect.parting.share)

    def succeeds(self, edits: Callable[[Experiment], Edits]) -> bool:
        branch = self.branch
        edited = sorted(edits(self))[:1]
        later = [*edited, *branch.downstream(key for index in edited for key in branch.steps[index].writes)]
        keys = [branch.steps[index].writes[0] for index in later if branch.varies(index)][:_NEXT_STEPS]
        found = self.replayed(edits, keys) if keys else None
        return any(self._lacked.has(values, in_the_small_too=True) for values in (found or {}).values())

    def fit(self, edits_for: Callable[[float], Callable[[Experiment], Edits]], starts: Iterable[float]) -> float | None:
        """There is no one value to fit to, but the other model's own numbers can be tried."""
        numbers = dict.fromkeys([*starts, *self.numbers])
        return next((number for number in numbers if self.succeeds(edits_for(number))), None)


def _past(on_port: bool, rewrite: Rewrite, suspect: Suspect) -> Suspect | None:
    try:
        return suspect.with_parting(suspect.parting.edited(on_port, rewrite.edits(Experiment(suspect, on_port))))
    except (CannotRun, LookupError):
        return None


def _hold_together(on_port: bool, rewrite: Rewrite, following: Finding, suspect: Suspect) -> bool:
    past = _past(on_port, rewrite, suspect) if suspect.parting.compared else None
    return past is None or following.holds is None or following.holds(past)


def _finding(experiment: Experiment, rewrite: Rewrite) -> Finding:
    result = "the port's error goes" if experiment.on_port else "the reference gives what the port does"
    fix, evidence = rewrite.fix(experiment.on_port), f"{rewrite.change}, {result}."
    left_out = Pair(rewrite.layer, "", "name", False) if rewrite.layer and not experiment.on_port else None
    layer = experiment.branch.steps[rewrite.step].layer
    twins = (
        pair for pair in experiment.suspect.pairs if layer == (pair.port if experiment.on_port else pair.reference)
    )
    place = next(twins, Pair(layer, "", "name", False) if layer and not experiment.on_port else None)
    holds = partial(_holds, experiment.on_port, rewrite)
    return Finding(rewrite.cause, fix, evidence, left_out, holds=holds, place=place)


def _holds(on_port: bool, rewrite: Rewrite, suspect: Suspect) -> bool:
    try:
        experiment = Experiment(suspect, on_port)
    except CannotRun:
        return True  # nothing can be learnt from this case
    if experiment.outcome(rewrite.edits) is None:
        return not suspect.views[-1].wrong  # it may borrow from steps that are unequal only where the fault shows
    return experiment.succeeds(rewrite.edits)
