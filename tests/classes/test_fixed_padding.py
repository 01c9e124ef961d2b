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
