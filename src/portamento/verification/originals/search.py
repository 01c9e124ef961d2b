"""The order in which a rounded tensor's original is looked for."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np

from portamento.tensors import Array, Computed, Rounded, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32, is_float, ulp
from portamento.tensors.tensor import leeway, margin
from portamento.verification.originals.bounds import MASK, RoundedValues, is_narrow, read_stored
from portamento.verification.originals.layouts import Layouts
from portamento.verification.originals.match import Match, WeightSource, best, squeezed
from portamento.verification.originals.moved import is_moved, nearest_to
from portamento.verification.originals.names import LooseNames
from portamento.verification.originals.pool import Pool
from portamento.verification.originals.scalars import Scalars, few_values, is_plain

_LARGE = 4096  # elements


@dataclass(frozen=True)
class Originals:
    exact: Tensors
    """In float32, by the port's names and in its shapes. Where only part of one was found, the rest is as stored."""
    lost: tuple[str, ...]
    """Rounded tensors with no original, or with only part of one, or with one that is a guess."""
    sources: Mapping[str, tuple[str, ...]]
    """The reference's weights that each of `exact` was made from."""
    clipped: tuple[str, ...] = ()
    """Tensors whose original goes far past the end of their grid. Only the port's cost can show that."""


def find_originals(
    rounded: Tensors,
    reference: Tensors,
    *,
    wanted: Mapping[str, Tensor] = {},
    constants: Callable[[], Tensors] = dict,
    epsilons: Callable[[], Mapping[str, float]] = dict,
    nearest: bool = True,
) -> Originals:
    """The exact values that each of a port's tensors was rounded from.

    Args:
        rounded: The port's tensors, each `Rounded` or of a narrow float dtype.
        reference: The reference's weights, under any framework's names and in its layouts.
        wanted: By the port's name, a candidate to try first.
        constants: What the reference computes from no input, and its scalars. Called once, and only if needed.
        epsilons: Each norm layer's, by path. Called once, and only if needed.
        nearest: A large tensor that is only near what is `wanted` is given the nearest values that it can stand for.

    Example:
        originals = find_originals(rounding.tensors, reference.weights())
        unrounded = rounding.without(originals.exact)
    """
    search = _Search(reference, rounded, cache(constants), cache(epsilons), nearest)
    matches: dict[str, Match | None] = {}
    clipped = set()
    # Matrices first: they have the evidence for the gains and orders that their biases share.
    for name in sorted(rounded, key=lambda name: (len(squeezed(rounded[name].shape)) == 1, -rounded[name].size)):
        tensor = rounded[name]
        if not tensor.size:
            continue
        stored = read_stored(tensor).reshape(*squeezed(tensor.shape))
        match = matches[name] = best(search.attempts(name, tensor, stored, wanted.get(name)))
        if match:
            search.used.update(match.sources)
            if _is_clipped(stored, match):
                clipped.add(name)
    found = {name: match for name in rounded if (match := matches.get(name))}
    return Originals(
        {name: _as_tensor(match, rounded[name]) for name, match in found.items()},
        tuple(name for name in rounded if name in matches and (name not in found or found[name].unknown)),
        {name: match.sources for name, match in found.items()},
        tuple(name for name in rounded if name in clipped),
    )


def _as_tensor(match: Match, like: Tensor) -> Tensor:
    return Computed(like.shape, FLOAT32, lambda: match.compute().reshape(like.shape))


def _widened(tensor: Tensor) -> Array:
    return tensor.read().astype(FLOAT32, copy=False)


def _is_clipped(stored: RoundedValues, match: Match) -> bool:
    """Whether an original is more than twice as far out as the grid goes. A palette's tails seldom are."""
    ends = np.isinf(stored.low) != np.isinf(stored.high)
    if not ends.any():
        return False
    sizes, last = np.abs(match.compute().reshape(stored.shape)[ends]), stored[ends].closed()
    with np.errstate(invalid="ignore"):
        return bool(((sizes > 2 * (np.abs(last.values) + last.high - last.low)) & (sizes < MASK)).any())


