"""Which route an export took, what its file takes, and what stopped the other routes."""

from rich.console import Console

from portamento.conversion.exported import Export, Length, Stop
from portamento.report.text import section


def _length(length: Length) -> str:
    unit = "items in a batch" if length.axis == "batch" else length.axis
    if length.least == length.most:
        return f"exactly {length.least:,} {unit}"
    span = f"{length.least:,} to {length.most:,} {unit}" if length.most else f"{length.least:,} or more {unit}"
    return f"{span}, in multiples of {length.multiple:,}" if length.multiple > 1 else span


def _stop(stop: Stop) -> list[str]:
    shapes = "a free length" if set(stop.free) - {"batch"} else "a fixed length"
    lines = [f"{stop.route}, with {shapes}: {stop.problem}"]
    place = ", ".join(filter(None, [stop.layer, stop.file and f"{stop.file}:{stop.line}"]))
    if place:
        lines.append(f"  at {place}: {stop.code}" if stop.code else f"  at {place}")
    return lines


def _telling(stops: list[Stop]) -> list[Stop]:
    """For each route, what stopped it with a free length and with a fixed one, unless that is the same place."""
    last = {(stop.route, bool(set(stop.free) - {"batch"})): stop for stop in stops}
    return list({(stop.route, stop.layer, stop.line or stop.problem): stop for stop in last.values()}.values())


def print_export(console: Console, export: Export | None) -> None:
    if export is None:
        return
    if export.route is None:
        section(console, "Tried", [line for stop in _telling(export.stops) for line in _stop(stop)])
        return
    inputs = [f"{name} ({', '.join(map(str, shape))})" for name, shape in export.inputs.items()]
    section(console, "Route", [export.route])
    section(console, "Takes", [*inputs, *map(_length, export.lengths)])
    fed_back = [f"{output} is fed back into {name}" for name, output in export.state.items()]
    section(console, "Gives", [", ".join(export.outputs), *fed_back])
    if not any(length.least != length.most for length in export.lengths if length.axis != "batch"):
        free = [stop for stop in _telling(export.stops) if set(stop.free) - {"batch"}]
        section(console, "Tried", [line for stop in free for line in _stop(stop)])
