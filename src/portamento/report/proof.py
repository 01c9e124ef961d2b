"""What a verdict has shown, and what it has not, in sentences."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from portamento.conversion.result import Conversion
from portamento.errors import some
from portamento.model import Cost
from portamento.report.text import count, one_line
from portamento.verification.recording import OUTPUT
from portamento.verification.tolerance import MULTIPLE
from portamento.verification.verdict import NO_OUTPUTS, Coverage, Verdict

_LONGEST_QUOTE = 70  # characters of a transcript
_NOT_RUN = {
    "weights": "The weights were not compared one by one.",
    "outputs": "The layers and outputs were not held to float tolerance.",
    "task": "No transcripts or labels were compared.",
}


def headline(verdict: Verdict) -> str:
    if verdict.passed is None:
        return "NOT VERIFIED"
    if verdict.first_divergence:
        return f"FAILED at {one_line(verdict.first_divergence.layer)}: {verdict.first_divergence.cause}"
    if not verdict.passed:
        return "FAILED: nothing could be checked"
    if verdict.levels.outputs == "passed":
        return "PASSED"
    if verdict.cost:
        return "PASSED on its cost only: layers were not compared" + (" exactly" if verdict.layers else "")
    return "PASSED on weights only: outputs were not run"


def proven(verdict: Verdict) -> Iterator[str]:
    if verdict.levels.weights == "passed":
        # With nothing run, a recipe and a cast are taken on trust.
        ran = verdict.layers or not isinstance(verdict, Conversion)
        yield "The port holds the right weights." if ran else "Each tensor was written as planned."
    if verdict.levels.outputs == "passed" and verdict.layers:
        subject = "With the rounding to fewer bits taken out, the two" if verdict.cost else "The two"
        yield f"{subject} agree on {_compared(verdict)}, {against_the_noise(verdict)}."
        yield _inputs(verdict)
    if (
        verdict.levels.task == "passed"
        and all(said.equal for said in verdict.transcripts)
        and (text := _heard(verdict))
    ):
        yield f'Both hear "{text[:_LONGEST_QUOTE]}{"..." if len(text) > _LONGEST_QUOTE else ""}"'


def _compared(verdict: Verdict) -> str:
    outputs = sum(OUTPUT in row.name for row in verdict.layers)
    layers = len(verdict.layers) - outputs
    counts = [count(number, noun) for number, noun in ((layers, "layer"), (outputs, "output")) if number]
    if verdict.gradients:
        counts.append(f"{len(verdict.gradients):,} losses and gradients")
    return " and ".join(counts)


def _heard(verdict: Verdict) -> str:
    return next((said.reference for said in verdict.transcripts if said.reference.strip()), "")


def against_the_noise(verdict: Verdict) -> str:
    worst = max(row.times_noise for row in (*verdict.layers, *verdict.gradients))
    return f"at worst {worst:.2g} times the rounding noise, of {MULTIPLE} allowed"


def _inputs(verdict: Verdict) -> str:
    coverage = verdict.coverage
    text = f"They ran on {count(len(verdict.cases), 'input')}"
    if coverage.longest_input:
        text += f" of up to {coverage.longest_input:,} samples or frames"
    if coverage.variations:
        text += f", varied in {', '.join(coverage.variations)}"
    return f"{text}."


def not_proven(verdict: Verdict) -> Iterator[str]:
    if reasons := [note for note in verdict.notes if note.startswith(NO_OUTPUTS)]:
        yield from reasons
    else:
        yield from (text for level, text in _NOT_RUN.items() if getattr(verdict.levels, level) == "not_run")
    if verdict.transcripts and not _heard(verdict):
        yield "The reference hears no words, so the transcripts show nothing."
    if len(unpaired := verdict.unpaired.reference) > len(verdict.layers):
        yield f"Most of the reference's layers have no twin to be compared with: {some(unpaired)}."
    for side, ran in (("reference", verdict.reference), ("port", verdict.port)):
        if ran and ran.stand_in:
            yield f"The {side} ran in a stand-in of ours, and not in its own library."
    # Most models have no state, and then none is left to try.
    skipped = [one for one in verdict.coverage.skipped if one.case or one.variation != "state"]
    yield from (f"{gap[0].upper()}{gap[1:]}." for gap in _gaps(replace(verdict.coverage, skipped=skipped)))


def _gaps(coverage: Coverage) -> Iterator[str]:
    if coverage.windowed:
        yield f"run in windows: {some(coverage.windowed)}"
    if coverage.outputs_only:
        yield f"inner layers were too large to compare in full on: {some(coverage.outputs_only, 2)}"
    by_reason = defaultdict(list)
    for one in coverage.skipped:
        by_reason[one.reason].append(one.case or one.variation)
    yield from (f"not tried: {some(names)} ({reason})" for reason, names in by_reason.items())
    if coverage.outputs_left_out:
        yield f"outputs left out: {some(coverage.outputs_left_out)}"
    if coverage.weights_unreached:
        yield f"weights that no input reached: {some(coverage.weights_unreached)}"


def describe_coverage(coverage: Coverage) -> list[str]:
    lines = []
    if coverage.shortest_input and coverage.longest_input:
        lines.append(f"inputs from {coverage.shortest_input:,} to {coverage.longest_input:,} long")
    if coverage.variations:
        lines.append(f"varied: {', '.join(coverage.variations)}")
    return [*lines, *_gaps(coverage)]


def describe_cost(cost: Cost) -> str:
    where = f" in {cost.output}" if cost.output else ""
    if cost.measure == "spectra":
        return f"{cost.fraction:.2%} of the spectrum is error{where}, phase and timing aside (budget {cost.budget:.2%})"
    what = f"of {cost.labels} changed, near-ties aside" if cost.measure == "labels" else "of the signal is error"
    return f"{cost.fraction:.2%} {what}{where} (SNR {cost.snr_db:.1f} dB; budget {cost.budget:.2%})"
