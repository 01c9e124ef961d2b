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
    shapes = f"free {' and '.join(stop.free)}" if stop.free else "fixed shapes"
    lines = [f"{stop.route}, with {shapes}: {stop.problem}"]
    place = [stop.layer, f"{stop.file}:{stop.line}" if stop.file else ""]
    if any(place):
        lines.append(f"  in {', '.join(filter(None, place))}" + (f": {stop.code}" if stop.code else ""))
    return lines


def print_export(console: Console, export: Export | None) -> None:
    if export is None:
        return
    if export.route is None:
        section(console, "Tried", [line for stop in export.stops for line in _stop(stop)])
        return
    inputs = [f"{name} ({', '.join(map(str, shape))})" for name, shape in export.inputs.items()]
    section(console, "Route", [export.route])
    section(console, "Takes", [*inputs, *map(_length, export.lengths)])
    section(console, "Gives", [", ".join(export.outputs)])
