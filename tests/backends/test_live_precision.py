import jax.numpy as jnp
import numpy as np
import paddle
import pytest
import torch
from flax import nnx
from live_models import BIASES, WEIGHTS, X, build, chain, in_every_framework, linear, runner_of, tapped
from support import all_bits, close
from torch import nn
from torch.ao.quantization import (
    default_dynamic_qconfig,
    float16_dynamic_qconfig,
    float_qparams_weight_only_qconfig,
    per_channel_dynamic_qconfig,
    quantize_dynamic,
)
from torch.nn import functional as F

from portamento.backends.live import LiveArtifact
from portamento.model import PLAIN, CannotRun, Overrides
from portamento.tensors import Rounded
from portamento.tensors.dtypes import FLOAT64

pytestmark = pytest.mark.filterwarnings("ignore")

PRECISE = Overrides(dtype=FLOAT64)
EXACT = linear("first", X.astype(FLOAT64))
WHOLE = linear("second", EXACT)
THIRDS = np.arange(8) / 3
TABLE = torch.eye(8)


def in_autocast(y):
    with torch.autocast("cpu", torch.bfloat16):
        return y.float() @ torch.eye(8)


NARROWINGS = {
    "torch float": lambda y: y.float(),
    "torch to": lambda y: y.to("cpu", torch.float32),
    "torch type": lambda y: y.type(torch.FloatTensor),
    "torch arange": lambda y: y + torch.arange(8, dtype=torch.float32) / 3 - torch.tensor(THIRDS),
    "torch zeros": lambda y: torch.zeros(y.shape, dtype=torch.float).add_(y),
    "torch softmax": lambda y: F.log_softmax(y, -1, dtype=torch.float32) + y.logsumexp(-1, True),
    "torch global": lambda y: y @ TABLE,
    "torch autocast": in_autocast,
    "flax astype": lambda y: y.astype(jnp.float32),
    "flax arange": lambda y: y + jnp.arange(8, dtype=jnp.float32) / 3 - THIRDS,
    "paddle astype": lambda y: y.astype("float32"),
    "paddle cast": lambda y: paddle.cast(y, paddle.float32),
    "paddle arange": lambda y: y + paddle.arange(8, dtype="float32") / 3 - paddle.to_tensor(THIRDS),
}


@pytest.mark.parametrize("name", NARROWINGS)
def test_a_float64_run_is_not_narrowed_by_the_models_code(name):
    runner = runner_of(build(name.split()[0], lambda self, x: NARROWINGS[name](self.first(x))))
    close(runner.run({"0": X}, None, PRECISE)["output"], EXACT, 1e-13)
    assert jnp.dtype(jnp.float32) == np.float32 and torch.zeros(1).dtype == torch.float32
    assert paddle.ones([1]).astype("float32").dtype == paddle.float32


@in_every_framework
def test_a_floor_taken_from_the_dtype_stays_where_it_is(framework):
    library = {"torch": torch, "flax": jnp, "paddle": paddle}[framework]
    runner = runner_of(build(framework, lambda self, x: library.log(x * 0 + float(library.finfo(x.dtype).eps))))
    close(runner.run({"0": X}, None, PRECISE)["output"], runner.run({"0": X})["output"])


def test_so_does_an_epsilon_that_is_left_to_torch():
    runner = runner_of(nn.RMSNorm(8).eval())
    close(runner.run({"0": X * 1e-4}, None, PRECISE)["output"], runner.run({"0": X * 1e-4})["output"])


def test_code_that_reads_a_floats_bits_has_no_float64_run():
    with pytest.raises(CannotRun, match="bits"):
        runner_of(build("torch", lambda self, x: x.view(torch.int32))).run({"0": X}, None, PRECISE)


def test_a_stray_half_is_no_rounding_and_stays():
    model = build("torch", lambda self, x: self.first(x).half().float()).half().float()
    assert LiveArtifact(model, {}).rounding() is None
    found = runner_of(model).run({"0": X}, None, PRECISE)["output"]
    assert found.dtype == FLOAT64 and np.array_equal(found, found.astype(np.float16))


def originals(framework):
    return LiveArtifact(build(framework), {}).weights()


