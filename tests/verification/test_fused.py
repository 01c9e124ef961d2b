"""A batch norm that one side has folded in, and a table that one side keeps as a bare parameter."""

import copy

import mlx.nn as mn
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from recurrent_models import to_onnx
from support import close
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval, fuse_linear_bn_eval

import portamento
from portamento.recipes.rule import Rule
from portamento.tensors import Held
from testbed.weights import shaken

X = torch.randn(2, 6, 9, generator=torch.Generator().manual_seed(0))
STATISTICS = "batch norm statistics left at their defaults"


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.conv, self.norm = nn.Conv1d(6, 8, 3), nn.BatchNorm1d(8, 1e-3)
        self.up, self.up_norm = nn.ConvTranspose1d(8, 8, 3, bias=False), nn.BatchNorm1d(8)
        self.head, self.head_norm = nn.Linear(8, 8), nn.BatchNorm1d(8)
        shaken(self, seed)

    def forward(self, x):
        x = self.up_norm(self.up(self.norm(self.conv(x)).relu())).tanh()
        return self.head_norm(self.head(x.mean(-1)))


def fused(model, keep_last=False):
    model = copy.deepcopy(model)
    model.conv, model.norm = fuse_conv_bn_eval(model.conv, model.norm), nn.Identity()
    model.up, model.up_norm = fuse_conv_bn_eval(model.up, model.up_norm, transpose=True), nn.Identity()
    if not keep_last:
        model.head, model.head_norm = fuse_linear_bn_eval(model.head, model.head_norm), nn.Identity()
    return model.eval()


FAULTS = [
    (lambda net: net.norm.reset_running_stats(), "conv norm", STATISTICS),
    (lambda net: net.up_norm.reset_running_stats(), "up up_norm", STATISTICS),
    (lambda net: setattr(net.head_norm, "eps", 1e-3), "head head_norm", "norm epsilon"),
    (lambda net: net.conv.bias.data.zero_(), "conv norm", "lost bias"),
    (lambda net: net.norm.running_var.mul_(torch.rand(8) + 1), "conv norm", "different weights"),
]


@pytest.mark.parametrize("kind", ["fused", "onnx"])
@pytest.mark.parametrize(("plant", "layers", "cause"), FAULTS)
def test_a_wrong_fold_is_named(tmp_path, kind, plant, layers, cause):
    plant(faulty := Net())
    port = fused(faulty) if kind == "fused" else to_onnx(faulty, tmp_path / "a.onnx", X)
    (found,) = portamento.verify(Net(), port, inputs=(X,), vary="none").divergences
    assert found.cause == cause and found.layer in layers.split()


class Frozen(nn.Module):
    """A batch norm by another name."""

    def __init__(self, norm):
        super().__init__()
        self.gain = nn.Parameter(norm.weight / (norm.running_var + norm.eps).sqrt())
        self.offset = nn.Parameter(norm.bias - norm.running_mean * self.gain)

    def forward(self, x):
        return x * self.gain[:, None] + self.offset[:, None]


def test_a_layer_that_keeps_its_norm_is_not_told_to_fold_it():
    port = Net()
    port.norm = Frozen(port.norm).eval()
    port.conv.bias.data.zero_()
    (found,) = portamento.verify(Net(), port, inputs=(X,), vary="none").divergences
    assert found.layer == "conv" and "bias" in found.cause and "Fold" not in found.fix


