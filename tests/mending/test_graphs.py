"""--fix of ONNX files. Each result is also run in onnxruntime, against torch."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from backends.onnx_models import dynamic, exported
from mend_support import changed, contents, mend
from onnx import helper, numpy_helper
from support import close
from torch import nn

import portamento
from testbed.weights import shaken

X = np.random.default_rng(0).standard_normal((1, 6, 8), np.float32)


class Net(nn.Module):
    def __init__(self, dilation=2, gain=0.25, act=None):
        super().__init__()
        self.gain = gain
        self.conv, self.act = nn.Conv1d(8, 8, 3, padding=dilation, dilation=dilation), act or nn.LeakyReLU(0.2)
        self.norm = nn.LayerNorm(8, eps=1e-3)
        self.first, self.second, self.head = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 5)

    def forward(self, x):
        x = self.norm(self.act(self.conv(x.transpose(1, 2))).transpose(1, 2))
        return self.head(x + self.second(self.first(x).tanh()) * self.gain)


def net(**settings):
    torch.manual_seed(0)
    return shaken(Net(**settings))


def gives_the_reference(path, model, x=X, tolerance=1e-5):
    onnx.checker.check_model(path, full_check=True)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x})
    close(found, model(torch.from_numpy(x)).detach().numpy(), tolerance)


def tensors_of(path):
    return {one.name: numpy_helper.to_array(one).tobytes() for one in onnx.load(path).graph.initializer}


def test_five_faults_with_external_data(tmp_path):
    wrong = net()
    wrong.act.negative_slope, wrong.norm.eps = 0.01, 1e-1
    wrong.conv.weight.data = wrong.conv.weight.data.flip(-1)
    wrong.first.weight.data = wrong.first.weight.data.T.clone()
    wrong.head.bias.data *= 3
    (tmp_path / "port").mkdir()
    port, output = exported(wrong, tmp_path / "port/net.onnx", X), tmp_path / "fixed.onnx"
    model = onnx.load(port)
    helper.set_model_props(model, {"licence": "ours"})
    onnx.save(model, port, save_as_external_data=True, all_tensors_to_one_file=False, size_threshold=0)
    before = contents(port.parent)

    fix = mend(net(), port, output, (X,))
    assert (fix.output, fix.passed, fix.left) == (output, True, [])
    assert [fault.layer for fault in fix.mended] == ["conv", "act", "norm", "first", "head"]
    assert contents(port.parent) == before
    gives_the_reference(output, net())
    assert portamento.verify(net(), output, (X,)).passed
    old, new = tensors_of(port), tensors_of(output)
    assert old.keys() == new.keys() and sum(old[name] != new[name] for name in old) == 3
    assert onnx.load(output).metadata_props[0].value == "ours"
    assert output.with_name("fixed.onnx.data").exists()


@pytest.mark.parametrize("against", ["module", "graph"])
def test_a_dilation_and_a_constant(tmp_path, against):
    reference = net() if against == "module" else exported(net(), tmp_path / "reference.onnx", X)
    port = exported(net(dilation=1, gain=0.4), tmp_path / "port.onnx", X)
    assert mend(reference, port, tmp_path / "fixed.onnx", (X,)).passed
    gives_the_reference(tmp_path / "fixed.onnx", net())


def test_weights_that_the_exporter_merged_are_parted(tmp_path):
    wrong = net()
    for layer in (wrong.conv, wrong.first, wrong.second):
        layer.bias.data.zero_()
    port = exported(wrong, tmp_path / "port.onnx", X)
    assert not {"first.bias", "second.bias"} & set(tensors_of(port))
    assert mend(net(), port, tmp_path / "fixed.onnx", (X,)).passed
    gives_the_reference(tmp_path / "fixed.onnx", net())


def test_rows_that_no_input_reached(tmp_path):
    torch.manual_seed(0)
    reference, wrong = (nn.Sequential(nn.Embedding(500, 8), nn.Linear(8, 4)).eval() for _ in range(2))
    wrong.load_state_dict(reference.state_dict())
    wrong[0].weight.data[400:] = 0
    tokens = np.arange(12)[None]
    port = exported(wrong, tmp_path / "port.onnx", tokens)
    assert changed(mend(reference, port, tmp_path / "fixed.onnx", (tokens,))) == {"0.weight"}
    gives_the_reference(tmp_path / "fixed.onnx", reference, tokens + 450)


def test_float16_stays_float16(tmp_path):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    wrong = net()
    wrong.first.weight.data = wrong.first.weight.data.T.clone()
    wrong.head.bias.data *= 3
    port = exported(wrong, tmp_path / "port.onnx", X)
    onnx.save(convert_float_to_float16(onnx.load(port), keep_io_types=True), port)
    assert mend(net(), port, tmp_path / "fixed.onnx", (X,)).passed
    assert {one.data_type for one in onnx.load(tmp_path / "fixed.onnx").graph.initializer} == {onnx.TensorProto.FLOAT16}
    (found,) = onnxruntime.InferenceSession(tmp_path / "fixed.onnx").run(None, {"x": X})
    close(found, net()(torch.from_numpy(X)).detach().numpy(), 5e-3)


def test_int8_is_quantised_again(tmp_path):
    wrong = net()
    wrong.first.weight.data = wrong.first.weight.data.T.clone()
    wrong.head.weight.data *= 0.1
    # Full 8-bit weights saturate on an x86 CPU without VNNI.
    options = {"op_types_to_quantize": ["MatMul"], "per_channel": True, "reduce_range": True}
    port = dynamic(exported(wrong, tmp_path / "port.onnx", X), **options)
    assert mend(net(), port, tmp_path / "fixed.onnx", (X,)).passed
    assert (tmp_path / "fixed.onnx").stat().st_size < port.stat().st_size + 100
    gives_the_reference(tmp_path / "fixed.onnx", net(), tolerance=0.05)


def test_a_wrong_operator_is_left_and_said_to_be(tmp_path):
    class Other(Net):
        def forward(self, x):
            return super().forward(x).abs()

    wrong = Other().eval()
    wrong.load_state_dict(net().state_dict())
    wrong.conv.bias.data += 1
    fix = mend(net(), exported(wrong, tmp_path / "port.onnx", X), tmp_path / "fixed.onnx", (X,))
    assert fix.output.is_file() and not fix.passed and changed(fix) == {"conv.bias"}
    assert [fault.layer for fault in fix.mended] == ["conv"] and len(fix.left) == 1


class Recurrent(nn.Module):
    def __init__(self, padding=(2, 0), mode="reflect"):
        super().__init__()
        self.padding, self.mode = padding, mode
        self.conv, self.positions = nn.Conv1d(8, 6, 3), nn.Parameter(torch.randn(20, 6))
        self.gru, self.head = nn.GRU(6, 5, batch_first=True, bidirectional=True), nn.Linear(10, 4)

    def forward(self, x):
        x = self.conv(nn.functional.pad(x.transpose(1, 2), self.padding, self.mode)).transpose(1, 2)
        return self.head(self.gru(x + self.positions[: x.shape[1]])[0])


def recurrent(**settings):
    torch.manual_seed(0)
    return shaken(Recurrent(**settings))


def test_a_bare_parameter_and_a_packed_cell(tmp_path):
    wrong = recurrent()
    wrong.positions.data.normal_()
    wrong.gru.weight_hh_l0_reverse.data.normal_(std=0.3)
    fix = mend(recurrent(), exported(wrong, tmp_path / "port.onnx", X), tmp_path / "fixed.onnx", (X,))
    assert fix.passed and len(fix.changes) == 2
    gives_the_reference(fix.output, recurrent())


@pytest.mark.parametrize("fault", [{"padding": (1, 1)}, {"mode": "replicate"}])
def test_the_side_and_kind_of_padding(tmp_path, fault):
    fix = mend(recurrent(), exported(recurrent(**fault), tmp_path / "port.onnx", X), tmp_path / "fixed.onnx", (X,))
    assert fix.passed
    gives_the_reference(fix.output, recurrent())
