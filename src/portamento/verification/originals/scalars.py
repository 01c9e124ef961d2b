"""The number that a rounded scalar was meant to be. Too few bits to prove it, so the likeliest are tried first."""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial

import numpy as np

from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT32, FLOAT64, DType, ulp
from portamento.verification.originals.bounds import ARITHMETIC, MASK, SATURATED, RoundedValues, is_narrow
from portamento.verification.originals.match import ESTIMATE, Match

FEW = 4
"""A tensor of so few distinct values, such as a mask, is as many scalars."""

_PI = math.pi
_GELU = (math.sqrt(2 / _PI), 0.044715, 0.044715 * math.sqrt(2 / _PI), 3 * 0.044715, 1.702)
_SELU = (1.6732632423543772, 1.0507009873554805)
_LOGARITHMS = (math.e, math.log(2), math.log(10), 10 / math.log(10), 20 / math.log(10), math.log(1e4))
_NAMED = np.array([math.sqrt(2), math.sqrt(3), _PI, 2 * _PI, _PI / 2, math.sqrt(2 * _PI), *_GELU, *_SELU, *_LOGARITHMS])
_LIKELY = 0.1  # a guess is in doubt once an unrelated number would be this likely to fit one as good
_ROOTS = np.array([[-1], [-0.5], [-0.25], [0.5]])


def is_plain(values: Array, dtype: DType) -> bool:
    """Whether these were surely not rounded: masks, whole numbers, and numbers that leave half of their bits unused."""
    precision = ulp(dtype) if is_narrow(dtype) else 2.0**-10
    values = values.reshape(-1)
    for some in (values[:64], values):
        sizes = np.abs(some[np.isfinite(some)])
        whole = (sizes % 1 == 0) & (sizes <= 2 / precision)
        short = (np.frexp(sizes)[0] * 2 ** int(-math.log2(precision) / 2) % 1 == 0) & (sizes > 1e-4)
        if not (whole | short | np.isin(sizes, SATURATED)).all():
            return False
    return True


def few_values(values: Array) -> Array | None:
    """Where each distinct value first is, if there are few."""
    values = values.reshape(-1)
    if np.unique(values[:: values.size // 64 | 1]).size > FEW:
        return None
    places = np.unique(values, return_index=True)[1]
    return places if places.size <= FEW else None


def _decimals(size: float, digits: int) -> Array:
    decade = math.floor(math.log10(size))
    mantissas = np.arange(10 ** (digits - 1), 10**digits)
    return np.concatenate([mantissas * 10.0 ** (power - digits + 1) for power in (decade - 1, decade, decade + 1)])


class Scalars:
    def __init__(self, observed: Callable[[], Iterable[float]], lengths: Iterable[int]) -> None:
        """`observed` gives the numbers that the reference uses, and `lengths` those of its weights' axes."""
        self._observe = observed
        self._lengths = set(lengths)

    @cached_property
    def observed(self) -> Array:
        return np.unique(np.array([value for value in self._observe() if not math.isnan(value)], FLOAT64))

    @cached_property
    def _widths(self) -> Array:
        """A layer's, or one of its heads'."""
        heads = (1, 2, 3, 4, 6, 8, 12, 16, 20, 32)
        return np.array(sorted({n // count for n in self._lengths for count in heads if n % count == 0}), FLOAT64)

    def _guesses(self, size: float) -> Iterator[Array]:
        """Sizes, in groups from the most likely on."""
        yield np.concatenate([_NAMED, 1 / _NAMED])
        yield _decimals(size, 1)
        seen = np.abs(self.observed[(np.abs(self.observed) < MASK) & (np.abs(self.observed) > 1e-30)])
        yield np.concatenate([seen, (seen**_ROOTS).ravel()])
        yield (np.concatenate([np.arange(2.0, 17), 2.0 ** np.arange(5, 16)]) ** _ROOTS).ravel()
        yield (self._widths ** _ROOTS[1:]).ravel()
        yield _decimals(size, 2)
        yield np.concatenate([seen**2, np.abs(1 - seen), (np.arange(17.0, 257) ** _ROOTS).ravel()])
        yield _decimals(size, 3)

    def meant(self, stored: RoundedValues, plain: bool = False) -> tuple[float, bool]:
        """The number, and whether it is beyond doubt. `stored` has one element."""
        value = float(stored.values[0])
        if plain and (value % 1 == 0 or math.frexp(abs(value))[0] == 0.5) and abs(value) < min(SATURATED):
            return value, True  # zero too: restoring a tiny epsilon there would hide that the port has none
        closed = stored.closed()
        fitting = stored.holds(self.observed)
        if abs(value) == min(SATURATED):  # as likely meant as it is, and then another large number is a fault
            fitting &= closed.holds(self.observed) | (np.abs(self.observed) >= MASK)
        seen = self.observed[fitting]
        if seen.size:
            number, alone = _nearest(seen, value)
            return number, alone or plain
        if plain or not 0 < abs(value) < math.inf:
            return value, plain
        width = float(closed.high[0] - closed.low[0])
        groups = [np.unique(np.copysign(sizes, value).astype(FLOAT32)) for sizes in self._guesses(abs(value))]
        every = np.concatenate(groups)
        equal = every[np.isclose(every, value, rtol=ARITHMETIC / 4, atol=0)]
        if equal.size:  # a grid that was made for one number holds it as it is
            return float(equal[0]), True
        tried = 0
        for guesses in groups:
            tried += int((np.abs(guesses - value) < abs(value) / 2).sum())
            fitting = guesses[closed.holds(guesses)]
            if fitting.size:
                number, alone = _nearest(fitting, value)
                return number, alone and tried * width / abs(value) < _LIKELY
        return value, width < 2 * ARITHMETIC * abs(value)

    def find(self, stored: RoundedValues, dtype: DType) -> Match | None:
        flat = stored.reshape(-1)
        places = few_values(flat.values)
        if places is None:
            return None
        values = flat.values.astype(FLOAT32)
        unknown = 0.0
        for place in places:
            one = flat[place : place + 1]
            number, sure = self.meant(one, is_plain(one.values, dtype))
            most = float(np.finfo(FLOAT32).max)
            values[flat.values == one.values] = number if math.isinf(number) else min(max(number, -most), most)
            if not sure:
                # Several numbers that are nothing special are more likely weights on a coarse grid.
                unknown = max(unknown, ESTIMATE if places.size == 1 else 1.0)
        return Match.of(values, (), unknown) if unknown < 1 and flat.fits(values) else None


def _nearest(numbers: Array, value: float) -> tuple[float, bool]:
    """And whether it has no rival: the others, or the value, are the same but for float32's rounding."""
    if value in numbers:
        return value, True
    number = float(numbers[np.argmin(np.abs(numbers - value) if math.isfinite(value) else -np.abs(numbers))])
    same = partial(np.isclose, number, rtol=2 * ARITHMETIC, atol=0)
    return number, bool(same(value) or same(numbers).all())
