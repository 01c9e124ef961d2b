"""Which line sent two runs of a model different ways."""

import linecache
import re
from collections.abc import Collection

import numpy as np

from portamento.backends.paths import Path, PathChange, Site, ValueRead

_DECIDES = re.compile(r"\s*(if|elif|while)\b|\s*for\b.*\brange\(")


def culprit(example: Path, other: Path, changes: Collection[PathChange]) -> Site:
    """The last reading that came out otherwise before the first of `changes`."""
    changed = {change.step for change in changes}
    suspects, firsts = [], []
    for path, counterpart in ((other, example), (example, other)):
        first = next(((index, step) for index, step in path.steps if step in changed), None)
        if first is None:
            continue
        firsts.append(first)
        on_the_other_side = counterpart.by_site()
        differing = [
            one
            for key, one in path.by_site().items()
            if key in on_the_other_side and _differ(one, on_the_other_side[key])
        ]
        suspects += [(first[0] - one.after, one.site) for one in differing[::-1] if one.after <= first[0]][:1]
    if suspects:
        return min(suspects)[1]
    return _enclosing(min(firsts)[1].site) if firsts else Site()


def _differ(one: ValueRead, other: ValueRead) -> bool:
    if isinstance(one.outcome, (np.ndarray, list)):
        return not np.array_equal(one.outcome, other.outcome)  # type: ignore[arg-type]
    return one.outcome != other.outcome


def _enclosing(site: Site) -> Site:
    """`range` takes a length without asking it anything, so its loop is found in the source."""
    lines = linecache.getlines(site.file)[: site.line]
    depth = float("inf")
    for number, text in reversed(list(enumerate(lines, 1))):
        indent = len(text) - len(text.lstrip())
        if not text.strip() or indent >= depth:
            continue
        if _DECIDES.match(text):
            return site._replace(line=number)
        if text.lstrip().startswith("def "):
            break
        depth = indent
    return site
