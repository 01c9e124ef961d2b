"""What each of torch's functions does to pairs, by its name.

A rule gets the function that was called, and its arguments with a `Pair` for each complex one. It may answer
`NotImplemented`, which leaves the call to the converter.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_map

from portamento.backends.torch.export.spectra import fourier, pairs, stft
from portamento.backends.torch.export.spectra.constants import constant, untraced
from portamento.backends.torch.export.spectra.pairs import ComplexPair, as_pair, each, real_part

Function = Callable[..., Any]


def _on_part(part: str, function: Function, args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map(
        lambda value: getattr(value, part) if isinstance(value, ComplexPair) else value, (args, kwargs)
    )
    return function(*args, **kwargs)


def _on_real_part(function: Function, *args: Any, **kwargs: Any) -> Any:
    return _on_part("real", function, args, kwargs)


def _on_each_part(function: Function, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
        return NotImplemented
    real = _on_part("real", function, args, kwargs)
    imag = _on_part("imag", function, args, kwargs)
    return tree_map(lambda first, second: None if first is None else ComplexPair(first, second), real, imag)


def _shaped_as(function: Function, input: Any, other: Any) -> Any:
    return each(input, lambda part: function(part, real_part(other)))


def _join(function: Function, tensors: Any, *args: Any, **kwargs: Any) -> ComplexPair:
    return _on_each_part(function, [as_pair(tensor) for tensor in tensors], *args, **kwargs)


def _where(function: Function, *args: Any, **kwargs: Any) -> ComplexPair:
    if function is torch.where:
        condition, *values = args
    else:  # the method, whose tensor is the first choice
        first, condition, *rest = args
        values = [first, *rest]
    return _on_each_part(torch.where, condition, *map(as_pair, values), **tree_map(as_pair, kwargs))


def _fill(function: Function, input: ComplexPair, place: Any, value: Any) -> Any:
    return _on_each_part(function, input, place, as_pair(value))


def _pad(function: Function, input: ComplexPair, pad: Any, mode: str = "constant", value: Any = None) -> ComplexPair:
    return _on_each_part(function, input, pad, mode, as_pair(value) if value else None)


def _product(function: Function, input: Any, other: Any) -> ComplexPair:
    return pairs.product(function, (input, other))


def _einsum(function: Function, equation: str, *operands: Any) -> ComplexPair:
    return pairs.product(partial(function, equation), operands[0] if isinstance(operands[0], list) else operands)


def _layer(function: Function, input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any) -> ComplexPair:
    result = pairs.product(lambda values, weights: function(values, weights, None, *args, **kwargs), (input, weight))
    if bias is None:
        return result
    spatial_axes = real_part(weight).ndim - 2
    return pairs.add(result, as_pair(bias).map(lambda part: part.reshape(-1, *[1] * spatial_axes)))


def _norm(function: Function, input: ComplexPair, *args: Any, **kwargs: Any) -> torch.Tensor:
    order = args[0] if args else kwargs.get("ord", kwargs.get("p"))
    from_singular_values = order == "nuc" or (function is torch.linalg.norm and order in (2, -2))
    if from_singular_values:
        return NotImplemented
    return function(pairs.magnitude(input), *args, **kwargs)


def _cast(function: Function, input: Any, *args: Any, **kwargs: Any) -> Any:
    """To a type or to another tensor's. Every tensor is on the CPU already."""
    given = (*args, *kwargs.values())
    asked = [_dtype(value) for value in given if isinstance(value, (torch.dtype, torch.Tensor, ComplexPair))]
    if not asked:
        return input
    if asked[0].is_complex:
        return as_pair(input).map(lambda part: part.to(asked[0].to_real()))
    return input.real.to(asked[0])


def _dtype(value: Any) -> torch.dtype:
    if isinstance(value, ComplexPair):
        return value.real.dtype.to_complex()
    return value if isinstance(value, torch.dtype) else value.dtype


def _real_factory(function: Function, *args: Any, **kwargs: Any) -> Any:
    """One that makes real values, such as zeros, whatever their type."""
    dtype = kwargs.get("dtype")
    if dtype is None:
        return as_pair(_on_real_part(function, *args, **kwargs))
    made = _on_real_part(function, *args, **(kwargs | {"dtype": dtype.to_real()}))
    return as_pair(made) if dtype.is_complex else made


