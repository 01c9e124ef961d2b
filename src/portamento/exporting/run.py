"""One export: search for a right float32 file, lower its precision if that is asked, and say what came of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from portamento.backends.export import Route
from portamento.conversion.exported import Export
from portamento.conversion.planning import Request
from portamento.conversion.result import Conversion
from portamento.errors import PortamentoError, some
from portamento.exporting.attempts import Attempt, fixed_attempts, free_attempts, within_bounds
from portamento.exporting.axes import find_shapes
from portamento.exporting.example import given_cases
from portamento.exporting.graph_source import account_for_graph
from portamento.exporting.ledger import as_exported
from portamento.exporting.module import load_reference, state_kept_by, tensors_read_by
from portamento.exporting.precision import lower, scheme_for
from portamento.exporting.search import Candidate, RouteSearch, clear, verify_written
from portamento.exporting.source import ExportSource
from portamento.exporting.streams import StepCall, one_call, step_call
from portamento.exporting.telling import describe, keeps_state, no_route, not_in_the_file, only_fixed
from portamento.formats.scratch import Scratch
from portamento.model.facts import typed_choices
from portamento.recipes.recipe import Recipe
from portamento.silence import silenced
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
    return ExportRequest(runtime, options, scheme, request.budget, request.verify)


def export(source: ExportSource, request: ExportRequest, probe: Probe, place: Path) -> Conversion:
    """The files are at `place`, unless the result has a fault."""
    result = Conversion(target=request.runtime.name, ledger=source.ledger, parts=source.parts, notes=[*source.notes])
    if source.graph:
        request.runtime.require()
        _lower(source, request, probe, source.graph, place, result)
        if not result.first_divergence:
            account_for_graph(result, source.graph, request.runtime.graph_in(place), request.scheme)
    elif not request.scheme:
        _export_in_float32(source, request, probe, place, result)
    else:
        with Scratch() as folder:
            exact = Path(folder, f"float32.{request.runtime.format}")
            if kept := _export_in_float32(source, request, probe, exact, result):
                _lower(source, request, kept.probe, request.runtime.graph_in(exact), place, result)
    return result


def _lower(
    source: ExportSource, request: ExportRequest, probe: Probe, exact: Path, place: Path, result: Conversion
) -> None:
    lowered = lower(source, request.runtime, exact, place, request.scheme, probe, request.budget, request.options)
    result.notes += lowered.notes
    result.quantisation = lowered.choice
    if lowered.choice and not lowered.choice.met:
        result.fail_on_cost(lowered.choice, request.scheme)
    elif request.verify:
        result.adopt(verify_written(source, place, probe, request.budget, None if source.graph else exact))


def _export_in_float32(
    source: ExportSource, request: ExportRequest, probe: Probe, place: Path, result: Conversion
) -> Candidate | None:
    with silenced():
        routes = request.runtime.routes()  # first, since an exporter's extra brings its runtime along
        request.runtime.require()
    reference = load_reference(source, probe.devices[0])
    asked = request.options.get(FIXED_LENGTH)
    length = None if isinstance(asked, bool) else asked
    step = step_call(reference.runner, probe) if probe.state else None
    if step:
        probe = one_call(step)
        result.notes += step.notes
    _refuse_the_impossible(request, routes, step)
    shapes = find_shapes(reference.runner, given_cases(reference, probe))
    search = RouteSearch(source, shapes, request.runtime, request.options, request.verify, step)
    bounded = within_bounds(shapes, probe, request.options)
    result.export = Export(stops=search.stops)
    if step and step.growing:
        kept = search.first_right([Attempt(step.later, step.growing, probe)], place)
    elif asked or not (kept := search.first_right(free_attempts(shapes, bounded), place)):
        kept = search.first_right(fixed_attempts(shapes, probe, length), place)
        accepted = bool(request.runtime.usually_fixed or step) if asked is None else asked
        if kept and shapes.timing and not accepted:
            clear(place)
            result.fail("outputs", only_fixed(kept, shapes, search.stops))
            return None
    if kept is None:
        state = state_kept_by(source, *search.wrong) if search.wrong else []
        result.fail("outputs", keeps_state(state) if state else no_route(search.stops))
        return None
    describe(kept, shapes, result.export)
    result.ledger = as_exported(source.ledger, tensors_read_by(source, kept.names, kept.attempt))
    result.notes += [*kept.written.notes, *kept.attempt.branches.notes]
    result.notes += not_in_the_file(probe.constants, state_kept_by(source, kept.names, kept.attempt))
    if kept.verdict is not None and not request.scheme:
        result.adopt(kept.verdict)
    return kept


def _refuse_the_impossible(request: ExportRequest, routes: Sequence[Route], step: StepCall | None) -> None:
    asked = request.options.get(FIXED_LENGTH)
    if step and not isinstance(asked, bool | None):
        raise PortamentoError(f"--option {FIXED_LENGTH}={asked} doesn't go with --state", "Give a chunk that long.")
    if any(route.takes_free_axes for route in routes):
        return
    one_shape = f"--to {request.runtime.name} converts for one shape only"
    if step and step.growing:
        caches = some(name for axis in step.growing for name in axis.places)
        raise PortamentoError(f"{one_shape}, and {caches} comes back longer", "Keep a fixed number of frames in it.")
    if asked is False:
        raise PortamentoError(one_shape, f"Choose the length with --option {FIXED_LENGTH}=N, or leave that out.")
