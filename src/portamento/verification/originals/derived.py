"""What converters work out from a model's weights before they round it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from portamento.tensors import Array, Computed, Held, ops
from portamento.tensors.dtypes import FLOAT32, FLOAT64
from portamento.tensors.tensor import leeway
from portamento.verification.matching.norms import EPSILONS
from portamento.verification.originals.bounds import ARITHMETIC
from portamento.verification.originals.match import WeightSource, joined
from portamento.verification.originals.names import LooseNames, layer_and_role, words

_WEIGHT_NORM = {"g": "v", "original0": "original1"}
_ROLES = {"mean": "mean", "var": "variance", "variance": "variance"}
_ROLES |= {"weight": "gain", "scale": "gain", "gamma": "gain", "bias": "bias", "beta": "bias", "offset": "bias"}


def _by_words(sources: Sequence[WeightSource]) -> dict[tuple[str, ...], WeightSource]:
    return {words(source.names[0]): source for source in sources}


def folded_weight_norms(weights: Sequence[WeightSource]) -> Iterator[WeightSource]:
    named = _by_words(weights)
    for parts, gain in named.items():
        if not parts or parts[-1] not in _WEIGHT_NORM:
            continue
        direction = named.get((*parts[:-1], _WEIGHT_NORM[parts[-1]]))
        if direction is None:
            continue
        shape = direction.tensor.shape
        wide = Computed(shape, FLOAT32, partial(np.asarray, direction.tensor, FLOAT32))
        gains = [gain.tensor]
        if 0 < len(gain.tensor.shape) < len(shape):  # Paddle's has no axes of length 1 to say which one is kept
            kept = (axis for axis, length in enumerate(shape) if length == gain.size)
            gains = [ops.reshape(gain.tensor, [-1 if n == axis else 1 for n in range(len(shape))]) for axis in kept]
        for one in gains:
            try:
                folded = ops.fold_weight_norm(one, wide)
            except ValueError:  # the names were a coincidence
                continue
            spare = leeway(folded) + gain.leeway + direction.leeway
            yield WeightSource(joined(gain.names, direction.names), folded, spare)


def unfolded_gains(weights: Sequence[WeightSource]) -> Iterator[WeightSource]:
    """The gain that a weight norm would start with, for each axis that it could keep."""
    for source in weights:
        if not source.is_vector:
            values = source.read()
            axes = list(range(values.ndim))
            for axis in axes:
                norms = np.sqrt(np.einsum(values, axes, values, axes, [axis], dtype=FLOAT64))
                yield WeightSource(source.names, Held(norms), source.leeway + values.size / norms.size * 2.0**-30)


def summed_biases(weights: Sequence[WeightSource]) -> Iterator[WeightSource]:
    """A recurrent layer's two biases, which most runtimes keep as one."""
    named = _by_words(weights)
    for parts, source in named.items():
        other = named.get(tuple("hh" if word == "ih" else word for word in parts), source)
        if other is not source and source.is_vector and other.shape == source.shape:
            yield _sum(joined(source.names, other.names), source.read(), other.read())
        shape = source.tensor.shape
        if len(shape) == 2 and shape[0] <= 2 and shape[1] % 2 == 0:  # ONNX's: (directions, Wb|Rb)
            first, second = np.split(source.read().reshape(shape), 2, axis=1)
            yield _sum(source.names, first, second)


def _sum(names: tuple[str, ...], first: Array, second: Array, rank: int = 0) -> WeightSource:
    with np.errstate(all="ignore"):
        largest = np.abs(first[np.isfinite(first)]).max(initial=0)
        return WeightSource(names, Held(first + second), margin=ARITHMETIC * float(largest), rank=rank)


def thirds(weights: Sequence[WeightSource]) -> Iterator[WeightSource]:
    """Of what may be a fused query, key and value, whose parts a port can scale apart."""
    for source in weights:
        shape = source.shape
        if max(shape) % 3 == 0 and (source.is_vector or (len(shape) == 2 and max(shape) == 3 * min(shape))):
            for part in ops.split(ops.reshape(source.tensor, shape), shape.index(max(shape)), 3):
                yield WeightSource(source.names, part, source.leeway, rank=1)


def functions(sources: Sequence[WeightSource]) -> Iterator[WeightSource]:
    """Of vectors: a division made a product, a gain stored less one or as its logarithm."""
    rules: tuple[Callable[[Array], Array], ...] = (np.reciprocal, np.negative, np.exp, partial(np.add, 1))
    for source in sources:
        if source.is_vector and source.size > 1:
            for rule in rules:
                yield WeightSource(source.names, Computed(source.shape, FLOAT32, partial(_apply, rule, source)), rank=1)


def _apply(rule: Callable[[Array], Array], source: WeightSource) -> Array:
    with np.errstate(all="ignore"):
        return rule(source.read())


def batch_norms(weights: Sequence[WeightSource], epsilons: Callable[[], Mapping[str, float]]) -> Iterator[WeightSource]:
    """Each one as a scale and a shift, with its gain and bias and without."""
    layers: dict[tuple[str, ...], dict[str, WeightSource]] = defaultdict(dict)
    for source in weights:
        layer, role = layer_and_role(source.names[0])
        if source.is_vector and role in _ROLES:
            layers[layer][_ROLES[role]] = source
    norms = {layer: roles for layer, roles in layers.items() if {"mean", "variance"} <= roles.keys()}
    known = epsilons() if norms else {}
    paths = LooseNames(known)
    for layer, roles in norms.items():
        if len({source.size for source in roles.values()}) == 1:
            own = [known[path] for path in paths.of(".".join(layer))[:1] or [""] if path in known]
            # A port that folded with the wrong epsilon is restored with it, so that its layer differs.
            for rank, epsilon in enumerate(dict.fromkeys((*own, *EPSILONS, *known.values()))):
                yield from _scales_and_shifts(roles, epsilon, rank)


def _scales_and_shifts(roles: Mapping[str, WeightSource], epsilon: float, rank: int) -> Iterator[WeightSource]:
    values = {role: source.read().astype(FLOAT64) for role, source in roles.items()}
    mean, variance = values["mean"], values["variance"] + epsilon
    if not (variance > 0).all():
        return
    deviation = np.sqrt(variance)
    statistics = joined(roles["mean"].names, roles["variance"].names)
    everything = joined(*(source.names for source in roles.values()))
    whole = (everything, values.get("gain", 1) / deviation, values.get("bias", np.zeros_like(mean)))
    for names, scale, bias in (whole, (statistics, 1 / deviation, np.zeros_like(mean))):
        shift = _sum(names, -mean * scale, bias, rank)
        yield WeightSource(names, Held(scale), rank=rank, shift=shift)
        yield shift
    for other in (variance, deviation, mean / deviation):
        yield WeightSource(statistics, Held(other), rank=rank)
