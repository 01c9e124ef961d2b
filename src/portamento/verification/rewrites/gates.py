"""Gates: which half of a gated linear unit (GLU) gates the other, and where a hand-written GRU resets."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from portamento.model.tape import Call, Edits
from portamento.tensors import Array
from portamento.verification.operations.branch import MOVES, CallSite, TapeBranch
from portamento.verification.rewrites.arguments import ACTIVATIONS
from portamento.verification.rewrites.experiment import Experiment, Rewrite, given_as

_SWAPPED = "GLU halves swapped (the gate's order)"


def _other_half_gates(call: Call) -> Any:
    axis = call.arguments.get("dim", -1)
    return call(input=np.concatenate(np.split(call.arguments["input"], 2, axis)[::-1], axis))


def _neighbours_gate(call: Call) -> Any:
    values, axis = call.arguments["input"], call.arguments.get("dim", -1)
    order = np.arange(values.shape[axis]).reshape(-1, 2).T.ravel()
    return call(input=values.take(order, axis))


def _entrances(branch: TapeBranch, product: int) -> list[tuple[int, str, int]]:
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
    ways = f"{experiment.own} half as the gate", "the other half"
    for index, _ in experiment.steps(["glu"]):
        yield Rewrite(_SWAPPED, *ways, index, experiment.at(index, _other_half_gates))
        edits = experiment.at(index, _neighbours_gate)
        yield Rewrite("GLU halves interleaved", "two halves", "even and odd channels", index, edits)
    for index, _ in experiment.steps(["mul"]):
        entrances = _entrances(experiment.branch, index)
        keys = {key for _, _, key in entrances}
        gated = any(at != index for at, _, _ in entrances)
        if gated and len(keys) == 2 and keys <= experiment.branch.makers.keys():
            yield Rewrite(_SWAPPED, *ways, index, _exchanged(experiment, entrances))


_AFTER = "the reset gate on the projected state, its bias included"
_BEFORE = "the reset gate on the state, before it is projected"
_BESIDE_THE_BIAS = "the reset gate on the projected state, without its bias"


def _projection(experiment: Experiment, key: int) -> tuple[int, Array, Array] | None:
    """The state's key, the weight and the bias, if the value is the state's projection or the last part of it."""
    branch, made = experiment.branch, experiment.branch.value(key)
    while branch.made_by(key) in MOVES:
        key = branch.steps[branch.makers[key]].reads[0]
    if made is None or branch.made_by(key).lower() != "linear":
        return None
    step = branch.steps[branch.makers[key]]
    runner = experiment.runner
    tensors = [branch.tape.values[one] for one in step.reads[1:] if one in branch.tape.values]
    tensors = [runner.weights()[name].read() for name in runner.weights_of(step.layer)] if step.sealed else tensors
    if not tensors or tensors[0].ndim != 2:
        return None
    weight, bias = (*tensors, np.zeros(len(tensors[0]), made.dtype))[:2]
    return step.reads[0], weight[-made.shape[-1] :], bias[-made.shape[-1] :]


def _is_gate(branch: TapeBranch, key: int) -> bool:
    while branch.made_by(key) in MOVES:
        key = branch.steps[branch.makers[key]].reads[0]
    return branch.made_by(key) == "sigmoid"


def _reset_elsewhere(experiment: Experiment, index: int) -> dict[str, Array]:
    """What this step of a GRU would give with the reset gate in each place. Empty if it is no such step."""
    branch, step = experiment.branch, experiment.branch.steps[index]
    before = step.operation.name != "mul"
    projection = _projection(experiment, step.writes[0]) if before else None
    product = branch.steps[branch.makers[projection[0]]] if projection and projection[0] in branch.makers else step
    if product.operation.name != "mul" or len(product.reads) != 2:
        return {}
    gate, other = sorted(product.reads, key=lambda key: not _is_gate(branch, key))
    projection = projection or _projection(experiment, other)
    if not projection or not _is_gate(branch, gate):
        return {}
    reset, state = branch.value(gate), branch.value(other if before else projection[0])
    _, weight, bias = projection
    if reset is None or state is None or not reset.shape[-1] == state.shape[-1] == len(weight) == weight.shape[1]:
        return {}
    return {
        _AFTER: reset * (state @ weight.T + bias),
        _BEFORE: (reset * state) @ weight.T + bias,
        _BESIDE_THE_BIAS: reset * (state @ weight.T) + bias,
    }


def reset(experiment: Experiment) -> Iterator[Rewrite]:
    """Tried on the first frame that is wrong, whose state is still the same in both models."""
    for index, step in experiment.steps(["mul", "linear"]):
        site, own = experiment.branch.sites[index], _AFTER if step.operation.name == "mul" else _BEFORE
        for place in (place for place in _reset_elsewhere(experiment, index) if place != own):

            def edits(on: Experiment, site: CallSite = site, place: str = place) -> Edits:
                found = {at: _reset_elsewhere(on, at) for at in on.branch.at(site)}
                return {at: partial(_giving, ways[place]) for at, ways in found.items() if ways}

            yield Rewrite("GRU reset in another place", own, place, index, edits)


def _giving(values: Array, call: Call) -> Array:
    return values
