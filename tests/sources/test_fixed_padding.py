"""A graph of fixed shapes is held to its mask or its lengths."""

import pytest
import torch
from torch import nn

import portamento

FRAMES = 12


class Pooled(nn.Module):
    def __init__(self, heeds=True, fill=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.heeds, self.fill, self.fc = heeds, fill, nn.Linear(8, 6)

    def forward(self, x, marker):
        real = marker > 0 if marker.ndim == 2 else torch.arange(x.shape[1]) < marker[:, None]
        frames, weight = self.fc(x), real[..., None].float()
        pooled = (frames * (weight if self.heeds else 1 + 0 * weight)).sum(1)
        return pooled, frames * weight + self.fill * (1 - weight)


def graph(path, marker, batch, **how):
    given = torch.ones(batch, FRAMES) if marker == "mask" else torch.full((batch,), FRAMES)
    example = torch.randn(batch, FRAMES, 8), given
    torch.onnx.export(Pooled(**how).eval(), example, path, input_names=["x", marker], dynamo=False)
    return path


@pytest.mark.parametrize(("marker", "batch"), [("mask", 1), ("lengths", 1), ("lengths", 3)])
def test_a_fixed_graph_that_ignores_padding_fails(tmp_path, marker, batch):
    right, deaf = graph(tmp_path / "a.onnx", marker, batch), graph(tmp_path / "b.onnx", marker, batch, heeds=False)
    example = torch.randn(batch, FRAMES, 8), torch.ones(batch, FRAMES) if marker == "mask" else torch.full((batch,), 12)
    for reference, inputs in ((Pooled().eval(), example), (right, None)):
        assert portamento.verify(reference, right, inputs)
        assert portamento.verify(reference, deaf, inputs).first_divergence.case == "padding in the given shape"
    assert portamento.verify(Pooled().eval(), graph(tmp_path / "c.onnx", marker, batch, fill=5.0), example)


class Packed(nn.Module):
    def __init__(self, packs=True):
        super().__init__()
        torch.manual_seed(0)
        self.packs, self.lstm, self.fc = packs, nn.LSTM(8, 4, batch_first=True, bidirectional=True), nn.Linear(8, 3)

    def forward(self, x, lengths):
        if not self.packs:
            return self.fc(self.lstm(x)[0]) + 0 * lengths[0]
        packed, _ = self.lstm(nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True))
        return self.fc(nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0])


@pytest.mark.parametrize("packs", [True, False])
def test_a_reference_that_packs_its_sequences_is_compared_on_the_real_frames(tmp_path, packs):
    example, port, trace = (torch.randn(1, FRAMES, 8), torch.tensor([FRAMES])), tmp_path / "a.onnx", tmp_path / "trace"
    torch.onnx.export(Packed(packs).eval(), example, port, input_names=["x", "lengths"], dynamo=False)
    portamento.trace(Packed().eval(), trace, example, vary="batch")
    assert portamento.verify(Packed().eval(), port, example, vary="batch").passed == packs
    assert portamento.verify(trace, port).passed == packs
