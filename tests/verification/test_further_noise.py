"""Where one value amplifies rounding, a layer's noise is one random number, which can come out small by luck."""

import warnings

import pytest
import torch
from torch import nn

import portamento

SEEDS = range(60)


class Amplifier(nn.Module):
    """All of its output's noise is that of one sum."""

    def __init__(self, seed, backwards=False, fault=0.0):
        super().__init__()
        draws = torch.Generator().manual_seed(seed)
        self.matrix = nn.Parameter(torch.randn(128, 64, generator=draws) / 11)
        self.features = torch.randn(1, 40, 128, generator=draws)
        self.total = float((self.features.double() @ self.matrix.data.double()).sum())
        self.backwards, self.fault = backwards, fault

    def forward(self, features):
        hidden = features.flip(-1) @ self.matrix.flip(0) if self.backwards else features @ self.matrix
        return hidden + 10 * (hidden.double().sum() - self.total).to(hidden.dtype) + self.fault


def passes(folder, seed, traced_reference=False, fault=0.0):
    """The port is a trace, since a live one would get a second chance in float64."""
    reference = Amplifier(seed).eval()
    inputs = (reference.features,)
    port = folder / f"port-{seed}.safetensors"
    if not port.exists():
        portamento.trace(Amplifier(seed, backwards=True, fault=fault).eval(), port, inputs=inputs, vary="none")
    if traced_reference:
        portamento.trace(reference, reference := folder / f"reference-{seed}.safetensors", inputs=inputs, vary="none")
    return portamento.verify(reference, port, inputs, vary="none").passed


@pytest.mark.parametrize("traced_reference", [False, True])
def test_another_order_of_summing_always_passes(tmp_path, traced_reference):
    assert [seed for seed in SEEDS if not passes(tmp_path, seed, traced_reference)] == []


def test_two_runs_alone_would_fail_some_of_those_ports(tmp_path, monkeypatch):
    monkeypatch.setattr("portamento.verification.rows.measure_further", lambda *_: False)
    assert not all(passes(tmp_path, seed) for seed in SEEDS)


def test_a_fault_just_past_the_noise_still_fails(tmp_path):
    assert not any(passes(tmp_path, seed, fault=5e-3) for seed in SEEDS[:10])


@pytest.mark.parametrize("gain", [1, 1.001])
def test_a_long_sum_of_a_graphs_own_weights_counts_as_its_noise(tmp_path, gain):
    """onnxruntime adds a weight norm's squares up one by one, and so is off by the same in every run."""
    torch.manual_seed(0)
    conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(64, 2048, 2), dim=2).eval()
    features = torch.randn(1, 64, 10)

    def export(path):
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(conv, (features,), path, dynamo=False, do_constant_folding=False, opset_version=18)
        return path

    reference = export(tmp_path / "unfolded.onnx")
    nn.utils.parametrize.remove_parametrizations(conv.double(), "weight")
    conv.float().weight.data *= gain
    assert portamento.verify(reference, export(tmp_path / "folded.onnx"), (features,), vary="none").passed is (
        gain == 1
    )