def test_statistics_that_an_unfolded_port_never_loaded():
    port = Net()
    port.up_norm.reset_running_stats()
    found = portamento.verify(Net(), port, inputs=(X,), vary="none").first_divergence
    assert (found.layer, found.cause) == ("up_norm", STATISTICS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_recipe_for_a_fold_gives_what_torch_fused(tmp_path, dtype):
    wanted = fused(Net()).to(dtype).state_dict()
    torch.save(Net().state_dict(), tmp_path / "a.pt")
    torch.save(wanted, tmp_path / "b.pt")
    assert portamento.match(tmp_path / "a.pt", tmp_path / "b.pt", tmp_path / "recipe.yaml").passed
    portamento.convert(tmp_path / "a.pt", tmp_path / "again", "safetensors", recipe=tmp_path / "recipe.yaml")
    again = portamento.open(tmp_path / "again")
    assert set(again) == set(wanted)
    for name, tensor in wanted.items():
        close(again[name], tensor, 1e-6 if dtype == torch.float32 else 2e-3)


class MlxNet(mn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.last = mn.Conv1d(6, 8, 3), mn.ConvTranspose1d(8, 8, 3), mn.Linear(8, 8)
        self.eval()

    def __call__(self, x):
        return self.last(mn.tanh(self.second(mn.relu(self.first(x)))).mean(1))


@pytest.mark.parametrize("make", [lambda: fused(Net(1)), lambda: fused(Net(1), keep_last=True), MlxNet])
def test_a_twin_without_batch_norms_gets_their_folds(make):
    result = portamento.match(Net(), make(), inputs=(X,))
    assert result.passed and result.method == "order" and not result.unfilled


class Positions(nn.Module):
    def __init__(self, bare, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.table = nn.Parameter(torch.randn(1, 20, 9)) if bare else nn.Embedding(20, 9)
        self.before, self.after = nn.Linear(9, 9), nn.Linear(9, 4)
        self.eval()

    def forward(self, x):
        bare = isinstance(self.table, nn.Parameter)
        return self.after(
            self.before(x) + (self.table[:, : x.shape[1]] if bare else self.table(torch.arange(x.shape[1])))
        )


@pytest.mark.parametrize("bare", [False, True])
def test_a_bare_parameter_stands_for_an_embedding(bare):
    model, twin = Positions(bare, 0), Positions(not bare, 1)
    result = portamento.match(model, twin, inputs=(X,))
    assert result.passed and result.verdict.levels.weights == "passed"
    next(twin.parameters()).data.normal_()
    found = portamento.verify(model, twin, inputs=(X,), vary="none").first_divergence
    assert found.cause == "tensor left random" and "table" in found.fix


@given(picks=st.lists(st.lists(st.integers(0, 3), max_size=3), min_size=1, max_size=6), axis=st.integers(-1, 1))
def test_picked_blocks_are_a_matrix_product(picks, axis):
    values = np.arange(64, dtype=np.float32).reshape(8, 8)
    rule = Rule.model_validate({"from": "a", "to": "b", "blocks": 4, "pick": picks, "axis": axis})
    mixing = np.kron([np.bincount(np.array(pick, int), minlength=4) for pick in picks], np.eye(2))
    wanted = values @ mixing.T if axis else mixing @ values
    assert np.array_equal(rule.transform([Held(values)], "a")[0].read(), wanted)


@pytest.mark.parametrize(
    ("rule", "says"),
    [
        ("{from: w, to: v, pick: [0]}", "go together"),
        ("{from: w, to: v, blocks: 2, pick: [0, 2]}", "from 0 to 1"),
        ("{from: w, to: v, blocks: 3, pick: [0]}", "doesn't split"),
        ("{from: [w, m], to: [v, b], batch_norm: [weight, mean]}", "needs weight, mean and variance"),
        ("{from: [w, m, s], to: [v, b], batch_norm: [weight, mean, variance]}", "2 channels"),
        ("{to: w, zeros: [2]}", "a second time"),
        ("{from: w, to: v, zeros: [2]}", "has only `to`"),
    ],
)
def test_a_rule_that_makes_no_sense_is_refused(tmp_path, rule, says):
    torch.save({"w": torch.ones(4, 4), "m": torch.ones(2), "s": torch.ones(2)}, tmp_path / "a.pt")
    (tmp_path / "recipe.yaml").write_text(f"version: 1\nunmatched: keep\nrules: [{rule}]")
    with pytest.raises(portamento.PortamentoError, match=says):
        portamento.convert(tmp_path / "a.pt", tmp_path / "b", "safetensors", recipe=tmp_path / "recipe.yaml")
