import random

import jax
import numpy as np
import paddle
import pytest
import torch
from flax import nnx
from jax.random import normal as imported_by_name
from live_models import X, build, in_every_framework, linear, runner_of, tapped
from support import close
from torch import nn
from torch.nn import functional as F

from portamento.backends.live import runner_for
from portamento.backends.modules import Harness
from portamento.model import PLAIN, CannotRun, Overrides
from portamento.model.randomness import Draws
from portamento.tensors.dtypes import FLOAT64

PRECISE = Overrides(dtype=FLOAT64)
NORMAL, UNIFORM = (Draws().draw(kind, X.shape) for kind in ("normal", "uniform"))
DROPPED = X * (UNIFORM < 0.75) / 0.75
CHANNELS_DROPPED = X * (Draws().draw("uniform", (2, 5, 1)) < 0.75) / 0.75
KEY = jax.random.key(3)

DRAWS = {
    "torch randn": (lambda x: torch.randn(2, 5, 8), NORMAL),
    "torch generator": (lambda x: torch.randn(x.shape, generator=torch.Generator(), dtype=torch.float32), NORMAL),
    "torch randn_like": (torch.randn_like, NORMAL),
    "torch rand": (lambda x: torch.rand(size=x.shape), UNIFORM),
    "torch rand_like": (torch.rand_like, UNIFORM),
    "torch normal": (lambda x: torch.normal(x, 2.0), X + 2 * NORMAL),
    "torch normal of a size": (lambda x: torch.normal(1.0, 2.0, x.shape), 1 + 2 * NORMAL),
    "torch normal_": (lambda x: x.normal_(1, std=2), 1 + 2 * NORMAL),
    "torch uniform_": (lambda x: x.uniform_(-1, to=3), 4 * UNIFORM - 1),
    "torch init": (lambda x: nn.init.uniform_(x, -1, 3), 4 * UNIFORM - 1),
    "torch bernoulli": (lambda x: torch.bernoulli(x * 0 + 0.25), UNIFORM < 0.25),
    "torch bernoulli_": (lambda x: x.bernoulli_(0.25), UNIFORM < 0.25),
    "torch dropout": (lambda x: F.dropout(x, 0.25), DROPPED),
    "torch dropout off": (lambda x: torch.dropout(x, 0.25, False), X),
    "torch dropout1d": (lambda x: F.dropout1d(x, 0.25), CHANNELS_DROPPED),
    "torch rsample": (lambda x: torch.distributions.Normal(x, 2.0).rsample(), X + 2 * NORMAL),
    "torch sample": (lambda x: torch.distributions.Normal(x, 2.0).sample(), X + 2 * NORMAL),
    "flax normal": (lambda x: jax.random.normal(KEY, x.shape), NORMAL),
    "flax imported": (lambda x: imported_by_name(KEY, x.shape), NORMAL),
    "flax uniform": (lambda x: jax.random.uniform(KEY, x.shape, minval=-1, maxval=3), 4 * UNIFORM - 1),
    "flax rngs": (lambda x: nnx.Rngs(0).normal(x.shape), NORMAL),
    "flax stream": (lambda x: nnx.Rngs(noise=0).noise.uniform(x.shape), UNIFORM),
    "flax dropout": (lambda x: nnx.Dropout(0.25, rngs=nnx.Rngs(0))(x), DROPPED),
    "flax key reused": (lambda x: jax.random.normal(KEY, x.shape) - jax.random.normal(KEY, x.shape), 0 * X),
    "paddle randn": (lambda x: paddle.randn(x.shape), NORMAL),
    "paddle randn_like": (lambda x: paddle.randn_like(x), NORMAL),
    "paddle rand": (lambda x: paddle.rand(x.shape, "float32"), UNIFORM),
    "paddle normal": (lambda x: paddle.normal(x, 2.0), X + 2 * NORMAL),
    "paddle uniform": (lambda x: paddle.uniform(x.shape), 2 * UNIFORM - 1),
    "paddle normal_": (lambda x: (x.normal_(1.0, 2.0), x)[1], 1 + 2 * NORMAL),
    "paddle bernoulli": (lambda x: paddle.bernoulli(x * 0 + 0.25), UNIFORM < 0.25),
    "paddle dropout": (lambda x: paddle.nn.Dropout(0.25)(x), DROPPED),
    "paddle dropout on axes": (lambda x: paddle.nn.functional.dropout(x, 0.25, [0, 1]), CHANNELS_DROPPED),
}


