"""Small pieces that every terminal report uses."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.text import Text

from portamento.errors import some
from portamento.model import Assumption
from portamento.recipes.ledger import Entry

_CONTROL = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def plain(value: object, style: str = "") -> Text:
    """Names and texts from files stay text: no markup, and no escape codes for the terminal."""
    return Text(_CONTROL.sub(lambda found: repr(found[0])[1:-1], str(value)), style)


def one_line(value: object) -> str:
    return plain(value).plain.replace("\n", "\\n")


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} TB"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def section(console: Console, label: str, lines: Iterable[object]) -> None:
    """Lines beside a label, wrapped under each other."""
    for index, line in enumerate(lines):
        text = line if isinstance(line, Text) else plain(line)
        for number, part in enumerate(text.wrap(console, max(console.width - 12, 20))):
            part.rstrip()
            console.print(Text.assemble((f"{'' if index or number else label:<12}", "bold"), part), soft_wrap=True)


def assumed(assumptions: Iterable[Assumption]) -> list[str]:
    lines = []
    for one in assumptions:
        if one.override.startswith("--set"):
            lines.append(f"{one.override}: {one.reason} ({one.status})")
        else:
            value = ", ".join(f"{k}={v}" for k, v in one.value.items()) if isinstance(one.value, dict) else one.value
            lines.append(f"{one.key}: {value}; {one.reason} ({one.status}; change with {one.override})")
    return lines


def ledger_lines(ledger: Sequence[Entry], with_changes: bool) -> list[str]:
    """What was left out or made is always told."""
    used = {name for entry in ledger if entry.targets for name in entry.sources}
    lines = [f"{count(len(used), 'tensor')} used, {sum(len(entry.targets) for entry in ledger):,} written"]
    if with_changes:
        changes = Counter(entry.reason for entry in ledger if entry.action == "changed")
        lines += [f"{number:,} {reason}" for reason, number in changes.items()]
    for action, verb in (("dropped", "left out"), ("made", "made")):
        for reason in dict.fromkeys(entry.reason for entry in ledger if entry.action == action):
            entries = [entry for entry in ledger if (entry.action, entry.reason) == (action, reason)]
            names = [name for entry in entries for name in entry.sources or entry.targets]
            others = {name for entry in ledger for name in entry.sources + entry.targets}.difference(names)
            lines.append(f"{len(names):,} {verb}, {reason}: {some(_patterns(names, others), 12)}")
    return lines


def _patterns(names: Sequence[str], others: Iterable[str]) -> list[str]:
    """The shortest patterns that match these names and none of the others."""

    def stems(name: str) -> list[str]:
        parts = ["*" if part.isdecimal() else part for part in name.split(".")]
        return [*(".".join([*parts[:end], "*"]) for end in range(1, len(parts))), ".".join(parts)]

    taken, groups = {stem for name in others for stem in stems(name)}, defaultdict(list)
    for name in names:
        groups[next((stem for stem in stems(name) if stem not in taken), name)].append(name)
    return [stem if len(alike) > 1 else alike[0] for stem, alike in groups.items()]
