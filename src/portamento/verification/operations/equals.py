"""Whether a model has a value anywhere among its own, in any layout."""

from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property

import numpy as np

from portamento.tensors import Array
from portamento.tensors.dtypes import as_real
from portamento.tensors.size import gap, masked, numeric, size_of
from portamento.verification.layout import aligned
from portamento.verification.tolerance import signal_of, unmasked

_TINY = 1e-30
_HIDDEN = -5e3  # below this, an added mask hides a score


def visible_in(values: Array) -> Array | None:
    """Where a mask is true, or adds nothing. None if the array is no mask."""
    if values.dtype == bool:
        return values
    if values.dtype.kind == "c" or not values.size:
        return None
    values = numeric(values)
    if np.all((values == 0) | (values == 1)):
        return np.asarray(values == 1)
    return np.asarray(values == 0) if np.all((values == 0) | (values < _HIDDEN)) else None


def unbroadcast(values: Array) -> Array:
    for axis in range(values.ndim):
        first = values.take([0], axis)
        if np.all(values == first):
            values = first
    return values


def close(a: Array, b: Array, share: float) -> bool:
    """As they are laid out. `share` is of their size."""
    if a.shape != b.shape:
        return False
    a, b = unmasked(as_real(a), as_real(b))
    if a.shape != b.shape:
        return False
    if np.array_equal(numeric(a), numeric(b), equal_nan=True):
        return True
    error = gap(a, b)
    return error.finite and error.rms <= share * size_of(a).rms and error.peak <= 3 * share * size_of(a).peak


def _logarithm(values: Array) -> Array:
    return np.asarray(np.log(np.abs(numeric(values)) + _TINY))


class ValuePool:
    def __init__(self, values: Mapping[int, Array], share: float) -> None:
        self._values, self._share = values, share
        self._by_size: dict[int, list[int]] = defaultdict(list)
        self._levels: dict[int, float] = {}
        for key, one in values.items():
            self._by_size[one.size * (2 if one.dtype.kind == "c" else 1)].append(key)

    def _find(self, values: Array) -> Array | None:
        """Its equal, in its layout."""
        values = as_real(values)
        level = size_of(signal_of(values)).rms
        for key in reversed(self._by_size[values.size]):
            other = as_real(self._values[key])
            if key not in self._levels:
                self._levels[key] = size_of(signal_of(other)).rms
            if level == self._levels[key] or abs(level - self._levels[key]) <= 2 * self._share * level:
                found = aligned(other, values)
                if found is not None and close(values, found, self._share):
                    return found
        return None

    def has(self, values: Array, in_the_small_too: bool = False) -> bool:
        found = self._find(values)
        if found is not None and in_the_small_too:
            return close(_logarithm(as_real(values)), _logarithm(found), self._share)
        return found is not None or self._has_as_a_mask(values)

    @cached_property
    def _masks(self) -> list[tuple[bool, Array]]:
        """Whether each is one that is added, and its pattern."""
        found = ((values, visible_in(values)) for values in self._values.values() if values.size > 1)
        return [(masked(values) is not None, unbroadcast(seen).squeeze()) for values, seen in found if seen is not None]

    def _has_as_a_mask(self, values: Array) -> bool:
        """One mask may be added and the other chosen by, and either may be spread over heads."""
        visible = visible_in(values) if values.size > 1 else None
        if visible is None:
            return False
        added, pattern = masked(values) is not None, unbroadcast(visible).squeeze()
        return pattern.size > 1 and any(
            np.array_equal(pattern, other) or (added != other_added and np.array_equal(~pattern, other))
            for other_added, other in self._masks
        )
