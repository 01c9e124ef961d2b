"""Align two sequences as `difflib.SequenceMatcher` does, whose time grows with the square of a repeated item's count.

The longest common run is paired first, the earliest of equals, and then what lies before it and what lies after it.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence


def _ranks(items: Iterable[Hashable]) -> list[int]:
    known: dict[Hashable, int] = {}
    return [known.setdefault(item, len(known)) for item in items]


class _Runs:
    """Tells whether two runs of a sequence are equal without reading them."""

    def __init__(self, items: Sequence[Hashable]) -> None:
        # Level k numbers the runs of 2**k items, and any run is two of those that overlap.
        self._levels = [_ranks(items)]
        while 2 ** len(self._levels) <= len(items):
            halves = self._levels[-1]
            self._levels.append(_ranks(zip(halves, halves[2 ** (len(self._levels) - 1) :], strict=False)))

    def within(self, stretch: range, length: int) -> Iterator[tuple[int, tuple[int, int]]]:
        """Each run's start, and a key that only equal runs share."""
        level = length.bit_length() - 1
        ranks, second = self._levels[level], length - 2**level
        for start in range(stretch.start, stretch.stop - length + 1):
            yield start, (ranks[start], ranks[start + second])

    def longest_common(self, a: range, b: range) -> int:
        def has_none(length: int) -> bool:
            return {key for _, key in self.within(a, length)}.isdisjoint(key for _, key in self.within(b, length))

        return bisect_left(range(1, min(len(a), len(b)) + 1), True, key=has_none)


def aligned(a: Sequence[Hashable], b: Sequence[Hashable]) -> list[tuple[int, int]]:
    """The places in `a` and `b` of the items that are paired, in order."""
    runs = _Runs([*a, *b])
    pairs = []
    stretches = [(range(len(a)), range(len(a), len(a) + len(b)))]
    while stretches:
        left, right = stretches.pop()
        if not (length := runs.longest_common(left, right)):
            continue
        starts = defaultdict(list)
        for start, key in runs.within(right, length):
            starts[key].append(start)
        # One sweep takes all the runs of this length, so that a difference in every layer costs no more than one.
        done_a, done_b = left.start, right.start
        for start, key in runs.within(left, length):
            place = bisect_left(starts[key], done_b)
            if start >= done_a and place < len(starts[key]):
                other = starts[key][place]
                stretches.append((range(done_a, start), range(done_b, other)))
                pairs += [(start + step, other + step - len(a)) for step in range(length)]
                done_a, done_b = start + length, other + length
        stretches.append((range(done_a, left.stop), range(done_b, right.stop)))
    return sorted(pairs)
