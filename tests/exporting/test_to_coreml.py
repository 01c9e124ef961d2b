"""Any module to Core ML, and any program to a lower precision."""

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil.frontend.torch.torch_op_registry import _TORCH_OPS_REGISTRY
from support import close
from torch import nn
from torch.nn import functional as F

import portamento
from portamento.backends.coreml import routes
from portamento.backends.coreml.aten import graph
from portamento.backends.coreml.options import bounded
from portamento.backends.export import BadOption, Exportable, FreeAxis
from portamento.formats.reading import open_checkpoint

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def seeded(kind):
    torch.manual_seed(0)
    model = kind().eval().requires_grad_(False)
    for weight in model.parameters():
        weight.add_(0.1 * torch.randn_like(weight))
    return model


def written_in_places(x):
    y = torch.zeros_like(x)
    y[:, 1:3, ::2] = x[:, :2, ::2]
    y[:, -1] += 1
    y[x > 1] = -2.0
    y[:, torch.tensor([0, 3]), torch.tensor([1, -1])] = x[:, :2, 0]
    return y


def attended(x):
    steps = x.transpose(1, 2)[:, None]
    seen = torch.arange(x.shape[-1])
    masked = F.scaled_dot_product_attention(steps, steps, steps, seen[:, None] > seen)  # its first row sees nothing
    return masked + F.scaled_dot_product_attention(steps, steps, -steps, is_causal=True, scale=0.3)


KERNEL = torch.from_numpy(normal(4, 2, 3))
# Each takes (2, 4, frames).
FUNCTIONS = {
    "tiny_values": lambda x: 1e9 * (torch.log1p(1e-9 * x) + torch.expm1(1e-9 * x)),
    "no_epsilons": lambda x: 1e-8 * (1e-8 * (x.abs() + 1)).reciprocal() + 1e-7 * (1e-14 * (x * x + 1)).rsqrt(),
    "remainders": lambda x: x % -0.7 + torch.fmod(x, 0.7) + torch.div((x * 9).long(), 4, rounding_mode="trunc"),
    "pads": lambda x: F.pad(F.pad(x, (2, -1)), (1, 2), "circular") + F.pad(x, (4, 0), "replicate"),
    "pad_to_a_multiple": lambda x: F.pad(x, (0, -x.shape[-1] % 4), "reflect"),
    "written_in_places": written_in_places,
    "indices_apart": lambda x: x[torch.tensor([[1], [0]]), :, torch.tensor([0, -2, 3])],
    "chosen_by_value": lambda x: x[x > 0].sum()[None] + x.sort(1, descending=True).values[:, 1].sum(),
    "pools": lambda x: F.max_pool1d(x, 2)[..., :2] + F.avg_pool1d(x, 3, 2, 1, count_include_pad=False)[..., -2:],
    "adaptive_pools": lambda x: F.adaptive_avg_pool1d(x, 3) + F.adaptive_max_pool1d(x, 3),
    "longer_than_its_taps": lambda x: F.conv_transpose1d(x, KERNEL, KERNEL[:, 0, 0], 3, 0, 2, groups=2),
    "norms": lambda x: F.instance_norm(x) + F.group_norm(x, 2) + F.rms_norm(x.mT, [4]).mT + F.normalize(x, 1),
    "attended": attended,
    "six_axes": lambda x: x.view(2, 2, 2, 1, -1).unfold(4, 3, 2).permute(5, 1, 0, 4, 3, 2)[1:, 0],
    "branch": lambda x: torch.cond(x[0, 0, 0] > 0, torch.tanh, torch.exp, (x,)),
    "diagonal": lambda x: torch.diagonal(x, 1, 1, 2),
    "by_coremltools": lambda x: torch.searchsorted(torch.tensor([-1.0, 0.0, 0.5]), x[0, :, 0].contiguous()),
    "wider_condition": lambda x: torch.where(x > 0, 1.0, -2.0) + torch.where(x > 1, x[:, :1], 0.0),
}


