"""Lazy operations for fused layers: gates in another order or summed, and a batch norm folded into a weight."""

from collections.abc import Mapping, Sequence

import numpy as np

from portamento.tensors import Array, Computed, Tensor, ops
from portamento.tensors.dtypes import FLOAT32, FLOAT64


def picked(tensor: Tensor, axis: int, count: int, picks: Sequence[Sequence[int]]) -> Tensor:
    """Cut an axis into `count` equal blocks. Each block of the result is the sum of those that its pick lists."""
    block = ops.split(tensor, axis, count)[0].shape
    shape = list(block)
    shape[axis] *= len(picks)
    working = FLOAT64 if tensor.dtype == FLOAT64 else FLOAT32

    def compute() -> Array:
        blocks = np.split(tensor.read(), count, axis)
        sums = [
            blocks[pick[0]]
            if len(pick) == 1
            else sum((blocks[n].astype(working) for n in pick), np.zeros(block, working))
            for pick in picks
        ]
        return np.concatenate([one.astype(tensor.dtype) for one in sums], axis)

    return Computed(tuple(shape), tensor.dtype, compute)


def scale_and_bias(parts: Mapping[str, Array], epsilon: float) -> tuple[Array, Array]:
    """What a layer's output channels are multiplied by when its batch norm is folded in, and its new bias."""
    wide = {role: values.astype(FLOAT64).ravel() for role, values in parts.items() if role != "weight"}
    scale = wide.get("gain", 1.0) / np.sqrt(wide["variance"] + epsilon)
    return scale, (wide.get("bias", 0.0) - wide["mean"]) * scale + wide.get("shift", 0.0)


def scaled(weight: Array, scale: Array, axis: int) -> Array:
    """`axis` has the output channels; in a transposed conv with groups, those of one group."""
    groups = scale.size // weight.shape[axis]
    shape = [groups] + [1] * weight.ndim
    shape[axis % weight.ndim + 1] = -1
    return np.asarray(weight.reshape(groups, -1, *weight.shape[1:]) * scale.reshape(shape)).reshape(weight.shape)


def holds_channels(shape: Sequence[int], axis: int, channels: int) -> bool:
    if not -len(shape) <= axis < len(shape) or not shape[axis]:
        return False
    groups, rest = divmod(channels, shape[axis])
    return not rest and (groups == 1 or (groups > 1 and axis == 1 and len(shape) > 2 and shape[0] % groups == 0))


def folded(parts: Mapping[str, Tensor], axis: int, epsilon: float) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a layer that also does its batch norm's work."""
    weight, channels = parts["weight"], parts["mean"].size
    vectors = {role: tensor for role, tensor in parts.items() if role != "weight"}
    for role, tensor in vectors.items():
        if tensor.size != channels:
            raise ValueError(f"the {role} has {tensor.size} values, and the mean has {channels}")
    if not holds_channels(weight.shape, axis, channels):
        raise ValueError(f"axis {axis} of shape {weight.shape} doesn't have the batch norm's {channels} channels")

    def factors() -> tuple[Array, Array]:
        return scale_and_bias({role: tensor.read() for role, tensor in vectors.items()}, epsilon)

    return (
        Computed(weight.shape, weight.dtype, lambda: scaled(weight.read(), factors()[0], axis).astype(weight.dtype)),
        Computed((channels,), weight.dtype, lambda: factors()[1].astype(weight.dtype)),
    )
