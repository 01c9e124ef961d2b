"""A model that branches on its length or on its input's values is exported right, or refused with its line."""

import math
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import portamento
from portamento.backends.live import LiveArtifact
from portamento.backends.onnx import routes
from portamento.backends.torch.export.hearing.runs import Hearing
from portamento.exporting.attempts import free_attempts
from portamento.exporting.axes import find_shapes
from portamento.exporting.branches.finding import find_branches
from portamento.exporting.example import given_cases
from portamento.exporting.lengths import Range, find_range
from portamento.verification.probe import Probe


def noise(*shape, level=0.1):
    return (level * np.random.default_rng(0).standard_normal(shape)).astype(np.float32)


class Front(nn.Module):
    def __init__(self, prepare):
        super().__init__()
        self.prepare = prepare

    def forward(self, wave):
        return self.prepare(wave)


class Net(nn.Module):
    def __init__(self, prepare):
        super().__init__()
        torch.manual_seed(0)
        self.front = Front(prepare)
        self.conv = nn.Conv1d(1, 3, 40, 20)

    def forward(self, wave):
        return self.conv(self.front(wave)[:, None]).tanh()


def long(x):
    if x.shape[-1] > 100_000:
        x = x * 0.5
    return x


def one_length(x):
    return -x if len(x[0]) == 23_456 else x


def band(x):
    return -x if 50_000 < x.size(1) < 50_100 else x


def remainder(x):
    return -x if x[:, ::20].shape[1] % 97 == 17 else x


def unheard_seconds(x):
    if 1.0 * len(x[0]) / 16_000 > 20:
        x = -x
    return x


def chunks(x):
    parts = []
    for start in range(0, x.shape[1], 50_000):
        part = x[:, start : start + 50_000]
        parts.append(part - part[:, :1])
    return torch.cat(parts, 1)


def rounded(x):
    return x / math.ceil(x.shape[1] / 200_000)


def alone(x):
    return 2 * x if x.shape[0] == 1 else x


def long_and_loud(x):
    return -x if x.abs().max() > 50 and x.shape[1] > 30_000 else x


def loud(x):
    if x.abs().max() > 1:
        x = x / x.abs().max()
    return x


def never(x):
    return -x if x.tanh().mean() > 2 else x


def clips(x):
    return x.clamp(-1, 1) if x.abs().max() > 1 else x


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(3000.0).sin()

    def forward(self, x):
        if x.shape[1] > self.table.shape[0]:
            self.table = torch.arange(x.shape[1]).float().sin()
        return x + self.table[: x.shape[1]]


def only_checks(x):
    assert x.shape[1] < 800_000
    if x.abs().max() > 1e6:
        raise ValueError("not audio")
    if x.abs().max() > 1 or x.shape[1] > 480_000:
        warnings.warn(f"its peak is {x.max()}", stacklevel=1)
    return x


def hours(x):
    return -x if x.shape[1] > 2 * 3600 * 16_000 else x


def shapes_of(model, **inputs):
    reference = LiveArtifact(model.eval(), {}).load()
    probe = Probe(inputs=inputs)
    shapes = find_shapes(reference.runner, given_cases(reference, probe))
    return shapes, next(free_attempts(shapes, probe))


def branches_of(model, **inputs):
    shapes, attempt = shapes_of(model, **inputs)
    return find_branches(Hearing(model, {}), shapes, attempt.example, attempt.axes)


@pytest.fixture
def by_tracing(monkeypatch):
    """The route that keeps one side of every branch, and says nothing."""
    tracing = [route for route in routes.routes() if route.name == "TorchScript"]
    monkeypatch.setattr(routes, "routes", lambda: tracing)


def export(prepare, folder, **more):
    return portamento.convert(Net(prepare).eval(), folder / "out", "onnx", inputs=(noise(1, 4000),), **more)


def assert_right(model, folder, waves):
    session = onnxruntime.InferenceSession(folder / "out" / "model.onnx")
    for wave in waves:
        wanted = model(torch.from_numpy(wave)).detach().numpy()
        np.testing.assert_allclose(session.run(None, {"wave": wave})[0], wanted, atol=1e-4)


