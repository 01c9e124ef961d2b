"""Find the few patterns that may match a name, in a time that doesn't grow with the number of patterns."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import Any

from portamento.recipes.pattern import Piece

_MOST_SPELLINGS = 64  # of one pattern; further choices of words count as any text

Node = dict[str, Any]
"""A node of a trie. Its keys are the letters that may follow, and these two."""
_ANY_TEXT, _PLACES = "any text", "places"


def _spellings(pieces: Sequence[Piece]) -> Iterator[tuple[str | None, ...]]:
    choices: list[Sequence[str | None]] = []
    count = 1
    for piece in pieces:
        if piece is None or count * len(piece) > _MOST_SPELLINGS:
            choices.append([None])
        else:
            choices.append(piece)
            count *= len(piece)
    return product(*choices)


class PatternIndex:
    """A trie of the patterns' letters, in which every placeholder stands for any text."""

    def __init__(self, patterns: Iterable[Sequence[Piece]]) -> None:
        self._literal: dict[str, list[int]] = {}
        self._root: Node = {}
        for place, pieces in enumerate(patterns):
            for spelling in _spellings(pieces):
                self._places_of(spelling).append(place)

    def _places_of(self, spelling: tuple[str | None, ...]) -> list[int]:
        if None not in spelling:
            return self._literal.setdefault("".join(filter(None, spelling)), [])
        node = self._root
        for text in spelling:
            for key in [_ANY_TEXT] if text is None else text:
                node = node.setdefault(key, {})
        places: list[int] = node.setdefault(_PLACES, [])
        return places

    def candidates(self, name: str) -> list[int]:
        """The places, in order, of every pattern that matches, and of a few that don't."""
        found = set(self._literal.get(name, ()))
        walks, opened = [(self._root, [0])], set()
        while walks:
            origin, starts = walks.pop()
            for start in starts:
                for node, stop in _walk(origin, name, start):
                    if stop == len(name):
                        found.update(node.get(_PLACES, ()))
                    # Any text reaches from the first place where it may begin to all that are later.
                    if (after := node.get(_ANY_TEXT)) and id(after) not in opened:
                        opened.add(id(after))
                        later = [place for place in range(stop, len(name)) if name[place] in after]
                        walks.append((after, [stop, *later, len(name)]))
        return sorted(found)


def _walk(node: Node, name: str, start: int) -> Iterator[tuple[Node, int]]:
    """The nodes on the way of the name's letters where a pattern may end or skip, and how far it has come."""
    for stop in range(start, len(name)):
        if _ANY_TEXT in node:
            yield node, stop
        if name[stop] not in node:
            return
        node = node[name[stop]]
    yield node, len(name)
