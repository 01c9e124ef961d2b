"""A weight norm as the one weight that it stands for, since its gain and direction differ between right ports."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from portamento.tensors import Array, Computed, Rounded, Tensor, Tensors, ops
from portamento.tensors.dtypes import FLOAT32, FLOAT64, is_float
from portamento.tensors.tensor import Bounds, leeway

_SPELLINGS = (("_g", "_v"), (".original0", ".original1"))


@dataclass(frozen=True)
class WeightNorm:
    """The names of its two tensors."""

    gain: str
    direction: str


def is_narrow(tensor: Tensor) -> bool:
    return is_float(tensor.dtype) and tensor.dtype.itemsize < 4


def _fits(gain: Tensor, direction: Tensor) -> bool:
    if not is_float(gain.dtype) or not is_float(direction.dtype) or not direction.size:
        return False
    if not gain.shape:
        return True
    same_rank = len(gain.shape) == len(direction.shape)
    return same_rank and all(kept in (1, length) for kept, length in zip(gain.shape, direction.shape, strict=True))


def find_weight_norms(tensors: Mapping[str, Tensor]) -> dict[str, WeightNorm]:
    """By the name that the folded weight has: `conv.weight`."""
    found = {}
    for name, direction in tensors.items():
        for gain_suffix, direction_suffix in _SPELLINGS:
            stem = name.removesuffix(direction_suffix)
            gain = tensors.get(stem + gain_suffix)
            folded = stem.replace("parametrizations.", "")
            named = stem != name and folded.rpartition(".")[2].startswith("weight") and folded not in tensors
            if named and gain is not None and _fits(gain, direction):
                found[folded] = WeightNorm(stem + gain_suffix, name)
    return found


def with_norms_folded(tensors: Mapping[str, Tensor]) -> Tensors:
    """In the same order. A weight whose gain or direction is rounded says what it could have been before."""
    norms = find_weight_norms(tensors)
    by_direction = {norm.direction: name for name, norm in norms.items()}
    gains = {norm.gain for norm in norms.values()}
    folded = {}
    for name, tensor in tensors.items():
        if weight := by_direction.get(name):
            folded[weight] = _fold(tensors[norms[weight].gain], tensor, weight)
        elif name not in gains:
            folded[name] = tensor
    return folded


def _fold(gain: Tensor, direction: Tensor, name: str) -> Tensor:
    weight = ops.fold_weight_norm(ops.cast(gain, FLOAT32, name), ops.cast(direction, FLOAT32, name))
    narrow = [part for part in (direction, gain) if is_narrow(part)]
    if not narrow:
        return weight

    def bounds() -> Bounds:
        return _bounds(gain, direction, leeway(weight))

    return Rounded(weight.shape, FLOAT32, weight.read, narrow[0].dtype.name, bounds)


def _norm(values: Array, gain: Tensor) -> Array:
    """Over the axes that the gain doesn't have, which are kept with length one."""
    kept = gain.shape or (1,) * values.ndim
    axes = tuple(axis for axis, length in enumerate(kept) if length == 1)
    return np.asarray(np.sqrt(np.square(values, dtype=FLOAT64).sum(axes, keepdims=True)))


def _with_error(tensor: Tensor) -> tuple[Array, Array]:
    """The values, and the most by which rounding to their dtype can have moved each."""
    import ml_dtypes

    values = tensor.read().astype(FLOAT64)
    kind = ml_dtypes.finfo(tensor.dtype)
    return values, np.maximum(np.abs(values), float(kind.smallest_normal)) * float(kind.eps) / 2


def _bounds(gain: Tensor, direction: Tensor, share: float) -> Bounds:
    """Interval arithmetic on gain * direction / |direction|. `share` allows for the norm's own summing."""
    gains, gain_error = _with_error(gain)
    directions, direction_error = _with_error(direction)
    norm = _norm(directions, gain)
    least_norm = np.maximum(norm - _norm(direction_error, gain), 0)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        weight = gains * directions / norm
        largest = (np.abs(gains) + gain_error) * (np.abs(directions) + direction_error) / least_norm
        reach = largest * (1 + share) - np.abs(weight)
        return (weight - reach).astype(FLOAT32), (weight + reach).astype(FLOAT32)


def unfolded(weight: Tensor, gain: Tensor, direction: Tensor) -> tuple[Tensor, Tensor]:
    """A float32 gain and direction that fold into `weight`, and are as near as can be to the given ones."""

    def new_gain() -> Array:
        size = _norm(weight.read(), gain).reshape(gain.shape)
        return np.asarray(np.copysign(size, gain.read().astype(FLOAT64)), FLOAT32)

    def new_direction() -> Array:
        stored, gains = direction.read().astype(FLOAT32), new_gain()
        with np.errstate(divide="ignore", invalid="ignore"):
            scaled = weight.read() * (_norm(stored, gain) / gains)
        # A weight of zeros has no direction, and the library would divide by its norm.
        return np.where(gains == 0, stored, scaled).astype(FLOAT32)

    return Computed(gain.shape, FLOAT32, new_gain), Computed(direction.shape, FLOAT32, new_direction)
