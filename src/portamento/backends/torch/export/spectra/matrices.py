"""Three ways to a discrete Fourier transform of the last axis by matrix products. None of them divides by the size."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx.experimental.symbolic_shapes import is_concrete_int

from portamento.backends.torch.export.spectra.constants import constant, roots_of_unity
from portamento.backends.torch.export.spectra.pairs import ComplexPair, conjugate, each, multiply, product, real_part

LARGEST_MATRIX = 1024
"""A longer transform is made of shorter ones, which are smaller to store and round less."""
_HEX_DIGITS = 6  # of a sample's index: 17 minutes at 16 kHz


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


def transform(values: Any, inputs: Any, outputs: Any, size: Any, inverse: bool) -> ComplexPair:
    """The first `outputs` bins, where all but the `inputs` that `values` has are zero."""
    if is_fixed(size) and size <= LARGEST_MATRIX:
        return _times(values, _roots(inputs, outputs, size, inverse, values))
    if is_fixed(size) and size // _factor(size) <= LARGEST_MATRIX:
        whole = each(values, lambda part: fit(part, size))
        result = _in_two_steps(whole, _factor(size), size // _factor(size), inverse)
    else:
        result = _as_convolution(values, size, inverse)
    return result.map(lambda part: fit(part, outputs))


def _factor(size: int) -> int:
    return next(factor for factor in range(math.isqrt(size), 0, -1) if size % factor == 0)


def _times(values: Any, matrix: ComplexPair) -> ComplexPair:
    return product(torch.matmul, (values, matrix))


def _roots(rows: Any, columns: Any, size: Any, inverse: bool, like: Any) -> ComplexPair:
    if not is_fixed(size):
        return _on_circle(torch.arange(rows)[:, None] * torch.arange(columns), size, inverse, like)
    roots = roots_of_unity(rows, columns, size)
    parts = ComplexPair(roots.real, -roots.imag if inverse else roots.imag)
    return parts.map(lambda part: constant(part, real_part(like).dtype))


def _on_circle(steps: torch.Tensor, size: Any, inverse: bool, like: Any) -> ComplexPair:
    """Whole turns are taken off while the steps are integers. Small angles round least, so they are put around 0."""
    period = torch.full((1,), size, dtype=torch.int64)
    half = period // 2
    dtype = real_part(like).dtype
    turns = ((steps + half) % period - half).to(dtype) / period.to(dtype)
    angles = turns * (math.tau if inverse else -math.tau)
    return ComplexPair(torch.cos(angles), torch.sin(angles))


def _in_two_steps(values: Any, rows: Any, columns: int, inverse: bool) -> ComplexPair:
    """Cooley and Tukey's: fold the signal into a table, and transform its columns and then its rows."""
    leading = real_part(values).shape[:-1]
    table = each(values, lambda part: part.reshape(-1, rows, columns).transpose(1, 2))
    table = _times(table, _roots(rows, rows, rows, inverse, values))
    table = multiply(table, _roots(columns, rows, rows * columns, inverse, values))
    table = _times(table.map(lambda part: part.transpose(1, 2)), _roots(columns, columns, columns, inverse, values))
    return table.map(lambda part: part.transpose(1, 2).reshape(*leading, rows * columns))


def _as_convolution(values: Any, size: Any, inverse: bool) -> ComplexPair:
    """Bluestein's, for a size that is free or has no small factors. Only the first `size` results mean anything."""
    columns = LARGEST_MATRIX // 2
    rows = 2 * size // columns + 2
    padded = rows * columns
    index = torch.arange(padded)
    chirp = _on_circle(_square(torch.minimum(index, padded - index), 2 * size), 2 * size, inverse, values)
    signal = multiply(each(values, lambda part: fit(part, padded)), chirp)
    spectra = [_in_two_steps(operand, rows, columns, inverse=False) for operand in (signal, conjugate(chirp))]
    convolved = _in_two_steps(multiply(*spectra), rows, columns, inverse=True)
    return multiply(convolved, chirp).map(lambda part: part / padded)


def _square(numbers: torch.Tensor, modulus: Any) -> torch.Tensor:
    """A digit at a time: Core ML's integers have 32 bits, which the square of 3 seconds of samples would pass."""
    period = torch.full((1,), modulus, dtype=torch.int64)
    square = torch.zeros_like(numbers)
    for place in reversed(range(_HEX_DIGITS)):
        digits = numbers // 16**place
        if place < _HEX_DIGITS - 1:
            digits = digits % 16
        square = (16 * square + numbers * digits) % period
    return square
