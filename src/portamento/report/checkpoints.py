"""`inspect` and `diff`, for the terminal. Each takes the data that --json prints."""

import json
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from portamento.errors import some
from portamento.model import Assumption
from portamento.report.table import print_table
from portamento.report.text import assumed, count, plain, section, size

_MOST_LINES = 60
_MOST_SETTINGS = 30
_ROLES = {"model": "model", "ema": "EMA", "optimizer": "optimizer", "state": "training state"}


def _tree(components: list[Any], depth: int, deepest: int) -> Iterator[tuple[str, ...]]:
    for part in components:
        name = "  " * depth + part["name"] + (f" x{part['repeats']}" if part["repeats"] > 1 else "")
        name += f" {tuple(part['shape'])}" if part["shape"] is not None else ""
        name += f" [{_ROLES[part['roles'][0]]}]" if len(part["roles"]) == 1 and part["roles"] != ["model"] else ""
        yield (
            name,
            f"{part['tensors']:,}",
            f"{part['elements']:,}",
            size(part["bytes"]),
            "+".join(part["dtypes"]),
        )
        if depth < deepest and part["roles"] != ["optimizer"]:
            yield from _tree(part["children"], depth + 1, deepest)


def _settings(value: Any, name: str = "") -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _settings(item, f"{name}.{key}" if name else key)
    elif value is not None:
        text = json.dumps(value, ensure_ascii=False)
        yield f"{name} = {text[:57] + '...' if len(text) > 60 else text}"


def _abridged(part: dict[str, Any]) -> dict[str, Any]:
    """A long table, such as of languages, is shown by its first keys."""
    return {key: list(item) if isinstance(item, dict) and len(item) > 50 else item for key, item in part.items()}


def _config(config: dict[str, Any]) -> list[str]:
    """A line for its own settings, and one for those of each part."""
    parts = {
        f"{key}: ": _abridged(value) for key, value in config.items() if isinstance(value, dict) and key != "carried"
    }
    own = {key: value for key, value in config.items() if not isinstance(value, dict)}
    lines = {
        name: ", ".join(one.replace(" ", "") for one in _settings(part)) for name, part in ({"": own} | parts).items()
    }
    return [name + line for name, line in lines.items() if line]


def print_inspection(console: Console, found: dict[str, Any], every_tensor: bool) -> None:
    tensors = found["tensors"]
    section(console, "Format", [f"{found['format']}, {size(sum(part['bytes'] for part in found['components']))}"])
    section(
        console,
        "Family",
        [f"{found['family']}, in the {found['layout']} layout" if found["family"] else "none that is known"],
    )
    elements: Counter[str] = Counter()
    for tensor in tensors:
        elements[tensor["role"]] += math.prod(tensor["shape"])
    numbers = Counter(tensor["role"] for tensor in tensors)
    section(
        console,
        "Holds",
        [f"{_ROLES[r]}: {count(n, 'tensor')}, {count(elements[r], 'element')}" for r, n in numbers.items()],
    )
    section(console, "Config", _config(found["config"] or {}))
    section(console, "Assumed", assumed(Assumption(**entry) for entry in found["assumptions"]))
    if record := found["record"]:
        levels = (f"{name} {state.replace('_', ' ')}" for name, state in record["evidence"]["levels"].items())
        sources = some(source["name"] for source in record["sources"])
        section(console, "Ported", [f"from {sources} to {record['target']}", f"when written: {', '.join(levels)}"])
    settings = list(_settings(found["settings"]))
    if not every_tensor and len(settings) > _MOST_SETTINGS:
        settings = [
            *settings[:_MOST_SETTINGS],
            f"and {len(settings) - _MOST_SETTINGS:,} more: see --tensors or --json",
        ]
    section(console, "Settings", settings)
    section(console, "Notes", found["notes"])
    console.print()
    if every_tensor:
        # One line a tensor, whatever the width, so that the list can be searched.
        lines = (f"{t['name']}  {tuple(t['shape'])}  {t['dtype']}" for t in tensors)
        console.out(plain("\n".join(lines)).plain, highlight=False)
        return
    rows = list(_tree(found["components"], 0, 0))
    for deepest in range(1, 8):
        deeper = list(_tree(found["components"], 0, deepest))
        if len(deeper) > _MOST_LINES:
            break
        rows = deeper
    print_table(console, ("Component", "tensors", "elements", "size", "dtype"), rows[:_MOST_LINES])
    if len(rows) > _MOST_LINES:
        console.print(f"and {len(rows) - _MOST_LINES:,} more: see --tensors")


def print_difference(console: Console, found: dict[str, Any]) -> None:
    def figure(value: float | None) -> str:
        return "inf" if value is None else f"{value:.2e}"

    changed = found["changed"]
    moved = [one for one in changed if one["changed"]]
    moved.sort(key=lambda one: -math.inf if one["relative"] is None else -one["relative"])
    if moved:
        rows = [(one["name"], f"{one['changed']:,}", figure(one["largest"]), figure(one["relative"])) for one in moved]
        print_table(console, ("Moved most", "elements", "largest", "relative"), rows[:20])
        console.print()
    section(console, "Same", [count(found["same"], "tensor")])
    section(console, "Moved", [count(len(moved), "tensor")] if moved else [])
    for label, key in (("Shapes", "shapes"), ("Dtypes", "dtypes")):
        odd = [f"{one['name']} {one[key][0]} to {one[key][1]}" for one in changed if one[key][0] != one[key][1]]
        section(console, label, [some(odd, 6)] if odd else [])
    for label, names in (("Only in A", found["only_in_a"]), ("Only in B", found["only_in_b"])):
        section(console, label, [some(names, 8)] if names else [])
    section(console, "Notes", found["notes"])
    console.print()
    console.print("EQUAL" if found["equal"] else "DIFFERENT", style="bold green" if found["equal"] else "bold red")
