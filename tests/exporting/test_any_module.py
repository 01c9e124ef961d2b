"""A live module or a class to ONNX: what is kept, what is refused, and what is left alone."""

import copy
import json
import threading
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch
from support import cli, cli_json, refusal
from torch import nn
from torch.nn.utils import parametrizations

import portamento
from portamento.backends.onnx import routes

CLASSES = """
import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 6, 40, 20)
        self.out = nn.Linear(6, 3)

    def forward(self, wave):
        return {"scores": self.out(self.conv(wave[:, None]).tanh().transpose(1, 2))}


class Sized(Net):
    def __init__(self, width):
        super().__init__()


class Beam(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x.transpose(1, 2) @ x)


class Spatial(Net):
    def __init__(self):
        super().__init__()
        self.beam = Beam()

    def forward(self, wave):
        return self.beam(super().forward(wave)["scores"])
"""


class Trained(nn.Module):
    """With all that a model has when it comes straight from its training loop."""

    def __init__(self):
        super().__init__()
        self.old = nn.utils.weight_norm(nn.Conv1d(5, 8, 3))
        self.norm = nn.BatchNorm1d(8)
        self.drop = nn.Dropout(0.5)
        self.new = parametrizations.weight_norm(nn.Linear(8, 4))
        self.auxiliary = nn.Linear(8, 2)
        self.lock = threading.Lock()
        with torch.no_grad():
            for tensor in (self.old.weight_g, self.norm.running_var, self.new.parametrizations.weight.original0):
                tensor.uniform_(0.5, 2)

    def forward(self, feats, gain=1.0):
        hidden = self.drop(self.norm(self.old(feats.transpose(1, 2)))).transpose(1, 2)
        if self.training:
            return self.new(hidden), self.auxiliary(hidden)
        return self.new(hidden) * gain


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(CLASSES)
    scope = {}
    exec(CLASSES, scope)
    torch.manual_seed(0)
    model = scope["Net"]().eval()
    torch.save(model.state_dict(), "net.pt")
    return model


def run(folder, **inputs):
    return onnxruntime.InferenceSession(folder / "model.onnx").run(None, inputs)


def test_a_class_needs_no_inputs_and_its_file_is_right_at_another_length(project, tmp_path):
    result = cli_json("convert", "model.py:Net", "out", "--to", "onnx", "--weights", "net.pt")
    export = result["export"]
    assert result["passed"] and export["route"] and export["outputs"] == ["scores"]
    assert list(export["inputs"]) == ["wave"] and export["inputs"]["wave"][1] == "samples"
    wave = torch.randn(1, 7777)
    np.testing.assert_allclose(run(tmp_path / "out", wave=wave.numpy())[0], project(wave)["scores"].detach(), atol=1e-5)
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["model.onnx", "portamento.json"]
    record = (tmp_path / "out/portamento.json").read_text()
    assert json.loads(record)["export"] == export and str(tmp_path) not in record
    cli("verify", "model.py:Net", "out", "--weights", "net.pt", "--vary", "none")


def test_a_module_in_training_is_exported_for_inference_and_left_as_it_was(tmp_path):
    torch.manual_seed(0)
    model = Trained()
    before = copy.deepcopy(model.state_dict())
    feats = torch.randn(1, 30, 5)
    generator = torch.get_rng_state()
    result = portamento.convert(model, tmp_path / "out", "onnx", inputs={"feats": feats, "gain": 2.0})

    assert result.passed and torch.equal(generator, torch.get_rng_state())
    assert all(module.training for module in model.modules()) and all(one.requires_grad for one in model.parameters())
    assert list(model.state_dict()) == list(before)
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    np.testing.assert_allclose(
        run(tmp_path / "out", feats=feats.numpy())[0], model.eval()(feats, 2.0).detach(), atol=1e-5
    )
    fates = {source: (entry.action, entry.targets) for entry in result.ledger for source in entry.sources}
    assert set(fates) == set(before)
    assert fates["auxiliary.weight"] == ("dropped", ()) and fates["old.bias"][0] == "kept"
    assert fates["old.weight_g"] == ("changed", ("old.weight",))
    assert fates["new.parametrizations.weight.original1"] == ("changed", ("new.weight",))


def test_with_no_route_nothing_is_written_and_the_line_is_named(project, tmp_path, capfd):
    done = cli("convert", "model.py:Spatial", "out", "--to", "onnx", "--weights", "net.pt", status=1)
    line = 1 + next(number for number, text in enumerate(CLASSES.splitlines()) if "eigvalsh" in text)
    assert f"beam, model.py:{line}" in done.stdout and "FAILED at beam" in done.stdout
    assert len(done.stdout.splitlines()) < 25 and not (tmp_path / "out").exists()
    assert not done.stderr and capfd.readouterr() == ("", "")


def spoilt(route):
    """A route that exports without complaint, and is wrong."""

    def write(exportable, path):
        exportable.module.out.bias.data += 0.01
        return route.write(exportable, path)

    return replace(route, name="spoilt", write=write)


