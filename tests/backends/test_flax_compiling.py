"""How often a Flax model is compiled, and that what is shared between runs hides nothing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from live_models import X, build, chain, linear, runner_of, tapped
from support import close

from portamento.backends.flax import compiling
from portamento.model import PLAIN, Overrides


@pytest.fixture
def compiled(monkeypatch):
    """For each program that a run compiles, whether it is optimised."""
    found, compile_ = [], compiling._compile

    def counting(backend, program, devices, options, *args, **kwargs):
        found.append("xla_backend_optimization_level" not in dict(options.env_option_overrides))
        return compile_(backend, program, devices, options, *args, **kwargs)

    monkeypatch.setattr(compiling, "_compile", counting)
    return found


def summing(model, x):
    model.total[...] += model.first(x).sum()
    return model.second(x) + model.total[...]


@pytest.mark.parametrize("forward", [chain, nnx.jit(chain)], ids=["eager", "jit"])
def test_a_shape_is_compiled_once_whether_a_call_is_earlier_or_counts(compiled, forward):
    runner, x = runner_of(build("flax", forward)), np.tile(X, (1, 7, 1))
    later = tapped(runner, Overrides(earlier=({"0": -x},)), {"0": x})
    assert compiled and not any(compiled)
    compiled.clear()
    first = tapped(runner, PLAIN, {"0": x})
    assert not compiled and list(later) == list(first)
    close(later["first"], linear("first", x))


def test_a_feed_is_compiled_once_for_its_values_and_reaches_no_earlier_call(compiled):
    runner = runner_of(build("flax", nnx.jit(summing), total=nnx.Variable(jnp.zeros(()))))
    counts = []
    for fed in (2 * X, 2 * X, 3 * X):
        *_, output = tapped(runner, Overrides(feed={"first": fed}, earlier=({"0": X},))).values()
        close(output, linear("second", X) + linear("first", X).sum() + linear("first", fed).sum())
        counts.append(len(compiled))
    assert counts[0] == counts[1] < counts[2]


def test_large_arrays_and_the_callers_own_calls_get_optimised_code(compiled):
    scaled = jax.jit(lambda x: x * 1.25)
    runner = runner_of(build("flax", lambda self, x: scaled(x)))
    runner.run({"0": np.ones((2**17, 8), np.float32)})
    assert compiled[-1]
    runner.run({"0": X})
    assert not compiled[-1]
    programs = scaled._cache_size()
    with jax.default_matmul_precision("highest"):
        scaled(jax.device_put(X))
    assert scaled._cache_size() == programs + 1
