"""Choose each layer's precision from measurements. Nothing here knows what a scheme is, or what runs it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from portamento import progress
from portamento.parity import task
from portamento.speech.ctc import log_softmax
from portamento.tensors import Array

LEAST_SHARE = 0.5
"""A result with less of its arithmetic quantised than this isn't what was asked for."""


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
    """Of the arithmetic, that which isn't left exact."""
    met: bool

    @property
    def schemes(self) -> dict[str, str]:
        return {choice.layer: choice.scheme for choice in self.layers}


def damage_measure(
    exact: Sequence[Array], labelled: bool, budget: float | None
) -> tuple[Callable[[Sequence[Array]], float], float]:
    """A smooth form of the cost that `verify` holds to the budget, and that budget.

    Counting changed labels on a few seconds of speech gives zero for nearly every layer. The probability that
    moves between labels is the share of them that is expected to change, and is never zero.
    """
    held = task.cost(exact, exact, labelled, budget)
    if held.measure == "signal":
        return lambda found: task.cost(exact, found, labelled, budget).fraction, held.budget

    def chances(outputs: Sequence[Array]) -> Array:
        return np.exp(log_softmax(np.concatenate([scores.reshape(-1, scores.shape[-1]) for scores in outputs])))

    wanted = chances(exact)
    return lambda found: float(
        np.nan_to_num(np.abs(chances(found) - wanted), nan=1.0).sum(axis=1).mean() / 2
    ), held.budget


def choose(
    work: Mapping[str, float],
    schemes: Sequence[Scheme],
    damage: Callable[[Mapping[str, int]], float],
    budget: float,
    aim: float,
) -> Choice:
    """`work` is each layer's arithmetic. `schemes` run from the fastest to the exact one.

    `damage` runs the model with some layers at these schemes, by index, and the rest exact. The search stops
    at `aim`, which is below `budget` to leave room for other voices.
    """
    exact, known = len(schemes) - 1, {}

    def alone(layer: str, level: int) -> float:
        if level < exact and (layer, level) not in known:
            known[layer, level] = damage({layer: level})
        return known.get((layer, level), 0.0)

    def share(levels: Mapping[str, int]) -> float:
        return sum(work[layer] for layer, level in levels.items() if level < exact) / sum(work.values())

    def worth(layer: str, level: int) -> float:
        """Squared damage removed for time added. A scheme that isn't measured yet is hoped to remove it all."""
        now = levels[layer]
        gain = alone(layer, now) ** 2 - known.get((layer, level), 0.0) ** 2
        return gain / (work[layer] * (schemes[level].time - schemes[now].time))

    levels = dict.fromkeys(work, 0)
    with progress.task("Measuring what each layer costs", len(work)) as advance:
        for layer in work:
            alone(layer, 0)
            advance(1)
    with progress.task("Choosing each layer's precision"):
        while (cost := damage(levels)) > aim:
            # Independent errors add in squares. Improve until that predicts success, then measure again.
            total = sum(alone(layer, level) ** 2 for layer, level in levels.items())
            wanted, before = total * min((aim / cost) ** 2, 0.9), dict(levels)
            while total > wanted:
                steps = [(layer, level) for layer in work for level in range(levels[layer] + 1, exact + 1)]
                steps = [
                    step for step in steps if share(levels | {step[0]: step[1]}) >= LEAST_SHARE and worth(*step) > 0
                ]
                if not steps:
                    break
                layer, level = max(steps, key=lambda step: worth(*step))
                if level < exact and (layer, level) not in known:
                    alone(layer, level)
                    continue
                total -= alone(layer, levels[layer]) ** 2 - alone(layer, level) ** 2
                levels[layer] = level
            if levels == before:
                break
    chosen = [LayerChoice(layer, schemes[level].name, alone(layer, 0)) for layer, level in levels.items()]
    return Choice(chosen, cost, budget, share(levels), cost <= budget)
