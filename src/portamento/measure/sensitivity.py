"""Choose each layer's precision from measurements. Nothing here knows what a scheme is, or what runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from portamento import progress
from portamento.model import Task
from portamento.speech.ctc import log_softmax
from portamento.tensors import Array

LEAST_SHARE = 0.5
"""A result with less of its arithmetic quantised than this isn't what was asked for."""
SPARE_TIME = 1.2
"""Time that is spent on accuracy even within the budget, over the fastest choice's: other voices are harder."""

_ENOUGH = 0.25  # of the budget


@dataclass(frozen=True)
class Damage:
    smooth: float
    """Never zero, so it can rank layers."""
    cost: float
    """As `verify` counts it."""


@dataclass(frozen=True)
class Scheme:
    name: str
    time: float
    """For one multiply-add, as a share of the exact scheme's."""


@dataclass(frozen=True)
class LayerChoice:
    layer: str
    scheme: str
    cost: float
    """Of this layer alone, under the fastest scheme."""


@dataclass(frozen=True)
class Choice:
    layers: list[LayerChoice]
    cost: float
    """Measured, with every layer at its chosen scheme."""
    budget: float
    share: float
    """That which isn't left exact."""
    met: bool
    of: str = "arithmetic"
    """What the share is of."""

    @property
    def schemes(self) -> dict[str, str]:
        return {choice.layer: choice.scheme for choice in self.layers}


def damage_measure(
    exact: Sequence[Array], task: Task, budget: float | None
) -> tuple[Callable[[Sequence[Array]], Damage], float]:
    """A measure of outputs against the exact ones, and the budget that it is held to.

    Counting changed labels on a few seconds of speech gives zero for nearly every layer. The probability that
    moves between labels is the share of them that is expected to change, and is never zero.
    """
    held = task.cost(exact, exact, budget)

    def chances(outputs: Sequence[Array]) -> Array:
        return np.exp(log_softmax(np.concatenate([scores.reshape(-1, scores.shape[-1]) for scores in outputs])))

    wanted = chances(exact) if held.measure == "labels" else None

    def measure(found: Sequence[Array]) -> Damage:
        cost = task.cost(exact, found, budget).fraction
        if wanted is None:
            return Damage(cost, cost)
        return Damage(float(np.nan_to_num(np.abs(chances(found) - wanted), nan=1.0).sum(axis=1).mean() / 2), cost)

    return measure, held.budget


def choose(
    work: Mapping[str, float],
    schemes: Sequence[Scheme],
    damage: Callable[[Mapping[str, int]], Damage],
    budget: float,
) -> Choice:
    """`work` is each layer's arithmetic. `schemes` run from the fastest to the exact one.

    `damage` runs the model with some layers at these schemes, by index, and the rest exact.
    """
    exact, known = len(schemes) - 1, {}

    def alone(layer: str, level: int) -> float:
        if level < exact and (layer, level) not in known:
            known[layer, level] = damage({layer: level}).smooth
        return known.get((layer, level), 0.0)

    def share(levels: Mapping[str, int]) -> float:
        return sum(work[layer] for layer, level in levels.items() if level < exact) / sum(work.values())

    def worth(layer: str, level: int) -> float:
        """Squared damage removed for time added. A scheme that isn't measured yet is hoped to remove it all."""
        now = levels[layer]
        gain = alone(layer, now) ** 2 - known.get((layer, level), 0.0) ** 2
        return gain / (work[layer] * (schemes[level].time - schemes[now].time))

    def time(levels: Mapping[str, int]) -> float:
        return sum(work[layer] * schemes[level].time for layer, level in levels.items())

    def improve(by: float, most_time: float) -> bool:
        """Take the best steps until damage should be `by` times what it is. Independent errors add in squares."""
        total = sum(alone(layer, level) ** 2 for layer, level in levels.items())
        wanted, before = total * by**2, dict(levels)
        while total > wanted:
            tried = {(name, n): levels | {name: n} for name in work for n in range(levels[name] + 1, exact + 1)}
            steps = [
                s for s, to in tried.items() if share(to) >= LEAST_SHARE and time(to) <= most_time and worth(*s) > 0
            ]
            if not steps:
                break
            layer, level = max(steps, key=lambda step: worth(*step))
            if level < exact and (layer, level) not in known:
                alone(layer, level)
                continue
            total -= alone(layer, levels[layer]) ** 2 - alone(layer, level) ** 2
            levels[layer] = level
        return levels != before

    levels = dict.fromkeys(work, 0)
    with progress.task("Measuring what each layer costs", len(work)) as advance:
        for layer in work:
            alone(layer, 0)
            advance(1)
    with progress.task("Choosing each layer's precision"):
        found, spare = damage(levels), SPARE_TIME * time(levels)
        while found.smooth > budget * _ENOUGH and improve(min(budget * _ENOUGH / found.smooth, 0.9), spare):
            found = damage(levels)
        while found.cost > budget and improve(min(budget / found.cost, 0.9), np.inf):
            found = damage(levels)
    chosen = [LayerChoice(layer, schemes[level].name, alone(layer, 0)) for layer, level in levels.items()]
    return Choice(chosen, found.cost, budget, share(levels), found.cost <= budget)
