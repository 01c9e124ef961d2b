"""Choose few rules that together get every name right."""

from collections import defaultdict
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from typing import Any


@dataclass(frozen=True)
class CandidateRule:
    rule: dict[str, Any]
    takes: set[str]
    """The names that it would take."""
    right: set[str]
    """Those of them that it would get right."""


def cover(candidates: list[CandidateRule]) -> list[dict[str, Any]]:
    """The rules in order, without any that earlier ones leave nothing to get right."""
    taken: set[str] = set()
    rules = []
    for candidate in reversed(_last_to_first(candidates)):
        if candidate.right - taken:
            rules.append(candidate.rule)
        taken |= candidate.takes
    return rules


def _last_to_first(candidates: list[CandidateRule]) -> list[CandidateRule]:
    """Each takes precedence over those chosen before it, and must mend more than it breaks."""
    takers = defaultdict(list)
    for place, candidate in enumerate(candidates):
        for name in candidate.takes:
            takers[name].append(place)
    gains = [len(candidate.right) for candidate in candidates]  # names mended, less names broken

    def rank(place: int) -> tuple[int, int, int, int, int]:
        """Among equal gains: the fewest mistakes, the fewest placeholders, the longest text."""
        candidate = candidates[place]
        text = candidate.rule["from"]
        return -gains[place], len(candidate.takes) - len(candidate.right), text.count("{"), -len(text), place

    queue = list(map(rank, range(len(candidates))))
    heapify(queue)
    chosen: list[CandidateRule] = []
    done: set[str] = set()
    while len(done) < len(takers):
        ranked = heappop(queue)
        if ranked != rank(ranked[-1]):  # out of date, and in the queue again under its new rank
            continue
        best = candidates[ranked[-1]]
        chosen.append(best)
        mended, broken = best.right - done, (best.takes & done) - best.right
        done |= mended
        done -= broken
        changed = set()
        for names, change in ((mended, -1), (broken, 1)):
            for name in names:
                changed.update(takers[name])
                for place in takers[name]:
                    gains[place] += change
        for place in changed:
            heappush(queue, rank(place))
    return chosen
