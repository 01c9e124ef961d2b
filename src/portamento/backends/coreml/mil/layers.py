"""Matrix products, norms and attention."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from portamento.backends.coreml.mil import activations
from portamento.backends.coreml.mil.shapes import axes_of
from portamento.tensors import Array


def linear(x: Array, weight: Array, bias: Array | None = None) -> Array:
    result = (x.reshape(-1, x.shape[-1]) @ weight.T).reshape(*x.shape[:-1], len(weight))
    if bias is not None:
        result += bias
    return np.asarray(result)


def matmul(x: Array, y: Array, transpose_x: bool = False, transpose_y: bool = False) -> Array:
    return np.asarray((x.mT if transpose_x and x.ndim > 1 else x) @ (y.mT if transpose_y and y.ndim > 1 else y))


def _affine(centred: Array, variance: Array, gamma: Any, beta: Any, epsilon: float, shape: list[int]) -> Array:
    """`centred` is overwritten. `shape` lays `gamma` and `beta` along it."""
    centred *= (1 / np.sqrt(variance + epsilon)).astype(centred.dtype)
    if gamma is not None:
        centred *= gamma.reshape(shape)
    if beta is not None:
        centred += beta.reshape(shape)
    return centred


def _centred(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    # NumPy sums accurately only along values that lie together.
    wide = x.dtype if len(axes) == 1 and x.strides[axes[0]] == x.itemsize else np.float64
    centred = x - x.mean(axes, wide, keepdims=True).astype(x.dtype)
    return centred, np.square(centred).mean(axes, wide, keepdims=True)


def layer_norm(x: Array, axes: Any = None, gamma: Any = None, beta: Any = None, epsilon: float = 1e-5) -> Array:
    over = tuple(axis % x.ndim for axis in axes_of(axes) or range(x.ndim))
    shape = [length if axis in over else 1 for axis, length in enumerate(x.shape)]
    return _affine(*_centred(x, over), gamma, beta, epsilon, shape)


def instance_norm(x: Array, gamma: Any = None, beta: Any = None, epsilon: float = 1e-5) -> Array:
    return _affine(*_centred(x, tuple(range(2, x.ndim))), gamma, beta, epsilon, [-1, *[1] * (x.ndim - 2)])


def batch_norm(
    x: Array, mean: Array, variance: Array, gamma: Any = None, beta: Any = None, epsilon: float = 1e-5
) -> Array:
    shape = [-1, *[1] * (x.ndim - 2)]
    return _affine(x - mean.reshape(shape), variance.reshape(shape), gamma, beta, epsilon, shape)


def l2_norm(x: Array, epsilon: float = 1e-6) -> Array:
    """Over the last three axes."""
    return np.asarray(x / np.sqrt(np.square(x).sum((-3, -2, -1), np.float64, keepdims=True) + epsilon))


def local_response_norm(x: Array, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Array:
    widths = [(0, 0), (size // 2, (size - 1) // 2), *[(0, 0)] * (x.ndim - 2)]
    near = sliding_window_view(np.pad(np.square(x), widths), int(size), 1).sum(-1)
    return np.asarray(x / (k + alpha / size * near) ** beta)


def scaled_dot_product_attention(query: Array, key: Array, value: Array, attn_mask: Array | None = None) -> Array:
    scores = query * query.shape[-1] ** -0.5 @ key.mT
    if attn_mask is not None:
        scores = np.where(attn_mask, scores, -np.inf) if attn_mask.dtype == bool else scores + attn_mask
    return np.asarray(activations.softmax(scores) @ value)


OPERATORS: dict[str, Callable[..., Any]] = {
    one.__name__: one
    for one in (
        batch_norm,
        instance_norm,
        l2_norm,
        layer_norm,
        linear,
        local_response_norm,
        matmul,
        scaled_dot_product_attention,
    )
}
