"""Keep each GRU, LSTM and RNN as one operator. torch finds the shapes of their results by running every step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch._decomp import decomposition_table
from torch._subclasses.fake_tensor import is_fake

aten = torch.ops.aten

RECURRENCES = (aten.gru.input, aten.lstm.input, aten.rnn_tanh.input, aten.rnn_relu.input)

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def _shapes_only(real: Callable[..., Any], steps: torch.Tensor, state: Any, *settings: Any) -> Any:
    if not is_fake(steps):
        return real(steps, state, *settings)
    *_, bidirectional, batch_first = settings
    states = list(state) if isinstance(state, (list, tuple)) else [state]
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    if batch_first:  # torch computes with time first, which a later `view` can tell
        output = steps.new_empty((steps.shape[1], steps.shape[0], width)).transpose(0, 1)
    else:
        output = steps.new_empty((steps.shape[0], steps.shape[1], width))
    return output, *(one.new_empty(one.shape) for one in states)


@contextmanager
def recurrences_kept() -> Iterator[None]:
    """For whatever traces a program again. Meanwhile their default decompositions compute nothing: don't use them."""
    with ExitStack() as undo:
        for operator in RECURRENCES:
            kernel = partial(_shapes_only, partial(operator._op_dk, _COMPOSITE))
            undo.callback(operator._dispatch_cache.clear)
            undo.enter_context(patch.dict(operator.py_kernels, {_COMPOSITE: kernel}))
            undo.enter_context(patch.dict(decomposition_table, {operator: kernel}))
            operator._dispatch_cache.clear()
        yield
