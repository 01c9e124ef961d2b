"""GRUs, LSTMs and plain RNNs as one loop for each layer and direction.

The converter would unroll them, which takes minutes for a few hundred frames.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

aten = torch.ops.aten

_MOST_UNROLLED_FRAMES = 4  # so a stream's step has no loop, which GPU delegates and microcontrollers like


@dataclass(frozen=True)
class Arithmetic:
    """One framework's."""

    sigmoid: Callable[[Any], Any]
    tanh: Callable[[Any], Any]
    relu: Callable[[Any], Any]


def advance(cell: str, gates: Any, state: Sequence[Any], weights: Sequence[Any], by: Arithmetic) -> list[Any]:
    """The state after one frame, whose own share of each gate is in `gates`.

    `weights` are the hidden state's matrix, its bias, and an LSTM's projection if it has one.
    """
    matrix, bias, *projection = weights
    fed_back = state[0] @ matrix.T + bias

    def split(values: Any, count: int) -> list[Any]:
        width = values.shape[-1] // count
        return [values[:, index * width : (index + 1) * width] for index in range(count)]

    if cell == "gru":
        (reset, update, new), (reset_back, update_back, new_back) = split(gates, 3), split(fed_back, 3)
        candidate = by.tanh(new + by.sigmoid(reset + reset_back) * new_back)
        return [(state[0] - candidate) * by.sigmoid(update + update_back) + candidate]
    if cell == "lstm":
        admit, forget, new, emit = split(gates + fed_back, 4)
        memory = by.sigmoid(forget) * state[1] + by.sigmoid(admit) * by.tanh(new)
        hidden = by.sigmoid(emit) * by.tanh(memory)
        return [hidden @ projection[0].T if projection else hidden, memory]
    return [(by.tanh if cell == "tanh" else by.relu)(gates + fed_back)]


def _unrolled(gates: Tensor, state: list[Tensor], weights: list[Tensor], cell: str, backwards: bool) -> list[Tensor]:
    """`gates` are (frames, batch, gates). It returns every frame's hidden state, and then the last state."""
    by, hidden = Arithmetic(torch.sigmoid, torch.tanh, torch.relu), []
    for frame in gates.unbind()[::-1] if backwards else gates.unbind():
        state = advance(cell, frame, state, weights, by)
        hidden.append(state[0])
    return [torch.stack(hidden[::-1] if backwards else hidden), *state]


loop = torch.library.custom_op("portamento::litert_loop", _unrolled, mutates_args=())


@loop.register_fake
def _shapes(gates: Tensor, state: list[Tensor], weights: list[Tensor], cell: str, backwards: bool) -> list[Tensor]:
    return [gates.new_empty((len(gates), *state[0].shape)), *(one.new_empty(one.shape) for one in state)]


def _layers(
    cell: str,
    x: Tensor,
    first: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    """After `cell`, it takes and returns what `torch.gru` and `torch.lstm` do."""
    firsts = [first] if isinstance(first, Tensor) else first
    directions = 2 if bidirectional else 1
    each = len(parameters) // (layers * directions)
    x = x.transpose(0, 1) if batch_first else x
    run = _unrolled if len(x) <= _MOST_UNROLLED_FRAMES else loop
    lasts = []
    for layer in range(layers):
        results = []
        for direction in range(directions):
            index = layer * directions + direction
            inward, matrix, *rest = parameters[index * each : (index + 1) * each]
            biases = [] if has_biases else [None, matrix.new_zeros(len(matrix))]
            inward_bias, *rest = biases + rest
            state = [one[index] for one in firsts]
            hidden, *last = run(linear(x, inward, inward_bias), state, [matrix, *rest], cell, direction == 1)
            results.append(hidden)
            lasts.append(last)
        x = torch.cat(results, -1) if bidirectional else results[0]
    return (x.transpose(0, 1) if batch_first else x), *map(torch.stack, zip(*lasts, strict=True))


_CELLS = {aten.gru.input: "gru", aten.lstm.input: "lstm", aten.rnn_tanh.input: "tanh", aten.rnn_relu.input: "relu"}

RECURRENT = {operator: partial(_layers, cell) for operator, cell in _CELLS.items()}
