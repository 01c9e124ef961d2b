"""Among many names, find those most like one, without scoring every pair."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from heapq import merge
from itertools import islice

from portamento.verification.matching.names import layer_end, numbers_in, part_of, resemblance

Trait = Callable[[str], Hashable]
IsFree = Callable[[str], bool]
"""Whether a name can still be chosen. One that can't, never can again."""

LIKENESSES: tuple[tuple[Trait, ...], ...] = (
    (numbers_in, lambda name: (part_of(name), layer_end(name))),
    (part_of,),
    (layer_end,),
    (lambda name: None,),
)
"""The steps of `resemblance` up to SAME_NUMBERS, highest first. A name is on a step if it shares one of its traits."""

# Names with the same numbers are all scored if they are few, or if there are few names at all.
# Otherwise only those that share the rarest words are.
_FEW_NUMBERED_ALIKE, _FEW_NAMES = 20, 100
_SCORED_BY_WORD = 8
_WORD = re.compile(r"[^\W\d_]+|\d+")


class Namesakes:
    def __init__(self, names: Iterable[str]) -> None:
        self._places = {name: place for place, name in enumerate(names)}
        self._numbered: dict[Hashable, list[str]] = defaultdict(list)
        self._worded: dict[Hashable, list[str]] = defaultdict(list)
        self._queues: dict[Hashable, deque[str]] = defaultdict(deque)
        for name in self._places:
            numbers = numbers_in(name)
            self._numbered[numbers].append(name)
            for word in set(_WORD.findall(name)):
                self._worded[numbers, word].append(name)
            for likeness in LIKENESSES:
                for trait in likeness:
                    self._queues[trait, trait(name)].append(name)

    def in_order(self, names: Iterable[str]) -> list[str]:
        return sorted(names, key=self._places.__getitem__)

    def numbered_like(self, name: str) -> list[str]:
        """Those that may resemble it by more than SAME_NUMBERS."""
        numbers = numbers_in(name)
        if len(self._numbered[numbers]) <= _FEW_NUMBERED_ALIKE or len(self._places) <= _FEW_NAMES:
            return self._numbered[numbers]
        if name in self._places:
            return [name]
        rarest = sorted((self._worded[numbers, word] for word in _WORD.findall(name)), key=len)
        return list(islice((other for names in rarest for other in names), _SCORED_BY_WORD))

    def sharing(self, likeness: tuple[Trait, ...], name: str, is_free: IsFree) -> Iterator[str]:
        """The free names on one step of LIKENESSES, in order."""
        queues = [self._queues[trait, trait(name)] for trait in likeness]
        for queue in queues:
            while queue and not is_free(queue[0]):
                queue.popleft()
        return filter(is_free, merge(*queues, key=self._places.__getitem__))

    def shortlist(self, name: str, is_free: IsFree, count: int = 1) -> list[str]:
        """Free names in order. The `count` that are most like this one are among them."""
        found = set(filter(is_free, self.numbered_like(name)))
        for likeness in LIKENESSES:
            for trait in likeness:
                found.update(islice(self.sharing((trait,), name, is_free), count))
        return self.in_order(found)

    def likest(self, name: str, is_free: IsFree) -> str:
        return max(self.shortlist(name, is_free), key=lambda other: resemblance(name, other))
