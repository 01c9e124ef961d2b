"""Each ONNX route's file, run in onnxruntime at other sizes than it was traced on."""

import math
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from portamento.backends.export import Exportable, FreeAxis, Stopped
from portamento.backends.onnx import builder
from portamento.backends.onnx.routes import routes
from portamento.backends.torch.export.bounds import bounded_program
from portamento.backends.torch.export.program import program_of
from portamento.backends.torch.export.recurrences import RECURRENCES
from portamento.silence import silenced

ROUTES = {route.name: route for route in routes()}
AXES = (FreeAxis("batch", {"x": 0}), FreeAxis("frames", {"x": 1}))


class Net(nn.Module):
    def __init__(self, compute, **layers):
        super().__init__()
        self.compute = compute
        for name, layer in layers.items():
            setattr(self, name, layer)
        self.eval()

    def forward(self, *tensors):
        return self.compute(self, *tensors)


def frames(batch, length):
    return np.random.default_rng(length).standard_normal((batch, length, 8), np.float32)


def outputs_of(net, *inputs):
    with torch.no_grad():
        return [output.numpy() for output in net(*map(torch.from_numpy, inputs))]


def exportable(net):
    count = len(outputs_of(net, frames(1, 24)))
    return Exportable(net, {"x": frames(1, 24)}, tuple(f"y{index}" for index in range(count)), AXES)


def written(route, given, folder):
    with silenced():
        axes = ROUTES[route].write(given, folder / "model.onnx").axes
    return onnxruntime.InferenceSession(folder / "model.onnx"), axes


def assert_right(route, net, folder, sizes=((1, 90), (3, 13))):
    session, _ = written(route, exportable(net), folder)
    for size in sizes:
        found = session.run(None, {"x": frames(*size)})
        for wanted, values, declared in zip(outputs_of(net, frames(*size)), found, session.get_outputs(), strict=True):
            np.testing.assert_allclose(values, wanted, atol=1e-5 * np.abs(wanted).max(), strict=True)
            lengths = zip(declared.shape, values.shape, strict=True)
            assert all(isinstance(said, str) or said == length for said, length in lengths)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("route", ROUTES)
def test_recurrences_keep_a_free_length_and_torch_is_left_as_it_was(route, tmp_path):
    def compute(net, x):
        steps, (hidden, cell) = net.lstm(x, (x.new_ones(2, x.shape[0], 3), x.new_ones(2, x.shape[0], 6)))
        return steps, hidden, cell, *net.gru(x), *net.rnn(x)

    net = Net(
        compute,
        lstm=nn.LSTM(8, 6, proj_size=3, bidirectional=True, batch_first=True),
        gru=nn.GRU(8, 4, num_layers=2, bidirectional=True, batch_first=True),
        rnn=nn.RNN(8, 4, nonlinearity="relu", bias=False),
    )
    before = [dict(operator.py_kernels) for operator in RECURRENCES], math.sqrt, set(globals())
    assert_right(route, net, tmp_path)
    kernels, root, names = before
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    assert [one.py_kernels[composite] for one in RECURRENCES] == [one[composite] for one in kernels]
    assert (math.sqrt, set(globals()), torch.backends.mha.get_fastpath_enabled()) == (root, names, True)


@pytest.mark.parametrize("route", ROUTES)
def test_operators_that_an_exporter_lacks(route, tmp_path):
    def compute(net, x):
        channels = x.transpose(1, 2)
        heads = x[:, None].repeat(1, 4, 1, 1)
        some_see_nothing = x[:, None, :, :1] > 0
        return (
            F.adaptive_avg_pool1d(channels, 5),
            F.max_pool1d(channels, 2),
            x.unfold(1, 4, 2),
            x.median(1).values,
            x.diff(dim=1),
            torch.linspace(0, 1, x.shape[1]),
            (1e-6 * x.abs()).log1p(),
            F.scaled_dot_product_attention(heads, heads[:, :2], heads[:, :2], some_see_nothing, enable_gqa=True),
        )

    assert_right(route, Net(compute), tmp_path)