def _window(function: Function, *args: Any, **kwargs: Any) -> torch.Tensor:
    if any(isinstance(value, (torch.SymInt, torch.Tensor)) for value in (*args, *kwargs.values())):
        return NotImplemented
    return constant(untraced(lambda: function(*args, **kwargs)))


def _named(names: str, rule: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), rule)


def _instead(names: str, replacement: Function) -> dict[str, Function]:
    return _named(names, lambda function, *args, **kwargs: replacement(*args, **kwargs))


def _transforms(name: str, last: Function, others: Function) -> dict[str, Function]:
    def over_two(input: Any, s: Any = None, dim: Any = (-2, -1), norm: str | None = None) -> Any:
        return fourier.over_axes(last, others, input, s, dim, norm)

    over_any = partial(fourier.over_axes, last, others)
    return _instead(f"fft_{name}", last) | _instead(f"fft_{name}2", over_two) | _instead(f"fft_{name}n", over_any)


ALWAYS: dict[str, Function] = {
    **_instead("stft", stft.stft),
    **_transforms("fft", fourier.fft, fourier.fft),
    **_transforms("ifft", fourier.ifft, fourier.ifft),
    **_transforms("rfft", fourier.rfft, fourier.fft),
    **_transforms("irfft", fourier.irfft, fourier.ifft),
    **_named("hann_window hamming_window blackman_window bartlett_window kaiser_window", _window),
    **_instead("complex", pairs.from_parts),
    **_instead("polar", pairs.polar),
    **_instead("view_as_complex", lambda input: ComplexPair(input[..., 0], input[..., 1])),
    **_instead("cfloat", lambda input: as_pair(input).map(torch.Tensor.float)),
    **_instead("atan2 arctan2", pairs.atan2),
    **_instead("hypot", pairs.hypot),
}
"""These apply to real arguments too."""

_LINEAR = """
    view reshape flatten unflatten squeeze unsqueeze permute transpose swapaxes swapdims movedim moveaxis t T mT
    contiguous clone detach data cpu resolve_conj resolve_neg expand broadcast_to repeat tile repeat_interleave
    getitem narrow select index_select gather take_along_dim split split_with_sizes tensor_split chunk unbind
    unfold fold flip roll fft_fftshift fft_ifftshift diagonal diag_embed tril triu trace
    sum mean cumsum neg negative
"""

ON_COMPLEX: dict[str, Function] = {
    **_named(_LINEAR, _on_each_part),
    **_named("shape size dim ndim numel len device is_cuda layout requires_grad is_contiguous", _on_real_part),
    **_named("view_as reshape_as expand_as", _shaped_as),
    **_named("cat concat concatenate stack hstack vstack", _join),
    **_named("where", _where),
    **_named("masked_fill setitem", _fill),
    **_named("pad", _pad),
    **_named("matmul mm bmm mv dot outer", _product),
    **_named("einsum", _einsum),
    **_named("linear conv1d conv2d conv_transpose1d conv_transpose2d", _layer),
    **_named("norm linalg_norm linalg_vector_norm", _norm),
    **_named("to type type_as", _cast),
    **_named("zeros ones empty eye zeros_like ones_like empty_like new_zeros new_ones new_empty", _real_factory),
    **_instead("dtype", _dtype),
    **_instead("is_complex", lambda input: True),
    **_instead("is_floating_point", lambda input: False),
    **_instead("real", lambda input: input.real),
    **_instead("imag", lambda input: input.imag),
    **_instead("view_as_real", lambda input: torch.stack([input.real, input.imag], dim=-1)),
    **_instead("zero", lambda input: input.map(torch.zeros_like)),
    **_instead("copy", lambda input, other: as_pair(other)),
    **_instead("add", pairs.add),
    **_instead("sub subtract", pairs.subtract),
    **_instead("mul multiply", pairs.multiply),
    **_instead("div divide truediv true_divide", pairs.divide),
    **_instead("reciprocal", pairs.reciprocal),
    **_instead("conj conj_physical", pairs.conjugate),
    **_instead("mH H adjoint", lambda input: pairs.conjugate(input).map(lambda part: part.transpose(-2, -1))),
    **_instead("abs absolute", pairs.magnitude),
    **_instead("angle", pairs.angle),
    **_instead("sgn", pairs.sign),
    **_instead("exp", pairs.exp),
    **_instead("log", pairs.log),
    **_instead("pow", pairs.power),
    **_instead("square", lambda input: pairs.power(input, 2)),
    **_instead("sqrt", lambda input: pairs.power(input, 0.5)),
    **_instead("istft", stft.istft),
}
