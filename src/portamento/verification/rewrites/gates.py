"""A gated linear unit (GLU): which half of the channels gates the other."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from portamento.model.tape import Call, Edits
from portamento.verification.operations.branch import Branch
from portamento.verification.rewrites.arguments import ACTIVATIONS
from portamento.verification.rewrites.experiment import Experiment, Rewrite, given_as

_SWAPPED = "GLU halves swapped (the gate's order)", "the gate in its own half", "the other half as the gate"


def _other_half_gates(call: Call) -> Any:
    axis = call.arguments.get("dim", -1)
    return call(input=np.concatenate(np.split(call.arguments["input"], 2, axis)[::-1], axis))


def _neighbours_gate(call: Call) -> Any:
    values, axis = call.arguments["input"], call.arguments.get("dim", -1)
    order = np.arange(values.shape[axis]).reshape(-1, 2).T.ravel()
    return call(input=values.take(order, axis))


def _entrances(branch: Branch, product: int) -> list[tuple[int, str, int]]:
    """For each factor of a product: the step and the argument by which its half comes in, and that half's key."""
    found = []
    for argument, key in zip(("input", "other"), branch.steps[product].reads, strict=False):
        if branch.made_by(key) in ACTIVATIONS:
            found.append((branch.makers[key], "input", branch.steps[branch.makers[key]].reads[0]))
        else:
            found.append((product, argument, key))
    return found


def _exchanged(experiment: Experiment, entrances: list[tuple[int, str, int]]) -> Callable[[Experiment], Edits]:
    each = [
        experiment.using(index, other_half, partial(given_as, argument))
        for (index, argument, _), (_, _, other_half) in zip(entrances, entrances[::-1], strict=True)
    ]
    return lambda other: {index: edit for edits in each for index, edit in edits(other).items()}


def halves(experiment: Experiment) -> Iterator[Rewrite]:
    for index, _ in experiment.steps(["glu"]):
        yield Rewrite(*_SWAPPED, index, experiment.at(index, _other_half_gates))
        edits = experiment.at(index, _neighbours_gate)
        yield Rewrite("GLU halves interleaved", "two halves", "even and odd channels", index, edits)
    for index, _ in experiment.steps(["mul"]):
        entrances = _entrances(experiment.branch, index)
        keys = {key for _, _, key in entrances}
        gated = any(at != index for at, _, _ in entrances)
        if gated and len(keys) == 2 and keys <= experiment.branch.makers.keys():
            yield Rewrite(*_SWAPPED, index, _exchanged(experiment, entrances))
