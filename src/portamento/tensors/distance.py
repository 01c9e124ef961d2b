"""How far one set of weights is from another."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from portamento.tensors.ops import even_blocks
from portamento.tensors.parallel import for_each
from portamento.tensors.tensor import Tensor


@dataclass(frozen=True)
class Distance:
    changed: int
    """Elements that differ. NaN equals NaN here."""
    largest: float
    relative: float
    """|a - b| / |a|, in Euclidean norms."""


def distance(a: Tensor, b: Tensor) -> Distance:
    wide = np.complex128 if "c" in (a.dtype.kind, b.dtype.kind) else np.float64
    changed, largest, moved, size = 0, 0.0, 0.0, 0.0
    with np.errstate(all="ignore"):
        for left, right in zip(even_blocks(a), even_blocks(b), strict=True):
            x = left.astype(wide)
            energy = float(np.vdot(x, x).real)
            size += energy if math.isfinite(energy) else float(np.square(np.abs(x[np.isfinite(x)])).sum())
            if a.dtype == b.dtype and left.tobytes() == right.tobytes():
                continue
            y = right.astype(wide)
            # Large integers that differ can be equal as floats.
            differs = left != right if {a.dtype.kind, b.dtype.kind} <= set("iu") else x != y
            differs &= ~(np.isnan(x) & np.isnan(y))
            gap = np.nan_to_num(np.abs(x[differs] - y[differs]), nan=np.inf, posinf=np.inf)
            changed += gap.size
            largest = max(largest, float(gap.max(initial=0.0)))
            moved += float(gap @ gap)
    return Distance(changed, largest, math.sqrt(moved / size) if size else math.inf if moved else 0.0)


def distances(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> dict[str, Distance]:
    """For each name that both have, with one shape."""
    shared = {name: tensor for name, tensor in a.items() if name in b and b[name].shape == tensor.shape}
    return for_each(shared, lambda name, tensor: distance(tensor, b[name]), "Comparing weights")
