"""One export: search for a right float32 file, lower its precision if that is asked, and say what came of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portamento.backends.export import BATCH
from portamento.conversion.exported import Export, Length
from portamento.conversion.planning import Request
from portamento.conversion.result import Conversion
from portamento.errors import PortamentoError
from portamento.exporting.attempts import fixed_attempts, free_attempts
from portamento.exporting.axes import Shapes, find_shapes
from portamento.exporting.example import example_for
from portamento.exporting.module import require_torch
from portamento.exporting.precision import lower, scheme_for
from portamento.exporting.search import Candidate, Search, clear, verify_written
from portamento.exporting.source import ExportSource
from portamento.formats.scratch import Scratch
from portamento.model import Divergence
from portamento.model.facts import typed_choices
from portamento.recipes.recipe import Recipe
from portamento.targets.runtimes import FIXED_LENGTH, Runtime
from portamento.verification.probe import Probe


@dataclass(frozen=True)
class ExportRequest:
    runtime: Runtime
    options: Mapping[str, Any]
    scheme: str
    """`int8`, `float16`, or empty for float32."""
    budget: float | None
    verify: bool


def export_request(runtime: Runtime, request: Request, rules: Recipe | None) -> ExportRequest:
    """Refuses the flags that mean nothing to an exporter."""
    advice = {
        "--recipe": (rules, "Apply it first, with --to safetensors, and export the result."),
        "--shard-size": (request.shard_size, "Leave it out."),
        "--chunk-size": (request.chunk_size, "Export a step model, with --state INPUT=OUTPUT."),
        "--left-chunks": (request.left_chunks, "Export a step model, with --state INPUT=OUTPUT."),
    }
    for flag, (value, next_step) in advice.items():
        if value is not None:
            raise PortamentoError(f"--to {runtime.name} doesn't take {flag} for this model", next_step)
    options = typed_choices(request.options, runtime.options, "--option", f"--to {runtime.name} of this model")
    scheme = scheme_for(runtime, request.dtype, request.quantize)
    runtime.require()
    return ExportRequest(runtime, options, scheme, request.budget, request.verify)


def export(source: ExportSource, request: ExportRequest, probe: Probe, place: Path) -> Conversion:
    """The files are at `place`, unless the result has a fault."""
    result = Conversion(target=request.runtime.name, ledger=source.ledger, parts=source.parts, notes=[*source.notes])
    if source.graph:
        _lower(source, request, probe, source.graph, place, result)
    elif not request.scheme:
        _export_in_float32(source, request, probe, place, result)
    else:
        with Scratch() as folder:
            exact = Path(folder, f"float32.{request.runtime.format}")
            if kept := _export_in_float32(source, request, probe, exact, result):
                _lower(source, request, kept.attempt.probe, request.runtime.graph_in(exact), place, result)
    return result


def _lower(
    source: ExportSource, request: ExportRequest, probe: Probe, exact: Path, place: Path, result: Conversion
) -> None:
    lowered = lower(source, request.runtime, exact, place, request.scheme, probe, request.budget, request.options)
    result.notes += lowered.notes
    result.quantisation = lowered.choice
    if lowered.choice and not lowered.choice.met:
        result.fail_on_cost(lowered.choice)
    elif request.verify:
        result.adopt(verify_written(source, place, probe, request.budget))


def _export_in_float32(
    source: ExportSource, request: ExportRequest, probe: Probe, place: Path, result: Conversion
) -> Candidate | None:
    reference = source.reference.load(probe.devices[0])
    require_torch(reference.runner)
    request.runtime.routes()  # a missing extra is told before the model is run
    shapes = find_shapes(reference.runner, example_for(reference, probe))
    search = Search(source, reference.runner, request.runtime, request.options, request.verify)
    result.export = Export(stops=search.stops)
    asked = request.options.get(FIXED_LENGTH)
    kept = None if asked else search.first_right(free_attempts(shapes, probe), place)
    if kept is None:
        length = None if isinstance(asked, bool) else asked
        kept = search.first_right(fixed_attempts(shapes, probe, length), place)
        accepted = request.runtime.usually_fixed if asked is None else asked
        if kept and shapes.timing and not accepted:
            clear(place)
            result.fail("outputs", _only_fixed(kept, shapes))
            return None
    if kept is None:
        result.fail("outputs", _no_route(search))
        return None
    _describe(kept, shapes, result.export)
    result.notes += kept.written.notes
    if kept.verdict is not None and not request.scheme:
        result.adopt(kept.verdict)
    return kept


def _only_fixed(kept: Candidate, shapes: Shapes) -> Divergence:
    assert shapes.timing and shapes.time
    fix = f"Accept that with --option {FIXED_LENGTH}={shapes.timing.length}, or give another length."
    evidence = f"By {kept.route.name}, it is right for exactly {shapes.timing.length:,} {shapes.time.name}."
    return Divergence(_stopping_layer([]), "only a fixed length works", fix, (evidence,))


def _stopping_layer(layers: list[str]) -> str:
    return next(filter(None, layers), "the model")


def _no_route(search: Search) -> Divergence:
    fix = "Write the line that is named in another way, or export the model without that layer."
    return Divergence(_stopping_layer([stop.layer for stop in search.stops]), "no route gives a right export", fix)


def _describe(kept: Candidate, shapes: Shapes, export: Export) -> None:
    axes = kept.written.axes
    export.route = kept.route.name
    export.outputs = list(kept.outputs)
    for name, shape in kept.inputs.items():
        free = {axis.places[name]: axis.name for axis in axes if name in axis.places}
        export.inputs[name] = [free.get(at, length) for at, length in enumerate(shape)]
    export.lengths = [Length(axis.name, axis.least, axis.most, axis.multiple) for axis in axes]
    if shapes.time and all(axis.name == BATCH for axis in axes):
        name, at = next(iter(shapes.time.places.items()))
        length = kept.attempt.example[name].shape[at]
        export.lengths.append(Length(shapes.time.name, length, length))