def test_a_wrong_candidate_gives_way_to_the_next_route_and_is_never_kept(project, tmp_path, monkeypatch):
    quickest = next(route for route in routes.routes() if route.name == "TorchScript")
    inputs = (torch.randn(1, 900),)
    monkeypatch.setattr(routes, "routes", lambda: [spoilt(quickest), quickest])
    result = portamento.convert(project, "out", "onnx", inputs=inputs)
    assert result.passed and result.export.route == quickest.name
    assert [(stop.route, stop.layer) for stop in result.export.stops] == [("spoilt", "out")]

    kept = (tmp_path / "out/model.onnx").read_bytes()
    monkeypatch.setattr(routes, "routes", lambda: [spoilt(quickest)])
    result = portamento.convert(project, "out", "onnx", inputs=inputs, force=True)
    assert result.passed is False and result.output is None and "diverges at out" in str(result)
    assert (tmp_path / "out/model.onnx").read_bytes() == kept


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["model.py:Sized"], "needs arguments"),
        (["model.py:Net", "--weights", "other.pt"], "other.pt"),
        (["model.py:Net", "--inputs", "wrong.npz"], "can't be run"),
        (["model.py:Net", "--quantize", "int4"], "--quantize int8"),
        (["model.py:Net", "--dtype", "bfloat16"], "--dtype float16"),
        (["model.py:Net", "--chunk-size", "4"], "--state"),
        (["model.py:Net", "--option", "fixed_lenght=3"], "fixed_length"),
        (["model.py:Net", "net.pt"], "one module"),
    ],
)
def test_bad_input_is_refused_with_the_next_step(project, tmp_path, arguments, told):
    torch.save(nn.Linear(2, 2).state_dict(), "other.pt")
    np.savez("wrong.npz", wave=np.ones((2, 3, 4, 5), np.float32))
    sources = [one for one in arguments[:2] if one in ("net.pt",) or one.startswith("model.py")]
    assert told in refusal("convert", *sources, "out", "--to", "onnx", *arguments[len(sources) :])
    assert not (tmp_path / "out").exists()


def test_a_live_module_is_refused_by_a_target_that_takes_files(tmp_path):
    with pytest.raises(portamento.PortamentoError, match="onnx, coreml, litert"):
        portamento.convert(nn.Sequential(nn.Linear(2, 2)), tmp_path / "out", "flax")


def test_a_meta_tensor_that_loading_left_behind_is_no_obstacle(tmp_path):
    model = nn.Conv1d(4, 2, 3).eval()
    model.unused = torch.tensor(3, device="meta") // 2
    assert portamento.convert(model, tmp_path / "port", "onnx", inputs=(torch.randn(1, 4, 30),))


class Framed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(1, 4, 160, 80)
        self.register_buffer("mean", torch.zeros(4))
        self.calls = 0

    def forward(self, audio, gain=1.0):
        self.calls += 1
        return self.conv(audio[:, None]) * gain


class Running(Framed):
    def forward(self, audio):
        frames = self.conv(audio[:, None])
        self.mean.mul_(0.9).add_(0.1 * frames.mean((0, 2)))
        return frames - self.mean[:, None]


class Catching(Framed):
    def forward(self, audio):
        frames = self.conv(audio[:, None])
        try:
            return frames.reshape(len(frames), 4, -1, 37).flip(-1).flatten(2)
        except RuntimeError:
            return frames


class BackToSamples(Framed):
    def forward(self, audio):
        samples = audio.shape[-1]
        frames = self.conv(audio[:, None]) * round(samples / 1000)
        return [nn.functional.interpolate(frames, size=samples, mode=mode) for mode in ("nearest", "nearest-exact")]


@pytest.fixture
def audio():
    torch.manual_seed(0)
    return torch.randn(1, 4000)


@pytest.mark.parametrize("target", ["onnx", "coreml"])
def test_state_kept_in_a_buffer_is_refused_at_a_fixed_length_too(audio, tmp_path, target):
    result = portamento.convert(
        Running().eval(), tmp_path / "out", target, inputs=(audio,), options={"fixed_length": True}
    )
    assert result.passed is False and result.first_divergence.cause == "state kept between calls"
    assert "its mean" in result.first_divergence.evidence[0] and "--state" in result.first_divergence.fix


def test_what_the_file_does_not_hold_is_told(audio, tmp_path):
    result = portamento.convert(Framed().eval(), tmp_path / "out", "onnx", inputs={"audio": audio, "gain": 0.5})
    notes = " ".join(result.notes)
    assert result.passed and "gain=0.5" in notes and "the model's calls." in notes


def test_an_error_that_the_model_catches_does_not_crash_the_tracer(audio, tmp_path, monkeypatch):
    tracer = next(route for route in routes.routes() if route.name == "TorchScript")
    monkeypatch.setattr(routes, "routes", lambda: [tracer])
    result = portamento.convert(Catching().eval(), tmp_path / "out", "onnx", inputs=(audio,), verify=False)
    assert not result.output and "catches an operator's error" in result.export.stops[0].problem


def test_nearest_frames_are_those_that_torch_takes_at_any_length(audio, tmp_path):
    model = BackToSamples().eval()
    assert portamento.convert(model, tmp_path / "out", "onnx", inputs=(audio,))
    for samples in (801, 33_333, 80_000):
        wave = torch.randn(1, samples)
        for found, wanted in zip(run(tmp_path / "out", audio=wave.numpy()), model(wave), strict=True):
            np.testing.assert_allclose(found, wanted.detach(), atol=1e-3)
