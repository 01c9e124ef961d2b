"""A port that is right at the faults found so far, so that later ones show."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import permutations

import numpy as np

from portamento.model import PLAIN, Arrays, Overrides, Runner, Tap
from portamento.model.altered import Altered
from portamento.model.tape import Tape
from portamento.tensors import Array
from portamento.tensors.dtypes import as_real
from portamento.verification.layout import best_layout
from portamento.verification.pairing import Pair
from portamento.verification.recording import tapped


@dataclass(frozen=True)
class Patches:
    mend: Overrides = PLAIN
    fed: frozenset[Pair] = field(default_factory=frozenset)
    """Layers that get the reference's input."""
    substituted: frozenset[Pair] = field(default_factory=frozenset)
    """Layers that give the reference's output."""

    @property
    def borrows(self) -> bool:
        """Some fault is still there, and may reach later layers by another way."""
        return bool(self.fed or self.substituted)

    def mended(self, mend: Overrides) -> "Patches":
        return replace(self, mend=joined(self.mend, mend))


def joined(a: Overrides, b: Overrides) -> Overrides:
    settings = {
        layer: {**a.settings.get(layer, {}), **b.settings.get(layer, {})} for layer in (*a.settings, *b.settings)
    }
    return Overrides(weights={**a.weights, **b.weights}, settings=settings, evaluate=a.evaluate or b.evaluate)


class Patched(Altered):
    def __init__(self, port: Runner, reference: Runner, patches: Patches) -> None:
        super().__init__(port, patches.mend)
        self._reference, self._patches = reference, patches
        self._last: tuple[Arrays, Overrides] | None = None

    def run(self, inputs: Arrays, tap: Tap | None = None, overrides: Overrides = PLAIN) -> Arrays:
        return super().run(inputs, tap, self._borrowing(inputs, overrides))

    def tape(self, inputs: Arrays, agreed: Collection[str], overrides: Overrides = PLAIN) -> Tape:
        return super().tape(inputs, agreed, self._borrowing(inputs, overrides))

    def _borrowing(self, inputs: Arrays, overrides: Overrides) -> Overrides:
        if not self._patches.borrows:
            return overrides
        if self._last is None or self._last[0] is not inputs or self._last[1].earlier is not overrides.earlier:
            self._last = inputs, self._borrowed(inputs, Overrides(earlier=overrides.earlier))
        borrowed = self._last[1]
        return replace(
            overrides,
            feed={**borrowed.feed, **overrides.feed},
            substitute={**borrowed.substitute, **overrides.substitute},
        )

    def _borrowed(self, inputs: Arrays, plain: Overrides) -> Overrides:
        fed, substituted = self._patches.fed, self._patches.substituted
        names = {f"{pair.entrance}<" for pair in fed} | {pair.reference for pair in substituted}
        right = tapped(self._reference, inputs, names, replace(plain, watch=frozenset(pair.entrance for pair in fed)))
        substitute = {
            pair.port: partial(_laid_out, right[pair.reference]) for pair in substituted if pair.reference in right
        }
        # What the port's own layers are given shows in which layout they take it.
        watching = replace(plain, substitute=substitute, watch=frozenset(pair.port for pair in fed))
        own = tapped(self._inner, inputs, {f"{pair.port}<" for pair in fed}, self._with(watching)) if fed else {}
        feed = {
            pair.port: _laid_out(right[f"{pair.entrance}<"], own[f"{pair.port}<"])
            for pair in fed
            if f"{pair.entrance}<" in right and f"{pair.port}<" in own
        }
        return replace(plain, feed=feed, substitute=substitute)


def _laid_out(right: Array, own: Array) -> Array:
    """The reference's value, as the port would have it."""
    real = as_real(own)
    if layout := best_layout(real, right):
        right = layout.undo(right, real.shape)
    elif right.ndim == real.ndim:
        # The fault changed a length. The other axes show the layout.
        orders = permutations(range(right.ndim))
        right = right.transpose(max(orders, key=lambda axes: np.equal(np.take(right.shape, axes), real.shape).sum()))
    return np.ascontiguousarray(right[..., 0] + 1j * right[..., 1] if own.dtype.kind == "c" else right)