def test_arithmetic_on_a_length_is_pythons_at_every_length(tmp_path):
    def compute(net, x):
        assert not torch.isnan(x).any()
        torch._check_tensor_all(x < 100)
        if x.abs().max().item() > 100 or not torch.isfinite(x).all():
            raise ValueError("too loud")
        if x.min() < -50:
            warnings.warn("loud", stacklevel=1)
        length = x.shape[1]
        whole_hops = torch.ceil(length / net.hop).long() * net.hop
        padded = F.pad(x, (0, 0, 0, whole_hops - length))
        return x[:, : int(length * 0.7)].reshape(len(x), -1) / math.sqrt(length), x[:, : -length // 4], padded

    net = Net(compute, hop=nn.Buffer(torch.tensor(5)))
    assert_right("torch.export", net, tmp_path, [(1 + length % 3, length) for length in range(4, 200)])


def test_a_branch_on_values_is_not_taken_for_a_check():
    def compute(net, x):
        if x.abs().max() > 100:
            x = x / 100
        return (x,)

    with silenced(), pytest.raises(Exception, match="data-dependent"):
        program_of(exportable(Net(compute)))


@pytest.mark.parametrize("other_way", [lambda n: n > 100, lambda n: n < 10, lambda n: n % 64 == 63])
def test_a_branch_on_the_length_is_refused_with_its_line(other_way):
    def compute(net, x):
        return (2 * x if other_way(x.shape[1]) else x + 1,)

    with silenced(), pytest.raises(Stopped, match="takes a branch") as stopped:
        bounded_program(exportable(Net(compute)))
    assert (stopped.value.file, stopped.value.line) == (__file__, compute.__code__.co_firstlineno + 1)


def test_branches_that_meet_at_their_border_are_told_apart():
    def compute(net, x):
        return (x * x.shape[1] / 10 if x.shape[1] > 10 else x + 0,)

    with silenced(), pytest.raises(Stopped, match="takes a branch"):
        bounded_program(exportable(Net(compute)))


def test_a_model_that_pads_only_when_it_must_is_traced_where_it_does(tmp_path):
    def compute(net, x):
        if x.shape[1] % 8:
            x = F.pad(x, (0, 0, 0, 8 - x.shape[1] % 8))
        return (x + 1,)

    def evenly(net, x):
        extra = -x.shape[1] % 8
        return (F.pad(x, (0, 0, 0, extra)) + 1 if extra else x + 1,)

    assert_right("torch.export", Net(evenly), tmp_path, [(1, 16), (2, 17), (1, 23)])
    with silenced(), pytest.raises(Stopped):  # its padding would be 8 where it should be none
        bounded_program(exportable(Net(compute)))


def test_a_file_refuses_a_length_that_it_was_not_shown_right_at(tmp_path):
    net = Net(lambda net, x: (x.flip(1) if x.shape[1] > 50_000 else x + 1,))
    session, axes = written("torch.export", exportable(net), tmp_path)
    assert axes[1].most == 50_000
    session.run(None, {"x": frames(1, 50_000)})
    with pytest.raises(Exception, match="frames_must_be_at_most_50000"):
        session.run(None, {"x": frames(1, 50_001)})


def test_torchscript_takes_packed_sequences_and_attention(tmp_path):
    def compute(net, x):
        x = net.encoder(x)
        lengths = x.shape[1] - 2 - torch.arange(x.shape[0]).flip(0)
        packed, (hidden, _) = net.lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(packed, batch_first=True, padding_value=-1.0)[0], hidden

    encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    net = Net(compute, encoder=torch.compile(encoder, backend="eager"), lstm=nn.LSTM(8, 4, bidirectional=True))
    with torch.compiler.set_stance("force_eager"):
        assert_right("TorchScript", net, tmp_path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_takes_a_scripted_layer(tmp_path):
    net = Net(lambda net, x: (net.layer(x),), layer=torch.jit.script(nn.Linear(8, 3)))
    assert_right("TorchScript", net, tmp_path)


@pytest.mark.parametrize("route", ROUTES)
def test_the_file(route, tmp_path, monkeypatch):
    def compute(net, x, unused):
        y = net.block(x)
        return y, y, x, y[:, ::2]

    monkeypatch.setattr(builder, "EMBEDDED_BYTES", 4096)
    net = Net(compute, block=nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 32)))
    inputs = {"x": frames(1, 24), "unused": np.zeros(2, np.int64)}
    names = ("relu", "again", "same", "linear")  # two are names that the exporter gives to inner values
    session, _ = written(route, Exportable(net, inputs, names, AXES, metadata={"rate": "16000"}), tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert [(one.name, one.shape) for one in session.get_inputs()] == [("x", ["batch", "frames", 8]), ("unused", [2])]
    assert [one.name for one in session.get_outputs()] == list(names)
    assert session.get_outputs()[0].shape == ["batch", "frames", 32]
    for found, wanted in zip(session.run(None, inputs), outputs_of(net, *inputs.values()), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    model = onnx.load(tmp_path / "model.onnx")
    assert (model.ir_version, {entry.key: entry.value for entry in model.metadata_props}) == (8, {"rate": "16000"})
    assert any(node.name.startswith("/block/") for node in model.graph.node)
    assert b".py" not in (tmp_path / "model.onnx").read_bytes()
