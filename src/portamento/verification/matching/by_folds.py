"""Match by value a conv or linear layer that has its batch norm folded in on one side."""

from collections.abc import Iterator, Mapping
from itertools import product

import numpy as np

from portamento.recipes.fusing import holds_channels, scale_and_bias, scaled
from portamento.tensors import Array, Tensors
from portamento.tensors.dtypes import is_float
from portamento.tensors.size import numeric
from portamento.verification.matching.links import Link, Operations, arrangements
from portamento.verification.matching.nearby import tolerance_for
from portamento.verification.matching.norms import EPSILONS, Roles, batch_norms, by_layer

_CANCELLING = 4  # a folded bias is a difference of terms that may each be this much larger


def fold_link(roles: Roles, weight: str, bias: str, axis: int, epsilon: float, layout: Operations) -> Link:
    how = {"batch_norm": tuple(roles), "axis": axis, "epsilon": epsilon}
    return Link(tuple(roles.values()), (weight, bias), how | layout)


def _folded(
    roles: Roles, vectors: Mapping[str, Array], a: Tensors, b: Tensors, biases: Mapping[str, Array]
) -> Link | None:
    """The bias is looked for first, since that reads no weight."""
    weight = a[roles["weight"]]
    values = {role: vectors[name] for role, name in roles.items() if role != "weight"}
    channels = values["mean"].size
    axes = [axis for axis in range(len(weight.shape)) if holds_channels(weight.shape, axis, channels)]
    twins = [name for name, tensor in b.items() if len(tensor.shape) > 1 and tensor.size == weight.size] if axes else []
    names = [name for name, found in biases.items() if found.shape == (channels,)]
    if not (twins and names) or any(one.size != channels for one in values.values()):
        return None
    offered = np.stack([biases[name] for name in names])
    by_dtype = {dtype: tolerance_for(weight, dtype) for dtype in {b[name].dtype for name in names}}
    tolerances = np.array([by_dtype[b[name].dtype] for name in names])
    for epsilon in EPSILONS:
        with np.errstate(all="ignore"):
            scale, bias = scale_and_bias(values, epsilon)
        apart = np.abs(offered - bias).max(axis=1)
        fitting = [names[row] for row in np.flatnonzero(apart <= _CANCELLING * np.abs(bias).max() * tolerances)]
        for name, axis, twin in product(fitting, axes, twins):
            folded = scaled(numeric(weight.read()), scale, axis)
            layout = next(arrangements(folded, b[twin].read(), tolerance_for(weight, b[twin].dtype)), None)
            if layout is not None:
                cast = {"dtype": b[twin].dtype.name} if b[twin].dtype != weight.dtype else {}
                return fold_link(roles, twin, name, axis, epsilon, layout | cast)
    return None


def match_folds(a: Tensors, b: Tensors) -> Iterator[Link]:
    """`a` and `b` are what is left of each side."""
    a, b = ({name: one for name, one in side.items() if is_float(one.dtype) and one.size} for side in (a, b))
    norms = batch_norms(a)
    if not norms:
        return
    vectors, biases = (
        {name: numeric(tensor.read()) for name, tensor in side.items() if tensor.size == max(tensor.shape, default=1)}
        for side in (a, b)
    )
    layers = by_layer(a)
    places = {path: place for place, path in enumerate(layers)}
    free = {path: parts for path, parts in layers.items() if "weight" in parts and len(a[parts["weight"]].shape) > 1}
    for norm, statistics in norms.items():
        for path in sorted(free, key=lambda path: abs(places[norm] - places[path] - 1)):
            roles = {role: free[path][role] for role in ("weight", "bias") if role in free[path]} | statistics
            if not vectors.keys() >= set(roles.values()) - {roles["weight"]}:
                continue
            if link := _folded(roles, vectors, a, b, biases):
                yield link
                del free[path], b[link.targets[0]], biases[link.targets[1]]
                break
