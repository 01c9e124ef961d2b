"""Whether one failing port is nearer to right than another."""

import math

from portamento.verification.verdict import Verdict


def _reach(verdict: Verdict) -> tuple[float, float]:
    """How far the port is right: the cases that it got to, and the layers before the first wrong one."""
    wrong = next((index for index, row in enumerate(verdict.layers) if not row.passed), None)
    if wrong is None:
        return math.inf if verdict.cases else 0, 0
    return len(verdict.cases), wrong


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
