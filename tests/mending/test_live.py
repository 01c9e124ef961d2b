"""--fix of live models, and what the command says and refuses."""

import copy

import numpy as np
import pytest
import tiny
import torch
from backends.onnx_models import exported
from live_models import BIASES, WEIGHTS, X, build, linear
from mend_support import changed, contents, mend
from safetensors.torch import load_file
from support import ROOT, all_bits, cli, cli_json, close, refusal
from torch import nn

import portamento
from testbed.weights import shaken

RIGHT = linear("second", linear("first", X))
STORED = ROOT / "tests/stored/1"
TOKENS = torch.arange(12)[None]
CLASS = """
import torch

class Net(torch.nn.Sequential):
    def __init__(self, eps=1e-5):
        super().__init__(torch.nn.Linear(8, 8), torch.nn.LayerNorm(8, eps), torch.nn.Linear(8, 8))

def other():
    return Net(0.1)
"""


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(20, 8), nn.Linear(8, 8), nn.Linear(8, 20, bias=False)
        self.norm = nn.BatchNorm1d(8)
        self.head.weight = self.embed.weight
        self.register_buffer("scratch", torch.ones(8), persistent=False)

    def forward(self, tokens):
        return self.head(self.norm(self.mix(self.embed(tokens))[0]) * self.scratch)


@pytest.mark.parametrize(("suffix", "dtype"), [(".pt", torch.float32), (".safetensors", torch.bfloat16)])
def test_torch_loads_it_strictly_and_the_model_is_untouched(tmp_path, suffix, dtype):
    torch.manual_seed(0)
    reference = shaken(Tied())
    port = copy.deepcopy(reference).to(dtype)
    right = all_bits(port.state_dict())
    port.embed.weight.data *= 2
    port.mix.weight.data = port.mix.weight.data.T.clone()
    port.norm.running_mean.zero_()
    before = all_bits(port.state_dict())

    fix = mend(reference, port, tmp_path / f"fixed{suffix}", (TOKENS,))
    assert fix.passed and all_bits(port.state_dict()) == before
    port.load_state_dict(torch.load(fix.output) if suffix == ".pt" else load_file(fix.output), strict=True)
    assert all_bits(port.state_dict()) == right


def test_flax(tmp_path):
    from flax import nnx, serialization

    port = build("flax")
    port.first.kernel.set_value(port.first.kernel[...].T)
    port.second.bias.set_value(0 * port.second.bias[...])
    fix = mend(build("torch"), port, tmp_path / "fixed.msgpack", (X,))
    assert fix.passed and np.array_equal(port.first.kernel[...], WEIGHTS["first"].T)
    state = nnx.state(port)
    nnx.replace_by_pure_dict(state, serialization.msgpack_restore(fix.output.read_bytes()))
    nnx.update(port, state)
    close(port(X), RIGHT)


def test_paddle(tmp_path):
    import paddle

    port = build("paddle")
    port.first.set_state_dict({"weight": WEIGHTS["first"].T, "bias": BIASES["first"]})
    port.second.set_state_dict({"weight": WEIGHTS["second"], "bias": BIASES["first"]})
    fix = mend(build("torch"), port, tmp_path / "fixed.pdparams", (X,))
    assert fix.passed and changed(fix) == {"first.weight", "second.bias"}
    assert port.set_state_dict(paddle.load(str(fix.output))) == ([], [])
    close(port(paddle.to_tensor(X)).numpy(), RIGHT)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(CLASS)
    np.savez("x.npz", X)
    torch.manual_seed(0)
    model = shaken(nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8)))
    torch.save(model.state_dict(), "right.pt")
    exported(model, "right.onnx", X)
    model[0].weight.data = model[0].weight.data.T.clone()
    torch.save(model.state_dict(), "wrong.pt")
    exported(model, "wrong.onnx", X)
    return tmp_path


def classes(port, weights):
    return "verify", "net.py:Net", port, "--weights", "right.pt", "--weights", weights, "--inputs", "x.npz"


def test_a_fault_in_code_is_left(files):
    arguments = (*classes("net.py:other", "wrong.pt"), "--vary", "none", "--fix", "fixed.pt")
    data = cli_json(*arguments, status=1)
    fix = data["fix"]
    assert (data["passed"], fix["output"], fix["passed"]) == (False, "fixed.pt", False)
    assert [(one["layer"], one["cause"]) for one in fix["mended"]] == [("0", "transposed weight")]
    assert [(one["layer"], one["cause"]) for one in fix["left"]] == [("1", "norm epsilon")]
    assert all_bits(torch.load("fixed.pt")) == all_bits(torch.load("right.pt"))
    shown = " ".join(cli(*arguments, "--force", "--report", "report.html", status=1).stdout.split())
    assert (
        "Wrote fixed.pt, which does NOT pass yet: 1 fault left." in shown
        and "Set the epsilon" in shown.partition("Left ")[2]
    )
    assert "does NOT pass yet" in (files / "report.html").read_text()
    cli(*classes("net.py:Net", "fixed.pt"), "--vary", "none")


