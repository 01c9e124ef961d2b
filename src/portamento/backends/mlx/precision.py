"""Keep an MLX model's arithmetic in a wider dtype than its code names."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from portamento.backends.mlx.intercept import intercepting, unheard
from portamento.backends.patches import patched
from portamento.model import CannotRun

_BITWISE = ("view", "quantize", "to_fp8")


def _rms_norm(x: Any, weight: Any, eps: float, **_: Any) -> Any:
    normalised = x * mx.rsqrt(mx.mean(x * x, axis=-1, keepdims=True) + eps)
    return normalised if weight is None else normalised * weight


def _layer_norm(x: Any, weight: Any, bias: Any, eps: float, **_: Any) -> Any:
    normalised = _rms_norm(x - mx.mean(x, axis=-1, keepdims=True), weight, eps)
    return normalised if bias is None else normalised + bias


def _rope(
    a: Any, dims: int, *, traditional: bool, base: Any, scale: float, offset: Any, freqs: Any = None, **_: Any
) -> Any:
    """`a` is (batch, ..., frames, features). `offset` is one number, or one for each item."""
    half = dims // 2
    if freqs is None:
        freqs = mx.exp(mx.arange(half, dtype=mx.float64) * (math.log(base) / half))
    starts = mx.array(offset).reshape(-1, *[1] * (a.ndim - 1))
    angles = (mx.arange(a.shape[-2], dtype=mx.float64)[:, None] + starts) * scale / freqs
    first, second = (a[..., 0:dims:2], a[..., 1:dims:2]) if traditional else (a[..., :half], a[..., half:dims])
    turned = [first * mx.cos(angles) - second * mx.sin(angles), first * mx.sin(angles) + second * mx.cos(angles)]
    joined = mx.stack(turned, axis=-1 if traditional else -2).flatten(-2)
    return mx.concatenate([joined, a[..., dims:]], axis=-1)


_IN_FLOAT64: dict[str, Callable[..., Any]] = {"rms_norm": _rms_norm, "layer_norm": _layer_norm, "rope": _rope}
"""MLX's own take float64, and compute in float32."""


@contextmanager
def widening(narrow_names: Collection[str], wide_name: str, sources: list[Any]) -> Iterator[None]:
    narrow, wide = [getattr(mx, name) for name in narrow_names], getattr(mx, wide_name)
    precise = wide == mx.float64

    def wider(value: Any) -> Any:
        if isinstance(value, mx.array):
            return value.astype(wide) if value.dtype in narrow else value
        return wide if isinstance(value, mx.Dtype) and value in narrow else value

    def checked(value: Any) -> Any:
        if precise and isinstance(value, mx.array) and value.dtype == mx.complex64:
            raise CannotRun("MLX has no complex numbers of float64's precision")
        return wider(value)

    def widened(name: str, own: Any, inner: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with unheard():
            if name in _BITWISE:
                return inner(*args, **kwargs)
            # An array that is changed in place has to stay the same object.
            kept = 1 if name == "__setitem__" or name.startswith("__i") else 0
            function = _IN_FLOAT64.get(name, inner) if precise else inner
            return tree_map(checked, function(*args[:kept], *tree_map(wider, args[kept:]), **tree_map(wider, kwargs)))

    finfo = mx.finfo
    with ExitStack() as undo:
        undo.enter_context(intercepting(widened, sources))
        if precise:
            # A floor such as `finfo(x.dtype).eps` is part of the model. If it moved, the move would pass for noise.
            limits = {"finfo": lambda dtype: finfo(mx.float32 if dtype == wide else dtype)}
            undo.enter_context(patched(mx, limits, sources))
        yield
