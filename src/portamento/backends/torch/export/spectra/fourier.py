"""The functions of `torch.fft`, with their sizes, axes and norms."""

from collections.abc import Sequence
from typing import Any

import torch

from portamento.backends.torch.export.spectra.matrices import fit, is_fixed, transform
from portamento.backends.torch.export.spectra.pairs import ComplexPair, each, real_part


def fft(input: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> ComplexPair:
    return _transform(input, n, dim, norm, inverse=False, onesided=False)


def ifft(input: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> ComplexPair:
    return _transform(input, n, dim, norm, inverse=True, onesided=False)


def rfft(input: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> ComplexPair:
    return _transform(input, n, dim, norm, inverse=False, onesided=True)


def irfft(input: Any, n: Any = None, dim: int = -1, norm: str | None = None) -> torch.Tensor:
    if n is None:
        n = 2 * (real_part(input).shape[dim] - 1)
    return _transform(input, n, dim, norm, inverse=True, onesided=True).real


def over_axes(last: Any, others: Any, input: Any, s: Any = None, dim: Any = None, norm: str | None = None) -> Any:
    """A transform of several axes: `last` along the last of them, and `others` along the rest."""
    if dim is None:
        dim = range(-len(s), 0) if s else range(real_part(input).ndim)
    axes: Sequence[int] = [dim] if isinstance(dim, int) else dim
    sizes = s or [None] * len(axes)
    steps = [(others, size, axis) for size, axis in zip(sizes[:-1], axes[:-1], strict=True)]
    # The real side comes first on the way in, and last on the way out.
    steps.insert(len(steps) if last is irfft else 0, (last, sizes[-1], axes[-1]))
    for step, size, axis in steps:
        input = step(input, None if is_fixed(size) and size == -1 else size, axis, norm)
    return input


def _transform(input: Any, n: Any, dim: int, norm: str | None, inverse: bool, onesided: bool) -> ComplexPair:
    if not real_part(input).is_floating_point():
        input = input.to(torch.get_default_dtype())
    size = real_part(input).shape[dim] if n is None else n
    if is_fixed(size) or torch.is_tensor(size):  # TorchScript's tracer can't tell a free size from a fixed one
        size = int(size)
    inputs = size // 2 + 1 if onesided and inverse else size
    outputs = size // 2 + 1 if onesided and not inverse else size
    values = each(input, lambda part: fit(part.transpose(dim, -1), inputs))
    dtype = real_part(values).dtype
    if onesided and inverse:
        # Each bin stands for its mirror image too, but for the two that are their own.
        bins = torch.arange(inputs)
        counts = 1 + ((bins > 0) & (2 * bins < size)).to(dtype)
        values = each(values, lambda part: part * counts)
    result = transform(values, inputs, outputs, size, inverse)
    if norm == "ortho" or inverse != (norm == "forward"):
        count = torch.full((1,), size, dtype=dtype)
        result = result.map(lambda part: part / (count.sqrt() if norm == "ortho" else count))
    return result.map(lambda part: part.transpose(dim, -1))
