"""Give an MLX model its random numbers from `Draws`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np

from portamento.backends.patches import SEED, other_noise, patched
from portamento.model.randomness import Distribution, Draws
from portamento.tensors import Array, Shape

_UNSUPPLIED = ("categorical", "gumbel", "laplace", "multivariate_normal", "truncated_normal")
"""Those that draw floats. Whole numbers are the same in every precision."""


class _Noise:
    """One call's. A key that is used twice gives the same numbers twice, as it would without us."""

    def __init__(self) -> None:
        self._draws = Draws()
        self._by_key: dict[tuple[bytes, Distribution, Shape], Array] = {}

    def _draw(self, distribution: Distribution, shape: Any, dtype: Any, key: Any) -> Any:
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        if key is None:
            values = self._draws.draw(distribution, shape)
        else:
            request = np.array(key).tobytes(), distribution, shape
            if request not in self._by_key:
                self._by_key[request] = self._draws.draw(distribution, shape)
            values = self._by_key[request]
        return mx.array(values).astype(dtype or mx.float32)

    def normal(
        self, shape: Any = (), dtype: Any = None, loc: Any = None, scale: Any = None, key: Any = None, **_: Any
    ) -> Any:
        noise = self._draw("normal", shape, dtype, key)
        noise = noise if scale is None else noise * scale
        return noise if loc is None else noise + loc

    def uniform(
        self, low: Any = 0, high: Any = 1, shape: Any = (), dtype: Any = None, key: Any = None, **_: Any
    ) -> Any:
        return low + (high - low) * self._draw("uniform", shape, dtype, key)

    def bernoulli(self, p: Any = 0.5, shape: Any = None, key: Any = None, **_: Any) -> Any:
        return self._draw("uniform", getattr(p, "shape", ()) if shape is None else shape, None, key) < p


def _refuse(*_: Any, **__: Any) -> Any:
    raise other_noise()


@contextmanager
def shared_noise(precise: bool, sources: list[Any]) -> Iterator[Callable[[], bool]]:
    """Around one call. Afterwards MLX's generator is where it was."""
    noise = _Noise()
    samplers: dict[str, Any] = {"normal": noise.normal, "uniform": noise.uniform, "bernoulli": noise.bernoulli}
    if precise:
        samplers |= dict.fromkeys(_UNSUPPLIED, _refuse)
    high, low = mx.random.state[0].tolist()  # a key is the two halves of its seed
    mx.random.seed(SEED)
    try:
        with patched(mx.random, samplers, sources):
            yield lambda: False  # `_refuse` does so at once
    finally:
        mx.random.seed(high << 32 | low)