class Functions(nn.Module):
    def forward(self, x):
        return tuple(function(x) for function in FUNCTIONS.values())


def written(module, inputs, outputs, axes, path, route=0, **options):
    routes.routes()[route].write(Exportable(module, inputs, tuple(outputs), axes, options), path)
    return portamento.load_model(path)


@pytest.fixture(scope="module")
def functions(tmp_path_factory):
    path = tmp_path_factory.mktemp("functions") / "all.mlpackage"
    return written(Functions(), {"x": normal(2, 4, 13)}, FUNCTIONS, (FreeAxis("frames", {"x": 2}, 6),), path)


@pytest.mark.parametrize("frames", [6, 13, 32])
def test_each_converter_gives_what_torch_gives(functions, frames):
    x = normal(2, 4, frames)
    found = functions.predict({"x": x})
    for name, function in FUNCTIONS.items():
        np.testing.assert_allclose(found[name], function(torch.tensor(x)), 1e-5, 1e-5, err_msg=name)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(8, 16, 3)
        self.gru = nn.GRU(16, 8, batch_first=True, bidirectional=True)
        self.lstm = nn.LSTM(16, 16, batch_first=True)
        self.out = nn.Linear(16, 5)

    def forward(self, features):
        x = self.gru(self.conv(features.mT).mT)[0]
        level = (x * x).mean(-1, keepdim=True).add(1e-9).rsqrt()
        return self.out(self.lstm(x * level)[0])


FEATURES = {"features": normal(1, 20, 8)}


@pytest.fixture(scope="module")
def recurrent(tmp_path_factory):
    path = tmp_path_factory.mktemp("recurrent") / "net.mlpackage"
    options = {"min_length": 5, "max_length": 90, "default_length": 30, "deployment_target": "ios17"}
    return portamento.convert(seeded(Recurrent), path, "coreml", inputs=FEATURES, options=options), path


def test_a_recurrent_model_takes_the_lengths_that_were_asked_for(recurrent):
    result, path = recurrent
    assert result.passed and result.export.route == "torch.export"
    assert [(one.least, one.most) for one in result.export.lengths] == [(1, 64), (5, 90)]
    program = open_checkpoint(path).program
    assert (program.ios, program.inputs["features"].default) == (17, (1, 30, 8))
    assert len(program.operations) < 300
    x = normal(3, 77, 8)
    (found,) = portamento.load_model(path).predict({"features": x}).values()
    close(found, seeded(Recurrent)(torch.tensor(x)).numpy(), 1e-5)
    assert __file__.encode() not in b"".join(one.read_bytes() for one in path.rglob("*") if one.is_file())


@pytest.mark.parametrize("precision", [{"dtype": "float16"}, {"quantize": "int8"}], ids=["float16", "int8"])
def test_a_program_is_lowered_and_is_right_without_its_rounding(recurrent, tmp_path, precision):
    path = tmp_path / "small.mlpackage"
    result = portamento.convert(recurrent[1], path, "coreml", inputs=FEATURES, **precision)
    assert result.passed and result.levels.outputs == "passed"
    assert result.quantisation.share > 0.9
    before, after = (next(one.rglob("weight.bin")).stat().st_size for one in (recurrent[1], path))
    assert after < 0.7 * before
    assert portamento.verify(seeded(Recurrent), path, inputs=FEATURES, require="outputs").passed
    model = ct.models.MLModel(str(path), skip_model_load=True)
    assert model.get_spec().description == ct.utils.load_spec(str(recurrent[1])).description
    with pytest.raises(portamento.PortamentoError, match="already"):
        portamento.convert(path, tmp_path / "twice.mlpackage", "coreml", inputs=FEATURES, **precision)


class Loud(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 16, bias=False)
        self.out = nn.Linear(16, 16)

    def forward(self, features):
        power = (1000 * self.first(features)) ** 2
        return self.out(torch.log(power.mean(1) + 1e-10))


