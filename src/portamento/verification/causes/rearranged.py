"""A weight has the right values in the wrong places."""

from collections.abc import Iterator
from itertools import combinations, permutations

import numpy as np

from portamento.model import Overrides
from portamento.tensors import Array
from portamento.verification.suspect import Finding, Suspect


def _own(suspect: Suspect) -> dict[str, Array]:
    weights = suspect.port.weights()
    return {name: weights[name].read() for name in suspect.port.weights_of(suspect.culprit.port)}


def _turns(weight: Array) -> Iterator[tuple[str, Array]]:
    axes = [axis for axis, length in enumerate(weight.shape) if length > 1]
    for a, b in combinations(axes, 2):
        if weight.shape[a] == weight.shape[b]:
            yield f"with axes {a} and {b} exchanged", weight.swapaxes(a, b)
    # Reshaped where it should have been transposed, or the other way round.
    core = weight.squeeze()
    for order in list(permutations(range(core.ndim)))[1:] if core.ndim < 5 else ():
        stored = [core.shape[axis] for axis in np.argsort(order)]
        if stored != list(core.shape):
            yield (
                f"read as shape {tuple(stored)} and transposed",
                core.reshape(stored).transpose(order).reshape(weight.shape),
            )
            yield "transposed and read in its old shape", core.transpose(order).reshape(weight.shape)


def transposed(suspect: Suspect) -> Finding | None:
    for name, weight in _own(suspect).items():
        for how, turned in _turns(weight):
            if suspect.mends(Overrides(weights={name: turned})):
                fix = f"Transpose {name} when loading it. Go by the layer's type: a shape can't show it."
                return Finding("transposed weight", fix, f"Given {name} {how}, the error goes.")
    return None


def flipped(suspect: Suspect) -> Finding | None:
    for name, weight in _own(suspect).items():
        axes = [axis for axis, length in enumerate(weight.shape) if length > 1]
        for chosen in (*combinations(axes, 1), *combinations(axes, 2)):
            if suspect.mends(Overrides(weights={name: np.flip(weight, chosen)})):
                fix = f"Flip {name} along axis {' and '.join(map(str, chosen))} when loading it."
                return Finding("flipped weight", fix, f"With {name} flipped, the error goes.")
    return None


def _repacked(values: Array, axis: int, order: tuple[int, ...]) -> Array:
    parts = np.split(values, len(order), axis)
    return np.concatenate([parts[index] for index in order], axis)


def packed_order(suspect: Suspect) -> Finding | None:
    """q, k and v in one matrix, or a recurrent layer's gates."""
    own = _own(suspect)
    recurrent = suspect.kind == "recurrent"
    shapes = [values.shape for values in own.values() if values.ndim >= 2]
    sizes = {
        (n, parts) for shape in shapes for n in shape for parts in (3, 4) if n % parts == 0 and n // parts in shape
    }
    for length, parts in sorted(size for size in sizes if recurrent or size[1] == 3):
        packed = {name: values for name, values in own.items() if length in values.shape}
        for order in list(permutations(range(parts)))[1:]:
            changed = {name: _repacked(values, values.shape.index(length), order) for name, values in packed.items()}
            matrices = {name: values for name, values in changed.items() if values.ndim > 1}
            if any(suspect.mends(Overrides(weights=weights)) for weights in (changed, matrices)):
                return Finding(
                    "gate order" if recurrent else "q, k, v order",
                    f"Pack the parts of {', '.join(packed)} in the order {list(order)}.",
                    "With the packed parts reordered, the error goes.",
                )
    return None