@pytest.mark.parametrize("name", DRAWS)
def test_noise_is_the_same_in_every_framework_precision_and_run(name):
    draw, expected = DRAWS[name]
    model = build(name.split()[0], lambda self, x: draw(x))
    type(model).__module__ = __name__
    runner = runner_of(model)
    for overrides in (PLAIN, PRECISE, Overrides(earlier=({"0": X},))):
        close(runner.run({"0": X}, None, overrides)["output"], expected, 1e-5)


def test_a_second_draw_is_another():
    runner = runner_of(build("torch", lambda self, x: torch.randn_like(x) - torch.randn_like(x)))
    assert 1 < runner.run({"0": X})["output"].std() < 2


class Excited(nn.Linear):
    def forward(self, x):
        return F.linear(x + torch.randn_like(x) + torch.rand(x.shape), self.weight, self.bias)


def test_torchscript_gets_the_same_noise():
    model = Excited(8, 8).eval()
    expected = runner_of(model).run({"0": X})["output"]
    for overrides in (PLAIN, PRECISE):
        close(runner_of(torch.jit.script(model)).run({"0": X}, None, overrides)["output"], expected, 1e-5)


def test_jitted_code_gets_the_noise_and_keeps_none_of_it():
    compiled = jax.jit(lambda x: x + jax.random.normal(KEY, x.shape))
    runner = runner_of(build("flax", lambda self, x: compiled(x)))
    with jax.default_matmul_precision("highest"):
        for _ in range(2):
            close(runner.run({"0": X})["output"], X + NORMAL)
            close(compiled(jax.device_put(X)), X + jax.random.normal(KEY, X.shape))


UNSUPPLIED = {
    "torch": lambda x: F.gumbel_softmax(x),
    "flax": lambda x: x + jax.random.gumbel(KEY, x.shape),
    "paddle": lambda x: x.clone().exponential_(),
}


@in_every_framework
def test_other_noise_is_seeded_and_refused_in_float64_before_a_tap_hears_it(framework):
    runner = runner_of(build(framework, lambda self, x: self.second(UNSUPPLIED[framework](self.first(x)))))
    first = runner.run({"0": X})["output"]
    torch.rand(1), paddle.rand([1])
    assert np.array_equal(runner.run({"0": X})["output"], first)
    heard = {}
    with pytest.raises(CannotRun, match="random"):
        runner.run({"0": X}, heard.__setitem__, PRECISE)
    assert list(heard) == ["first"]


@in_every_framework
def test_pythons_generators_are_seeded_and_every_generator_is_put_back(framework):
    def forward(self, x):
        numbers = [random.random(), np.random.rand(), np.random.default_rng().random(), self.own.random()]
        return UNSUPPLIED[framework](x), numbers

    def seed():
        random.seed(5), np.random.seed(5), torch.manual_seed(5), paddle.seed(5)
        model.own = np.random.default_rng(5)

    def next_numbers():
        return random.random(), np.random.rand(), float(torch.rand([])), float(paddle.rand([])), model.own.random()

    model = build(framework, forward)
    runner = runner_of(model)
    seed()
    expected = next_numbers()
    seed()
    assert runner.run({"0": X})["1"].tolist() == runner.run({"0": X})["1"].tolist()
    assert next_numbers() == expected


def test_the_models_own_torch_generator_is_not_used_up():
    model = build("torch", lambda self, x: torch.randperm(9, generator=self.own), own=torch.Generator())
    before = model.own.get_state()
    runner_of(model).run({"0": X})
    assert torch.equal(model.own.get_state(), before)


def test_only_our_own_stand_ins_are_run_without_interception():
    model = build("torch", lambda self, x: (self.first(x), torch.overrides.has_torch_function((x,))))
    for stand_in in (False, True):
        outputs = runner_for(model, Harness(owned=True, stand_in=stand_in)).run({"0": X})
        close(outputs["0"], linear("first", X))
        assert outputs["1"] != stand_in


def test_torchs_attention_takes_one_path_whether_it_is_tapped_or_not():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2)
    model = build("torch", lambda self, x, mask: self.encoder(x, src_key_padding_mask=mask), encoder=encoder)
    inputs = {"0": X, "1": np.arange(5) >= np.array([[5], [3]])}
    assert np.array_equal(runner_of(model).run(inputs)["output"], tapped(runner_of(model), PLAIN, inputs)["output"])
