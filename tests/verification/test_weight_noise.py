"""A gain that is folded into a filter rounds its taps anew, and that error doesn't average out over time."""

import copy

import torch
from torch import nn

import portamento

WAVE = 1 + 1e-3 * torch.randn(1, 1, 4000, generator=torch.Generator().manual_seed(0))


class HighPass(nn.Module):
    """Its taps add up to nothing, so it cancels nearly all of the wave."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        taps = torch.randn(32, 1, 10)
        self.taps = nn.Parameter(taps - taps.mean(-1, keepdim=True))
        self.gain = nn.Parameter(torch.rand(32, 1) + 0.5)

    def forward(self, wave):
        filtered = nn.functional.conv1d(wave, self.taps) * self.gain
        return filtered[..., :64] + 30 * filtered.mean(-1, keepdim=True)


def folded(reference, factor=1.0):
    port = copy.deepcopy(reference)
    port.taps.data *= port.gain.data[..., None] * factor
    port.gain.data.fill_(1)
    return port


def test_a_folded_gain_passes_only_because_the_weights_rounding_is_measured(monkeypatch):
    reference = HighPass().eval()
    assert portamento.verify(reference, folded(reference), (WAVE,), vary="none")
    monkeypatch.setattr("portamento.verification.weight_noise._REFOLDED_BYTES", 0)
    monkeypatch.setattr("portamento.verification.rows.measure_further", lambda *_: False)
    assert not portamento.verify(reference, folded(reference), (WAVE,), vary="none")


def test_a_gain_that_is_folded_wrongly_still_fails():
    reference = HighPass().eval()
    assert not portamento.verify(reference, folded(reference, 1.01), (WAVE,), vary="none")
