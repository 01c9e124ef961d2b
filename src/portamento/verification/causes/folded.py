"""A batch norm has other statistics, or was folded wrongly into the conv or linear layer before it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, pairwise, product

import numpy as np

from portamento.model import Arrays, Overrides
from portamento.recipes.fusing import holds_channels, scale_and_bias, scaled
from portamento.tensors import Array
from portamento.tensors.dtypes import FLOAT64, is_float
from portamento.tensors.size import numeric
from portamento.verification.causes.gates import alike, distance
from portamento.verification.causes.unpaired import blamed, mends_at, unproven
from portamento.verification.layout import Rearrangement, layouts
from portamento.verification.matching.norms import EPSILONS, FOLDABLE, Roles, batch_norms, by_layer, epsilon_of
from portamento.verification.pairing import kind_of
from portamento.verification.suspect import Finding, Suspect

_SAME = 2e-6  # float32's rounding in a fold
_NEARER = 0.05  # an explanation leaves no more than this share of the difference from the right fold
_MOST_EXPERIMENTS = 8
_LATER_PAIRS = 3
_STATISTICS = "batch norm statistics left at their defaults"


@dataclass(frozen=True)
class Fold:
    """A layer of the reference and the batch norm that follows it."""

    layer: str
    norm: str
    parts: Arrays
    epsilon: float

    def values(self, axis: int, epsilon: float | None = None, **changed: float) -> tuple[Array, Array]:
        """The folded weight and bias, with some of the vectors made constant."""
        constants = {role: np.full(self.parts["mean"].shape, value) for role, value in changed.items()}
        scale, bias = scale_and_bias(self.parts | constants, self.epsilon if epsilon is None else epsilon)
        return scaled(self.parts["weight"], scale, axis), bias


@dataclass(frozen=True)
class FoldInPort:
    """Where the port has a fold."""

    weight: str
    bias: str | None
    layout: Rearrangement
    axis: int


def statistics(suspect: Suspect) -> Finding | None:
    """The port has the norm as a layer of its own."""
    pair, reference, port = suspect.culprit, suspect.reference.weights(), suspect.port.weights()
    roles = batch_norms(suspect.reference.weights_of(pair.reference)).get(pair.reference.partition("#")[0])
    if roles is None:
        return None
    mean, variance = (reference[roles[role]].read() for role in ("mean", "variance"))
    own = {name: port[name].read() for name in suspect.port.weights_of(pair.port) if port[name].size == mean.size}
    zeros, ones = ([name for name, values in own.items() if (values == value).all()][::-1] for value in (0, 1))
    for zero, one in product(zeros, ones):
        right = {zero: mean.reshape(own[zero].shape), one: variance.reshape(own[one].shape)}
        if suspect.mends(Overrides(weights=right)):
            fix = f"Load {zero} and {one}. They are buffers, which a list of parameters leaves out."
            return Finding(
                _STATISTICS, fix, "They are 0 and 1. With the reference's mean and variance, the error goes."
            )
    return None


def _folds(suspect: Suspect) -> Iterator[Fold]:
    reference, weights = suspect.reference, suspect.reference.weights()
    norms, layers = batch_norms(weights), by_layer(weights)
    weighted = [name for name in suspect.failure.reference.values if name in layers]
    for layer, norm in pairwise(weighted):
        foldable = kind_of(reference.layer(layer).kind) in FOLDABLE
        if not foldable or norm not in norms or "weight" not in layers[layer]:
            continue
        if layer == suspect.victim.reference or unproven(suspect, norm):
            own: Roles = {role: name for role, name in layers[layer].items() if role in ("weight", "bias")}
            parts = {role: weights[name].read().astype(FLOAT64) for role, name in (own | norms[norm]).items()}
            yield Fold(layer, norm, parts, epsilon_of(reference, norm))


def _places(suspect: Suspect, fold: Fold) -> Iterator[FoldInPort]:
    """The port's weights that are the size of the fold's, the latest before the victim first."""
    port, weight, channels = suspect.port.weights(), fold.parts["weight"], fold.parts["mean"].size
    heard = list(suspect.failure.port.values)
    axes = [axis for axis in range(weight.ndim) if holds_channels(weight.shape, axis, channels)]
    for layer in heard[: heard.index(suspect.victim.port) + 1][::-1]:
        own = [name for name in suspect.port.weights_of(layer) if is_float(port[name].dtype)]
        for name in (name for name in own if port[name].size == weight.size and len(port[name].shape) > 1):
            bias = next((other for other in own if other != name and port[other].size == channels), None)
            for layout, axis in product(layouts(port[name].shape, weight.shape), axes):
                yield FoldInPort(name, bias, layout, axis)


def _is_multiple(found: Array, weight: Array, axis: int) -> bool:
    """Whether the two differ only by a factor for each output channel."""
    others = tuple(set(range(weight.ndim)) - {axis})
    gains = (found * weight).sum(others, keepdims=True) / (np.square(weight).sum(others, keepdims=True) + 1e-30)
    return alike(weight * gains, found)


def _mends(suspect: Suspect, fold: Fold, overrides: Overrides) -> bool:
    if suspect.victim.reference != fold.layer:
        return suspect.mends(overrides)
    # The port's layer was paired by name with the one before the norm. Any layer gives the norm's output once it
    # is given the fold, so only a later pair can show that the port has no norm of its own.
    rows = suspect.failure.rows
    later = [row for row in rows[rows.index(suspect.row) + 1 :] if not row.passed and not row.problem]
    return any(mends_at(suspect, row.name, row.port_name, overrides) for row in later[:_LATER_PAIRS])


def _mistakes(fold: Fold, axis: int) -> Iterator[tuple[str, str, tuple[Array, Array]]]:
    """Each cause, what the port's fold was then made with, and its weight and bias."""
    yield _STATISTICS, "a mean of 0 and a variance of 1", fold.values(axis, mean=0, variance=1)
    yield "batch norm left out", "no batch norm", fold.values(axis, 0.0, mean=0, variance=1, gain=1, shift=0)
    yield _STATISTICS, "a batch norm that was never loaded", fold.values(axis, mean=0, variance=1, gain=1, shift=0)
    yield "batch norm left without its gain and shift", "only statistics", fold.values(axis, gain=1, shift=0)
    yield "lost bias", f"no bias of {fold.layer}", fold.values(axis, bias=0)
    yield "lost bias", f"no bias of {fold.norm}", fold.values(axis, shift=0)
    yield "lost bias", "no bias at all", fold.values(axis, bias=0, mean=0, shift=0)
    yield "batch norm statistics left out of the bias", "no mean", fold.values(axis, mean=0)
    for epsilon in EPSILONS:
        yield "norm epsilon", f"an epsilon of {epsilon:.3g}, not {fold.epsilon:.3g}", fold.values(axis, epsilon)


