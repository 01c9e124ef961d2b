"""A module to LiteRT. The cases that need litert-torch are in litert_cases.py."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import portamento
from portamento.backends.litert import routes
from portamento.backends.litert.rewrites.convs import CONVS
from portamento.backends.litert.rewrites.operators import OPERATORS
from portamento.backends.litert.rewrites.pooling import POOLS, max_pool, max_pool_in_time
from portamento.backends.litert.rewrites.recurrences import RECURRENT
from portamento.backends.litert.rewrites.scatters import SCATTERS
from portamento.errors import MissingExtra

aten = torch.ops.aten

EXTRA = Path(sys.prefix, "litert-export")
FRAMES = np.random.default_rng(0).standard_normal((1, 6000, 2), np.float32)


class Rewriting(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        rule = (CONVS | POOLS | OPERATORS | SCATTERS).get(operator)
        result = rule(*args, **(kwargs or {})) if rule else NotImplemented
        return operator(*args, **(kwargs or {})) if result is NotImplemented else result


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_rewritten_right(function):
    try:
        wanted = function()
    except RuntimeError:  # torch refuses these settings
        assume(False)
    with Rewriting():
        torch.testing.assert_close(function(), wanted)


def test_with_the_converter():
    paths = os.pathsep.join(filter(None, (str(EXTRA), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("litert_cases.py")]
    run = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_missing_extra_gives_the_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "litert_torch", None)
    with pytest.raises(MissingExtra, match=r"pip install 'portamento\[litert-export\]'"):
        portamento.convert(nn.Tanh(), tmp_path / "a.tflite", to="litert", inputs=(FRAMES,))


def test_a_long_loop_in_python_is_refused_with_its_line(tmp_path, monkeypatch):
    class Smoother(nn.Module):
        def forward(self, frames):
            level = frames[:, 0]
            for frame in frames.unbind(1):
                level = 0.9 * level + frame
            return level

    monkeypatch.setattr(routes.extras, "require_installed", lambda *_: None)
    result = portamento.convert(Smoother(), tmp_path / "a.tflite", to="litert", inputs=(FRAMES,))
    stop = result.export.stops[0]
    assert not result.passed and "unrolls" in stop.problem and stop.code == "level = 0.9 * level + frame"


@given(st.sampled_from([1, 2]), *[st.integers(1, 4)] * 2, *[st.integers(0, 3)] * 2, *[st.integers(1, 2)] * 2)
def test_transposed_convs(axes, kernel, stride, padding, extra, groups, dilation):
    x, weight, bias = noise(2, 4, *[6, 5][:axes]), noise(4, 3, *[kernel] * axes), noise(3 * groups)
    conv = F.conv_transpose1d if axes == 1 else F.conv_transpose2d
    assert_rewritten_right(lambda: conv(x, weight, bias, stride, padding, extra % stride, groups, dilation))


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2), st.integers(1, 2), st.booleans(), st.booleans())
def test_pools(size, stride, padding, dilation, ceil_mode, with_padding):
    x, settings = noise(1, 2, 9, 10), (size, stride, min(padding, size // 2))
    assert_rewritten_right(lambda: F.max_pool2d(x, *settings, dilation, ceil_mode, return_indices=True))
    assert_rewritten_right(lambda: F.avg_pool2d(x, *settings, ceil_mode, with_padding))
    assert_rewritten_right(lambda: F.adaptive_max_pool2d(x, (size, 3 * stride), return_indices=True))
    assert_rewritten_right(lambda: F.adaptive_avg_pool2d(x, (size, 4 * stride)))
    found = max_pool(x[0], *settings, dilation, ceil_mode), max_pool_in_time(x[0], *settings, dilation, ceil_mode)
    torch.testing.assert_close(found[0], F.max_pool2d(x[0], *settings, dilation, ceil_mode))
    torch.testing.assert_close(found[1], F.max_pool1d(x[0], *settings, dilation, ceil_mode))
    if (whole := max_pool(x, *settings, dilation, ceil_mode)) is not NotImplemented:
        torch.testing.assert_close(whole[0], found[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.sub(x, x.flip(1), alpha=3),
        lambda x: torch.cat([x, x.long()], 1),
        lambda x: F.pad(x, (-1, 2, 1, -2), value=3),
        lambda x: x.unfold(1, 3, 2),
        lambda x: aten.index_put(x, [None, torch.tensor([1, -1, 1])], x[:, :3], True),
        lambda x: (x.scatter(1, x.topk(2, 1).indices, -x), x.long().scatter(2, torch.zeros(2, 7, 2).long(), -3)),
        lambda x: x[:, torch.tensor([[0, -1], [2, -3]])],
        lambda x: x.sort(1, descending=True),
        lambda x: (x.median(), x.median(1), x.kthvalue(2, -1, True)),
        lambda x: torch.bucketize(x, torch.linspace(-1, 1, 5)),
        lambda x: (x.cumprod(1), x.logcumsumexp(0), x.round().cummax(1), x.cummin(-1)),
        lambda x: aten.index_put(x, [None, x[0, :, 0] > 0], torch.tensor(5.0)),
        lambda x: (x[:, :1].argmax(1), x[:, :1].min(1, True)),
    ],
)
def test_operators(function):
    assert_rewritten_right(lambda: function(noise(2, 7, 4)))


@pytest.mark.parametrize("frames", [2, 7])
@pytest.mark.parametrize(
    ("operator", "make"),
    [
        (aten.gru.input, lambda: nn.GRU(3, 5, 2, bidirectional=True, batch_first=True)),
        (aten.lstm.input, lambda: nn.LSTM(3, 5, 2, bias=False, proj_size=4)),
        (aten.rnn_relu.input, lambda: nn.RNN(3, 5, nonlinearity="relu", bidirectional=True)),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@torch.no_grad()
def test_recurrences(operator, make, frames):
    torch.manual_seed(0)
    layer, x = make(), noise(frames, frames, 3)
    state = layer(x)[1]
    settings = layer.bias, layer.num_layers, 0.0, False, layer.bidirectional, layer.batch_first
    arguments = x, state, list(layer.parameters()), *settings
    torch.testing.assert_close(RECURRENT[operator](*arguments), operator(*arguments))
