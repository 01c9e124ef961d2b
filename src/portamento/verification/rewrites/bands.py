"""Causal and sliding-window masks, as bands of the (queries, keys) that attention sees."""

import math
from dataclasses import dataclass, replace

import numpy as np

from portamento.tensors import Array


@dataclass(frozen=True)
class Band:
    """Each query sees the keys from `back` before its own place to `ahead` after it. None is no limit."""

    back: int | None
    ahead: int | None
    from_the_start: bool = False
    """The first query's place is the first key's. Otherwise the last query's is the last key's, as with a cache."""

    @staticmethod
    def _distances(shape: tuple[int, ...], from_the_start: bool = False) -> Array:
        queries, keys = shape[-2:]
        return np.arange(keys) - np.arange(queries)[:, None] - (0 if from_the_start else keys - queries)

    @classmethod
    def around(cls, visible: Array) -> "Band":
        distances = cls._distances(visible.shape)
        seen = distances[visible.reshape(-1, *distances.shape).any(axis=0)]
        if not seen.size:
            return cls(None, None)
        back, ahead = -int(seen.min()), int(seen.max())
        return cls(None if back == -distances.min() else back, None if ahead == distances.max() else ahead)

    def in_place_of(self, visible: Array) -> Array:
        # A key that the old band allows and no query sees is padding, which stays hidden.
        allowed = Band.around(visible).limits(visible.shape).any(axis=0)
        real = visible.any(axis=-2, keepdims=True) | ~allowed
        return np.asarray(real & self.limits(visible.shape))

    def limits(self, shape: tuple[int, ...]) -> Array:
        distances = self._distances(shape, self.from_the_start)
        back, ahead = (math.inf if limit is None else limit for limit in (self.back, self.ahead))
        return np.asarray((-back <= distances) & (distances <= ahead))

    def __str__(self) -> str:
        back = "all earlier keys" if self.back is None else f"{self.back} earlier keys"
        ahead = {None: "all later ones", 0: "no later one"}.get(self.ahead, f"{self.ahead} later ones")
        ahead = "not its own" if self.ahead == -1 else ahead
        counted = ", counted from the first key" if self.from_the_start else ""
        return f"a mask that shows each query {back} and {ahead}{counted}"


def bands_near(old: Band, shape: tuple[int, ...]) -> list[Band]:
    backs = [None] if old.back is None else [None, old.back + 1, old.back - 1, old.back // 2, 2 * old.back + 1]
    aheads = [None, 0, 1, -1] if old.ahead is None else [None, 0, old.ahead + 1, old.ahead - 1, old.back]
    bands = [replace(old, back=back) for back in backs] + [replace(old, ahead=ahead) for ahead in aheads]
    bands += [Band(None, None), Band(old.ahead, old.back)]
    if old.back and old.ahead:
        bands += [Band(old.back + more, old.ahead + more) for more in (1, -1)]
    if shape[-2] != shape[-1]:
        bands.append(Band(old.back, old.ahead or 0, from_the_start=True))
    return bands


def band_of(visible: Array) -> Band | None:
    """None if the mask has another pattern, such as chunks, and not only padding beside its band."""
    band = Band.around(visible)
    banded = band.limits(visible.shape) & visible.any(axis=-2, keepdims=True)
    return band if np.all((visible == banded) | ~visible.any(axis=-1, keepdims=True)) else None
