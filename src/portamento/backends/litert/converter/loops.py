"""Teach litert-torch our recurrent loop. It becomes one WHILE."""

from collections.abc import Sequence
from typing import Any

import jax
import torch
from litert_torch.backend import jax_bridge, lowerings

from portamento.backends.litert.rewrites.recurrences import Arithmetic, advance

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


def register() -> None:
    lowerings.lower(torch.ops.portamento.litert_loop.default)(jax_bridge.wrap(_loop))
