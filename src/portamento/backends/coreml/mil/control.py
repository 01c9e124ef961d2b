"""Loops and branches, and the operators with which a loop keeps its results.

A list is a vector of objects, each an array or None. Like any value, it is never changed once it is made.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from portamento.tensors import Array

Body = Callable[[Sequence[Array]], list[Array]]
"""A block, from its inputs to its outputs."""

_UPDATES = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "max": np.maximum,
    "min": np.minimum,
}


def while_loop(condition: Body, body: Body, /, loop_vars: Array | list[Array]) -> list[Array]:
    carried = loop_vars if isinstance(loop_vars, list) else [loop_vars]
    while condition(carried)[0].item():
        carried = body(carried)
    return carried


def cond(if_true: Body, if_false: Body, /, pred: Array) -> list[Array]:
    return if_true(()) if pred.item() else if_false(())


def _scattered(data: Array, index: tuple[Any, ...], updates: Array, mode: str) -> Array:
    result = data.copy()
    if mode == "update":
        result[index] = updates
    else:
        _UPDATES[mode].at(result, index, updates)
    return result


def scatter(
    data: Array, indices: Array, updates: Array, axis: int = 0, mode: str = "add", validate_indices: bool = False
) -> Array:
    return _scattered(data, (*[slice(None)] * int(axis % data.ndim), indices), updates, mode)


def scatter_nd(data: Array, indices: Array, updates: Array, mode: str = "add", validate_indices: bool = False) -> Array:
    return _scattered(data, tuple(np.moveaxis(indices, -1, 0)), updates, mode)


def scatter_along_axis(
    data: Array, indices: Array, updates: Array, axis: int = 0, mode: str = "add", validate_indices: bool = False
) -> Array:
    index: list[Array] = list(np.indices(indices.shape, sparse=True))
    index[axis] = indices
    return _scattered(data, tuple(index), updates, mode)


def make_list(init_length: int = 1, dynamic_length: bool = True, elem_shape: Any = (), dtype: str = "fp32") -> Array:
    return np.full(np.asarray(init_length).item(), None)


def list_scatter(ls: Array, indices: Array, value: Array) -> Array:
    """The list grows to hold them."""
    result = np.append(ls, np.full(max(int(indices.max(initial=-1)) + 1 - len(ls), 0), None))
    for index, item in zip(indices.tolist(), value, strict=True):
        result[index] = np.asarray(item)
    return result


def list_read(ls: Array, index: Array) -> Array:
    item = ls[index.item()]
    if item is None:
        raise ValueError(f"item {index.item()} of the list was never written")
    return np.asarray(item)


WITH_BLOCKS: dict[str, Callable[..., list[Array]]] = {"cond": cond, "while_loop": while_loop}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{one.__name__: one for one in (list_read, list_scatter, make_list, scatter, scatter_along_axis, scatter_nd)},
    "list_gather": lambda ls, indices: np.stack([list_read(ls, index) for index in indices]),
    "list_length": lambda ls: np.array(len(ls)),
    "list_write": lambda ls, index, value: list_scatter(ls, index.reshape(1), value[None]),
}