def test_float16_leaves_what_would_overflow_in_float32(tmp_path):
    result = portamento.convert(seeded(Loud), tmp_path / "a.mlpackage", "coreml", inputs=FEATURES, dtype="float16")
    assert result.passed and result.levels.outputs == "passed"
    operations = open_checkpoint(tmp_path / "a.mlpackage").program.operations
    types = {one.kind: one.outputs[0].dtype for one in operations}
    assert (types["linear"], types["reduce_mean"], types["log"]) == ("fp16", "fp32", "fp32")


class Gated(nn.Module):
    def forward(self, state, keep, gain, ids):
        pooled = F.max_pool2d(state[None], 2).sum(-1)
        return torch.where(keep, state, 0.0) * gain + ids, state > 0, state, (pooled.abs() * 1e-4).reciprocal()


@pytest.mark.parametrize("route", [0, 1], ids=["torch.export", "TorchScript"])
def test_inputs_and_outputs_that_core_ml_has_no_type_or_name_for(tmp_path, route, monkeypatch):
    chosen = routes.routes()[route]
    monkeypatch.setattr(routes, "routes", lambda: [chosen])
    registered = dict(_TORCH_OPS_REGISTRY.name_to_func_mapping)
    inputs = {"state": normal(4, 6), "keep": normal(4, 6) > 0, "gain": np.array(0.7, np.float32), "ids": np.arange(6)}
    result = portamento.convert(
        Gated(), tmp_path / "a.mlpackage", "coreml", inputs=inputs, options={"fixed_length": True}
    )
    assert result.passed, result.export.stops
    assert "state_workaround" in " ".join(result.notes)
    assert registered == _TORCH_OPS_REGISTRY.name_to_func_mapping


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(8, 8)

    def forward(self, x, state):
        state = self.cell(x.mean(2), state)
        return {"y": 2 * state, "new_state": state}


def test_a_stream_feeds_back_an_input_that_core_ml_has_renamed(tmp_path):
    inputs = {"x": normal(1, 8, 4), "state": np.zeros((1, 8), np.float32)}
    path = tmp_path / "a.mlpackage"
    assert portamento.convert(seeded(Step), path, "coreml", inputs=inputs, state={"state": "new_state"}).passed


def test_a_wrong_converter_is_caught_and_the_next_route_is_kept(tmp_path, monkeypatch):
    monkeypatch.setitem(graph.CONVERTERS, "tanh", graph.CONVERTERS["sigmoid"])
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)))
    result = portamento.convert(model, tmp_path / "a.mlpackage", "coreml", inputs=(normal(1, 20, 8),))
    assert result.passed and result.export.route == "TorchScript"
    assert [stop.layer for stop in result.export.stops] == ["1"]


def test_listed_lengths_are_verified_though_the_inputs_have_another(tmp_path):
    model = seeded(lambda: nn.Sequential(nn.Linear(8, 3)))
    path = tmp_path / "a.mlpackage"
    result = portamento.convert(model, path, "coreml", inputs=(normal(1, 20, 8),), options={"lengths": [12, 30]})
    assert result.passed and (result.coverage.shortest_input, result.coverage.longest_input) == (12, 30)
    assert [one.choices for one in open_checkpoint(path).program.inputs.values()] == [((1, 12, 8), (1, 30, 8))]


@pytest.mark.parametrize(
    "options",
    [
        {"min_length": 4},
        {"min_length": 80, "max_length": 40},
        {"max_length": 40, "default_length": 48},
        {"lengths": (16, 20)},
        {"lengths": (16,), "max_length": 40},
    ],
    ids=str,
)
def test_lengths_that_cannot_be_had_are_refused(options):
    with pytest.raises(BadOption):
        bounded([FreeAxis("frames", {"x": 1}, 8, None, 8)], options)
