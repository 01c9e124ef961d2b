"""Rounding is not an excuse: take it out of a lossy model, so that the rest can be held to float tolerance."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from portamento import progress
from portamento.model import Arrays, Artifact, CannotRun, Rounding, Runner
from portamento.tensors import Array, Computed, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32
from portamento.tensors.size import Size
from portamento.verification.noise import Movement, Noise
from portamento.verification.originals import dithered, find_originals
from portamento.verification.recording import listen
from portamento.verification.runs import Run

_DITHERS = 3
_MOSTLY_RESTORED = 0.05  # the share of its values that a restored tensor has in common with its rounding, at most
_ANYTHING = Size(1e30, 1e30)


@dataclass(frozen=True)
class Unrounded:
    """A model with as much of its rounding taken out as could be."""

    original: Artifact
    rounding: Rounding | None
    artifact: Artifact
    exact: Tensors = field(default_factory=dict)
    lost: tuple[str, ...] = ()
    """Weights that are still rounded, for want of an original."""
    made_from: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each weight that was wholly restored, the other model's weights that it is made from."""
    clipped: tuple[str, ...] = ()
    """Weights whose originals go far past the end of their grid."""

    @property
    def obstacle(self) -> str:
        """Why none of its rounding could be taken out. Empty if it could be, or there is none."""
        if self.rounding is None or self.rounding.without:
            return ""
        return self.rounding.obstacle or f"its {self.rounding.scheme} rounding can't be taken out"

    def dithers(self, names: Sequence[str] | None = None) -> list[Artifact]:
        """Copies in which the lost weights have other values that they may as well have been rounded from."""
        names = self.lost if names is None else names
        if not names or not self.rounding or not self.rounding.without:
            return []
        stored, without = self.rounding.tensors, self.rounding.without
        return [
            without(self.exact | {name: _dithered(stored[name], self.exact.get(name), seed) for name in names})
            for seed in range(_DITHERS)
        ]


def _dithered(stored: Tensor, exact: Tensor | None, seed: int) -> Tensor:
    """Where only some of its values were restored, those stay."""

    def draw() -> Array:
        drawn = dithered(stored, seed).read()
        if exact is None:
            return drawn
        found = exact.read()
        unrestored = (found == stored.read().astype(FLOAT32)) & (found != 0)
        # With nearly all restored, it was lost because its original is a guess.
        return np.where(unrestored, drawn, found) if unrestored.mean() > _MOSTLY_RESTORED else drawn

    return Computed(stored.shape, FLOAT32, draw)


def as_stored(artifact: Artifact) -> Unrounded:
    """Computing in float32, with the values that it stores."""
    rounding = artifact.rounding()
    return Unrounded(artifact, rounding, rounding.without({}) if rounding and rounding.without else artifact)


def restored(
    artifact: Artifact,
    rounding: Rounding | None,
    other: Runner,
    other_weights: Tensors,
    inputs: Arrays,
    wanted: Tensors,
    nearest: bool = True,
    tables: Tensors | None = None,
) -> Unrounded:
    """With the `other` model's values wherever its own are a rounding of them. `wanted` are candidates by name.

    `tables` are further candidates, which count as constants that the other model computes.
    """
    if rounding is None or rounding.without is None:
        return Unrounded(artifact, rounding, artifact)
    known = {f"table/{name}": table for name, table in (tables or {}).items()}
    with progress.task("Taking the rounding out"):
        originals = find_originals(
            rounding.tensors,
            other_weights,
            wanted=wanted,
            constants=lambda: constants_of(other, inputs) | known,
            epsilons=partial(epsilons_of, other),
            nearest=nearest,
        )
        unrounded = rounding.without(originals.exact)
    made_from = {name: sources for name, sources in originals.sources.items() if name not in originals.lost}
    return Unrounded(artifact, rounding, unrounded, originals.exact, originals.lost, made_from, originals.clipped)


def constants_of(runner: Runner, inputs: Arrays) -> Tensors:
    try:
        return runner.constants(inputs)
    except CannotRun:
        return {}


def epsilons_of(runner: Runner) -> dict[str, float]:
    settings = ((layer, runner.settings(layer)) for layer in runner.layers)
    return {
        layer: float(value)
        for layer, known in settings
        for key, value in known.items()
        if "eps" in key and type(value) in (int, float)
    }


@dataclass(frozen=True)
class MeasuredBy:
    """How far these copies of a model, each rounded in another way, are from it."""

    others: Sequence[Runner]

    def __call__(self, run: Run) -> Noise:
        movement = Movement(run.values)
        for runner in self.others:
            with suppress(CannotRun):
                listen(runner, run.case.inputs, movement, run.overrides, run.layers)
        return movement.noise


def as_traced(run: Run) -> Noise:
    """What was measured when the trace was made."""
    return run.rounding or unbounded(run)


def unbounded(run: Run) -> Noise:
    """For a model whose rounding is unknown, so that only shapes, NaN and missing outputs can fail."""
    return dict.fromkeys(run.values, _ANYTHING)
