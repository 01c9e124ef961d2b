"""Operators of torch.export's that onnxscript lacks or gets wrong."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnxscript import opset18 as op

from portamento.backends.onnx.from_torch.numbers import NUMBERS

aten = torch.ops.aten

_GATES = {"GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2), "RNN": (0,)}  # torch's number for each of ONNX's gates


def _stacked(kind: str, width: int, directions: Sequence[Any]) -> Any:
    """One weight of each direction, with its gates in ONNX's order."""
    rows = np.concatenate([np.arange(gate * width, (gate + 1) * width) for gate in _GATES[kind]])
    ordered = (op.Gather(weight, op.Constant(value=ir.tensor(rows[None])), axis=0) for weight in directions)
    return op.Concat(*ordered, axis=0)


def _recurrence(
    kind: str,
    activation: str,
    steps: Any,
    state: Any,
    weights: Sequence[Any],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    states = list(state) if kind == "LSTM" else [state]
    directions = 2 if bidirectional else 1
    count = 4 if has_biases else 2  # of weights, for a layer and a direction
    width = weights[1].shape[1]
    attributes: dict[str, Any] = {"hidden_size": width, "direction": "bidirectional" if bidirectional else "forward"}
    if kind == "GRU":
        attributes["linear_before_reset"] = 1
    if activation:
        attributes["activations"] = [activation] * directions
    if batch_first:
        steps = op.Transpose(steps, perm=[1, 0, 2])
    finals = []
    for first in range(0, layers * directions, directions):
        own = weights[first * count : (first + directions) * count]
        forward, recurrent, *biases = (_stacked(kind, width, own[index::count]) for index in range(count))
        bias = op.Concat(*biases, axis=1) if biases else None
        initial = [op.Slice(one, [first], [first + directions], [0]) for one in states]
        steps, *final = getattr(op, kind)(steps, forward, recurrent, bias, None, *initial, **attributes)
        steps = op.Reshape(op.Transpose(steps, perm=[0, 2, 1, 3]), [0, 0, directions * width])
        finals.append(final)
    if batch_first:
        steps = op.Transpose(steps, perm=[1, 0, 2])
    return steps, *(op.Concat(*parts, axis=0) for parts in zip(*finals, strict=True))


def _translation(function: Callable[..., Any], *given: Any) -> Callable[..., Any]:
    """The exporter wants a function with a name."""
    return lambda *args: function(*given, *args)


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    """onnxscript's doesn't broadcast."""
    return op.Expand(op.CastLike(source, target), op.Shape(target))


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    **NUMBERS,
    aten.gru.input: _translation(_recurrence, "GRU", ""),
    aten.lstm.input: _translation(_recurrence, "LSTM", ""),
    aten.rnn_tanh.input: _translation(_recurrence, "RNN", "Tanh"),
    aten.rnn_relu.input: _translation(_recurrence, "RNN", "Relu"),
    aten.copy.default: _copy,
}
