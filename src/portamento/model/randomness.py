"""The random numbers of a run, made here so that they are the same in every framework and precision."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Literal

import numpy as np

from portamento.tensors import Array, Shape
from portamento.tensors.dtypes import FLOAT32, is_float, ulp
from portamento.tensors.size import numeric

Distribution = Literal["normal", "uniform"]

_still = ContextVar("still", default=False)


@contextmanager
def stilled() -> Iterator[None]:
    """Within this, every draw is its distribution's mean."""
    token = _still.set(True)
    try:
        yield
    finally:
        _still.reset(token)


def is_stilled() -> bool:
    return _still.get()


class Draws:
    """One call's noise. A draw depends on its distribution and size, and on how many like it came before.

    So an exporter may reorder unlike draws, and a channels-last port gets the same noise, transposed.
    """

    def __init__(self) -> None:
        self._counts: Counter[tuple[Distribution, int]] = Counter()
        self._still = is_stilled()

    def draw(self, distribution: Distribution, shape: Shape) -> Array:
        """In float32: standard normal, or uniform from 0 to 1."""
        if self._still:
            return np.full(shape, 0.0 if distribution == "normal" else 0.5, FLOAT32)
        size = int(np.prod(shape))
        self._counts[distribution, size] += 1
        random = np.random.default_rng([distribution == "normal", size, self._counts[distribution, size]])
        flat = random.standard_normal(size, FLOAT32) if distribution == "normal" else random.random(size, FLOAT32)
        by_length = np.argsort(shape, kind="stable").astype(int)
        drawn = flat.reshape([shape[axis] for axis in by_length])
        return np.asarray(drawn.transpose(np.argsort(by_length)), order="C")


def nudged(values: Array, amplitude: float) -> Array:
    noise = np.random.default_rng(1).standard_normal(values.shape, FLOAT32)
    return np.asarray(numeric(values) + amplitude * noise, values.dtype)


def one_ulp_away(values: Array, random: np.random.Generator) -> Array:
    """Zeros stay, since padding is often recognised by them."""
    if not is_float(values.dtype):
        return values
    step = FLOAT32.type(ulp(values.dtype if values.itemsize <= 4 else FLOAT32))
    signs = random.integers(2, size=values.shape, dtype=np.int8) * 2 - 1
    with np.errstate(over="ignore"):
        moved = np.asarray(numeric(values) * (1 + signs * step), values.dtype)
    return np.where(np.isfinite(numeric(moved)), moved, values)
