"""Find a model's batch norms by their tensors' names."""

from collections import defaultdict
from collections.abc import Iterable

from portamento.model import Runner
from portamento.verification.matching.names import part_of

EPSILONS = (1e-5, 1e-3, 1e-4, 1e-6, 1.001e-5, 2e-5, 1e-2, 1e-1, 1e-8, 0.0)
"""The frameworks' defaults first."""

FOLDABLE = ("conv", "transposed conv", "linear")

Roles = dict[str, str]
"""A tensor's name for each of `weight`, `bias`, `gain`, `shift`, `mean` and `variance` that there is."""

_IN_A_NORM = {"weight": "gain", "bias": "shift", "mean": "mean", "variance": "variance"}


def by_layer(names: Iterable[str]) -> dict[str, Roles]:
    layers: dict[str, Roles] = defaultdict(dict)
    for name in names:
        layers[name.rpartition(".")[0]][part_of(name)] = name
    return layers


def batch_norms(names: Iterable[str]) -> dict[str, Roles]:
    return {
        layer: {role: parts[part] for part, role in _IN_A_NORM.items() if part in parts}
        for layer, parts in by_layer(names).items()
        if "mean" in parts and "variance" in parts
    }


def epsilon_of(runner: Runner, layer: str) -> float:
    found = (value for key, value in runner.settings(layer).items() if "eps" in key and type(value) in (int, float))
    return float(next(found, EPSILONS[0]))
