"""What a lossy port gives up, on every output, run as its users will run it."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from portamento.errors import PortamentoError
from portamento.model import Case, Cost, Divergence, LoadedModel, Outcome, Runner, Task, Transcript
from portamento.model.findings import failed
from portamento.model.task import Answers
from portamento.speech.features import network_inputs
from portamento.tasks import SIGNAL
from portamento.tasks.signal import BUDGET
from portamento.tensors import Array
from portamento.verification.aligning import Aligned
from portamento.verification.layers import Comparison
from portamento.verification.probe import Probe
from portamento.verification.recording import NO_LAYERS, OUTPUT, main_output
from portamento.verification.runs import Run, run_case

_PADDING_DOES_HARM = 2  # times the cost without padding

Results = Mapping[str, list[tuple[Case, Aligned]]]
"""For each of the reference's outputs, both models' values on each case."""


@dataclass(frozen=True)
class Costed:
    outcome: Outcome
    cost: Cost | None = None
    transcripts: tuple[Transcript, ...] = ()
    """What the port's users will get."""


def run_as_they_are(comparison: Comparison, reference: Runner, port: Runner, anew: bool = False) -> Results:
    """Both models with their rounding in, on the ordinary cases among those that were compared.

    Unless they are run `anew`, the comparison's own runs serve where they can.
    """
    reference_ran = reference is comparison.reference and not anew
    port_ran = port is comparison.port and not anew
    cases = [run.case for run in comparison.port_runs.values() if not run.case.extreme]
    needed = {case.name for case in cases} | {name for case in cases for name in case.items}
    baseline = {
        name: run if reference_ran else run_case(reference, run.case, comparison.spool, NO_LAYERS)
        for name, run in comparison.reference_runs.items()
        if name in needed
    }
    results = defaultdict(list)
    for case in cases:
        known = comparison.port_runs[case.name]
        found: Run = known if port_ran else run_case(port, case, comparison.spool, NO_LAYERS)
        wanted = baseline[case.name]
        if error := found.error or ("" if case.items else wanted.error):
            raise PortamentoError(
                f"the {'port' if found.error else 'reference'} runs in float32, and not as it is: {error}",
                "Verify it on a device that has its precision, with --device.",
            )
        meeting = comparison.meeting(wanted, found, baseline)
        for pair in comparison.output_pairs.values():
            present = pair.reference in meeting.pattern.values and pair.port in found.values
            if present and (aligned := meeting.aligned(pair)) and aligned.reference[0].size:
                results[pair.reference].append((case, aligned))
    return results


def _cost(task: Task, name: str, budget: float | None, results: list[Aligned]) -> Cost:
    reference: list[Array] = [part for one in results for part in one.reference]
    port: list[Array] = [part for one in results for part in one.port]
    if [part.shape for part in reference] != [part.shape for part in port]:
        # As when a rounded duration gives another number of frames.
        return Cost("signal", float("inf"), float("-inf"), BUDGET if budget is None else budget, False, name)
    return replace(task.cost(reference, port, budget), output=name)


def _output_cost(task: Task, name: str, results: list[tuple[Case, Aligned]], budget: float | None) -> Cost:
    return over_cases(partial(_cost, task, name, budget), results)


def over_cases(measure: Callable[[list[Aligned]], Cost], results: list[tuple[Case, Aligned]]) -> Cost:
    """Over the cases without padding, unless padding makes it much worse."""
    unpadded = [one for case, one in results if not case.items]
    padded = [one for case, one in results if case.items]
    costs = [measure(group) for group in (unpadded, padded) if group]
    harmed = not costs[-1].passed and costs[-1].fraction > _PADDING_DOES_HARM * costs[0].fraction
    return costs[-1] if harmed else costs[0]


def check_cost(comparison: Comparison, results: Results, reference: LoadedModel, budget: float | None) -> Costed:
    main = main_output(comparison.reference_runs[next(iter(comparison.port_runs))].values)
    main = main if main in results else next(iter(results))
    first = _output_cost(reference.task, main, results[main], budget)
    # A budget of labels is not one of amplitude, and hidden states beside the labels matter only through them.
    labelled = reference.task is not SIGNAL
    others_budget = max(budget or 0, BUDGET) if labelled else budget
    others = [_output_cost(SIGNAL, name, found, others_budget) for name, found in results.items() if name != main]
    auxiliary = {OUTPUT + name for name in comparison.reference.auxiliary} if labelled else set()
    counted = [cost for cost in others if cost.output not in auxiliary]
    worst = max([first, *counted], key=lambda cost: (not cost.passed, cost.fraction / (cost.budget or 1)))
    notes = describe_others([cost for cost in (first, *others) if cost is not worst])
    transcripts = _transcripts(reference, main, results)
    if worst.passed:
        return Costed(Outcome("passed", notes=notes), worst, transcripts)
    return Costed(failed(over_budget(worst, worst.output), *notes), worst, transcripts)


def over_budget(cost: Cost, layer: str) -> Divergence:
    what = {
        "labels": f"of {cost.labels} changed",
        "signal": "of the signal's amplitude is error",
        "spectra": "of the audio's spectrum is error in its worst second",
    }[cost.measure]
    evidence = f"{cost.fraction:.2%} {what}, and the budget is {cost.budget:.2%}."
    fix = "Keep more precision, or accept the cost with a larger --budget."
    return Divergence(layer, "cost over budget", fix, (evidence,))


def costs_of_a_part(results: Results) -> list[Cost]:
    """A part is run on made-up inputs, so its cost is told, and held to no budget."""
    return [_output_cost(SIGNAL, name, found, None) for name, found in results.items()]


def describe_others(costs: list[Cost], whose: str = "the other outputs") -> tuple[str, ...]:
    largest = sorted(costs, key=lambda cost: -cost.fraction)[:4]
    figures = ", ".join(f"{cost.fraction:.2%} in {cost.output}" for cost in largest)
    return (f"The cost in {whose}: {figures}.",) if costs else ()


def _transcripts(reference: LoadedModel, main: str, results: Results) -> tuple[Transcript, ...]:
    whole = [(case, one) for case, one in results[main] if not case.items]
    given = [(case, one) for case, one in whole if not case.derived] or whole[:1]
    answers = [Answers(replace(case, text=None), one.reference[0], one.port[0], 0.0) for case, one in given]
    return reference.task.judge(main, answers, reference.vocabulary, reference.vocabulary).transcripts


def padding_notes(reference: LoadedModel, first: Case, probe: Probe) -> tuple[str, ...]:
    """Where a port of fixed lengths had the clip padded, both models heard that. This says what it does to one."""
    if not (first.name.endswith(", padded") and reference.front_end and not reference.lengths):
        return ()
    alone = network_inputs(reference.front_end, [probe.clips(reference.front_end)[0].samples])
    if reference.runner.declines(alone):
        return ()
    wanted, padded = (next(iter(reference.runner.run(inputs).values())) for inputs in (alone, first.inputs))
    cost = reference.task.cost([wanted], [padded[:, : wanted.shape[1]]], None)
    return (
        f"The program has no mask, so it hears its padding. In the reference, padding {alone['audio'].size:,} "
        f"samples to {first.inputs['audio'].size:,} changes {cost.fraction:.1%} of the {cost.measure}.",
    )
