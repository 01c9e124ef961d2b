"""The arithmetic of a merge, a block of rows at a time, in float64."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from portamento.errors import PortamentoError
from portamento.tensors import Array, Streamed, Tensor, ops
from portamento.tensors.dtypes import FLOAT32, FLOAT64, DType
from portamento.tensors.tensor import Summed


@dataclass(frozen=True)
class LowRank:
    """scale * up @ down, for a weight of shape (outputs, inputs), where a conv's inputs take in its kernel."""

    down: Tensor
    """(rank, inputs)"""
    up: Tensor
    """(outputs, rank)"""
    scale: float
    transposed: bool = False
    """The weight is stored as (inputs, outputs), as an embedding is."""
    magnitude: Tensor | None = None
    """DoRA's: the length that each output's weights then get."""
    gains: Tensor | None = None
    """AdaLoRA's: one for each rank."""


def _wide(tensor: Tensor) -> Array:
    return tensor.read().astype(FLOAT64)


def _dtype_for(weight: Tensor) -> DType:
    """Never half precision, whose steps are larger than much of an adapter's change."""
    return FLOAT64 if weight.dtype == FLOAT64 else FLOAT32


def _finite(values: Array, dtype: DType, name: str) -> Array:
    with np.errstate(over="ignore"):
        rounded = values.astype(dtype).reshape(-1)
    if not np.isfinite(rounded).all():
        raise PortamentoError(
            f"with the adapter, {name} has values that are NaN or infinite",
            "Did its training diverge? Try an earlier checkpoint.",
        )
    return rounded


def _factors(update: LowRank) -> tuple[Array, Array]:
    """Their product has the weight's layout."""
    rank = update.down.shape[0]
    down = _wide(update.down).reshape(rank, math.prod(update.down.shape[1:]))
    up = _wide(update.up).reshape(update.up.shape[0], rank)
    if update.gains is not None:
        down *= _wide(update.gains).reshape(rank, 1)
    left, right = map(np.ascontiguousarray, (down.T, up.T) if update.transposed else (up, down))
    return left, right


def _term_sizes(weight: Tensor, update: LowRank) -> Array:
    left, right = (np.abs(factor).astype(FLOAT32) for factor in _factors(update))
    return np.asarray(np.abs(weight.read().astype(FLOAT32)) + abs(update.scale) * (left @ right).reshape(weight.shape))


def _sums(weight: Tensor, update: LowRank) -> Iterator[tuple[slice, Array]]:
    left, right = _factors(update)
    start = 0
    for block in ops.row_blocks(weight):
        rows = slice(start, start + len(block))
        start = rows.stop
        with np.errstate(all="ignore"):
            total = block.astype(FLOAT64) + update.scale * (left[rows] @ right)
        yield rows, total


def merged(weight: Tensor, update: LowRank, name: str) -> Tensor:
    dtype = _dtype_for(weight)

    def blocks() -> Iterator[Array]:
        magnitude = None if update.magnitude is None else _wide(update.magnitude).reshape(-1)
        if magnitude is not None and update.transposed:  # an output's weights are then a column
            columns = np.sqrt(sum(np.square(total).sum(axis=0) for _, total in _sums(weight, update)))
        for rows, total in _sums(weight, update):
            with np.errstate(all="ignore"):
                if magnitude is not None and update.transposed:
                    total *= magnitude / columns
                elif magnitude is not None:
                    total *= (magnitude[rows] / np.linalg.norm(total, axis=1))[:, None]
            yield _finite(total, dtype, name)

    return Summed(Streamed(weight.shape, dtype, blocks, weight), partial(_term_sizes, weight, update))


def shifted(bias: Tensor, shift: Tensor, scale: float, name: str) -> Tensor:
    dtype = _dtype_for(bias)
    return Streamed(bias.shape, dtype, lambda: iter([_finite(_wide(bias) + scale * _wide(shift), dtype, name)]))


def with_rows(weight: Tensor, indices: Sequence[int], values: Tensor, name: str) -> Tensor:
    dtype = _dtype_for(weight)

    def blocks() -> Iterator[Array]:
        places, new = np.array(indices), _wide(values)
        start = 0
        for block in ops.row_blocks(weight):
            rows = block.astype(FLOAT64)
            inside = (places >= start) & (places < start + len(rows))
            rows[places[inside] - start] = new[inside]
            start += len(rows)
            yield _finite(rows, dtype, name)

    return Streamed(weight.shape, dtype, blocks, weight)


def same_values(first: Tensor, second: Tensor) -> bool:
    if first is second:
        return True
    if first.shape != second.shape:
        return False
    pairs = zip(ops.even_blocks(first), ops.even_blocks(second), strict=True)
    return all(np.array_equal(a.astype(FLOAT64), b.astype(FLOAT64)) for a, b in pairs)
