"""Discrete Fourier transforms of a fixed size, as matrix products. One of a free size is left to the converter."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from portamento.backends.torch.export.spectra.constants import constant, roots_of_unity
from portamento.backends.torch.export.spectra.pairs import Pair, multiply, product

LARGEST_MATRIX = 1024
"""A longer transform is made of two shorter ones, which are smaller to store and round less."""
LARGEST_FACTOR = 4096


def fft(input: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> Pair:
    return _transform(input, n, dim, norm, inverse=False, onesided=False)


def ifft(input: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> Pair:
    return _transform(input, n, dim, norm, inverse=True, onesided=False)


def rfft(input: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> Pair:
    return _transform(input, n, dim, norm, inverse=False, onesided=True)


def irfft(input: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> torch.Tensor:
    if n is None:
        n = 2 * (_real(input).shape[dim] - 1)
    signal = _transform(input, n, dim, norm, inverse=True, onesided=True)
    return signal if signal is NotImplemented else signal.real


def over_axes(last: Any, others: Any, input: Any, s: Any = None, dim: Any = None, norm: str | None = None) -> Any:
    """A transform of several axes: `last` along the last of them, and `others` along the rest."""
    if dim is None:
        dim = range(-len(s), 0) if s else range(_real(input).ndim)
    axes: Sequence[int] = [dim] if isinstance(dim, int) else dim
    sizes = s or [None] * len(axes)
    steps = [(others, size, axis) for size, axis in zip(sizes[:-1], axes[:-1], strict=True)]
    # The real side comes first on the way in, and last on the way out.
    steps.insert(len(steps) if last is irfft else 0, (last, sizes[-1], axes[-1]))
    for transform, size, axis in steps:
        input = transform(input, None if is_fixed(size) and size == -1 else size, axis, norm)
        if input is NotImplemented:
            break
    return input


def is_fixed(size: Any) -> bool:
    return isinstance(size, (int, torch.SymInt)) and is_concrete_int(size)


def fit(values: torch.Tensor, length: Any) -> torch.Tensor:
    """Cut the last axis to a length, or fill it up with zeros."""
    if is_fixed(length) and is_fixed(values.shape[-1]):
        missing = int(length) - int(values.shape[-1])
        return F.pad(values, (0, missing)) if missing > 0 else values[..., :length]
    # Asking which is longer would tie the graph to the example's answer.
    zeros = values.new_zeros((*values.shape[:-1], length))
    return torch.cat([values, zeros], dim=-1)[..., :length]


def mirror_weights(size: int) -> np.ndarray:
    """How many bins of the whole spectrum each bin of a real signal's half stands for."""
    bins = np.arange(size // 2 + 1)
    return np.where((bins == 0) | (2 * bins == size), 1.0, 2.0)


def _real(value: Any) -> torch.Tensor:
    return value.real if isinstance(value, Pair) else value


def _each(value: Any, function: Any) -> Any:
    return value.map(function) if isinstance(value, Pair) else function(value)


def _transform(input: Any, n: Any, dim: int, norm: str | None, inverse: bool, onesided: bool) -> Pair:
    given = _real(input).shape[dim]
    size = given if n is None else n
    if isinstance(size, torch.SymInt) and not is_fixed(size):
        return NotImplemented
    size = int(size)
    if size // _factor(size) > LARGEST_FACTOR or not _real(input).is_floating_point():
        return NotImplemented
    weights = mirror_weights(size) if onesided and inverse else np.ones(size)
    if norm == "ortho":
        weights /= math.sqrt(size)
    elif inverse != (norm == "forward"):
        weights /= size
    outputs = size // 2 + 1 if onesided and not inverse else size
    values = _each(input, lambda part: fit(part.transpose(dim, -1), len(weights)))
    if size > LARGEST_MATRIX and _factor(size) > 1:
        gains = constant(weights, _real(input).dtype)
        values = _each(values, lambda part: fit(part * gains, size))
        result = _in_two_steps(values, size, inverse).map(lambda part: part[..., :outputs])
    else:
        result = _times(values, weights[:, None] * _roots(len(weights), outputs, size, inverse))
    return result.map(lambda part: part.transpose(dim, -1))


def _factor(size: int) -> int:
    return next(factor for factor in range(math.isqrt(size), 0, -1) if size % factor == 0)


def _roots(rows: int, columns: int, size: int, inverse: bool) -> np.ndarray:
    roots = roots_of_unity(rows, columns, size)
    return roots.conj() if inverse else roots


def _stored(values: np.ndarray, like: Any) -> Pair:
    return Pair(values.real, values.imag).map(lambda part: constant(part, _real(like).dtype))


def _times(values: Any, matrix: np.ndarray) -> Pair:
    return product(torch.matmul, (values, _stored(matrix, values)))


def _in_two_steps(values: Any, size: int, inverse: bool) -> Pair:
    """Cooley and Tukey's: fold the signal into a table, and transform its columns and then its rows."""
    rows = _factor(size)
    columns = size // rows
    shape = _real(values).shape
    table = _each(values, lambda part: part.reshape(-1, rows, columns).transpose(1, 2))
    table = _times(table, _roots(rows, rows, rows, inverse))
    table = multiply(table, _stored(_roots(columns, rows, size, inverse), table))
    table = _times(table.map(lambda part: part.transpose(1, 2)), _roots(columns, columns, columns, inverse))
    return table.map(lambda part: part.transpose(1, 2).reshape(shape))
