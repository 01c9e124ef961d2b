"""What `--fix` wrote, and what is left to do."""

from rich.console import Console

from portamento.model import Divergence
from portamento.report.faults import place_of
from portamento.report.text import count, plain, section
from portamento.verification.verdict import Change, Fix

_MOST_CHANGES = 20


def fix_headline(fix: Fix) -> str:
    if fix.output is None and fix.passed:
        return "Nothing was written: the port passes as it is."
    if fix.output is None:
        return "Nothing was written: no change to the port's weights or stored settings was found to mend it."
    if not fix.passed:
        return f"Wrote {fix.output}, which does NOT pass yet: {count(len(fix.left), 'fault')} left."
    if fix.levels.outputs != "passed":
        return f"Wrote {fix.output}, which passes, though its layers could not be compared exactly."
    return f"Wrote {fix.output}, which passes."


def _change(change: Change) -> str:
    return f"{change.file}: {change.name} {change.action}" if change.name else f"{change.file}: {change.action}"


def _left(fault: Divergence) -> str:
    operation = fault.operation.port if fault.operation else None
    where = f" ({place_of(operation)})" if operation and operation.line else ""
    return f"{fault.port_layer or fault.layer}{where}: {fault.cause}. {fault.fix}".rstrip()


def fix_sections(fix: Fix) -> dict[str, list[str]]:
    """Lines under their labels. If nothing was written, what is left is in the verdict itself."""
    changes = list(map(_change, fix.changes))
    if len(changes) > _MOST_CHANGES:
        changes[_MOST_CHANGES - 1 :] = [f"and {len(changes) - _MOST_CHANGES + 1:,} more"]
    sections = {
        "Mended": [f"{fault.layer}: {fault.cause}" for fault in fix.mended],
        "Changed": changes,
        "Left": list(map(_left, fix.left)) if fix.output else [],
        "Notes": fix.notes,
    }
    return {label: lines for label, lines in sections.items() if lines}


def print_fix(console: Console, fix: Fix | None) -> None:
    if fix is None:
        return
    console.print()
    console.print(plain(fix_headline(fix), "bold green" if fix.passed else "bold yellow"), soft_wrap=True)
    for label, lines in fix_sections(fix).items():
        section(console, label, lines)
