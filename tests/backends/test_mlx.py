"""Live MLX models, held to torch's."""

import copy
import inspect

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
import torch
from mlx.utils import tree_flatten

import portamento
from portamento.backends.live import runner_for
from portamento.backends.modules import Harness
from portamento.model import CannotRun, Overrides
from portamento.tensors.dtypes import FLOAT64

WIDTH = 32
FEATURES = np.random.default_rng(0).standard_normal((1, 8, 20), np.float32)  # (batch, channels, frames)
CHANNELS_LAST = {"0": FEATURES.transpose(0, 2, 1)}


class InTorch(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = torch.nn.Conv1d(8, WIDTH, 3), torch.nn.BatchNorm1d(WIDTH)
        self.up = torch.nn.ConvTranspose1d(WIDTH, WIDTH, 4, 2)
        self.norm, self.drop = torch.nn.LayerNorm(WIDTH), torch.nn.Dropout(0.3)
        self.places = torch.nn.Embedding(4, WIDTH)
        self.mix, self.head = torch.nn.Linear(WIDTH, WIDTH), torch.nn.Linear(WIDTH, 10)

    def forward(self, x):
        x = self.bn(self.conv(torch.nn.functional.pad(x, (1, 1), mode="reflect")))
        x = self.up(torch.nn.functional.gelu(x)).transpose(1, 2)
        x = self.drop(self.norm(x)) + self.places(torch.arange(x.shape[1]) % 4)
        return self.head(self.mix(x).tanh())


class InMlx(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv1d(8, WIDTH, 3), nn.BatchNorm(WIDTH)
        self.up = nn.ConvTranspose1d(WIDTH, WIDTH, 4, 2)
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(0.3)
        self.places = nn.Embedding(4, WIDTH)
        self.mix, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 10)

    def __call__(self, x):
        x = self.bn(self.conv(mx.pad(x, [(0, 0), (1, 1), (0, 0)], mode="reflect")))
        x = self.up(nn.gelu(x))
        x = self.drop(self.norm(x)) + self.places(mx.arange(x.shape[1]) % 4)
        return self.head(mx.tanh(self.mix(x)))


@pytest.fixture(scope="module")
def reference():
    torch.manual_seed(0)
    model = InTorch().eval()
    for tensor in model.state_dict().values():
        if tensor.ndim == 1:
            tensor.add_(0.3 * torch.rand_like(tensor))
    return model


@pytest.fixture
def port(reference):
    axes = {"conv.weight": (0, 2, 1), "up.weight": (1, 2, 0)}
    weights = {name: tensor.numpy() for name, tensor in reference.state_dict().items() if tensor.ndim}
    moved = [
        (name, mx.array(values.transpose(axes[name]) if name in axes else values)) for name, values in weights.items()
    ]
    return InMlx().load_weights(moved).eval()


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(8, 8)

    def __call__(self, x):
        return self.function(self, x)


def run(model, overrides=None, tap=None):
    return runner_for(model, Harness()).run(CHANNELS_LAST, tap, overrides or Overrides())["output"]


def test_a_right_port_passes_either_way_round(reference, port):
    verdict = portamento.verify(reference, port, (FEATURES,))
    assert verdict.passed and verdict.levels.weights == "passed", verdict.first_divergence
    assert portamento.verify(port, reference, (mx.array(CHANNELS_LAST["0"]),)).passed


@pytest.mark.parametrize(
    ("plant", "layer", "cause"),
    [
        (lambda port: setattr(port.mix, "weight", port.mix.weight.T), "mix", "transposed"),
        (lambda port: setattr(port.norm, "eps", 1e-2), "norm", "norm epsilon"),
        (lambda port: port.drop.train(), "drop", "training mode"),
    ],
)
def test_a_fault_gets_its_layer_and_cause(reference, port, plant, layer, cause):
    plant(port)
    found = portamento.verify(reference, port, (FEATURES,), vary="none").first_divergence
    assert found.layer == layer and cause in found.cause


def test_an_untrained_twin_is_filled(reference, port):
    twin = InMlx()
    assert portamento.match(reference, twin, inputs=(FEATURES,)).passed
    np.testing.assert_array_equal(run(twin.eval()), run(port))


def test_a_trace_stands_for_the_model(reference, port, tmp_path):
    trace = portamento.trace(port, tmp_path / "port.trace", (CHANNELS_LAST["0"],), vary="none").output
    assert portamento.verify(trace, reference).passed
    port.head.bias = 0 * port.head.bias
    assert portamento.verify(trace, port).first_divergence.layer == "head"


@pytest.mark.parametrize(
    ("dtype", "bits"), [(mx.float16, 0), (mx.bfloat16, 0), (mx.float32, 8), (mx.float32, 4), (mx.float16, 4)], ids=str
)
def test_rounding_is_taken_out_and_hides_no_fault(reference, port, dtype, bits):
    port.set_dtype(dtype)
    if bits:
        nn.quantize(port, group_size=32, bits=bits)
    right = portamento.verify(reference, port, (FEATURES,), vary="none", budget=1)
    assert right.passed and right.levels.outputs == "passed" and right.cost.fraction > 0, right.notes
    port.norm.eps = 1e-4  # which moves the output far less than the rounding does
    wrong = portamento.verify(reference, port, (FEATURES,), vary="none", budget=1)
    assert not wrong.passed and wrong.first_divergence.layer == "norm"
    assert type(port.mix) is (nn.QuantizedLinear if bits else nn.Linear)


def test_a_quantised_model_loads_packed_weights_and_no_others(port):
    twin = InMlx().eval()
    nn.quantize(twin, group_size=32)
    runner = runner_for(twin, Harness())
    with pytest.raises(portamento.PortamentoError, match="is quantised"):
        runner.load({name: np.array(values) for name, values in tree_flatten(port.parameters())})
    nn.quantize(port, group_size=32)
    runner.load({name: tensor.read() for name, tensor in runner_for(port, Harness()).as_saved().items()})
    np.testing.assert_array_equal(run(twin), run(port))


def test_rounding_that_stays_in_is_said(reference, port):
    nn.quantize(port, mode="mxfp4")
    verdict = portamento.verify(reference, port, (FEATURES,), vary="none", budget=1)
    assert verdict.passed and verdict.levels.outputs == "not_run" and "mxfp4" in " ".join(verdict.notes)


def test_the_model_and_the_generator_are_left_as_they_were():
    def step(self, x):
        self.total += x.sum()
        self.seen.append(x)
        self.last = x
        return self.linear(x) + self.total + mx.random.normal(x.shape)

    model = Calling(step)
    model.total, model.seen = mx.zeros(()), []
    before, key, add = dict(tree_flatten(model)), mx.random.state[0].tolist(), mx.array.__add__
    portamento.verify(model, copy.deepcopy(model), (CHANNELS_LAST["0"],), vary="none")
    after = dict(tree_flatten(model))
    assert after.keys() == before.keys() and all(after[name] is before[name] for name in before)
    assert model.total.item() == 0 and model.training and type(model.linear) is nn.Linear
    assert mx.random.state[0].tolist() == key and mx.array.__add__ is add


def test_noise_is_drawn_as_in_torch():
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x) * torch.rand(x.shape)

    def port(scale):
        return Calling(lambda _, x: x + mx.random.normal(x.shape, scale=scale) * mx.random.uniform(shape=x.shape))

    assert portamento.verify(Noisy(), port(1.0), (FEATURES,), vary="none").passed
    assert not portamento.verify(Noisy(), port(1.01), (FEATURES,), vary="none").passed


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: mx.fast.layer_norm(x, x[0, 0], x[0, 1], 1e-3),
        lambda _, x: mx.fast.rms_norm(x, x[0, 0], 1e-3),
        lambda _, x: nn.RoPE(6, traditional=True, scale=0.5)(x, offset=3),
        lambda _, x: mx.fast.rope(x, 4, traditional=False, base=None, scale=1, offset=0, freqs=mx.array([1.0, 7.0])),
        lambda _, x: nn.RoPE(8, base=100)(x.reshape(2, 2, 5, 8), offset=mx.array([1, 4])),
        lambda _, x: mx.fast.scaled_dot_product_attention(x[None], x[None], x[None], scale=0.3, mask="causal"),
        lambda _, x: mx.exp(x.astype(mx.float32)) * mx.sin(mx.arange(8.0)),
    ],
)
def test_float64_is_the_same_function_with_more_bits(function):
    plain, precise = run(Calling(function)), run(Calling(function), Overrides(dtype=FLOAT64))
    np.testing.assert_allclose(precise, plain, atol=1e-5)
    assert (precise != precise.astype(np.float32)).mean() > 0.4


