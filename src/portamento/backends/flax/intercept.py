"""Give a Flax model its random numbers from `Draws`, and widen the dtypes that its code names.

JAX has no means to intercept a call, so its functions are replaced while the model runs.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import io_callback

from portamento.backends.patches import float32_limits, other_noise, patched
from portamento.model import Overrides
from portamento.model.randomness import Distribution, Draws
from portamento.tensors import Array, Shape

# What is compiled while functions are replaced must never be used for the caller's own calls, nor theirs for ours.
_COMPILED_FOR = jax.make_user_context(None)
_NOT_SAMPLERS = ("key", "key_data", "key_dtype", "key_impl", "wrap_key_data", "PRNGKey", "split", "fold_in", "clone")
_SAMPLERS = {
    name: function
    for name, function in vars(jax.random).items()
    if callable(function) and not isinstance(function, type) and not name.startswith("_") and name not in _NOT_SAMPLERS
}


class _Call:
    """One call's noise. A key that is used twice gives the same numbers twice, as it would without us."""

    def __init__(self, precise: bool) -> None:
        self.precise = precise
        self._draws = Draws()
        self._by_key: dict[tuple[bytes, Distribution, Shape], Array] = {}

    def draw(self, distribution: Distribution, shape: Shape, key: Any) -> Array:
        request = np.asarray(key).tobytes(), distribution, shape
        if request not in self._by_key:
            self._by_key[request] = self._draws.draw(distribution, shape)
        return self._by_key[request]


# Compiled code outlives a call, so it looks up the call in hand.
_calls: list[_Call] = []


def _noise(distribution: Distribution, key: Any, shape: Any, dtype: Any) -> Any:
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    dtype = jax.dtypes.canonicalize_dtype(dtype or float)
    data = jax.random.key_data(key) + 0  # under jit, the sum is traced even where the key is not
    # vmap takes no ordered callback.
    if type(data).__name__ == "BatchTracer" or not jnp.issubdtype(dtype, jnp.floating):
        return _unsupplied(distribution, key, shape, dtype)

    def draw(data: Any) -> Array:
        return _calls[-1].draw(distribution, shape, data)

    if isinstance(data, jax.core.Tracer):
        return io_callback(draw, jax.ShapeDtypeStruct(shape, np.float32), data, ordered=True).astype(dtype)
    jax.effects_barrier()
    return jnp.asarray(draw(data), dtype)


def _normal(key: Any, shape: Any = (), dtype: Any = None, **_: Any) -> Any:
    return _noise("normal", key, shape, dtype)


def _uniform(key: Any, shape: Any = (), dtype: Any = None, minval: Any = 0.0, maxval: Any = 1.0, **_: Any) -> Any:
    return minval + (maxval - minval) * _noise("uniform", key, shape, dtype)


def _bernoulli(key: Any, p: Any = 0.5, shape: Any = None, *_: Any, **__: Any) -> Any:
    return _noise("uniform", key, jnp.shape(p) if shape is None else shape, np.float32) < p


def _unsupplied(name: str, *args: Any, **kwargs: Any) -> Any:
    """Every run has the same keys, but JAX makes other numbers from them in float64."""
    if _calls[-1].precise:
        raise other_noise()
    return _SAMPLERS[name](*args, **kwargs)


def _method(sampler: Callable[..., Any]) -> Callable[..., Any]:
    return lambda rngs, *args, **kwargs: sampler(rngs(), *args, **kwargs)


@contextmanager
def intercepted(overrides: Overrides, narrow: Collection[str], sources: list[Any]) -> Iterator[Callable[[], bool]]:
    """Around one call. `sources` are the model's own Python modules."""
    samplers: dict[str, Any] = {name: partial(_unsupplied, name) for name in _SAMPLERS}
    samplers |= {"normal": _normal, "uniform": _uniform, "bernoulli": _bernoulli}
    with ExitStack() as undo:
        _calls.append(_Call(overrides.precise))
        undo.callback(_calls.pop)
        undo.enter_context(_COMPILED_FOR(frozenset(narrow)))
        undo.enter_context(patched(jax.random, samplers, sources))
        for kind in (nnx.Rngs, nnx.RngStream):
            methods = {name: _method(sampler) for name, sampler in samplers.items() if name in vars(kind)}
            undo.enter_context(patched(kind, methods))
        if overrides.dtype:
            wider = dict.fromkeys(narrow, getattr(jnp, overrides.dtype.name))
            if overrides.precise:
                wider |= {"complex64": jnp.complex128, "finfo": float32_limits(jnp.finfo, np.float32)}
            undo.enter_context(patched(jnp, wider, sources))
        yield lambda: False  # JAX has no generator of its own, and `_unsupplied` refuses at once
        jax.effects_barrier()
