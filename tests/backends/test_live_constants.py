import numpy as np
import torch
from live_models import WEIGHTS, X, build, in_every_framework, runner_of
from torch import nn
from torch.nn import functional as F

from portamento.backends.live import LiveArtifact
from portamento.backends.torch import constants


def holds(found, values):
    values = np.asarray(values, np.float32)
    return any(one.shape == values.shape and np.allclose(one.read(), values, 1e-6, 0) for one in found.values())


def test_tables_folded_weights_and_scalars_are_found():
    def forward(self, x):
        table = torch.sin(torch.arange(x.shape[1])[:, None] * 0.3).type_as(x)
        y = F.leaky_relu(self.first(x) + table, 0.17) / 7
        y = torch.full_like(y, 0.5).cumsum(1).add_(y)
        return F.layer_norm(self.second(F.scaled_dot_product_attention(y, y, y)), (8,), eps=1e-3)

    model = build("torch", forward)
    nn.utils.parametrizations.weight_norm(model.second).parametrizations.weight.original0.data *= 2
    found = runner_of(model).constants({"0": X})
    table, ramp = np.sin(np.arange(5)[:, None] * 0.3), np.full(X.shape, 0.5).cumsum(1)
    for values in (table, ramp, 2 * WEIGHTS["second"].T, 0.17, 7, 1e-3, 8**-0.25):
        assert holds(found, values), values
    assert not holds(found, WEIGHTS["first"].T)


def test_nothing_that_the_inputs_reach_is_a_constant():
    def forward(self, x):
        scratch = torch.zeros(2, 5, 8)
        scratch[0].copy_(x[0])
        through_numpy = torch.from_numpy(x.numpy() * 2)
        return self.first(scratch * 3.0) / x.max().item() + through_numpy * 5.0 + torch.randn_like(x) * 2.0

    runner = runner_of(build("torch", forward))
    found, again = (runner.constants({"0": x}) for x in (X, X + 1))
    assert holds(found, 3) and all(holds(again, one.read()) for one in found.values())
    assert not any(one.read().any() for one in found.values() if one.shape)


def test_past_the_memory_limit_what_meets_the_inputs_is_kept(monkeypatch):
    monkeypatch.setattr(constants, "MEMORY_BYTES", X.nbytes + 8)
    found = runner_of(build("torch", lambda self, x: x + (torch.ones(X.shape) * 2).exp().log1p())).constants({"0": X})
    assert sum(one.nbytes for one in found.values() if one.shape) == X.nbytes
    assert holds(found, np.full(X.shape, np.log1p(np.exp(2))))


def test_a_half_models_twin_gives_them_in_float32():
    model = build("torch", lambda self, x: x + (torch.arange(8) / 7).half(), "float16")
    twin = LiveArtifact(model, {}).rounding().without({})
    assert holds(twin.load().runner.constants({"0": X}), np.arange(8) / 7)


@in_every_framework
def test_a_layers_float_attributes_are_constants(framework):
    model = build(framework, table=X[0])
    model.first.slope = 0.17
    found = runner_of(model).constants({"0": X})
    assert found["first.slope"].read() == np.float32(0.17) and holds(found, X[0])
