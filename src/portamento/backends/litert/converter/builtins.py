"""Operators that LiteRT has and litert-torch doesn't reach: WHILE, TOPK_V2 and GATHER."""

from collections.abc import Sequence
from typing import Any

import jax
import torch
from litert_torch.backend import jax_bridge, lowerings
from torch import Tensor

from portamento.backends.litert.rewrites.recurrences import Arithmetic, advance

aten = torch.ops.aten
tfl = torch.ops.tfl

_IN_JAX = Arithmetic(jax.lax.logistic, jax.lax.tanh, jax.nn.relu)


def _loop(gates: Any, state: Sequence[Any], weights: Sequence[Any], cell: str, backwards: bool) -> list[Any]:
    frames, zero = len(gates), jax.numpy.int32(0)

    def step(carried: Any) -> Any:
        done, hidden, state = carried
        corner = (frames - 1 - done if backwards else done, zero, zero)
        frame = jax.lax.dynamic_slice(gates, corner, (1, *gates.shape[1:]), allow_negative_indices=False)
        state = advance(cell, frame[0], state, weights, _IN_JAX)
        hidden = jax.lax.dynamic_update_slice(hidden, state[0][None], corner, allow_negative_indices=False)
        return done + 1, hidden, state

    start = zero, jax.numpy.zeros((frames, *state[0].shape), gates.dtype), list(state)
    _, hidden, last = jax.lax.while_loop(lambda carried: carried[0] < frames, step, start)
    return [hidden, *last]


lowerings.lower(torch.ops.portamento.litert_loop.default)(jax_bridge.wrap(_loop))


def _top(x: Tensor, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """The converter's own way ends in a sort, for which LiteRT has no kernel."""
    last = x.transpose(axis, -1)
    values, indices = tfl.topk_v2(last if largest else -last, k)
    return (values if largest else -values).transpose(axis, -1), indices.long().transpose(axis, -1)


def _select(x: Tensor, axis: int, indices: Tensor) -> Any:
    return tfl.gather(x, indices.flatten().int(), axis % x.ndim) if x.ndim else NotImplemented


BUILTINS = {aten.topk.default: _top, aten.index_select.default: _select}
