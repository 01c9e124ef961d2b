"""What a search for a route came to, in the terms of a conversion's result."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from portamento.backends.export import BATCH
from portamento.conversion.exported import Export, Length, Stop
from portamento.errors import some
from portamento.exporting.axes import Shapes
from portamento.exporting.search import Candidate
from portamento.model import Divergence
from portamento.targets.runtimes import FIXED_LENGTH


def _fixed_length(kept: Candidate, shapes: Shapes) -> Length | None:
    """None if the model itself takes only one length, or the file takes several."""
    if shapes.time is None or any(axis.name == shapes.time.name for axis in kept.written.axes):
        return None
    name, axis = next(iter(shapes.time.places.items()))
    length = kept.attempt.example[name].shape[axis]
    return Length(shapes.time.name, length, length)


def describe(kept: Candidate, shapes: Shapes, export: Export) -> None:
    axes = kept.written.axes
    export.route = kept.route.name
    for own, name in kept.names.inputs.items():
        free = {axis.places[name]: axis.name for axis in axes if name in axis.places}
        export.inputs[name] = [free.get(at, length) for at, length in enumerate(kept.attempt.example[own].shape)]
    export.outputs = list(kept.names.outputs.values())
    export.state = dict(kept.probe.state)
    export.lengths = [Length(axis.name, axis.least, axis.most, axis.multiple) for axis in axes]
    if fixed := _fixed_length(kept, shapes):
        export.lengths.append(fixed)


def only_fixed(kept: Candidate, shapes: Shapes, stops: Sequence[Stop]) -> Divergence:
    length = _fixed_length(kept, shapes)
    assert length is not None
    fix = f"Accept that with --option {FIXED_LENGTH}={length.least} (or another length), or change the line above."
    evidence = f"By {kept.route.name}, it exports for exactly {length.least:,} {length.axis}."
    free = [stop for stop in stops if set(stop.free) - {BATCH}]
    return _at_the_likeliest(free, "only a fixed length works", fix, (evidence,))


def not_in_the_file(constants: Mapping[str, Any], kept_state: Sequence[str]) -> Iterator[str]:
    if constants:
        values = some((f"{name}={value!r}" for name, value in constants.items()), 8)
        yield f"Arguments that are no tensors are fixed in the file: {values}. To keep one free, give it as a tensor."
    if kept_state:
        yield f"Every call changes the model's {some(kept_state)}. The file keeps nothing between calls."


def keeps_state(names: Sequence[str]) -> Divergence:
    fix = "Make that an input and an output of `forward`, and export it with --state INPUT=OUTPUT."
    evidence = f"Every call changes its {some(names)}, and a file keeps nothing between calls."
    return Divergence("the model", "state kept between calls", fix, (evidence,))


def no_route(stops: Sequence[Stop]) -> Divergence:
    fix = "Write that line with other operators, or export the model without that step and do it in your own code."
    if not any(stop.line for stop in stops):
        fix = "Export the model's parts one by one to find the cause. PORTAMENTO_EXPORT_LOG=1 shows the logs."
    return _at_the_likeliest(stops, "no route gives a right export", fix, ())


def _at_the_likeliest(stops: Sequence[Stop], cause: str, fix: str, evidence: tuple[str, ...]) -> Divergence:
    """That is the line which stopped most routes."""
    lines = [(stop.file, stop.line) for stop in stops]
    located = [stop for stop in stops if stop.line]
    if not located:
        return Divergence(next((stop.layer for stop in stops if stop.layer), "the model"), cause, fix, evidence)
    stop = max(located, key=lambda stop: lines.count((stop.file, stop.line)))
    where = f"{stop.file}:{stop.line}: {stop.code}"
    return Divergence(stop.layer or "the model", cause, fix, (where, *evidence))