@pytest.mark.parametrize(
    ("prepare", "line"),
    [(band, 1), (one_length, 1), (remainder, 1), (unheard_seconds, 1), (chunks, 2), (rounded, 1), (alone, 1)],
)
def test_a_witness_is_on_the_other_side(prepare, line):
    branch = branches_of(Net(prepare), wave=noise(1, 4000)).found[0]
    assert (branch.site.layer, branch.site.line) == ("front", prepare.__code__.co_firstlineno + line)
    wave = torch.from_numpy(branch.witnesses[0].inputs["wave"])
    usual = wave - wave[:, :1] if prepare is chunks else wave
    assert not torch.equal(prepare(wave), usual)


def test_a_condition_behind_another_is_found():
    witnesses = branches_of(Net(long_and_loud), wave=noise(1, 4000)).witnesses
    waves = [torch.from_numpy(case.inputs["wave"]) for case in witnesses]
    assert any(not torch.equal(long_and_loud(wave), wave) for wave in waves)


def test_checks_and_warnings_are_no_branches():
    branches = branches_of(Net(only_checks), wave=noise(1, 4000))
    assert (branches.found, branches.most) == ([], {"samples": 799_999})


def test_a_branch_past_all_ordinary_use_is_a_bound():
    branches = branches_of(Net(hours), wave=noise(1, 4000))
    assert branches.most == {"samples": 2 * 3600 * 16_000}
    assert "test_branches.py" in branches.notes[0]


def test_a_long_branch_is_refused_by_every_route_whatever_is_varied(tmp_path):
    result = export(long, tmp_path, vary="none")
    assert not result.passed and not (tmp_path / "out").exists()
    assert {(stop.layer, stop.code) for stop in result.export.stops} == {("front", "if x.shape[-1] > 100_000:")}


@pytest.mark.parametrize(("prepare", "words"), [(loud, "is wrong on"), (never, "no input was found")])
def test_a_branch_on_values_is_refused_at_a_fixed_length_too(prepare, words, tmp_path, by_tracing):
    result = export(prepare, tmp_path, options={"fixed_length": True}, vary="none")
    assert not result.passed
    assert words in result.export.stops[0].problem
    assert result.export.stops[0].line == prepare.__code__.co_firstlineno + 1


@pytest.mark.parametrize("prepare", [clips, Positions()])
def test_the_side_that_serves_both_is_traced(prepare, tmp_path, by_tracing):
    assert export(prepare, tmp_path).passed
    waves = [noise(1, length, level=level) for length in range(40, 9000, 431) for level in (0.01, 5)]
    assert_right(Net(prepare), tmp_path, waves)


class Target(nn.Module):
    """With lengths, a state that has its batch behind its layers, and an enrolment clip."""

    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(16, 4, 2, batch_first=True)

    def forward(self, wave, lengths, enrolment, state):
        wave = wave * (torch.arange(wave.shape[1]) < lengths[:, None]) * enrolment.abs().mean(1, keepdim=True)
        return self.gru(wave.view(len(wave), -1, 16), state)


def test_each_free_axis_is_found_and_the_example_is_brief_and_padded():
    inputs = {"wave": noise(1, 8000), "lengths": np.array([8000]), "enrolment": noise(1, 8000), "state": noise(2, 1, 4)}
    _, attempt = shapes_of(Target(), **inputs)
    batch, time, enrolment = attempt.axes
    assert batch.places == {"wave": 0, "lengths": 0, "enrolment": 0, "state": 1}
    assert (time.places, time.least, time.multiple) == ({"wave": 1}, 16, 16)
    assert enrolment.places == {"enrolment": 1}
    items, samples = attempt.example["wave"].shape
    assert items == 2 and samples < 60 * 16
    assert attempt.example["lengths"][1] < attempt.example["lengths"][0] == samples


def test_a_length_that_the_model_does_not_take_is_bad_input(tmp_path):
    with pytest.raises(portamento.PortamentoError, match="doesn't take 39 samples"):
        export(long, tmp_path, options={"fixed_length": 39})


def test_any_range_of_lengths_is_recovered():
    random = np.random.default_rng(0)
    for _ in range(200):
        step = int(random.choice([1, 2, 6, 160, 441, 512]))
        planted = Range(step * int(random.integers(1, 6)), step, step * int(random.integers(60, 90)))
        given = step * int(random.integers(20, 60))
        assert find_range(planted.__contains__, given, 32, 100 * step) == planted
        assert find_range(given.__eq__, given, 32, 100 * step) is None