def test_a_spectrum_has_its_noise_measured_without_float64():
    class Spectrum(torch.nn.Module):
        def forward(self, x):
            return torch.fft.rfft(x).abs().log()

    model = Calling(lambda _, x: mx.log(mx.abs(mx.fft.rfft(x))))
    with pytest.raises(CannotRun):
        run(model, Overrides(dtype=FLOAT64))
    assert portamento.verify(model, Spectrum(), (FEATURES.reshape(2, 80),), vary="none").passed


def test_layers_are_heard_inside_compiled_code_and_left_alone_inside_vmap():
    model, heard = Calling(None), []
    compiled = mx.compile(lambda x: model.linear(x))
    model.function = lambda self, x: compiled(x) + mx.vmap(self.linear)(x)
    np.testing.assert_allclose(
        run(model, tap=lambda name, _: heard.append(name)), 2 * model.linear(mx.array(CHANNELS_LAST["0"])), atol=1e-5
    )
    assert heard == ["linear"]


def test_gradients_are_those_of_torch(reference, port):
    wanted = runner_for(reference, Harness()).gradients({"0": FEATURES})[1]
    found = runner_for(port, Harness()).gradients(CHANNELS_LAST)[1]
    np.testing.assert_allclose(found["mix.weight"], wanted["mix.weight"], atol=1e-6)


def test_a_tape_has_arguments_lines_and_dataflow(port):
    tape = runner_for(port, Harness()).tape(CHANNELS_LAST, {"conv", "bn"}, Overrides(until="up"))
    assert [step.operation.name for step in tape.steps][:5] == [
        "pad",
        "Conv1d",
        "BatchNorm",
        "gelu",
        "conv_transpose1d",
    ]
    pad = tape.steps[0].operation
    assert pad.arguments["mode"] == "reflect" and pad.arguments["constant_values"] == 0
    assert (pad.file, pad.line) == (__file__, inspect.getsourcelines(InMlx.__call__)[1] + 1)
    made = [tape.inputs["0"], *(step.writes[0] for step in tape.steps)]
    assert [step.reads[0] for step in tape.steps] == made[:-1]


def test_a_tape_follows_changes_in_place():
    def function(self, x):
        (x,) = x
        x[0] = 0
        x *= 2
        return x.at[1].add(1).T

    tape = runner_for(Calling(function), Harness()).tape(CHANNELS_LAST, ())
    assert [step.operation.name for step in tape.steps] == ["getitem", "setitem", "imul", "at.add", "T"]
    assert all(later.reads[0] == earlier.writes[0] for earlier, later in zip(tape.steps, tape.steps[1:], strict=False))
