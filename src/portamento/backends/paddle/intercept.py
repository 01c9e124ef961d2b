"""Give a Paddle model its random numbers from `Draws`, and widen the dtypes that its code names.

Paddle has no means to intercept a call, so its functions are replaced while the model runs.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import paddle

from portamento.backends.patches import SEED, float32_limits, patched
from portamento.model.randomness import Distribution, Draws

_TAKE_A_DTYPE = (
    *("cast", "to_tensor", "arange", "linspace", "logspace", "eye", "sum", "cumsum"),
    *(f"{fill}{like}" for fill in ("zeros", "ones", "full", "empty") for like in ("", "_like")),
    *("randn", "rand", "standard_normal", "uniform"),
)
_CASTING_METHODS = ("astype", "cast", "to", "sum", "cumsum")
_NAMED_CASTS = {"float": "float32", "half": "float16", "bfloat16": "bfloat16"}


@contextmanager
def _generators_kept() -> Iterator[None]:
    with ExitStack() as undo:
        for device in {"cpu", paddle.get_device()}:
            undo.callback(paddle.set_rng_state, paddle.get_rng_state(device), device)
        yield


class _Noise:
    """Each sampler takes what Paddle's own gave, for its shape and dtype, and then the call's arguments."""

    def __init__(self) -> None:
        self._draws = Draws()
        self._inside = False

    def _draw(self, distribution: Distribution, like: Any) -> Any:
        return paddle.to_tensor(self._draws.draw(distribution, tuple(like.shape)), place=like.place).astype(like.dtype)

    def randn(self, like: Any, *_: Any, **__: Any) -> Any:
        return self._draw("normal", like)

    def rand(self, like: Any, *_: Any, **__: Any) -> Any:
        return self._draw("uniform", like)

    def normal(self, like: Any, mean: Any = 0.0, std: Any = 1.0, *_: Any, **__: Any) -> Any:
        return mean + std * self._draw("normal", like)

    def gaussian(self, like: Any, shape: Any = None, mean: Any = 0.0, std: Any = 1.0, *_: Any, **__: Any) -> Any:
        return self.normal(like, mean, std)

    def uniform(
        self, like: Any, shape: Any, dtype: Any = None, min: Any = -1.0, max: Any = 1.0, *_: Any, **__: Any
    ) -> Any:
        return min + (max - min) * self._draw("uniform", like)

    def bernoulli(self, like: Any, x: Any, p: Any = None, *_: Any, **__: Any) -> Any:
        return (self._draw("uniform", like) < (x if p is None else p)).astype(like.dtype)

    def normal_(self, like: Any, x: Any, mean: Any = 0.0, std: Any = 1.0, *_: Any, **__: Any) -> Any:
        return paddle.assign(self.normal(like, mean, std), x)

    def uniform_(self, like: Any, x: Any, min: Any = 0.0, max: Any = 1.0, *_: Any, **named: Any) -> Any:
        return paddle.assign(self.uniform(like, None, None, named.get("from", min), named.get("to", max)), x)

    def bernoulli_(self, like: Any, x: Any, p: Any = 0.5, *_: Any, **__: Any) -> Any:
        return paddle.assign(self.bernoulli(like, x, p), x)

    def in_place_of(self, original: Callable[..., Any], sampler: Callable[..., Any]) -> Callable[..., Any]:
        def sample(*args: Any, **kwargs: Any) -> Any:
            if self._inside:  # Paddle's samplers call one another
                return original(*args, **kwargs)
            self._inside = True
            try:
                with _generators_kept():
                    like = original(*args, **kwargs)
            finally:
                self._inside = False
            return sampler(like, *args, **kwargs)

        return sample

    def dropout(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def dropout(
            x: Any,
            p: Any = 0.5,
            axis: Any = None,
            training: bool = True,
            inplace: bool = False,
            mode: str = "upscale_in_train",
            name: str | None = None,
        ) -> Any:
            if not (training and 0 < p < 1):
                return original(x, p, axis, training, mode=mode)
            varying = range(x.ndim) if axis is None else np.atleast_1d(axis) % x.ndim
            shape = tuple(size if index in varying else 1 for index, size in enumerate(x.shape))
            kept = paddle.to_tensor(self._draws.draw("uniform", shape) < 1 - p, place=x.place).astype(x.dtype)
            result = x * kept / (1 - p) if mode == "upscale_in_train" else x * kept
            return paddle.assign(result, x) if inplace else result

        def either_spelling(*args: Any, **kwargs: Any) -> Any:
            # Before Paddle 3.2 it had no `inplace`, and `mode` came in that place.
            if len(args) > 4 and isinstance(args[4], str):
                args = (*args[:4], False, *args[4:])
            return dropout(*args, **{"x" if key == "input" else key: value for key, value in kwargs.items()})

        return either_spelling


def _next_number() -> int:
    """Paddle's states can't be compared, so a generator is known by what it gives next."""
    with _generators_kept():
        return int(paddle.randint(2**31 - 1, shape=[]))


@contextmanager
def shared_noise(sources: list[Any]) -> Iterator[Callable[[], bool]]:
    """Around one call. Afterwards Paddle's generators are where they were."""
    noise = _Noise()
    own = ("randn", "rand", "normal", "gaussian", "uniform", "bernoulli", "normal_", "uniform_", "bernoulli_")
    samplers = {name: getattr(noise, name) for name in own}
    samplers |= {"standard_normal": noise.randn, "randn_like": noise.randn, "rand_like": noise.rand}
    library, functional = paddle.tensor.random, paddle.nn.functional
    replacements = {
        name: noise.in_place_of(getattr(library, name), sampler)
        for name, sampler in samplers.items()
        if hasattr(library, name)
    }
    with _generators_kept():
        paddle.seed(SEED)
        first = _next_number()
        with (
            patched(library, replacements, [paddle, paddle.tensor, paddle.Tensor, *sources]),
            patched(functional, {"dropout": noise.dropout(functional.dropout)}, [functional.common, *sources]),
        ):
            yield lambda: _next_number() != first


