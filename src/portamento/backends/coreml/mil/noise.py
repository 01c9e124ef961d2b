"""Operators that draw noise. A program's own seed is ignored, so that every framework gets the same numbers."""

from collections.abc import Callable

import numpy as np

from portamento.model.randomness import Draws
from portamento.tensors import Array


def random_normal(draws: Draws, /, shape: Array, mean: float = 0.0, stddev: float = 1.0, seed: int = -1) -> Array:
    return np.asarray(mean + stddev * draws.draw("normal", tuple(shape.tolist())))


def random_uniform(draws: Draws, /, shape: Array, low: float = 0.0, high: float = 1.0, seed: int = -1) -> Array:
    return np.asarray(low + (high - low) * draws.draw("uniform", tuple(shape.tolist())))


def random_bernoulli(draws: Draws, /, shape: Array, prob: float = 0.5, seed: int = -1) -> Array:
    return np.asarray(draws.draw("uniform", tuple(shape.tolist())) < prob)


OPERATORS: dict[str, Callable[..., Array]] = {
    one.__name__: one for one in (random_bernoulli, random_normal, random_uniform)
}
