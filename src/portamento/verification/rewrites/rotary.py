"""Rotary positions (RoPE): which channels are turned together, how fast, and from which position."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from portamento.model.tape import Call, Edits
from portamento.tensors import Array
from portamento.tensors.dtypes import is_float
from portamento.verification.rewrites.experiment import NOTHING, Experiment, Rewrite

Layout = Literal["halves", "interleaved"]
_LAYOUTS: dict[Layout, str] = {
    "halves": "channel i turned with i + d/2",
    "interleaved": "channel 2i turned with 2i + 1",
}
_JOINS = ("add", "cat", "concat", "flatten", "reshape", "view", "setitem", "addcmul")
"""What a rotation can end in."""
_USUAL_BASES = (1e2, 1e3, 1e4, 5e4, 1e5, 5e5, 1e6)
_MOST_STEPS = 200
_LONGEST = 16  # steps that one rotation takes
_SAME_LENGTH = 1e-4


def _pairs(values: Array, layout: Layout) -> Array:
    """(..., channels) as (..., channels / 2) complex numbers."""
    first, second = np.split(values, 2, -1) if layout == "halves" else (values[..., ::2], values[..., 1::2])
    return np.asarray(first.astype(np.float64) + 1j * second)


def _channels(pairs: Array, layout: Layout) -> Array:
    parts = pairs.real, pairs.imag
    return np.concatenate(parts, -1) if layout == "halves" else np.stack(parts, -1).reshape(*pairs.shape[:-1], -1)


@dataclass(frozen=True)
class Rotation:
    """Measured from a value before and after it."""

    before: Array
    layout: Layout
    turns: Array
    """Unit complex numbers, with length 1 along each axis where they don't change."""

    @classmethod
    def between(cls, before: Array, after: Array, layout: Layout) -> "Rotation | None":
        old, new = _pairs(before, layout), _pairs(after, layout)
        if not np.allclose(np.abs(old), np.abs(new), _SAME_LENGTH, _SAME_LENGTH * np.abs(old).max()):
            return None
        products = new * old.conj()
        for axis in range(products.ndim - 1):
            summed = products.sum(axis, keepdims=True)
            if np.allclose(np.abs(summed), np.abs(products).sum(axis, keepdims=True), 1e-7):
                products = summed
        return cls(before, layout, np.exp(1j * np.angle(products)))

    def applied(self, turns: Array | None = None, table: Layout | None = None, partner: Layout | None = None) -> Array:
        """`table` is how the angles are spread over the channels, and `partner` which channels are mixed."""
        turns = self.turns if turns is None else turns
        cos, sin = (_channels(part * (1 + 1j), table or self.layout) for part in (turns.real, turns.imag))
        partner = partner or self.layout
        quarter_turned = _channels(_pairs(self.before, partner) * 1j, partner)
        return np.asarray(self.before * cos + quarter_turned * sin, self.before.dtype)

    @property
    def _time_axis(self) -> int:
        return int(np.argmax(self.turns.shape[:-1]))

    @property
    def speeds(self) -> Array:
        """Radians a position, for each pair."""
        turns = np.moveaxis(self.turns, self._time_axis, 0)
        pairs = turns.shape[-1]
        if len(turns) > 1:
            return np.asarray(np.abs(np.angle((turns[1:] * turns[:-1].conj()).reshape(-1, pairs).sum(0))))
        # At one position the two slowest pairs, which have not yet gone round, give the ratio of all.
        angles = np.angle(turns.reshape(-1, pairs)[0])
        return np.asarray((angles[-1] / angles[-2]) ** np.arange(pairs))

    @property
    def positions(self) -> Array:
        slowest = np.unwrap(np.angle(self.turns[..., -1:]), axis=self._time_axis)
        return np.asarray(np.rint(np.abs(slowest) / self.speeds[-1]))

    @property
    def base(self) -> float:
        return float((self.speeds[0] / self.speeds[1]) ** len(self.speeds))

    def with_base(self, base: float) -> Array:
        pairs = self.turns.shape[-1]
        return self.applied(np.exp(1j * self.positions * base ** -(np.arange(pairs) / pairs)))

    def moved(self, by: Callable[[Array], Array | int]) -> Array:
        return self.applied(self.turns * np.exp(1j * by(self.positions) * self.speeds))


