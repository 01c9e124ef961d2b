"""Recurrent layers. `x` is (time, batch, inputs). One that is reversed gives its outputs in the order it made them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from portamento.backends.coreml.mil import activations
from portamento.backends.coreml.mil.layers import linear
from portamento.tensors import Array

_GATES: dict[str, Callable[[Array], Array]] = {
    **{name: activations.OPERATORS[name] for name in ("sigmoid", "tanh", "relu")},
    "linear": lambda x: x,
    "hard_sigmoid": lambda x: np.clip(0.2 * x + 0.5, 0, 1),
}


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
    """The gates are packed as input, forget, output, cell."""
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

    steps = {"forward": x, "bidirectional": x, "reverse": x[::-1]}[direction]
    first = sweep(steps, slice(width), weight_ih, weight_hh, bias, peephole)
    if direction != "bidirectional":
        return first
    seen, h, c = sweep(x[::-1], slice(width, None), weight_ih_back, weight_hh_back, bias_back, peephole_back)
    return [np.concatenate(both, axis=-1) for both in zip(first, (seen[::-1], h, c), strict=True)]


def _in_order(x: Array, direction: str) -> Array:
    return {"forward": x, "reverse": x[::-1]}[direction]


def gru(
    x: Array,
    initial_h: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    recurrent_activation: str = "sigmoid",
    activation: str = "tanh",
    reset_after: bool = False,
    input_bias: Array | None = None,
) -> list[Array]:
    """The gates are packed as reset, output, update.

    Unlike torch's, it resets the state before the product, as Apple's tests of its runtime have it.
    """
    gate, entry = _GATES[recurrent_activation.lower()], _GATES[activation.lower()]
    w_reset, w_output, w_update = np.split(weight_hh, 3)
    b_reset, b_output, b_update = (0, 0, 0) if bias is None else np.split(bias, 3)
    h, seen = initial_h, []
    for given in linear(_in_order(x, direction), weight_ih, input_bias):
        x_reset, x_output, x_update = np.split(given, 3, axis=1)
        reset = gate(x_reset + h @ w_reset.T + b_reset)
        update = gate(x_update + h @ w_update.T + b_update)
        recalled = reset * (h @ w_output.T + b_output) if reset_after else (reset * h) @ w_output.T + b_output
        h = (1 - update) * entry(x_output + recalled) + update * h
        seen.append(h)
    return [np.stack(seen if output_sequence else seen[-1:]), h]


def rnn(
    x: Array,
    initial_h: Array,
    weight_ih: Array,
    weight_hh: Array,
    bias: Array | None = None,
    direction: str = "forward",
    output_sequence: bool = False,
    activation: str = "tanh",
) -> list[Array]:
    h, seen = initial_h, []
    for given in linear(_in_order(x, direction), weight_ih, bias):
        h = _GATES[activation.lower()](given + h @ weight_hh.T)
        seen.append(h)
    return [np.stack(seen if output_sequence else seen[-1:]), h]


OPERATORS: dict[str, Callable[..., Any]] = {one.__name__: one for one in (gru, lstm, rnn)}
