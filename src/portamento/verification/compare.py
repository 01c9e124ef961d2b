"""Levels 2 and 3 of a verification, written into a verdict."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from portamento.model import FrontEnd, LoadedModel
from portamento.verification import task
from portamento.model import Case
from portamento.verification.layers import Comparison
from portamento.verification.diagnose import diagnose
from portamento.verification.gradients import check_gradients
from portamento.verification.layout import aligned
from portamento.verification.lossy import Lossy, check_cost, check_overflow, check_ranges
from portamento.verification.matching.links import Mapped
from portamento.verification.recording import OUTPUT, Spool
from portamento.model import Divergence
from portamento.verification.verdict import Compared, Implementation, Verdict, status
from portamento.verification.weights import check_weights, link_weights
from portamento.speech import error_rates


@dataclass(frozen=True)
class Checks:
    pairs: Mapping[str, str | None] = field(default_factory=dict)
    gradients: bool = False
    lossy: Lossy | None = None
    weights: bool = False
    """Account for the weights by value, for models that have no recipe to do it."""


def check_outputs(verdict: Verdict, reference: LoadedModel, port: LoadedModel, cases: list[Case], checks: Checks) -> None:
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
            verdict.first_divergence, verdict._pictures = diagnose(comparison, comparison.failure)
        mapped = link_weights(comparison) if checks.weights or checks.gradients else Mapped()
        if checks.gradients and not comparison.failure:
            check_gradients(verdict, comparison, mapped)
        if checks.weights:
            check_weights(verdict, comparison, mapped)
        ends = [row for row in verdict.layers if row.name.startswith(OUTPUT)]
        main = next((row for row in ends if row.shape), ends[0] if ends else None)
        if main and not main.problem:
            _check_task(verdict, reference, port, comparison, main)
            if checks.lossy and not comparison.failure:
                if checks.lossy.float16:
                    check_overflow(verdict, comparison, *checks.lossy.float16, main)
                if checks.lossy.ranges:
                    check_ranges(verdict, comparison)
                check_cost(verdict, checks.lossy, comparison, main, reference)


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


def _check_task(verdict: Verdict, reference: LoadedModel, port: LoadedModel, comparison: Comparison, main: Compared) -> None:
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
            said = task.transcript(label, scores, found[item], words, 2 * main.tolerance)
            # Forcing a text on a model that hears another is a choice among near-ties, and is only reported.
            if text := theirs.case.text:
                frames, wanted = task.aligned_within(text, scores, found[item], words), error_rates.words(text)
                hears_it = 2 * error_rates.errors(wanted, error_rates.words(said.reference)) <= len(wanted)
                said = replace(said, aligned_within=frames, equal=said.equal and not (hears_it and (frames or 0) > 1))
            verdict.transcripts.append(said)
    if fault := task.vocabulary_fault(reference.vocabulary, port.vocabulary):
        verdict.fail("task", fault)
    elif wrong := [said.audio for said in verdict.transcripts if not said.equal]:
        verdict.fail("task", Divergence(main.name, evidence=(f"Words or word times differ on {wrong[0]}.",)))
    elif verdict.transcripts:
        verdict.levels.task = "passed"
