"""--audio for any model that takes a waveform, and inputs made for a graph."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import torch
from own_models import NET, export, trained, write
from support import cli, cli_json, refusal
from torch import nn

import portamento
from portamento.backends.harness import Harness
from portamento.backends.live import runner_for
from portamento.verification.probe.arrays import from_inputs

NONE = {"vary": "none"}


class Heard(nn.Module):
    """Takes only one rank, and tells `hear` what it was fed."""

    def __init__(self, rank, multiple=1):
        super().__init__()
        self.rank, self.multiple, self.conv = rank, multiple, nn.Conv1d(1, 2, 16, 8)
        self.hear = [].append

    def forward(self, x):
        assert x.ndim == self.rank and x.shape[-1] % self.multiple == 0 and x.numel() == x.shape[-1]
        self.hear(x.flatten())
        return self.conv(x.reshape(1, 1, -1))


@pytest.fixture
def audio(model):
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, 6001).astype(np.float32)
    soundfile.write("a.wav", samples, 16_000, "FLOAT")
    return samples


@pytest.mark.parametrize(("rank", "multiple"), [(1, 1), (2, 1), (3, 1), (2, 320)])
def test_a_live_model_gets_the_recording_in_its_own_shape(audio, rank, multiple):
    net, heard = Heard(rank, multiple).eval(), []
    net.hear = lambda x: heard.append(x.numpy().copy())
    verdict = portamento.verify(net, net, audio="a.wav", **NONE)
    assert verdict and verdict.cases == ["a.wav"] and any(np.array_equal(x[:6001], audio) for x in heard)
    assert [(one.key, one.value) for one in verdict.assumptions] == [("sample_rate", 16_000)]


def test_the_rate_is_the_users_or_else_the_models(audio, model):
    write(Path("port.py"), NET, "Net.sample_rate = 8000")
    command = ("--weights", "last.ckpt", "--audio", "a.wav", "--vary", "none")
    for more, samples in (((), 3000), (("--set", "sample_rate=32000"), 12_002)):
        verdict = cli_json("verify", "model.py:Net", "port.py:Net", *command, *more)
        assert abs(verdict["coverage"]["longest_input"] - samples) <= 1 and not verdict["assumptions"]
    graph = onnx.load(export(model, (torch.randn(1, 400),), "port.onnx"))
    onnx.helper.set_model_props(graph, {"sample_rate": "22050"})
    onnx.save(graph, "port.onnx")
    assert "8000 Hz, and the port 22050" in refusal("verify", "port.py:Net", "port.onnx", *command)


def test_all_of_every_recording_reaches_a_graph_of_fixed_length(audio, model):
    class Clipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            return self.model(x.clamp(min=-0.6))

    export(Clipping().eval(), (torch.randn(1, 2000),), "port.onnx")
    command = ("verify", "model.py:Net", "port.onnx", "--weights", "last.ckpt", "--vary", "none", "--audio", "a.wav")
    assert len(cli_json(*command)["cases"]) == 4
    audio[100], audio[-100] = 0.9, -0.8
    soundfile.write("b.wav", audio, 16_000, "FLOAT")
    assert "b.wav" in cli_json(*command, "--audio", "b.wav", status=1)["first_divergence"]["case"]


def test_a_manifest_feeds_a_class(audio):
    soundfile.write("b.wav", audio[::-1], 16_000)
    Path("list.jsonl").write_text("\n".join(json.dumps({"wav": name, "txt": "a"}) for name in ("a.wav", "b.wav")))
    verdict = portamento.verify("model.py:Net", "model.py:Net", manifest="list.jsonl", weights="last.ckpt", **NONE)
    assert verdict and verdict.cases == ["a.wav", "b.wav"]


def test_a_trace_of_a_recording_stands_in_for_the_class(audio, model):
    export(model, (torch.randn(1, 400),), "port.onnx", ["wave"], {"wave": {1: "samples"}})
    cli("trace", "model.py:Net", "-o", "t.safetensors", "--weights", "last.ckpt", "--audio", "a.wav", "--vary", "none")
    assert cli_json("verify", "t.safetensors", "port.onnx")["assumptions"][0]["key"] == "sample_rate"
    assert cli_json("verify", "t.safetensors", "port.onnx", "--audio", "a.wav")["cases"] == ["a.wav"]


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nn.Linear(80, 4)], (1, 300, 80)),
        ([nn.Linear(512, 4)], (1, 512)),
        ([nn.Conv1d(80, 4, 3)], (1, 80, 300)),
        ([nn.Conv2d(1, 4, 3, padding=1)], (1, 80, 300)),
    ],
)
def test_features_are_not_taken_for_a_waveform(audio, layers, shape):
    net = trained(nn.Sequential(*layers))
    graph = export(net, (torch.randn(shape),), "port.onnx")
    for port in (net, graph):
        with pytest.raises(portamento.PortamentoError, match=r"(?s)takes a waveform.*--inputs"):
            portamento.verify(net, port, audio="a.wav")
    verdict = portamento.verify(net, graph, **NONE)
    assert verdict and not verdict.assumptions


class Step(nn.Module):
    def __init__(self, keeps=1.0):
        super().__init__()
        self.keeps, self.table, self.cell = keeps, nn.Embedding(5, 3), nn.Linear(3, 3)

    def forward(self, lengths, tokens, mask, cache):
        hidden = self.cell(self.table(tokens)) * mask[..., None] + self.keeps * cache
        return hidden / lengths


@pytest.mark.parametrize("vary", ["none", "state"])
def test_a_graph_with_fixed_shapes_needs_no_inputs(model, vary):
    right, wrong = trained(Step()), Step(keeps=0.5).eval()
    wrong.load_state_dict(right.state_dict())
    example = (torch.tensor([7]), torch.zeros(1, 7, dtype=torch.long), torch.ones(1, 7) > 0, torch.zeros(1, 7, 3))
    for net, path in ((right, "right.onnx"), (wrong, "wrong.onnx")):
        export(net, example, path, ["lengths", "tokens", "mask", "cache"])
    assert portamento.verify(right, "right.onnx", vary=vary) and portamento.verify("right.onnx", right, vary=vary)
    assert not portamento.verify(right, "wrong.onnx", vary=vary)
    assert not portamento.verify("right.onnx", "wrong.onnx", vary=vary)


def test_a_class_that_raises_on_speech_shows_where(model):
    write(Path("port.py"), NET.replace("transpose(1, 2)", "transposed(1, 2)"))
    export(model, (torch.randn(1, 400),), "port.onnx")
    for port in ("port.onnx", "model.py:Net"):
        assert "in forward" in refusal("verify", "port.py:Net", port, "--weights", "last.ckpt")


def test_a_setting_that_no_model_takes_is_refused(model):
    given = ("model.py:Net", "--weights", "last.ckpt", "--set", "sample_rat=8000")
    assert "sample_rate" in refusal("verify", "model.py:Net", *given)
    assert "sample_rat means nothing" in refusal("trace", *given, "-o", "trace.safetensors")


class Looped(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.Sequential(*(nn.Linear(2, 2) for _ in range(40)))

    def forward(self, x):
        return torch.stack([self.gates(frame) + frame for frame in x.unbind(1)], 1)


def test_a_loop_over_frames_gets_a_long_input_of_bounded_cost():
    inputs = {"0": np.random.default_rng(0).standard_normal((1, 10, 2), np.float32)}
    cases = from_inputs(inputs, runner_for(Looped().eval(), Harness()), ["length"], None)
    assert 100 <= cases[-1].length <= 130
