"""Choose each layer's precision from measurements. Nothing here knows what a scheme is, or what runs it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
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
_NO_PRICE = 1e-12  # of a layer that does no work on these inputs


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


@dataclass(frozen=True)
class Option:
    """A scheme, for one layer."""

    scheme: str
    price: float
    """What the layer then takes, in time or in size, in a unit that all layers share."""


def choose(
    work: Mapping[str, float],
    schemes: Sequence[Scheme],
    damage: Callable[[Mapping[str, int]], Damage],
    budget: float,
) -> Choice:
    """`work` is each layer's arithmetic. `schemes` run from the fastest to the exact one.

    `damage` runs the model with some layers at these schemes, by index, and the rest exact.
    """
    options = {layer: [Option(one.name, amount * one.time) for one in schemes] for layer, amount in work.items()}
    return choose_among(options, work, damage, budget, SPARE_TIME)


def choose_among(
    options: Mapping[str, Sequence[Option]],
    sizes: Mapping[str, float],
    damage: Callable[[Mapping[str, int]], Damage],
    budget: float,
    spare_price: float,
) -> Choice:
    """As `choose`, where each layer has its own options, from the cheapest to the exact one.

    `sizes` are what the share that is quantised is counted in. Up to `spare_price` times the cheapest choice's
    price is spent on accuracy even within the budget.
    """
    known: dict[tuple[str, int], float] = {}
    levels = dict.fromkeys(options, 0)
    whole = sum(sizes.values())

    def is_exact(layer: str, level: int) -> bool:
        return level == len(options[layer]) - 1

    def alone(layer: str, level: int) -> float:
        if not is_exact(layer, level) and (layer, level) not in known:
            known[layer, level] = damage({layer: level}).smooth
        return known.get((layer, level), 0.0)

    def quantised() -> float:
        return sum(sizes[layer] for layer, level in levels.items() if not is_exact(layer, level))

    def price() -> float:
        return sum(options[layer][level].price for layer, level in levels.items())

    def added(layer: str, level: int) -> float:
        return options[layer][level].price - options[layer][levels[layer]].price

    def worth(layer: str, level: int) -> float:
        """Squared damage removed for the price added. A scheme that isn't measured yet is hoped to remove it all."""
        gain = alone(layer, levels[layer]) ** 2 - known.get((layer, level), 0.0) ** 2
        return gain / max(added(layer, level), _NO_PRICE)

    def steps(most_price: float) -> Iterator[tuple[str, int]]:
        price_left = most_price - price()
        spare_size = quantised() - LEAST_SHARE * whole
        for layer, now in levels.items():
            for level in range(now + 1, len(options[layer])):
                leaves_enough = not is_exact(layer, level) or sizes[layer] <= spare_size
                if leaves_enough and added(layer, level) <= price_left and worth(layer, level) > 0:
                    yield layer, level

    def improve(by: float, most_price: float) -> bool:
        """Take the best steps until damage should be `by` times what it is. Independent errors add in squares."""
        total = sum(alone(layer, level) ** 2 for layer, level in levels.items())
        wanted, before = total * by**2, dict(levels)
        while total > wanted and (best := max(steps(most_price), key=lambda step: worth(*step), default=None)):
            layer, level = best
            if not is_exact(layer, level) and best not in known:
                alone(layer, level)
                continue
            total -= alone(layer, levels[layer]) ** 2 - alone(layer, level) ** 2
            levels[layer] = level
        return levels != before

    with progress.task("Measuring what each layer costs", len(options)) as advance:
        for layer in options:
            alone(layer, 0)
            advance(1)
    with progress.task("Choosing each layer's precision"):
        found, spare = damage(levels), spare_price * price()
        while found.smooth > budget * _ENOUGH and improve(min(budget * _ENOUGH / found.smooth, 0.9), spare):
            found = damage(levels)
        while found.cost > budget and improve(min(budget / found.cost, 0.9), np.inf):
            found = damage(levels)
    chosen = [LayerChoice(layer, options[layer][level].scheme, alone(layer, 0)) for layer, level in levels.items()]
    return Choice(chosen, found.cost, budget, quantised() / whole, found.cost <= budget)
