"""One small model in each framework, whose forward a test supplies."""

import numpy as np
import pytest

from portamento.backends.live import LiveArtifact

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((2, 5, 8), np.float32)
WEIGHTS = {name: RANDOM.standard_normal((8, 8), np.float32) / 3 for name in ("first", "second")}
BIASES = {name: RANDOM.standard_normal(8, np.float32) / 3 for name in WEIGHTS}

in_every_framework = pytest.mark.parametrize("framework", ["torch", "flax", "paddle"])


def chain(model, x):
    return model.second(model.first(x))


def linear(name, x):
    return x @ WEIGHTS[name] + BIASES[name]


def build(framework, forward=chain, dtype="float32", **attributes):
    """Two linear layers, `first` and `second`, with the same weights in every framework."""
    model = {"torch": _torch, "flax": _flax, "paddle": _paddle}[framework](forward, dtype)
    for name, value in attributes.items():
        setattr(model, name, value)
    model.eval()
    return model


def runner_of(model, constants=None):
    return LiveArtifact(model, {} if constants is None else constants).load().runner


def tapped(runner, overrides, inputs=None):
    heard = {}
    outputs = runner.run(inputs or {"0": X}, heard.__setitem__, overrides)
    return heard | outputs


def _torch(forward, dtype):
    import torch

    model = type("Model", (torch.nn.Module,), {"forward": forward})()
    for name in WEIGHTS:
        layer = torch.nn.Linear(8, 8)
        layer.load_state_dict({"weight": torch.tensor(WEIGHTS[name].T), "bias": torch.tensor(BIASES[name])})
        setattr(model, name, layer)
    return model.to(getattr(torch, dtype))


def _flax(forward, dtype):
    import jax.numpy as jnp
    from flax import nnx

    model = type(nnx.Module)("Model", (nnx.Module,), {"__call__": forward, "__module__": __name__}, pytree=False)()
    for name in WEIGHTS:
        layer = nnx.Linear(8, 8, param_dtype=getattr(jnp, dtype), rngs=nnx.Rngs(0))
        layer.kernel.set_value(jnp.asarray(WEIGHTS[name], dtype))
        layer.bias.set_value(jnp.asarray(BIASES[name], dtype))
        setattr(model, name, layer)
    return model


def _paddle(forward, dtype):
    import paddle

    model = type("Model", (paddle.nn.Layer,), {"forward": forward})()
    for name in WEIGHTS:
        layer = paddle.nn.Linear(8, 8)
        layer.set_state_dict({"weight": WEIGHTS[name], "bias": BIASES[name]})
        setattr(model, name, layer)
    return model.to(dtype=dtype)
