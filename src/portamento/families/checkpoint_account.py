"""Hold a checkpoint's tensors to those of another model of its family, whichever library each is laid out for."""

from collections import defaultdict
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from portamento.families.family import Family
from portamento.families.weight_norms import find_weight_norms, is_narrow, with_norms_folded
from portamento.model import Account, Divergence, Expected, Model
from portamento.tensors import Array, Computed, Rounded, Tensor, Tensors
from portamento.tensors.dtypes import FLOAT32, FLOAT64
from portamento.tensors.tensor import Summed


def is_rounded(tensor: Tensor) -> bool:
    return isinstance(tensor, Rounded) or is_narrow(tensor)


def _places(tensor: Tensor) -> Tensor:
    """Each element's own index, to see where a recipe moves it."""
    return Computed(tensor.shape, FLOAT64, lambda: np.arange(tensor.size, dtype=FLOAT64).reshape(tensor.shape))


def _no_twin(name: str, evidence: str) -> Divergence:
    return Divergence(name.rpartition(".")[0] or name, "different weights", evidence=(evidence,))


class StoredLayout:
    """Where a checkpoint keeps each of its family's comparable tensors."""

    def __init__(self, family: Family, model: Model) -> None:
        self._family = family
        self._model = model
        self._plan = family.canonical(model)
        self._comparable = family.comparable(model)
        self._stored = with_norms_folded(model.checkpoint)

    @cached_property
    def _homes(self) -> dict[str, str]:
        """The stored name for each comparable one. A tensor that the family makes, or reads elsewhere, has none."""
        folded = {norm.direction: name for name, norm in find_weight_norms(self._model.checkpoint).items()}
        directions = {name: norm.direction for name, norm in find_weight_norms(self._plan.tensors).items()}
        homes = {}
        for name in self._comparable:
            origin = self._plan.origin(name if name in self._plan.tensors else directions.get(name, name))
            if len(origin) == 1 and (home := folded.get(origin[0], origin[0])) in self._stored:
                homes[name] = home
        return homes

    @cached_property
    def _rearranged(self) -> set[str]:
        """The comparable tensors that are a transpose, or a part, of what is stored."""
        changed = {name for entry in self._plan.ledger if entry.action == "changed" for name in entry.targets}
        return changed & set(self._homes)

    @cached_property
    def _moves(self) -> Tensors:
        """For each element of a canonical tensor, its index in the stored one."""
        checkpoint = self._model.checkpoint
        indexed = replace(checkpoint, tensors={name: _places(tensor) for name, tensor in checkpoint.items()})
        return self._family.canonical(replace(self._model, checkpoint=indexed)).tensors

    def rounded(self) -> Tensors:
        """By their stored names, with each weight norm as one weight. What the model never uses is left out."""
        return {home: self._stored[home] for home in self._homes.values() if is_rounded(self._stored[home])}

    def account(self, source: Tensors) -> Account:
        expected, faults = [], []
        parts: dict[str, Tensors] = defaultdict(dict)
        for name, wanted in source.items():
            own = self._comparable.get(name)
            if own is None:
                faults.append(_no_twin(name, f"{name} has no twin of its shape: the port lacks it."))
            elif own.shape != wanted.shape:
                shapes = f"it is {wanted.shape} in the reference and {own.shape} in the port"
                faults.append(_no_twin(name, f"{name} has no twin of its shape: {shapes}."))
            elif name in self._homes and name not in self._rearranged:
                expected.append(Expected(self._homes[name], self._stored[self._homes[name]], wanted, (name,)))
            else:
                expected.append(self._by_canonical_name(name, wanted))
                if name in self._rearranged:
                    parts[self._homes[name]][name] = wanted
        for name in self._comparable:
            if name not in source:
                faults.append(_no_twin(name, f"{name} has no twin of its shape: the reference lacks it."))
        # Rounding is taken out in the stored layout, so the originals are wanted in that too.
        for home, wanted_parts in parts.items():
            stored = self._stored[home]
            if is_rounded(stored):
                expected.append(Expected(home, stored, self._whole(stored, wanted_parts), tuple(wanted_parts)))
        return Account(expected, faults=faults)

    def holding(self, source: Tensors) -> Tensors:
        """What is stored, if it is to hold the source's tensors. By stored names, with each weight norm folded."""
        parts: dict[str, Tensors] = defaultdict(dict)
        for name, home in self._homes.items():
            if name in source and source[name].shape == self._comparable[name].shape:
                parts[home][name] = source[name]
        wanted: Tensors = {}
        for home, own in parts.items():
            stored = self._stored[home]
            if self._rearranged.isdisjoint(own):
                wanted[home] = next(iter(own.values()))
            else:
                wanted[home] = Computed(stored.shape, FLOAT32, partial(self._as_stored, stored, own))
        return wanted

    def _by_canonical_name(self, name: str, wanted: Tensor) -> Expected:
        """One name must not stand for two layouts, as it would where a library only transposes a tensor."""
        shown = f"{name} (rearranged)" if name in self._stored else name
        return Expected(shown, self._comparable[name], wanted, (name,))

    def _whole(self, stored: Tensor, parts: Tensors) -> Tensor:
        whole = Computed(stored.shape, FLOAT32, partial(self._as_stored, stored, parts))
        sums = {name: part for name, part in parts.items() if isinstance(part, Summed)}

        def term_sizes() -> Array:
            sizes = np.zeros(stored.size, FLOAT32)
            for name, part in sums.items():
                sizes[self._moves[name].read().astype(np.int64)] = part.term_sizes()
            return sizes.reshape(stored.shape)

        return Summed(whole, term_sizes) if sums else whole

    def _as_stored(self, stored: Tensor, parts: Tensors) -> Array:
        values = stored.read().astype(FLOAT32).reshape(-1)
        for name, part in parts.items():
            values[self._moves[name].read().astype(np.int64)] = part.read()
        return values.reshape(stored.shape)