def _turned_width(before: Array, after: Array) -> int:
    """A partial rotary leaves the last channels as they are."""
    changed = np.flatnonzero((before != after).reshape(-1, after.shape[-1]).any(axis=0))
    width = int(changed[-1]) + 1 if changed.size else 0
    return width if width >= 4 and not width % 2 else after.shape[-1]


def _rotations(experiment: Experiment) -> dict[int, Rotation]:
    """By the step that ends each. One function usually turns both queries and keys, so sites can't tell them apart."""
    branch = experiment.branch
    found: dict[int, Rotation] = {}
    for index in (index for index in branch.unequal[:_MOST_STEPS] if branch.name(index) in _JOINS):
        step, after = branch.steps[index], branch.result(index)
        if after is None or after.ndim < 3 or after.shape[-1] % 2 or after.shape[-1] < 4 or not is_float(after.dtype):
            continue
        earlier = branch.upstream(step.reads)
        if not found.keys().isdisjoint(earlier):
            continue
        keys = [key for at in earlier[::-1][: 2 * _LONGEST] for key in branch.steps[at].reads]
        # Earliest first, since the quarter turn on the way has the same lengths too.
        for key in sorted(branch.varying.intersection(keys)):
            before = branch.value(key)
            if before is None or before.shape != after.shape or before.dtype != after.dtype:
                continue
            width = _turned_width(before, after)
            turned = before[..., :width], after[..., :width]
            rotation = next(filter(None, (Rotation.between(*turned, layout) for layout in _LAYOUTS)), None)
            # Moving channels about can keep their lengths too.
            if rotation and not np.allclose(np.sort(np.abs(before)), np.sort(np.abs(after))):
                found[index] = rotation
                break
    return found


def _turned(change: Callable[[Rotation], Array], rotation: Rotation, call: Call) -> Array:
    turned = change(rotation)
    return np.concatenate([turned, call()[..., turned.shape[-1] :]], -1)


def rotary(experiment: Experiment) -> Iterator[Rewrite]:
    rotations = _rotations(experiment)
    if not rotations:
        return
    index, first = next(iter(rotations.items()))
    layout = first.layout

    def everywhere(change: Callable[[Rotation], Array]) -> Callable[[Experiment], Edits]:
        def edits(on: Experiment) -> Edits:
            found = rotations if on is experiment else _rotations(on)
            return {at: partial(_turned, change, rotation) for at, rotation in found.items()}

        return edits

    other: Layout = "halves" if layout == "interleaved" else "interleaved"
    for table, partner, becomes in (
        (other, other, _LAYOUTS[other]),
        (layout, other, f"{_LAYOUTS[other]}, with the angles laid out as before"),
        (other, layout, "angles that are laid out for the other pairing"),
    ):
        edits = everywhere(partial(Rotation.applied, turns=None, table=table, partner=partner))
        yield Rewrite("RoPE layout", _LAYOUTS[layout], becomes, index, edits)
    backwards = everywhere(lambda rotation: rotation.applied(rotation.turns.conj()))
    yield Rewrite("RoPE direction (a sign)", f"{experiment.own} direction", "the opposite one", index, backwards)
    yield Rewrite("RoPE left out", "rotary positions", NOTHING, index, everywhere(lambda rotation: rotation.before))

    start = first.positions.min()
    moves: dict[str, Callable[[Array], Array | int]] = {
        "positions that start at 0 in every call": lambda positions: -positions.min(),
        "positions one later": lambda _: 1,
        "positions one earlier": lambda _: -1,
        "positions that count the new frames twice": lambda positions: np.ptp(positions) + 1,
    }
    for becomes, by in moves.items():
        edits = everywhere(partial(Rotation.moved, by=by))
        yield Rewrite("cache position (an offset in RoPE)", f"positions from {start:.0f}", becomes, index, edits)

    def with_base(base: float) -> Callable[[Experiment], Edits]:
        return everywhere(partial(Rotation.with_base, base=base))

    if base := experiment.fit(with_base, _USUAL_BASES):
        yield Rewrite(
            "RoPE base", f"a base of {float(f'{first.base:.3g}'):g}", f"one of {base:g}", index, with_base(base)
        )
