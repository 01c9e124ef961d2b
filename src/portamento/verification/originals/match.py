"""What an original is made from, and what a search for one gives."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from portamento.tensors import Array, Held, Shape, Tensor
from portamento.tensors.dtypes import FLOAT32, FLOAT64


def squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1) or (1,)


@dataclass(frozen=True, eq=False)
class WeightSource:
    """One of the reference's tensors, or something that converters work out from a few of them."""

    names: tuple[str, ...]
    tensor: Tensor
    leeway: float = 0.0
    """How far another right computation of it may be, as a share of each value."""
    margin: float = 0.0
    """The same as an amount, for a sum whose terms may cancel."""
    rank: int = 0
    """Of two that fit, the lower rank is taken even if it isn't the nearer: the reference's own epsilon is 0."""
    shift: "WeightSource | None" = None
    """What is added after this is multiplied by, if it is a batch norm's scale."""

    @property
    def shape(self) -> Shape:
        return squeezed(self.tensor.shape)

    @property
    def size(self) -> int:
        return self.tensor.size

    @property
    def is_vector(self) -> bool:
        return len(self.shape) == 1

    def read(self) -> Array:
        values = self.tensor.read().reshape(self.shape)
        if values.dtype == FLOAT64:  # the most negative float64 is a mask too
            most = np.finfo(FLOAT32).max
            values = np.where(np.isfinite(values), values.clip(-most, most), values)
        return values.astype(FLOAT32, copy=False)


@dataclass(frozen=True)
class Match:
    compute: Callable[[], Array]
    """The original, in the stored tensor's order of elements."""
    sources: tuple[str, ...]
    unknown: float = 0.0
    """The share of it that is still the stored value, or only an estimate."""

    @staticmethod
    def of(values: Array, sources: tuple[str, ...], unknown: float = 0.0) -> "Match":
        return Match(Held(values.astype(FLOAT32, copy=False)).read, sources, unknown)


ESTIMATE = 1e-12
"""`unknown` for a match of every element by a number that was only fitted or guessed."""


def best(matches: Iterable[Match | None]) -> Match | None:
    """The first that is whole, without looking further; or else the one that leaves least unknown."""
    found = None
    for match in matches:
        if match and not match.unknown:
            return match
        if match and (found is None or match.unknown < found.unknown):
            found = match
    return found


def joined(*names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for some in names for name in some))
