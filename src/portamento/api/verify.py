"""`verify` and `trace`, for anything that can be run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from portamento import progress
from portamento.api import models, programs
from portamento.api.foreign import check_cost_alone, check_sides, evaluated
from portamento.sources.probes import probe_of
from portamento.report.files import check_report, read_pairs, write_report
from portamento.sources.source import Place, load_options_of
from portamento.sources.artifacts import Subject, subject_of
from portamento.errors import PortamentoError
from portamento.formats.staging import check_output, staged
from portamento.model import Assumption, CannotRun
from portamento.verification import trace as traces
from portamento.verification.gradients import gradient_case
from portamento.verification.recording import Spool
from portamento.verification.streams import streamed
from portamento.verification.runs import Run, add_gradients, run_case
from portamento.verification.verdict import Verdict
from portamento.verification.compare import Checks
from portamento.report.verdict import as_text, headline


def _assumptions(reference: Subject, port: Subject, passed: bool) -> list[Assumption]:
    """One that only one side had to make is tested by the other side's record."""
    sides = reference.assumptions, port.assumptions
    shared = {a.key for a in sides[0]} & {a.key for a in sides[1]}
    found = {}
    for assumption in (*sides[0], *sides[1]):
        tested = passed and assumption.key not in (*shared, "vocabulary") and reference.model and port.model
        listed = replace(assumption, status="confirmed") if tested else assumption
        found[assumption.key, repr(assumption.value)] = listed
    return list(found.values())


def verify(
    reference: Any,
    port: Any,
    inputs: Any = None,
    *,
    audio: Place | Sequence[Place] | None = None,
    text: str | Sequence[str] | None = None,
    manifest: Place | None = None,
    gradients: bool = False,
    device: str | Sequence[str] | None = None,
    budget: float | None = None,
    pairs: Place | Mapping[str, str | None] | None = None,
    report: Place | None = None,
    take: str | None = None,
    config: Place | None = None,
    vocab: Place | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Verdict:
    """Run both models, compare them layer by layer, and name the first layer that is wrong.

    Each may be a path, a Hub id, a trace, or a live PyTorch, Paddle or Flax NNX model. `inputs` is a tuple or a
    dict of the network's own inputs, or a file of them. A port that differs is a result, not an error.
    """
    load_options, probe = (
        load_options_of(take, config, vocab, settings),
        probe_of(audio, text, inputs, device, gradients, manifest),
    )
    ours = subject_of(reference, load_options, probe, probe.devices[0])
    theirs = subject_of(port, load_options.for_port(), probe, probe.devices[1])
    check_report(report, [*ours.files, *theirs.files, *probe.files])
    verdict, checks = Verdict(), Checks(read_pairs(pairs), gradients)
    if theirs.program:
        with progress.task("Loading both models"):
            sides = ours.side(probe.devices[0]), theirs.side(probe.devices[1])
        programs.check_program(verdict, sides, (ours.model, theirs.model), probe, checks, budget)
    elif ours.model and theirs.model and ours.model.family == theirs.model.family:
        verdict.notes += ours.model.notes
        models.check_models(verdict, ours.model, theirs.model, probe, checks, budget)
        models.check_weights(verdict, ours.model, theirs.model)
    elif theirs.export and not ours.export and theirs.export.quantised_elsewhere:
        sides = ours.side(probe.devices[0]), theirs.side(probe.devices[1])
        check_cost_alone(verdict, *sides, probe, budget, "another tool quantised this graph")
    elif ours.model and theirs.export and theirs.export.record.get("family") == ours.model.family:
        from portamento.api.exports import check_export

        check_export(verdict, ours.model, theirs.export, probe, checks, budget)
    else:
        sides = streamed(ours.side(probe.devices[0])), streamed(theirs.side(probe.devices[1]))
        check_sides(verdict, *programs.as_reference(verdict, *sides), probe, checks, budget)
    verdict.conclude()
    verdict.assumptions = _assumptions(ours, theirs, bool(verdict))
    write_report(report, verdict)
    return verdict


def assert_same(reference: Any, port: Any, inputs: Any = None, **options: Any) -> Verdict:
    """For a test suite: `verify`, raising AssertionError with the verdict's text unless the port passes."""
    __tracebackhide__ = True
    verdict = verify(reference, port, inputs, **options)
    if not verdict.passed:
        raise AssertionError(f"{headline(verdict)}\n\n{as_text(verdict)}")
    return verdict


@dataclass(frozen=True)
class Traced:
    output: Path
    implementation: str
    cases: list[str]
    layers: list[str]
    assumptions: list[Assumption]


def trace(
    model: Any,
    output: Place,
    inputs: Any = None,
    *,
    audio: Place | Sequence[Place] | None = None,
    text: str | Sequence[str] | None = None,
    manifest: Place | None = None,
    gradients: bool = False,
    device: str | None = None,
    force: bool = False,
    take: str | None = None,
    config: Place | None = None,
    vocab: Place | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Traced:
    """Save a model's inputs, every layer's output and its noise, for `verify` to use in the model's place."""
    output, probe = Path(output), probe_of(audio, text, inputs, device, gradients, manifest)
    subject = subject_of(model, load_options_of(take, config, vocab, settings), probe, probe.devices[0])
    check_output(output, [*subject.files, *probe.files], force)
    side = streamed(evaluated(subject.side(probe.devices[0])))
    cases = probe.cases(side)
    takes: dict[str, Run] = {}
    with Spool() as spool, staged(output) as stage, progress.task("Tracing", len(cases)) as advance:
        for case in cases:
            if not side.runner.declines(case.inputs) and set(case.items) <= set(takes):
                takes[case.name] = run_case(side.runner, case, spool, takes)
                if takes[case.name].error and not case.derived:
                    raise PortamentoError(
                        f"the model can't be run on {case.name}: {takes[case.name].error}",
                        "Check the inputs.",
                    )
            advance(1)
        if not takes:
            raise PortamentoError(
                f"the model can't be run: {side.runner.declines(cases[0].inputs)}", "Check the inputs."
            )
        if gradients:
            try:
                add_gradients(side.runner, gradient_case(list(takes.values())), spool, with_noise=True)
            except CannotRun as error:
                raise PortamentoError(f"the model gives no gradients: {error}", "Leave --gradients out.") from error
        traces.write_trace(stage.path, side, list(takes.values()), probe.constants)
        stage.commit()
    layers = list(next(iter(takes.values())).values)
    return Traced(output, side.runner.description, list(takes), layers, list(side.assumptions))
