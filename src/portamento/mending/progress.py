"""Whether one failing port is nearer to right than another."""

import math
from collections.abc import Sequence

from portamento.errors import within_memory
from portamento.model import Artifact
from portamento.model.residency import taking_turns
from portamento.verification.compare import Options
from portamento.verification.networks import Models
from portamento.verification.probe import Probe
from portamento.verification.spool import Spool
from portamento.verification.verdict import Compared, Verdict
from portamento.verification.weights import check_account


def _reach_of(cases: int, rows: Sequence[Compared]) -> tuple[float, float]:
    """How far a port is right: the cases that it got to, and the layers before the first wrong one."""
    wrong = next((index for index, row in enumerate(rows) if not row.passed), None)
    if wrong is None:
        return math.inf if cases else 0, 0
    return cases, wrong


def _reach(verdict: Verdict) -> tuple[float, float]:
    return _reach_of(len(verdict.cases), verdict.layers)


@within_memory()
@taking_turns()
def fails_sooner(reference: Artifact, port: Artifact, probe: Probe, options: Options, than: Verdict) -> bool:
    """Most of a failing verdict's time goes into its causes. A port that is worse needs none."""
    if not than.cases:
        return False
    with Spool() as spool:
        models = Models(reference, port, probe, options.evaluate)
        attempt = models.compare(check_account(reference, port), options.pairs, spool)
        networks = attempt.networks.values()
        rows = [row for comparison in networks for row in comparison.layers()]
        return _reach_of(sum(len(comparison.port_runs) for comparison in networks), rows) < _reach(than)


def places(verdict: Verdict) -> set[str]:
    return {fault.layer for fault in verdict.divergences}


def _failed(verdict: Verdict) -> set[str]:
    return {level for level, status in vars(verdict.levels).items() if status == "failed"}


def is_better(new: Verdict, old: Verdict) -> bool:
    """One fault may have hidden others, so a better port can have more of them listed."""
    if new.passed or old.passed:
        return not old.passed
    if _reach(new) != _reach(old):
        return _reach(new) > _reach(old)
    if _failed(new) < _failed(old) or len(new.divergences) < len(old.divergences):
        return True
    return bool(places(old) - places(new)) and len(new.divergences) == len(old.divergences)


def is_as_good(new: Verdict, old: Verdict) -> bool:
    same_faults = places(new) <= places(old) and _failed(new) <= _failed(old) and _reach(new) >= _reach(old)
    no_more = len(new.divergences) <= len(old.divergences)
    return bool(new.passed) or (same_faults and no_more and not old.passed)
