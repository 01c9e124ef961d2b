"""The damage to all of a graph's outputs, as `verify` will count it."""

from collections.abc import Callable, Sequence

import numpy as np

from portamento.measure.sensitivity import Damage, damage_measure
from portamento.model import Task
from portamento.tasks import SIGNAL
from portamento.tasks.audio import GeneratedAudio
from portamento.tasks.signal import BUDGET
from portamento.tensors import Array

Outputs = Sequence[Sequence[Array]]
"""For each feed, the graph's outputs in order."""

RUIN = 10.0
"""In place of an infinite cost, with which a search couldn't reckon."""


def _column(outputs: Outputs, index: int) -> list[Array]:
    return [np.asarray(feed[index]) for feed in outputs]


def _finite(cost: float) -> float:
    return cost if cost < RUIN else RUIN


def _of_audio(exact: Outputs, task: GeneratedAudio, budget: float | None) -> tuple[Callable[[Outputs], Damage], float]:
    audio = _column(exact, task.waveforms[0])
    held = task.cost(audio, audio, budget).budget

    def measure(found: Outputs) -> Damage:
        worst = 0.0
        for index in range(len(exact[0])):
            cost = task.cost_of(index, _column(exact, index), _column(found, index), budget)
            if task.counts(index, cost):
                scale = 1.0 if index in task.waveforms else held / cost.budget
                worst = max(worst, _finite(cost.fraction * scale))
        return Damage(worst, worst)

    return measure, held


def damage_of_outputs(exact: Outputs, task: Task, budget: float | None) -> tuple[Callable[[Outputs], Damage], float]:
    """A measure of the output that is nearest to its budget, in the terms of the main one's, and that budget."""
    if isinstance(task, GeneratedAudio):
        return _of_audio(exact, task, budget)
    present = [index for index in range(len(exact[0])) if any(values.size for values in _column(exact, index))]
    main = next((index for index in present if np.ndim(exact[0][index])), present[0])
    others_budget = budget if task is SIGNAL else max(budget or 0, BUDGET)
    measures = {
        index: damage_measure(_column(exact, index), task, budget)
        if index == main
        else damage_measure(_column(exact, index), SIGNAL, others_budget)
        for index in present
    }
    held = measures[main][1]

    def of_one(index: int, found: Outputs) -> Damage:
        wanted, given = _column(exact, index), _column(found, index)
        if [values.shape for values in wanted] != [values.shape for values in given]:
            return Damage(RUIN, RUIN)
        own_measure, own_budget = measures[index]
        if wanted[0].dtype.kind in "biu":  # they are labels themselves, and no scores of labels
            changed = SIGNAL.cost(wanted, given, own_budget).fraction
            damage = Damage(changed, changed)
        else:
            damage = own_measure(given)
        scale = held / own_budget if own_budget else 1.0
        return Damage(_finite(damage.smooth * scale), _finite(damage.cost * scale))

    def measure(found: Outputs) -> Damage:
        damages = [of_one(index, found) for index in measures]
        return Damage(max(one.smooth for one in damages), max(one.cost for one in damages))

    return measure, held
