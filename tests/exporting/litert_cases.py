"""Run by test_litert_export.py, in a process that has the extra litert-export. One converter serves them all."""

import signal
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ai_edge_litert.interpreter import Interpreter
from torch import nn

import portamento
from portamento.backends.export import Exportable
from portamento.backends.litert import editing, routes
from portamento.backends.litert.converter import process
from portamento.formats.tflite import reader


def noise(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def seeded(kind):
    torch.manual_seed(0)
    return kind().eval()


def assert_same_in_litert(model, path, inputs):
    found = Interpreter(model_path=str(path)).get_signature_runner()(**inputs)
    with torch.no_grad():
        wanted = model(**{name: torch.from_numpy(values) for name, values in inputs.items()})
    assert found.keys() == wanted.keys()
    for name, values in wanted.items():
        np.testing.assert_allclose(found[name], values, atol=2e-5, err_msg=name)
        assert found[name].dtype == values.numpy().dtype


class Mended(nn.Module):
    """litert-torch alone gives zeros for the end of `wave` and for `peaks`, and has no kernel for `best`."""

    def __init__(self):
        super().__init__()
        self.voices = nn.Embedding(5, 8)
        self.up = nn.ConvTranspose1d(8, 4, 10, 5, padding=3, output_padding=1)
        self.grouped = nn.ConvTranspose1d(4, 4, 4, 2, padding=1, groups=2)

    def forward(self, mel, voice):
        wave = self.up(mel + self.voices(voice)[..., None])
        peaks = F.max_pool1d(wave, 3, 2, return_indices=True)[1]
        values, best = wave.topk(2, 1)
        kept = torch.zeros_like(wave).scatter(1, best, values)
        return {"wave": wave, "wide": self.grouped(kept), "peaks": peaks, "best": best, "who": voice}


def test_what_the_converter_gets_wrong_is_mended(tmp_path):
    model, path = seeded(Mended), tmp_path / "a.tflite"
    result = portamento.convert(model, path, to="litert", inputs={"mel": noise(0, 1, 8, 6), "voice": np.array([3])})
    assert result.passed and result.export.route == "litert-torch", result.export.stops
    assert_same_in_litert(model, path, {"mel": noise(1, 1, 8, 6), "voice": np.array([1])})
    assert b"litert_cases.py" not in path.read_bytes() and b"site-packages" not in path.read_bytes()
    assert "litert_torch" not in sys.modules


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(12, 16, batch_first=True)
        self.lstm = nn.LSTM(16, 12, batch_first=True, bidirectional=True)

    def forward(self, frames):
        hidden, last = self.gru(frames)
        return {"hidden": self.lstm(hidden)[0], "last": last}


def test_recurrences_are_loops_and_can_be_int8(tmp_path):
    model, path, inputs = seeded(Recurrent), tmp_path / "a.tflite", {"frames": noise(0, 1, 1000, 12)}
    assert portamento.convert(model, path, to="litert", inputs=inputs, vary="none").passed
    assert_same_in_litert(model, path, {"frames": noise(1, 1, 1000, 12)})
    stored = editing.load(path)
    assert sum(editing.kind_of(stored, one) == "WHILE" for one in stored.subgraphs[0].operators) == 3
    assert portamento.convert(path, tmp_path / "b.tflite", to="litert", quantize="int8", inputs=inputs).passed
    verdict = portamento.verify(model, tmp_path / "b.tflite", inputs, vary="none")
    assert verdict.passed and verdict.levels.outputs == "passed"


def test_a_wrong_file_is_caught_and_the_next_route_is_kept(tmp_path, monkeypatch):
    def flipped(exportable, path):
        exportable.module.get_submodule("0").weight.copy_(exportable.module.get_submodule("0").weight.flip(-1))
        return first.write(exportable, path)

    first, second = routes.routes()
    monkeypatch.setattr(routes, "routes", lambda: [replace(first, write=flipped), second])
    model = seeded(lambda: nn.Sequential(nn.Conv1d(4, 8, 3), nn.Tanh()))
    result = portamento.convert(model, tmp_path / "a.tflite", to="litert", inputs=(noise(0, 1, 4, 9),), dtype="float16")
    assert result.passed and result.levels.outputs == "passed" and result.export.route == second.name
    assert [stop.layer for stop in result.export.stops] == ["0"]


class Eigenvalues(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x.mT @ x)


def test_a_missing_operator_is_named_with_its_line(tmp_path):
    model = nn.Sequential(nn.Identity(), Eigenvalues())
    result = portamento.convert(model, tmp_path / "a.tflite", to="litert", inputs=(noise(0, 1, 9, 3),))
    assert not result.passed and not any(tmp_path.iterdir())
    for stop in result.export.stops:
        assert stop.layer == "1" and "eigvalsh" in stop.code and "eigh" in stop.problem


class Noisy(nn.Module):
    def forward(self, x):
        return (x + torch.randn_like(x),)


def test_noise_stays_noise_and_metadata_is_carried(tmp_path):
    path, x = tmp_path / "a.tflite", np.zeros((1, 2000), np.float32)
    routes.routes()[0].write(Exportable(Noisy(), {"x": x}, ("y",), metadata={"sample_rate": "8000"}), path)
    run = Interpreter(model_path=str(path)).get_signature_runner()
    first, second = run(x=x)["y"], run(x=x)["y"]
    assert first.std() == pytest.approx(1, abs=0.1) and not np.array_equal(first, second)
    assert reader.read(path).metadata["sample_rate"] == "8000"


def test_a_crash_of_the_converter_is_a_stop(tmp_path, monkeypatch):
    def crashing(child, job):
        child.process.send_signal(signal.SIGSEGV)
        return ask(child, job)

    ask = process._Child.ask
    monkeypatch.setattr(process._Child, "ask", crashing)
    result = portamento.convert(nn.Tanh(), tmp_path / "a.tflite", to="litert", inputs=(noise(0, 1, 9),))
    assert not result.passed and all("crashed" in stop.problem for stop in result.export.stops)


def test_core_ml_works_beside_the_extra():
    from coremltools import optimize

    assert optimize.coreml.OpLinearQuantizerConfig(dtype="int8").nbits == 8
