"""Match what is left once every tensor that was only moved has been found."""

from portamento.tensors import Tensors
from portamento.verification.matching.by_folds import match_folds
from portamento.verification.matching.by_gates import match_gates, stored_zeros
from portamento.verification.matching.cells import widths_in
from portamento.verification.matching.links import Mapped


def _without(tensors: Tensors, names: set[str]) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if name not in names}


def with_fused(mapped: Mapped, a: Tensors, b: Tensors) -> Mapped:
    """`mapped`, and the links for recurrent layers and folded batch norms."""
    found = Mapped(list(mapped.links), list(mapped.ambiguous))
    found.links += list(match_folds(_without(a, found.sources), _without(b, found.targets)))
    found.links += list(
        match_gates(_without(a, found.sources), _without(b, found.targets), widths_in(a) | widths_in(b))
    )
    if found.links:
        found.links += list(stored_zeros(a, b, found.targets))
    return found
