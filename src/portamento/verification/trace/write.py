"""Run a model on every case, and store what it gave."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from portamento import extras, progress
from portamento.errors import PortamentoError, within_memory
from portamento.formats import safetensors
from portamento.model import Artifact, CannotRun, Case, Layer, LoadedModel, Runner
from portamento.tensors import Held, Tensors
from portamento.verification.gradients import gradient_case
from portamento.verification.levelling import Adjustment
from portamento.verification.noise import Noise
from portamento.verification.probe import Probe
from portamento.verification.probe.trying import LONG
from portamento.verification.recording import is_output
from portamento.verification.runs import Run, add_gradients, refusal, run_case, run_with_noise
from portamento.verification.spool import Spool
from portamento.verification.trace import schema
from portamento.verification.unrounding import MeasuredBy, Unrounded, as_stored, constants_of, epsilons_of
from portamento.verification.weights.by_value import floats


@dataclass(frozen=True)
class TracedModel:
    unrounded: Unrounded
    model: LoadedModel
    runs: list[Run]
    layers: Mapping[str, Layer]
    """As the model has them without its rounding, whose operators hide what a layer is."""


@within_memory()
def run_for_trace(artifact: Artifact, probe: Probe, spool: Spool) -> TracedModel:
    def load(one: Artifact) -> LoadedModel:
        return Adjustment(evaluate=True)(one.load(probe.devices[0]))

    unrounded, model = as_stored(artifact), load(artifact)
    exact = model.runner if unrounded.artifact is artifact else load(unrounded.artifact).runner
    dithers = (
        [load(copy).runner for copy in unrounded.dithers(list(unrounded.rounding.tensors))]
        if unrounded.rounding
        else []
    )
    cases = probe.cases(replace(model, runner=exact), whole=True)
    runs: dict[str, Run] = {}
    with progress.task("Tracing", len(cases)) as advance:
        for case in cases:
            if not refusal(model.runner, case) and set(case.items) <= set(runs):
                runs[case.name] = run = run_with_noise(exact, case, spool, runs)
                if exact is not model.runner and not run.error:
                    runs[case.name] = _with_rounding(run, model.runner, dithers, spool)
                if runs[case.name].error and not (case.derived or case.extreme):
                    problem = f"the model can't be run on {case.name}: {runs[case.name].error}"
                    raise PortamentoError(problem, "Check the inputs.")
            advance(1)
    if not runs:
        raise PortamentoError(f"the model can't be run: {refusal(model.runner, cases[0])}", "Check the inputs.")
    if probe.gradients:
        try:
            add_gradients(exact, gradient_case(list(runs.values())), spool, with_noise=True)
        except CannotRun as error:
            raise PortamentoError(f"the model gives no gradients: {error}", "Leave --gradients out.") from error
    return TracedModel(unrounded, model, list(runs.values()), {**model.runner.layers, **exact.layers})


def _with_rounding(exact: Run, as_it_is: Runner, dithers: list[Runner], spool: Spool) -> Run:
    """A lossy model's own values, and how far they may be from those of the model that it was made from."""
    rounding = MeasuredBy([as_it_is, *dithers])(exact)
    return replace(run_case(as_it_is, exact.case, spool), noise=exact.noise, rounding=rounding)


def _sizes(noise: Noise, kept: Tensors) -> dict[str, tuple[float, float]]:
    return {name: (size.peak, size.rms) for name, size in noise.items() if name in kept}


def _inputs(case: Case) -> Tensors:
    calls = {schema.INPUT: case.inputs} | {f"{schema.EARLIER}{n}/": call for n, call in enumerate(case.earlier)}
    return {prefix + name: Held(array) for prefix, inputs in calls.items() for name, array in inputs.items()}


def _stored_case(run: Run, place: int) -> tuple[schema.CaseV2, Tensors]:
    case = run.case
    # The layers of the long case would be most of the file. Its outputs still show a fault.
    values = {name: tensor for name, tensor in run.values.items() if case.name != LONG or is_output(name)}
    stored = schema.CaseV2(
        name=case.name,
        items=case.items,
        error=run.error,
        inputs=list(case.inputs),
        values=list(values),
        gradients=list(run.gradients),
        noise=_sizes(run.noise, values | run.gradients),
        variation=case.variation,
        place=place,
        length=case.length,
        extreme=case.extreme,
        reference_only=case.reference_only,
        earlier=len(case.earlier),
        rounding=_sizes(run.rounding, values),
    )
    return stored, _inputs(case) | values | run.gradients


def write_trace(path: Path, traced: TracedModel, arguments: dict[str, Any]) -> None:
    """`arguments` are those of the traced call that weren't arrays."""
    model, rounding, runner = traced.model, traced.unrounded.rounding, traced.model.runner
    tensors: Tensors = {}
    cases = []
    # What the user gave comes first; a padded batch is run after its items, and may be that.
    given_first = sorted(enumerate(traced.runs), key=lambda item: (item[1].case.derived, not item[1].case.extreme))
    for number, (place, run) in enumerate(given_first):
        stored, own = _stored_case(run, place)
        cases.append(stored)
        tensors |= {schema.case_prefix(number) + name: tensor for name, tensor in own.items()}
    # A lossy port's rounding can be taken out only with the values that it was rounded from.
    weights = {} if rounding else floats(runner.weights())
    constants = {} if rounding else constants_of(runner, traced.runs[0].case.inputs)
    tensors |= {schema.WEIGHT + name: tensor for name, tensor in weights.items()}
    tensors |= {schema.CONSTANT + name: tensor for name, tensor in constants.items()}
    owners = {layer: runner.weights_of(layer) for layer in runner.layers} if weights else {}
    header = schema.HeaderV2.model_validate(
        {
            "version": schema.VERSION,
            "implementation": runner.description,
            "framework": runner.framework,
            "stand_in": runner.stand_in,
            "padding_caveat": runner.padding_caveat,
            "log_probabilities": runner.log_probabilities,
            "auxiliary": sorted(runner.auxiliary),
            "listed": sorted(runner.listed),
            "layers": {name: asdict(layer) for name, layer in traced.layers.items()},
            "owners": {layer: own for layer, own in owners.items() if own},
            "epsilons": epsilons_of(runner),
            "cases": cases,
            "constants": arguments,
            "front_end": model.front_end and asdict(model.front_end),
            "vocabulary": model.vocabulary and asdict(model.vocabulary),
            "task": model.task.name,
            "normalises": model.normalises,
            "rounding": rounding.scheme if rounding else "",
            "settings": {name: asdict(one) for name, one in traced.unrounded.original.settings().items()},
            "assumptions": [asdict(one) for one in model.assumptions],
            "libraries": extras.versions(),
        }
    )
    safetensors.write(path, tensors, {schema.KEY: header.model_dump_json()})
