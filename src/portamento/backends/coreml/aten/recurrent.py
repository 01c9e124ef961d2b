"""LSTMs, GRUs and plain RNNs, for any number of steps. Inside, a sequence is (time, batch, features)."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Var

from portamento.backends.coreml.aten.indexing import select
from portamento.backends.coreml.aten.moving import cat, full, permute, squeeze, unsqueeze
from portamento.backends.coreml.aten.values import Converters, is_constant, minus, plus, size, sizes, times

Sweep = Callable[[Var, Sequence[Var], Sequence[Var]], Sequence[Var]]
"""One layer in one direction: from a sequence, its states and its weights, to a sequence and its states."""


def _summed_bias(biases: Sequence[Var]) -> Any:
    return biases[0].val + biases[1].val if biases else None


def _lstm(x: Var, states: Sequence[Var], weights: Sequence[Var]) -> Sequence[Var]:
    def reordered(values: Any) -> Any:
        """torch has the cell's gate before the output's."""
        return None if values is None else np.concatenate([np.split(values, 4)[gate] for gate in (0, 1, 3, 2)])

    if len(weights) % 2:
        raise NotImplementedError("Core ML's LSTM has no projection")
    into, across, *biases = weights
    results: Sequence[Var] = mb.lstm(
        x=x,
        initial_h=states[0],
        initial_c=states[1],
        weight_ih=mb.const(val=reordered(into.val), name=f"{into.name}_ifoc"),
        weight_hh=mb.const(val=reordered(across.val), name=f"{across.name}_ifoc"),
        bias=reordered(_summed_bias(biases)),
        output_sequence=True,
    )
    return results


def _rnn(activation: str, x: Var, states: Sequence[Var], weights: Sequence[Var]) -> Sequence[Var]:
    into, across, *biases = weights
    given = {"weight_ih": into, "weight_hh": across, "bias": _summed_bias(biases)}
    results: Sequence[Var] = mb.rnn(x=x, initial_h=states[0], output_sequence=True, activation=activation, **given)
    return results


def _gru(x: Var, states: Sequence[Var], weights: Sequence[Var]) -> Sequence[Var]:
    """A loop, since Core ML's own GRU is another function than torch's."""
    into, across, bias_into, bias_across = (*weights, None, None)[:4]
    given = mb.linear(x=x, weight=into, bias=bias_into)
    steps = size(x, 0)

    def step(index: Var, h: Var, seen: Var) -> tuple[Var, Var, Var]:
        now = squeeze(mb.gather(x=given, indices=index, axis=0), 0)
        x_reset, x_update, x_new = mb.split(x=now, num_splits=3, axis=1)
        h_reset, h_update, h_new = mb.split(x=mb.linear(x=h, weight=across, bias=bias_across), num_splits=3, axis=1)
        new = mb.tanh(x=plus(x_new, times(mb.sigmoid(x=plus(x_reset, h_reset)), h_new)))
        h = plus(new, times(mb.sigmoid(x=plus(x_update, h_update)), minus(h, new)))
        return plus(index, 1), h, mb.scatter(data=seen, indices=index, updates=unsqueeze(h, 0), axis=0, mode="update")

    start = (mb.const(val=[0]), states[0], full([steps, *sizes(states[0])], 0.0))
    _, h, seen = mb.while_loop(_cond=lambda index, *_: mb.less(x=index, y=steps), _body=step, loop_vars=start)
    return seen, h


def _layers(
    sweep: Sweep,
    x: Var,
    state: Var | Sequence[Var],
    params: Sequence[Var],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Var]:
    if not is_constant(*params):
        raise NotImplementedError("Core ML's recurrent layers take only constant weights")
    states = [state] if isinstance(state, Var) else state
    sides = 2 if bidirectional else 1
    each = len(params) // (num_layers * sides)
    order = [1, 0, 2] if batch_first else [0, 1, 2]
    x = permute(x, order)
    ends = []
    for layer in range(num_layers):
        results = []
        for side in range(sides):
            number = layer * sides + side
            steps = mb.reverse(x=x, axes=[0]) if side else x
            starts = [select(one, 0, number) for one in states]
            seen, *last = sweep(steps, starts, params[number * each : (number + 1) * each])
            results.append(mb.reverse(x=seen, axes=[0]) if side else seen)
            ends.append([unsqueeze(one, 0) for one in last])
        x = cat(results, 2)
    return [permute(x, order), *map(cat, zip(*ends, strict=True))]


CONVERTERS: Converters = {
    "gru": partial(_layers, _gru),
    "lstm": partial(_layers, _lstm),
    "rnn_relu": partial(_layers, partial(_rnn, "relu")),
    "rnn_tanh": partial(_layers, partial(_rnn, "tanh")),
}
