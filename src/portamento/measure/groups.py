"""Find the few layers that can't bear a lower precision, by measuring many at once and splitting what costs most.

It suits a scheme that nearly every layer bears, where a run for each layer would be wasted.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from portamento import progress
from portamento.measure.sensitivity import LEAST_SHARE, Choice, Damage, LayerChoice

_AIM = 0.5  # of the budget, since other inputs may be harder
_SPARE_SHARE = 0.9  # of the weights stay lowered, if the budget is met already
_SPARE_TRIALS = 24  # likewise


@dataclass(frozen=True)
class _Group:
    layers: tuple[str, ...]
    damage: float
    """Of these alone."""


class _Search:
    def __init__(
        self,
        sizes: Mapping[str, int],
        levels: Mapping[str, int],
        exact: int,
        damage: Callable[[Mapping[str, int]], Damage],
    ) -> None:
        self._sizes, self._exact, self._damage = sizes, exact, damage
        self.levels = dict(levels)
        self.trials = 0
        self.found = self._measure(tuple(levels))
        self.groups = [_Group(tuple(levels), self.found.smooth)]
        self.costs = dict.fromkeys(levels, self.found.smooth)
        """For each layer, that of the smallest group in which it was measured at its first level."""
        self._first = dict(levels)

    def _measure(self, layers: Sequence[str]) -> Damage:
        self.trials += 1
        return self._damage({layer: self.levels[layer] for layer in layers if self.levels[layer] < self._exact})

    def _group(self, layers: tuple[str, ...]) -> _Group:
        group = _Group(layers, self._measure(layers).smooth)
        self.costs |= {layer: group.damage for layer in layers if self.levels[layer] == self._first[layer]}
        return group

    def share(self, without: str = "") -> float:
        lowered = (layer for layer, level in self.levels.items() if level < self._exact and layer != without)
        return sum(self._sizes[layer] for layer in lowered) / sum(self._sizes.values())

    def _can_improve(self, group: _Group, least_share: float) -> bool:
        layer, *others = group.layers
        stays_lowered = bool(others) or self.levels[layer] + 1 < self._exact
        return group.damage > 0 and (stays_lowered or self.share(without=layer) >= least_share)

    def step(self, least_share: float) -> bool:
        """Split the costliest group, or give it more precision if it is one layer. False if none can be."""
        open_groups = [group for group in self.groups if self._can_improve(group, least_share)]
        if not open_groups:
            return False
        worst = max(open_groups, key=lambda group: group.damage)
        self.groups.remove(worst)
        if middle := len(worst.layers) // 2:
            self.groups += [self._group(worst.layers[:middle]), self._group(worst.layers[middle:])]
            return True
        (layer,) = worst.layers
        self.levels[layer] += 1
        if self.levels[layer] < self._exact:
            self.groups.append(self._group(worst.layers))
        self.found = self._measure(tuple(self.levels))
        return True


def choose_in_groups(
    sizes: Mapping[str, int],
    levels: Mapping[str, int],
    schemes: Sequence[str],
    damage: Callable[[Mapping[str, int]], Damage],
    budget: float,
) -> Choice:
    """`sizes` are each layer's weights, and `levels` the first of `schemes` that it may have. The last is exact.

    `damage` runs the model with some layers at these schemes, by index, and the rest exact.
    """
    with progress.task("Choosing each layer's precision"):
        search = _Search(sizes, levels, len(schemes) - 1, damage)
        while search.found.cost > budget and search.step(LEAST_SHARE):
            pass
        kept = dict(search.levels), search.found, search.share()
        last_trial = search.trials + _SPARE_TRIALS if search.found.cost <= budget else -math.inf
        while search.found.smooth > budget * _AIM and search.trials < last_trial and search.step(_SPARE_SHARE):
            if search.found.cost <= budget and search.found.smooth < kept[1].smooth:
                kept = dict(search.levels), search.found, search.share()
    chosen, found, share = kept
    layers = [LayerChoice(layer, schemes[level], search.costs[layer]) for layer, level in chosen.items()]
    return Choice(layers, found.cost, budget, share, found.cost <= budget, "weights")
