"""Levels 2 and 3 of a verification, written into a verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from portamento.model import PLAIN, CannotRun, FrontEnd, Runner, Trial
from portamento.parity import task
from portamento.parity.cases import Case
from portamento.parity.compare import Comparison
from portamento.parity.layout import aligned
from portamento.parity.recording import OUTPUT, Spool
from portamento.parity.side import Side
from portamento.parity.verdict import Compared, Divergence, Implementation, Verdict, status


@dataclass(frozen=True)
class Lossy:
    """How to measure a lossy port's cost, once it has been shown right against the rounded reference."""

    exact: Runner
    """The reference at full precision."""
    port: Runner
    trial: Trial = PLAIN
    """What makes the port compute as it will for its users."""
    budget: float | None = None


@dataclass(frozen=True)
class Checks:
    pairs: Mapping[str, str | None] = field(default_factory=dict)
    gradients: bool = False
    lossy: Lossy | None = None


def check_outputs(verdict: Verdict, reference: Side, port: Side, cases: list[Case], checks: Checks) -> None:
    verdict.reference, verdict.port = (
        Implementation(side.runner.description, side.runner.stand_in) for side in (reference, port)
    )
    if (
        reference.front_end
        and port.front_end
        and (fault := _front_end_fault(verdict, reference.front_end, port.front_end))
    ):
        verdict.fail("outputs", fault)
        return
    with Spool() as spool:
        comparison = Comparison(reference.runner, port.runner, spool, checks.pairs)
        comparison.run(cases)
        verdict.layers, verdict.unpaired = comparison.layers(), comparison.unpaired()
        verdict.cases, verdict.padding = list(comparison.theirs), comparison.padding
        verdict.notes += comparison.notes
        verdict.levels.outputs = status(comparison.failure is None)
        if comparison.failure:
            row = comparison.failure.first
            verdict.first_divergence = Divergence(
                row.name, evidence=(row.problem,), port_layer=row.port_name, case=row.case
            )
        main = next((row for row in verdict.layers if row.name.startswith(OUTPUT) and row.shape), None)
        if main and not main.problem:
            _check_task(verdict, reference, port, comparison, main)
            if checks.lossy and not comparison.failure:
                _check_cost(verdict, checks.lossy, comparison, main, reference.labelled)


def _front_end_fault(verdict: Verdict, ours: FrontEnd, theirs: FrontEnd) -> Divergence | None:
    """Both networks are fed the same input, so their front ends are compared by their settings."""
    if ours.normalize != theirs.normalize:
        does, does_not = ("reference", "port") if ours.normalize else ("port", "reference")
        return Divergence(
            "input",
            "input normalisation",
            f"Set do_normalize to {str(ours.normalize).lower()} in the port's preprocessor config.",
            (f"The {does} brings each clip to zero mean and unit variance, and the {does_not} doesn't.",),
        )
    if replace(theirs, normalize_eps=ours.normalize_eps) != ours:
        found = tuple(
            f"{key} is {value} in the reference and {vars(theirs)[key]} in the port."
            for key, value in vars(ours).items()
            if vars(theirs)[key] != value and key != "normalize_eps"
        )
        return Divergence("input", "another front end", "Give the port the reference's audio settings.", found)
    if ours.normalize and ours.normalize_eps != theirs.normalize_eps:
        verdict.notes.append(
            f"The two libraries normalise with different fixed epsilons ({ours.normalize_eps:g} and "
            f"{theirs.normalize_eps:g}), which matters only for very quiet audio. Both networks got the same input."
        )
    return None


def _check_task(verdict: Verdict, reference: Side, port: Side, comparison: Comparison, main: Compared) -> None:
    if reference.vocabulary is None or port.vocabulary is None:
        if reference.labelled:
            side = "reference" if reference.vocabulary is None else "port"
            verdict.notes.append(f"No transcripts: the {side}'s labels are not known. Give them with --vocab FILE.")
        return
    for name, theirs in comparison.theirs.items():
        if theirs.case.items or theirs.error or (theirs.case.derived and verdict.transcripts):
            continue
        ours = comparison.ours[name].values[main.name].read()
        found = aligned(theirs.values[main.port_name].read(), ours)
        for item, scores in enumerate(ours if found is not None and ours.ndim == 3 else ()):
            assert found is not None
            label = name if len(ours) == 1 else f"{name}, item {item}"
            words = reference.vocabulary, port.vocabulary
            verdict.transcripts.append(task.transcript(label, scores, found[item], words, 2 * main.tolerance))
    if fault := task.vocabulary_fault(reference.vocabulary, port.vocabulary):
        verdict.fail("task", fault)
    elif wrong := [said.audio for said in verdict.transcripts if not said.equal]:
        verdict.fail("task", Divergence(main.name, evidence=(f"Words or word times differ on {wrong[0]}.",)))
    elif verdict.transcripts:
        verdict.levels.task = "passed"


def _check_cost(verdict: Verdict, lossy: Lossy, comparison: Comparison, main: Compared, labelled: bool) -> None:
    ours, theirs, trial = [], [], lossy.trial
    for take in comparison.theirs.values():
        if take.case.items:
            continue
        try:
            outputs = lossy.port.run(take.case.inputs, trial=trial)
        except CannotRun as error:
            verdict.notes.append(
                f"The port can't compute in half precision here ({error}): its cost is its weights' alone."
            )
            trial = PLAIN
            outputs = comparison.port.run(take.case.inputs)
        ours.append(lossy.exact.run(take.case.inputs)[main.name.removeprefix(OUTPUT)])
        found = aligned(outputs[main.port_name.removeprefix(OUTPUT)], ours[-1])
        assert found is not None
        theirs.append(found)
    verdict.cost = cost = task.cost(ours, theirs, labelled, lossy.budget)
    if not cost.passed:
        what = "of frame labels changed" if cost.measure == "labels" else "of the signal's amplitude is error"
        evidence = f"{cost.fraction:.2%} {what}, and the budget is {cost.budget:.2%}."
        fix = "Use a wider dtype, or accept the cost with a larger --budget."
        verdict.fail("task", Divergence(main.name, "cost over budget", fix, (evidence,)))
    elif verdict.levels.task == "not_run":
        verdict.levels.task = "passed"
