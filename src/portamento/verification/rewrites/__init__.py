"""Causes that are in code. Each changes one of a model's recorded operations, as a port would get it wrong.

Only torch's operations can be replayed. That is enough for a port in any framework: the reference is changed until it
gives what the port does.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from portamento.model import CannotRun
from portamento.verification.pairing import Pair
from portamento.verification.rewrites import arguments, convolution, gates, masks, numbers, relative, rotary, wiring
from portamento.verification.rewrites.experiment import Experiment, Rewrite
from portamento.verification.suspect import Finding, Suspect

Rewrites = Callable[[Experiment], Iterator[Rewrite]]

# These say more than a formula over the two values can: another log is also a constant scale.
PARTICULAR: tuple[Rewrites, ...] = (
    rotary.rotary,
    relative.relative_shift,
    masks.attention_mask,
    masks.attention_scale,
    numbers.log_base,
    numbers.floors,
    numbers.positions,
    numbers.wave_base,
    gates.halves,
    gates.reset,
    arguments.variance,
    arguments.choices,
    arguments.window,
    convolution.padding,
    convolution.convolution,
    convolution.other_strides,
    wiring.residual_and_norm,
    wiring.layer_left_out,
)
GENERAL: tuple[Rewrites, ...] = (
    arguments.activation,
    arguments.other_axis,
    numbers.factors,
    numbers.trimming,
    wiring.order,
    wiring.sign,
    wiring.term_left_out,
    wiring.step_left_out,
)


def findings(suspect: Suspect, kinds: Sequence[Rewrites]) -> Iterator[Finding]:
    experiments = []
    for on_port in (False, True):
        with suppress(CannotRun):
            experiments.append(Experiment(suspect, on_port))
    for rewrites in kinds:
        for experiment in experiments:
            # A function can be called in more forms than a rewrite knows. That is no cause, and no error either.
            with suppress(LookupError, TypeError, ValueError):
                for rewrite in rewrites(experiment):
                    if experiment.succeeds(rewrite.edits):
                        yield _finding(experiment, rewrite)


def _finding(experiment: Experiment, rewrite: Rewrite) -> Finding:
    change = f"With {rewrite.becomes} in place of {rewrite.was}"
    if experiment.on_port:
        fix, evidence = f"Use {rewrite.becomes}, not {rewrite.was}.", f"{change}, the port's error goes."
    else:
        fix, evidence = (
            f"Use {rewrite.was}, not {rewrite.becomes}.",
            f"{change}, the reference gives what the port does.",
        )
    if rewrite.becomes == "nothing":
        fix = f"Take out {rewrite.was}." if experiment.on_port else f"Apply {rewrite.was}, as the reference does."
    left_out = Pair(rewrite.layer, "", "name", False) if rewrite.layer and not experiment.on_port else None
    layer = experiment.branch.steps[rewrite.step].layer
    twins = (
        pair for pair in experiment.suspect.pairs if layer == (pair.port if experiment.on_port else pair.reference)
    )
    place = next(twins, Pair(layer, "", "name", False) if layer and not experiment.on_port else None)
    holds = partial(_holds, experiment.on_port, rewrite)
    return Finding(rewrite.cause, fix, evidence, left_out, holds=holds, place=place)


def _holds(on_port: bool, rewrite: Rewrite, suspect: Suspect) -> bool:
    try:
        experiment = Experiment(suspect, on_port)
    except CannotRun:
        return True  # nothing can be learnt from this case
    if experiment.outcome(rewrite.edits) is None:
        return not suspect.views[-1].wrong  # it may borrow from steps that are unequal only where the fault shows
    return experiment.succeeds(rewrite.edits)
