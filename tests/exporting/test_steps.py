"""A step model is exported with its caches, and verified over a stream."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

import portamento


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 8, batch_first=True)
        self.out = nn.Linear(8, 2)

    def forward(self, feats, state=None):
        hidden, state = self.lstm(feats, state)
        return self.out(hidden), state


class Attending(nn.Module):
    """Its cache grows."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(6, 6)
        self.key = nn.Linear(6, 6)

    def forward(self, feats, cache):
        keys = torch.cat([cache, self.key(feats)], 1)
        return (self.query(feats) @ keys.transpose(1, 2)).softmax(-1) @ keys, keys


class Crossed(Recurrent):
    """Two states of one shape, returned in the other order."""

    def forward(self, feats, h, c):
        scores, (h, c) = super().forward(feats, (h, c))
        return scores, c, h


class Counting(nn.Module):
    """It takes another branch only once a stream is well under way."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(6, 2)

    def forward(self, feats, count):
        scores = self.out(feats)
        if count.item() > 50:
            scores = scores * 0.5
        return scores, count + 1


def streamed(folder, result, stream, states):
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    scores = []
    for chunk in stream.split(4, dim=1):
        outputs = dict(zip(result.export.outputs, session.run(None, {"feats": chunk.numpy(), **states}), strict=True))
        states = {name: outputs[output] for name, output in result.export.state.items()}
        scores.append(outputs["output_0"])
    return np.concatenate(scores, axis=1)


def test_a_tuple_of_states_that_is_left_out_gets_its_shapes_from_the_model(tmp_path):
    torch.manual_seed(0)
    model, stream = Recurrent().eval(), torch.randn(1, 60, 6)
    result = portamento.convert(model, tmp_path / "out", "onnx", inputs=(stream[:, :4],), state={"state": "1"})
    assert result.passed and result.coverage.stream.chunks >= 100
    assert result.export.state == {"state_0": "state_0_out", "state_1": "state_1_out"}
    zeros = dict.fromkeys(result.export.state, np.zeros((1, 1, 8), np.float32))
    np.testing.assert_allclose(streamed(tmp_path / "out", result, stream, zeros), model(stream)[0].detach(), atol=1e-5)


def test_states_given_by_position_keep_their_pairs(tmp_path):
    torch.manual_seed(0)
    model, stream = Crossed().eval(), torch.randn(1, 60, 6)
    zeros = torch.zeros(1, 1, 8)
    inputs = (stream[:, :4], zeros, zeros)
    result = portamento.convert(model, tmp_path / "out", "onnx", inputs=inputs, state={"h": "2", "c": "1"})
    assert result.passed and result.export.outputs == ["output_0", "c_out", "h_out"]
    found = streamed(tmp_path / "out", result, stream, {"h": zeros.numpy(), "c": zeros.numpy()})
    np.testing.assert_allclose(found, model(stream, zeros, zeros)[0].detach(), atol=1e-5)


def test_a_cache_that_grows_gets_a_free_axis_and_the_name_that_was_asked_for(tmp_path):
    torch.manual_seed(0)
    model, stream, cache = Attending().eval(), torch.randn(1, 40, 6), torch.zeros(1, 0, 6)
    result = portamento.convert(model, tmp_path / "out", "onnx", inputs=(stream[:, :4], cache), state={"cache": "keys"})
    assert result.passed and result.export.state == {"cache": "keys"}
    found = streamed(tmp_path / "out", result, stream, {"cache": cache.numpy()})
    for chunk in stream.split(4, dim=1):
        last, cache = model(chunk, cache)
    np.testing.assert_allclose(found[:, -4:], last.detach(), atol=1e-5)


def test_a_branch_that_only_a_long_stream_takes_is_not_baked_in(tmp_path):
    inputs = (torch.randn(1, 4, 6), torch.zeros(1))
    result = portamento.convert(Counting().eval(), tmp_path / "out", "onnx", inputs=inputs, state={"count": "1"})
    assert result.passed is False and not (tmp_path / "out").exists()
    assert any("count.item() > 50" in stop.code for stop in result.export.stops)


@pytest.mark.parametrize(
    ("inputs", "state", "told"),
    [
        (None, {"state": "1"}, "one call's inputs"),
        ((torch.ones(1, 4, 6),), {"stat": "1"}, "Did you mean state"),
        ((torch.ones(1, 4, 6),), {"state": "7"}, "no output 7"),
        ((torch.ones(1, 4, 6),), {"state": "0"}, "--state"),
    ],
)
def test_a_step_that_cannot_be_run_is_refused(tmp_path, inputs, state, told):
    with pytest.raises(portamento.PortamentoError, match=told):
        portamento.convert(Recurrent().eval(), tmp_path / "out", "onnx", inputs=inputs, state=state)