@in_every_framework
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_half_models_rounding_is_taken_out_with_its_own_casts(framework, dtype):
    def forward(self, x):
        y = self.first(x)
        return self.second(y.to(getattr(torch, dtype)) if framework == "torch" else y.astype(getattr(library, dtype)))

    library = jnp if framework == "flax" else paddle
    rounding = LiveArtifact(build(framework, forward, dtype), {}).rounding()
    assert (rounding.scheme, rounding.in_float16) == (dtype, PLAIN if dtype == "float16" else None)
    assert {tensor.dtype.name for tensor in rounding.tensors.values()} == {dtype}
    twin = rounding.without(originals(framework))
    assert all_bits(twin.weights()) == all_bits(originals(framework))
    close(twin.load().runner.run({"0": X})["output"], WHOLE, 2e-6)
    close(twin.load().runner.run({"0": X}, None, PRECISE)["output"], WHOLE, 1e-13)
    assert 1e-5 < np.abs(rounding.without({}).load().runner.run({"0": X})["output"] - WHOLE).max() < 0.05


@pytest.mark.parametrize(
    ("framework", "dtype"), [("torch", "float16"), ("torch", "float64"), ("flax", "bfloat16"), ("paddle", "float64")]
)
def test_inputs_are_cast_to_the_models_dtype(framework, dtype):
    found = runner_of(build(framework, chain, dtype)).run({"0": X})["output"]
    assert found.dtype.name == dtype
    close(found.astype(FLOAT64), WHOLE, 0.05)


def test_a_half_model_with_a_float32_front_end_gets_float32():
    model = build("torch", lambda self, x: chain(self, (x @ TABLE).half()), "float16")
    close(runner_of(model).run({"0": X})["output"], WHOLE, 0.01)


def test_a_flax_layer_that_is_told_to_compute_in_half():
    model = build("flax")
    model.second = nnx.Linear(8, 8, dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    model.second.kernel[...], model.second.bias[...] = WEIGHTS["second"], BIASES["second"]
    rounding = LiveArtifact(model, {}).rounding()
    assert rounding.scheme == "bfloat16" and not rounding.tensors
    close(rounding.without({}).load().runner.run({"0": X})["output"], WHOLE, 2e-6)
    assert model.second.dtype == jnp.bfloat16


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.cell, self.head = nn.Embedding(5, 8), nn.GRUCell(8, 8), nn.Linear(8, 4)
        self.lstm, self.gru = nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True), nn.GRU(8, 8, batch_first=True)
        self.eval()

    def forward(self, x):
        return self.head(self.cell(self.gru(self.lstm(x + self.embed(torch.arange(5)))[0])[0][:, -1]))


@pytest.mark.parametrize(
    "kinds",
    [
        dict.fromkeys((nn.Linear, nn.LSTM, nn.GRU, nn.GRUCell), default_dynamic_qconfig),
        dict.fromkeys((nn.Linear, nn.LSTM, nn.GRUCell), float16_dynamic_qconfig),
        {nn.Linear: per_channel_dynamic_qconfig, nn.Embedding: float_qparams_weight_only_qconfig},
    ],
)
def test_dynamic_quantisation_is_taken_out(kinds):
    reference, port = LiveArtifact(Recurrent(), {}), LiveArtifact(quantize_dynamic(Recurrent(), kinds), {})
    rounding, weights = port.rounding(), reference.weights()
    assert set(port.weights()) == set(weights) and "head.weight" in rounding.tensors
    for name, stored in rounding.tensors.items():
        exact = weights[name].read()
        if isinstance(stored, Rounded):
            least, most = stored.bounds()
            assert ((least <= exact) & (exact <= most)).all() and (exact * 1.05 > most).any()
        else:
            assert np.array_equal(stored.read(), exact.astype(np.float16))
    expected, lossy = (tapped(one.load().runner, PLAIN) for one in (reference, port))
    twin = tapped(rounding.without({name: weights[name] for name in rounding.tensors}).load().runner, PLAIN)
    assert all_bits(twin) == all_bits(expected) != all_bits(lossy) and list(lossy) == list(expected)


def test_a_fault_in_a_quantised_layer_is_not_taken_out_with_its_rounding():
    port = quantize_dynamic(build("torch"))
    port.second.register_forward_hook(lambda layer, args, y: 2 * y)
    twin = LiveArtifact(port, {}).rounding().without(originals("torch"))
    close(twin.load().runner.run({"0": X})["output"], 2 * WHOLE)
    port.second.__class__ = type("Mine", (type(port.second),), {})
    rounding = LiveArtifact(port, {}).rounding()
    assert rounding.without is None and "second" in rounding.obstacle


def test_quantised_torchscript_is_known_to_be_lossy():
    rounding = LiveArtifact(torch.jit.script(quantize_dynamic(nn.Sequential(nn.Linear(8, 8)))), {}).rounding()
    assert (rounding.scheme, rounding.without) == ("int8", None) and rounding.obstacle
