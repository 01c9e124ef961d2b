"""Write a mapping as a short recipe: a few rules with layer patterns, not a line a tensor."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import product
from typing import Any

from portamento.recipes.pattern import Pattern, escape
from portamento.recipes.recipe import VERSION, Recipe
from portamento.verification.matching.links import Link

_INDEX = re.compile(r"(?<![^._])\d+(?![^.])")
_LETTERS = "nmkjihgfedcba"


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


def _simple_rules(links: list[Link]) -> list[dict[str, Any]]:
    """Chosen from the last rule to the first: each takes precedence, and must mend more than it breaks."""
    wanted = {link.sources[0]: (link.targets[0], link.operations) for link in links}
    reach: dict[tuple[str, str, str], tuple[set[str], set[str]]] = {}
    rules = {}
    for source, (target, operations) in wanted.items():
        for pair in _generalised(source, target):
            key = (*pair, repr(operations))
            if key in reach:
                continue
            takes, gives = Pattern(pair[0]), Pattern(pair[1])
            if not set(gives.fields) <= set(takes.fields):
                continue
            right, wrong = reach[key] = set(), set()
            rules[key] = {"from": pair[0], "to": pair[1]} | operations
            for name in wanted if takes.fields else [source]:
                if (fields := takes.match(name)) is not None:
                    (right if (gives.fill(fields), operations) == wanted[name] else wrong).add(name)
    chosen: list[tuple[str, str, str]] = []
    done: set[str] = set()

    def merit(key: tuple[str, str, str]) -> tuple[int, int, int, int]:
        right, wrong = reach[key]
        return len(right - done) - len(wrong & done), -len(wrong), -key[0].count("{"), len(key[0])

    while len(done) < len(wanted):
        chosen.insert(0, max(reach, key=merit))
        done = (done | reach[chosen[0]][0]) - reach[chosen[0]][1]
    taken: set[str] = set()
    kept = []
    for key in chosen:
        if reach[key][0] - taken:
            kept.append(rules[key])
        taken |= reach[key][0] | reach[key][1]
    return kept


def _grouped_rules(
    items: list[tuple[Sequence[str], Sequence[str], dict[str, Any]]], everything: set[str]
) -> list[dict[str, Any]]:
    """Rules with several names, and drops: by layer number alone, where that takes in nothing else."""
    groups = defaultdict(list)
    for sources, targets, operations in items:
        groups[tuple(_numbered([*sources, *targets])), len(sources), repr(operations)].append(
            (sources, targets, operations)
        )
    rules = []
    for (texts, count, _), members in groups.items():
        patterns = list(map(Pattern, texts[:count]))
        reached = {name for name in everything if any(pattern.match(name) is not None for pattern in patterns)}
        if len(members) > 1 and reached == {name for sources, _, _ in members for name in sources}:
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
    others: list[tuple[Sequence[str], Sequence[str], dict[str, Any]]]
    others = [([name], (), {"reason": reason}) for name, reason in dropped.items()]
    others += [(link.sources, link.targets, link.operations) for link in links if len(link.sources + link.targets) > 2]
    everything = {*dropped, *(name for link in links for name in link.sources)}
    rules = _grouped_rules(others, everything) + _simple_rules(simple)
    return Recipe.model_validate({"version": VERSION, "description": description, "rules": rules})