def _explained(fold: Fold, axis: int, has: tuple[Array, Array]) -> tuple[str, str]:
    def apart(values: tuple[Array, Array]) -> float:
        return max(distance(one, other) for one, other in zip(values, has, strict=True))

    cause, how, nearest = min(_mistakes(fold, axis), key=lambda mistake: apart(mistake[2]))
    if apart(nearest) < min(_NEARER * apart(fold.values(axis)), 4e-3):
        return cause, f"The port's values are those of a fold with {how}."
    return "different weights", "The port's values are not those of the fold."


def wrong_fold(suspect: Suspect) -> Finding | None:
    port = suspect.port.weights()
    for fold in _folds(suspect):
        if _is_unfolded(suspect, fold):
            continue
        found = [(place, place.layout.apply(numeric(port[place.weight].read()))) for place in _places(suspect, fold)]
        related = [one for one in found if _is_multiple(one[1], fold.parts["weight"], one[0].axis)]
        for place, weight in islice(related or found, _MOST_EXPERIMENTS):
            right_weight, right_bias = fold.values(place.axis)
            bias = port[place.bias].read().ravel() if place.bias else np.zeros_like(right_bias)
            right = {}
            if distance(weight, right_weight) > _SAME:
                right[place.weight] = place.layout.undo(right_weight, port[place.weight].shape)
            if place.bias and distance(bias, right_bias) > _SAME:
                right[place.bias] = right_bias.reshape(port[place.bias].shape)
            typed = {name: values.astype(port[name].dtype) for name, values in right.items()}
            if typed and _mends(suspect, fold, Overrides(weights=typed)):
                cause, evidence = _explained(fold, place.axis, (weight, bias))
                fix = (
                    f"Fold {fold.norm} into {fold.layer} again, from the reference's values, for {' and '.join(typed)}."
                )
                evidence += " With the reference's fold, the error goes."
                return Finding(cause, fix, evidence, blamed(suspect, fold.layer) if suspect.at_entrance else None)
    return None


def _is_unfolded(suspect: Suspect, fold: Fold) -> bool:
    """Whether the port has a batch norm of its own there, which the right fold would be wrong before."""
    heard = list(suspect.failure.port.values)
    near = heard[heard.index(suspect.victim.port) :][:2]
    norms = (name for name in near if kind_of(suspect.port.layer(name).kind.replace("_", "")) == "batch norm")
    size = suspect.failure.reference.values[fold.norm].size
    return any(suspect.failure.port.values[name].size == size for name in norms)