class _Search:
    def __init__(
        self,
        reference: Tensors,
        rounded: Tensors,
        constants: Callable[[], Tensors],
        epsilons: Callable[[], Mapping[str, float]],
        nearest: bool,
    ) -> None:
        self._nearest = nearest
        self._port_dtypes = {tensor.dtype for tensor in rounded.values() if not isinstance(tensor, Rounded)}
        self._weights = {name: self._source((name,), one) for name, one in reference.items() if _has_floats(one)}
        self._constants = constants
        self._epsilons = epsilons
        self._namesakes = LooseNames(self._weights)
        self._scalars = Scalars(self._observed, (n for source in self._weights.values() for n in source.shape))
        self.used: set[str] = set()

    def _source(self, names: tuple[str, ...], tensor: Tensor) -> WeightSource:
        # A reference that was rounded to another grid is itself only that near to what both were rounded from.
        apart = is_narrow(tensor.dtype) and tensor.dtype not in self._port_dtypes and not isinstance(tensor, Rounded)
        finer = (
            all(ulp(tensor.dtype) < ulp(dtype) for dtype in self._port_dtypes if is_narrow(dtype)) if apart else False
        )
        return WeightSource(names, tensor, ulp(tensor.dtype) / 2 if finer else leeway(tensor))

    @cached_property
    def _of_weights(self) -> Pool:
        return Pool(list(self._weights.values()), self._scalars, self._epsilons, self.used)

    @cached_property
    def _of_constants(self) -> Pool:
        """They aren't weights, so they are no tensor's sources."""
        tensors = [self._source(("",), tensor) for tensor in self._constants().values() if tensor.size > 1]
        return Pool([one for one in tensors if one.tensor.dtype.kind != "c"], self._scalars, dict, ())

    def _observed(self) -> Iterator[float]:
        yield from self._epsilons().values()
        for tensor in self._constants().values():
            if tensor.size and tensor.dtype.kind != "c":
                values = tensor.read().reshape(-1)
                if (places := few_values(values)) is not None:
                    yield from values[places].astype(float).tolist()

    def attempts(
        self, name: str, tensor: Tensor, stored: RoundedValues, wanted: Tensor | None
    ) -> Iterator[Match | None]:
        if wanted is not None and wanted.size == tensor.size:
            source = self._source(tuple(self._namesakes.of(name)[:1]), wanted)
            yield _as_it_is(tensor, stored, source)
            # It has no original, and in a whole fine-tune the search for one would take hours.
            if stored.size >= _LARGE and is_moved(stored, source):
                yield nearest_to(source, tensor) if self._nearest else None
                return
        for namesake in self._namesakes.of(name):
            source = self._weights[namesake]
            if source.size == tensor.size:
                yield _as_it_is(tensor, stored, source) if source.shape == stored.shape else None
                yield Layouts([source]).find(stored)
        plain = is_plain(stored.values, tensor.dtype) and not (isinstance(tensor, Rounded) and stored.values.any())
        if tensor.size == 1:
            yield from self._scalar(tensor, stored, plain)
            return
        reread = partial(_widened, tensor)
        if plain:
            yield self._of_weights.whole.find(stored)
            yield self._scalars.find(stored, tensor.dtype) if stored.values.any() else None
            yield Match(reread, ())
            return
        yield from self._of_weights.rearranged(stored, reread)
        yield from self._of_weights.computed(stored)
        yield from map(_nameless, self._of_constants.rearranged(stored, reread))
        # A palette has few values too, but they are no numbers that anyone meant.
        if not isinstance(tensor, Rounded) or np.ptp(stored.values[stored.values != 0]) == 0:
            yield self._scalars.find(stored, tensor.dtype)
        yield from map(_nameless, self._of_constants.computed(stored))
        yield self._of_weights.whole.all_but_a_few(stored)

    def _scalar(self, tensor: Tensor, stored: RoundedValues, plain: bool) -> Iterator[Match | None]:
        weight = self._of_weights.whole.find(stored)
        # A weight that is accounted for is less likely than one of the model's other numbers.
        if weight and not self.used.issuperset(weight.sources):
            yield weight
        if not plain:
            yield self._of_weights.of_one_channel(stored)
        number = self._scalars.find(stored, tensor.dtype)
        yield number if plain or not weight or stored.holds(self._scalars.observed).any() else weight


def _has_floats(tensor: Tensor) -> bool:
    return is_float(tensor.dtype) and tensor.size > 0


def _as_it_is(tensor: Tensor, stored: RoundedValues, source: WeightSource) -> Match | None:
    fits = stored.fits(source.read(), source.leeway, margin(source.tensor, tensor))
    return Match(source.read, source.names) if fits else None


def _nameless(match: Match | None) -> Match | None:
    return match and replace(match, sources=())
