"""Matrix products, norms, attention and the LSTM."""

from collections.abc import Callable
from typing import Any

import numpy as np

from portamento.backends.coreml.mil import activations
from portamento.backends.coreml.mil.shapes import axes_of
from portamento.tensors import Array

_GATES: dict[str, Callable[[Array], Array]] = {
    **{name: activations.OPERATORS[name] for name in ("sigmoid", "tanh", "relu")},
    "linear": lambda x: x,
    "hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
}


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


def scaled_dot_product_attention(query: Array, key: Array, value: Array, attn_mask: Array | None = None) -> Array:
    scores = query * query.shape[-1] ** -0.5 @ key.mT
    if attn_mask is not None:
        scores = np.where(attn_mask, scores, -np.inf) if attn_mask.dtype == bool else scores + attn_mask
    return np.asarray(activations.softmax(scores) @ value)


def lstm(
    x: Array,
    initial_h: Array,
    initial_c: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    peephole: Array | None = None,
    weight_ih_back: Any = None,
    weight_hh_back: Any = None,
    bias_back: Array | None = None,
    peephole_back: Array | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    cell_activation: str = "tanh",
    activation: str = "tanh",
    clip: float | None = None,
) -> list[Array]:
    """`x` is (time, batch, inputs). The gates are packed as input, forget, output, cell."""
    gate, entry, exit_ = (_GATES[name.lower()] for name in (recurrent_activation, cell_activation, activation))
    width = weight_hh.shape[1]

    def sweep(steps: Array, side: slice, into: Array, across: Array, shift: Any, peep: Any) -> list[Array]:
        h, c, seen = initial_h[:, side], initial_c[:, side], []
        peeps = np.zeros((3, 1), x.dtype) if peep is None else peep.reshape(3, width)
        for given in linear(steps, into, shift):
            i, f, o, z = np.split(given + h @ across.T, 4, axis=1)
            c = gate(f + peeps[1] * c) * c + gate(i + peeps[0] * c) * entry(z)
            c = c if clip is None else np.clip(c, -clip, clip)
            seen.append(h := gate(o + peeps[2] * c) * exit_(c))
        return [np.stack(seen if output_sequence else seen[-1:]), h, c]

    # By itself, a reversed LSTM gives its outputs in the order that it made them.
    steps = {"forward": x, "bidirectional": x, "reverse": x[::-1]}[direction]
    first = sweep(steps, slice(width), weight_ih, weight_hh, bias, peephole)
    if direction != "bidirectional":
        return first
    seen, h, c = sweep(x[::-1], slice(width, None), weight_ih_back, weight_hh_back, bias_back, peephole_back)
    return [np.concatenate(both, axis=-1) for both in zip(first, (seen[::-1], h, c), strict=True)]


OPERATORS: dict[str, Callable[..., Any]] = {
    one.__name__: one
    for one in (batch_norm, instance_norm, layer_norm, linear, lstm, matmul, scaled_dot_product_attention)
}