@pytest.mark.parametrize(("port", "status"), [("net.py:Net", 0), ("net.py:other", 1)])
def test_nothing_is_written_if_nothing_is_mended(files, port, status):
    before = contents(files)
    fix = cli_json(*classes(port, "right.pt"), "--vary", "none", "--fix", "new/fixed.pt", status=status)["fix"]
    assert (fix["output"], fix["passed"], len(fix["left"])) == (None, not status, status)
    assert contents(files) == before and not (files / "new").exists()


def test_force_replaces_an_output(files):
    (files / "fixed.onnx").write_text("older")
    arguments = ("verify", "right.onnx", "wrong.onnx", "--inputs", "x.npz", "--vary", "none", "--fix", "fixed.onnx")
    assert "already exists" in refusal(*arguments)
    assert cli_json(*arguments, "--force", status=1)["fix"]["passed"]
    cli("verify", "right.onnx", "fixed.onnx", "--inputs", "x.npz")


def test_refusals_come_before_any_work(files, monkeypatch):
    tiny.saved_transformers(files / "a")
    tiny.saved_transformers(files / "b")
    portamento.trace("right.onnx", "trace.safetensors", "x.npz", vary="none")
    (files / "link.onnx").symlink_to("wrong.onnx")
    monkeypatch.setattr("portamento.api.verify.compare", None)
    before = contents(files)
    graphs = ("verify", "right.onnx", "wrong.onnx", "--inputs", "x.npz")
    for arguments, output, words in [
        (graphs, "wrong.onnx", "would replace"),
        (graphs, "link.onnx", "would replace"),
        (graphs, "right.onnx", "would replace"),
        (graphs, "fixed.pt", "End it with .onnx"),
        (graphs, "fixed", "End it with .onnx"),
        (("verify", "right.onnx", "trace.safetensors"), "fixed.safetensors", "can't write"),
        (("verify", STORED / "source.pt", STORED / "coreml.mlpackage"), "fixed.mlpackage", "can't write"),
        (classes("net.py:Net", "wrong.pt"), "wrong.pt", "would replace"),
        (classes("net.py:Net", "wrong.pt"), "x.npz", "would replace"),
        (classes("net.py:Net", "wrong.pt"), "fixed.onnx", "no suffix that says"),
        (("verify", "a", "b"), "b", "into the port"),
        (("verify", "a", "b"), "b/fixed", "into the port"),
        (("verify", "a", "b"), "a/fixed", "into the reference"),
        (("verify", "a", "b"), "fixed.safetensors", "Name a folder"),
        (("verify", "a", "b/model.safetensors"), "fixed.safetensors", "config.json"),
    ]:
        assert words in " ".join(refusal(*arguments, "--fix", output, "--force").split()), output
    assert "--report" in refusal(*graphs, "--fix", "fixed.onnx", "--report", "fixed.onnx")
    assert contents(files) == before


@pytest.mark.parametrize("packed", [False, True], ids=["bias", "packed weight"])
def test_a_quantised_mlx_port_keeps_its_packed_weights(tmp_path, packed):
    mx, mlx_nn = pytest.importorskip("mlx.core"), pytest.importorskip("mlx.nn")
    torch.manual_seed(0)
    reference, x = nn.Sequential(nn.Linear(64, 64)).eval(), torch.randn(1, 5, 64)
    weight, bias = (mx.array(one.numpy()) for one in reference.state_dict().values())
    port = mlx_nn.Sequential(mlx_nn.Linear(64, 64)).eval()
    port.layers[0].update({"weight": weight.T, "bias": bias} if packed else {"weight": weight, "bias": 0 * bias})
    mlx_nn.quantize(port, bits=8)
    output = tmp_path / "mended.safetensors"
    fix = portamento.verify(reference, port, (x,), vary="none", fix=output).fix
    if packed:
        assert not fix.passed and not output.exists() and "quantise that again" in " ".join(fix.notes)
    else:
        assert fix.passed and portamento.verify(reference, port.load_weights(str(output)), (x,), vary="none")
