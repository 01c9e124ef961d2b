"""Operators that LiteRT has and litert-torch doesn't reach: WHILE, SCATTER_ND, TOPK_V2 and GATHER."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import torch
from litert_converter.mlir import ir
from litert_converter.mlir.dialects import stablehlo
from litert_torch.backend import jax_bridge, lowerings
from torch import Tensor

from portamento.backends.litert.rewrites import recurrences, scatters

aten = torch.ops.aten
tfl = torch.ops.tfl

_IN_JAX = recurrences.Arithmetic(jax.lax.logistic, jax.lax.tanh, jax.nn.relu)


def _loop(gates: Any, state: Sequence[Any], weights: Sequence[Any], cell: str, backwards: bool) -> list[Any]:
    frames, zero = len(gates), jax.numpy.int32(0)

    def step(carried: Any) -> Any:
        done, hidden, state = carried
        corner = (frames - 1 - done if backwards else done, zero, zero)
        frame = jax.lax.dynamic_slice(gates, corner, (1, *gates.shape[1:]), allow_negative_indices=False)
        state = recurrences.advance(cell, frame[0], state, weights, _IN_JAX)
        hidden = jax.lax.dynamic_update_slice(hidden, state[0][None], corner, allow_negative_indices=False)
        return done + 1, hidden, state

    start = zero, jax.numpy.zeros((frames, *state[0].shape), gates.dtype), list(state)
    _, hidden, last = jax.lax.while_loop(lambda carried: carried[0] < frames, step, start)
    return [hidden, *last]


lowerings.lower(recurrences.loop._opoverload)(jax_bridge.wrap(_loop))


@lowerings.lower(scatters.sum_at._opoverload)
def _sum_at(context: Any, places: Any, values: Any, size: int) -> Any:
    """The converter takes a custom call that is named for one of LiteRT's operators as that operator."""
    shape = lowerings.utils.numpy_array_constant(np.array([size], np.int32))
    types = lowerings.utils.node_meta_to_ir_types(context.node)
    return stablehlo.custom_call(
        types, [places, values, shape], "tfl.scatter_nd", backend_config=ir.StringAttr.get("{}")
    )


def _top(x: Tensor, k: int, axis: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Tensor, Tensor]:
    """The converter's own way ends in a sort, for which LiteRT has no kernel."""
    last = x.transpose(axis, -1)
    values, indices = tfl.topk_v2(last if largest else -last, k)
    return (values if largest else -values).transpose(axis, -1), indices.long().transpose(axis, -1)


def _select(x: Tensor, axis: int, indices: Tensor) -> Any:
    return tfl.gather(x, indices.flatten().int(), axis % x.ndim) if x.ndim else NotImplemented


BUILTINS = {aten.topk.default: _top, aten.index_select.default: _select}