def _dtype_name(value: Any) -> str:
    if isinstance(value, (str, np.dtype, paddle.dtype)):
        return str(value).removeprefix("paddle.")
    return value.__name__ if isinstance(value, type) else ""


@contextmanager
def widening(narrow: Collection[str], wide: str, sources: list[Any]) -> Iterator[None]:
    astype = paddle.Tensor.astype

    def wider(value: Any) -> Any:
        return wide if _dtype_name(value) in narrow else value

    def widened(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*map(wider, args), **{key: wider(value) for key, value in kwargs.items()})
            # `to_tensor` keeps an array's own dtype.
            still_narrow = isinstance(result, paddle.Tensor) and _dtype_name(result.dtype) in narrow
            return astype(result, wide) if still_narrow else result

        return call

    def cast(tensor: Any) -> Any:
        return astype(tensor, wide)

    functions = {name: widened(getattr(paddle, name)) for name in _TAKE_A_DTYPE}
    methods = {name: widened(getattr(paddle.Tensor, name)) for name in _CASTING_METHODS}
    methods |= {name: cast for name, dtype in _NAMED_CASTS.items() if dtype in narrow and hasattr(paddle.Tensor, name)}
    softmaxes = {name: widened(getattr(paddle.nn.functional, name)) for name in ("softmax", "log_softmax")}
    if wide == "float64":
        functions["finfo"] = float32_limits(paddle.finfo, paddle.float32)
    with ExitStack() as undo:
        undo.callback(paddle.set_default_dtype, paddle.get_default_dtype())
        paddle.set_default_dtype(wide)
        undo.enter_context(patched(paddle, functions, sources))
        undo.enter_context(patched(paddle.Tensor, methods))
        undo.enter_context(patched(paddle.nn.functional, softmaxes, sources))
        yield
