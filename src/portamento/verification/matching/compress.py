"""Write a mapping as a short recipe: a few rules with layer patterns, not a line a tensor."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import product
from typing import Any

from portamento.recipes.index import PatternIndex
from portamento.recipes.pattern import Pattern, escape
from portamento.recipes.recipe import VERSION, Recipe
from portamento.verification.matching.cover import CandidateRule, cover
from portamento.verification.matching.links import Link, Operations

_INDEX = re.compile(r"(?<![^._])\d+(?![^.])")
_LETTERS = "nmkjihgfedcba"
_THEN = "\0"  # between a source and its target, so that both can be looked up at once

Item = tuple[Sequence[str], Sequence[str], Operations]
"""Sources, targets, and the rest of their rule."""


def _numbered(names: Sequence[str]) -> list[str]:
    """Layer numbers as placeholders, if all the names have the same ones."""
    texts = list(map(escape, names))
    numbers = [_INDEX.findall(text) for text in texts]
    shared = [number for number in numbers[0] if all(number in other for other in numbers)]
    for letter, number in zip(_LETTERS, shared, strict=False):
        mark = re.compile(rf"(?<![^._]){number}(?![^.])")
        if all(mark.search(text) for text in texts):
            texts = [mark.sub(f"{{{letter}}}", text, count=1) for text in texts]
    return texts


def _generalised(source: str, target: str) -> Iterator[tuple[str, str]]:
    """Patterns that fit this renaming, with the parts that it leaves alone made open-ended in every way."""
    yield escape(source), escape(target)
    a, b = (text.split(".") for text in _numbered([source, target]))
    blocks = [block for block in SequenceMatcher(None, a, b, autojunk=False).get_matching_blocks() if block.size][:3]
    cuts = [
        dict.fromkeys([(0, 0), (0, n), (1, n), (0, n - 1), (0, n - 2), (1, n - 1), (n - 1, n)]) for _, _, n in blocks
    ]
    for chosen in product(*cuts):
        left, right = list(a), list(b)
        for (i, j, _), (start, stop), name in reversed(
            list(zip(blocks, chosen, ("path", "rest", "end"), strict=False))
        ):
            if start < stop:
                left[i + start : i + stop] = right[j + start : j + stop] = [f"{{{name}*}}"]
        yield ".".join(left), ".".join(right)


def _reached(texts: Iterable[str], names: Collection[str]) -> dict[str, set[str]]:
    """The names that each pattern matches."""
    patterns = [Pattern(text) for text in dict.fromkeys(texts)]
    index = PatternIndex(pattern.pieces for pattern in patterns)
    reached: dict[str, set[str]] = {pattern.text: set() for pattern in patterns}
    for name in names:
        for place in index.candidates(name):
            if patterns[place].match(name) is not None:
                reached[patterns[place].text].add(name)
    return reached


def _renamings(pairs: Collection[tuple[str, str]], links: Collection[Link]) -> dict[tuple[str, str], list[Link]]:
    """For each pair of patterns, the links whose names it gets right."""
    patterns = {text: Pattern(text) for text in {text for pair in pairs for text in pair}}
    usable = [(patterns[a], patterns[b]) for a, b in pairs if patterns[b].fields.keys() <= patterns[a].fields.keys()]
    index = PatternIndex([*takes.pieces, (_THEN,), *gives.pieces] for takes, gives in usable)
    renamed: dict[tuple[str, str], list[Link]] = {(takes.text, gives.text): [] for takes, gives in usable}
    for link in links:
        source, target = link.sources[0], link.targets[0]
        for place in index.candidates(source + _THEN + target):
            takes, gives = usable[place]
            if (fields := takes.match(source)) is not None and gives.fill(fields) == target:
                renamed[takes.text, gives.text].append(link)
    return renamed


def _simple_rules(links: list[Link]) -> list[dict[str, Any]]:
    """Rules from one name to one name."""

    def how(link: Link) -> str:
        return repr(sorted(link.operations.items()))

    suggested = [list(_generalised(link.sources[0], link.targets[0])) for link in links]
    renamed = _renamings({pair for pairs in suggested for pair in pairs}, links)
    right = defaultdict(set)
    for pair, members in renamed.items():
        for link in members:
            right[pair, how(link)].add(link.sources[0])
    reached = _reached((takes for takes, _ in renamed), [link.sources[0] for link in links])
    # Of the rules that take the same names, only the one that gets most of them right can be worth having.
    best: dict[str, CandidateRule] = {}
    for link, pairs in zip(links, suggested, strict=True):
        for takes, gives in pairs:
            names = right[(takes, gives), how(link)]
            if names and (takes not in best or len(names) > len(best[takes].right)):
                best.pop(takes, None)  # the earlier of two equal rules wins, so order counts
                best[takes] = CandidateRule({"from": takes, "to": gives} | link.operations, reached[takes], names)
    return cover(list(best.values()))


def _gives_each(texts: Sequence[str], count: int, member: Item) -> bool:
    """Whether a rule of these patterns, `count` of them sources, finds the member from any one of its sources."""
    patterns, names = list(map(Pattern, texts)), [*member[0], *member[1]]
    for source in member[0]:
        fields = next(found for pattern in patterns[:count] if (found := pattern.match(source)) is not None)
        if [pattern.fill(fields) for pattern in patterns] != names:
            return False
    return True


def _grouped_rules(items: list[Item], everything: set[str]) -> list[dict[str, Any]]:
    """Rules with several names, and drops: by layer number alone, where that takes in nothing else."""
    groups = defaultdict(list)
    for sources, targets, operations in items:
        groups[tuple(_numbered([*sources, *targets])), len(sources), repr(operations)].append(
            (sources, targets, operations)
        )
    reached = _reached((text for texts, count, _ in groups for text in texts[:count]), everything)
    rules = []
    for (texts, count, _), members in groups.items():
        own = {name for sources, _, _ in members for name in sources}
        alone = all(reached[text] <= own for text in texts[:count])
        if len(members) > 1 and alone and all(_gives_each(texts, count, member) for member in members):
            members = [(texts[:count], texts[count:], members[0][2])]
        else:
            members = [
                (list(map(escape, sources)), list(map(escape, targets)), how) for sources, targets, how in members
            ]
        rules += [({"from": s, "to": t} if t else {"drop": s}) | how for s, t, how in members]
    return rules


def recipe_of(links: Sequence[Link], dropped: Mapping[str, str], description: str) -> Recipe:
    """`dropped` gives the reason for each source that has no link."""
    simple = [link for link in links if len(link.sources) == len(link.targets) == 1]
    others: list[Item] = [([name], (), {"reason": reason}) for name, reason in dropped.items()]
    grouped = (link for link in links if link.sources and len(link.sources + link.targets) > 2)
    others += [(link.sources, link.targets, link.operations) for link in grouped]
    made = [{"to": list(map(escape, link.targets))} | link.operations for link in links if not link.sources]
    everything = {*dropped, *(name for link in links for name in link.sources)}
    rules = _grouped_rules(others, everything) + _simple_rules(simple) + made
    return Recipe.model_validate({"version": VERSION, "description": description, "rules": rules})
