from itertools import pairwise

import numpy as np
import paddle
import pytest
import tiny
import torch
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from support import all_bits, cli, cli_json, close, refusal
from torch import nn

import portamento
from testbed.faults import twins
from testbed.weights import shaken


def replay(source, recipe, output):
    portamento.convert(source, output, "safetensors", recipe=recipe, force=True)
    return all_bits(portamento.open(output))


@pytest.mark.parametrize("case", ["mms", "base", "wavlm"])
def test_the_built_in_recipes_are_rediscovered_from_the_files(shared, tmp_path, case):
    steps = [shared / "torchaudio" / case / "model.pt", tmp_path / "transformers", tmp_path / "flax"]
    for source, output in pairwise(steps):
        portamento.convert(source, output, output.name, verify=False)
        found = portamento.match(source, output, tmp_path / "recipe.yaml", force=True)
        made = {name for name in portamento.open(output) if "masked_spec" in name}
        assert set(found.unfilled) == made and found.rules <= 12 and not found.ambiguous
        expected = {name: data for name, data in all_bits(portamento.open(output)).items() if name not in made}
        assert replay(source, tmp_path / "recipe.yaml", tmp_path / "again") == expected


def test_a_recipe_found_on_two_layers_fits_other_weights(tmp_path):
    source = tiny.torchaudio_file(tmp_path / "a.pt")
    portamento.convert(source, tmp_path / "b", "transformers", verify=False)
    cli("match", source, tmp_path / "b", "-o", tmp_path / "recipe.yaml")
    other = tiny.torchaudio_file(tmp_path / "other.pt", width=64, heads=1, labels=29)
    portamento.convert(other, tmp_path / "expected", "transformers", verify=False)
    assert replay(other, tmp_path / "recipe.yaml", tmp_path / "found") == all_bits(
        portamento.open(tmp_path / "expected")
    )


@given(seed=st.integers(0, 999), half=st.booleans())
def test_renames_transposes_splits_joins_and_casts(tmp_path, seed, half):
    torch.manual_seed(seed)
    a, b = {}, {}
    for n in range(3):
        qkv, x, y, conv, square = (
            torch.randn(12, 6),
            torch.randn(5),
            torch.randn(7),
            torch.randn(4, 4, 3),
            torch.randn(6, 6),
        )
        a |= {f"l.{n}.qkv": qkv, f"l.{n}.x": x, f"l.{n}.y": y, f"l.{n}.conv": conv, f"l.{n}.square": square}
        b |= {f"layer_{n}.{name}": part.T for name, part in zip("qkv", qkv.split([6, 3, 3]), strict=True)}
        b |= {
            f"layer_{n}.yx": torch.cat([y, x]),
            f"layer_{n}.kernel": conv.permute(2, 0, 1).flip(0),
            f"layer_{n}.w": square.T,
        }
    b = {name: tensor.bfloat16() if half else tensor for name, tensor in b.items()}
    torch.save(a, tmp_path / "a"), torch.save(b, tmp_path / "b")
    found = portamento.match(tmp_path / "a", tmp_path / "b", tmp_path / "recipe.yaml", force=True)
    assert found.passed and found.rules == 4
    assert replay(tmp_path / "a", tmp_path / "recipe.yaml", tmp_path / "again") == all_bits(b)


def test_folded_weight_norm_and_tied_tensors(tmp_path):
    conv = shaken(nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 6, 3), dim=2))
    b = {"kernel": conv.weight.detach().permute(2, 1, 0), "bias": conv.bias, "tied": conv.bias}
    torch.save(conv.state_dict(), tmp_path / "a"), torch.save(b, tmp_path / "b")
    assert portamento.match(tmp_path / "a", tmp_path / "b", tmp_path / "recipe.yaml").passed
    replay(tmp_path / "a", tmp_path / "recipe.yaml", tmp_path / "again")
    for name, tensor in b.items():
        close(portamento.open(tmp_path / "again")[name], tensor.detach(), 1e-6)


def test_what_is_ambiguous_or_missing_is_said(tmp_path):
    torch.save({"a.0.w": torch.ones(4), "a.1.w": torch.ones(4), "spare": torch.rand(3)}, tmp_path / "a")
    torch.save({"b.1.w": torch.ones(4), "b.0.w": torch.ones(4), "new": torch.rand(3)}, tmp_path / "b")
    found = cli_json("match", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "recipe.yaml", status=1)
    assert (found["unused"], found["unfilled"]) == (["spare"], ["new"]) and "a.0.w to b.0.w" in found["ambiguous"][0]
    assert "# Ambiguous" in (tmp_path / "recipe.yaml").read_text()
    torch.save({"w": torch.rand(9)}, tmp_path / "b")
    assert "untrained twin" in refusal("match", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "other.yaml")


class SplitAttention(twins.TorchAttention):
    """With q, k and v apart, and run in another order than the twins run them."""

    def __init__(self):
        super().__init__(())
        del self.qkv
        self.k, self.q, self.v = (nn.Linear(twins.WIDTH, twins.WIDTH) for _ in range(3))

    def qkv(self, x):
        k, q, v = self.k(x), self.q(x), self.v(x)
        return torch.cat([q, k, v], -1)


@pytest.mark.parametrize("twin", [twins.PaddleModel, twins.FlaxModel])
@pytest.mark.parametrize("packed", [False, True])
def test_an_untrained_twin_is_matched_by_order_loaded_and_verified(twin, packed):
    model, twin = twins.reference(), twin()
    for block in model.blocks if not packed else ():
        block.attention = shaken(SplitAttention())
    found = portamento.match(model, twin, inputs=twins.inputs())
    assert found.passed and found.method == "order" and found.verdict.levels.outputs == "passed"
    twin.eval()
    fed = map(paddle.to_tensor if isinstance(twin, paddle.nn.Layer) else np.asarray, twins.inputs())
    close(np.asarray(twin(*fed))[0], model(*map(torch.tensor, twins.inputs()))[0].detach())


def test_a_twin_with_a_mistake_is_loaded_and_fails():
    found = portamento.match(twins.reference(), twins.PaddleModel("eps"), inputs=twins.inputs())
    assert not found and found.verdict.first_divergence.cause == "norm epsilon"


def test_transposed_convs_and_recurrent_layers():
    class Turn(nn.Module):
        def forward(self, x):
            return x.mT

    model = shaken(nn.Sequential(Turn(), nn.ConvTranspose1d(4, 4, 3, 2), Turn(), nn.Linear(4, 4)))
    rngs = nnx.Rngs(0)
    twin = nnx.Sequential(nnx.ConvTranspose(4, 4, (3,), (2,), padding="VALID", rngs=rngs), nnx.Linear(4, 4, rngs=rngs))
    assert portamento.match(model, twin, inputs=(torch.randn(1, 9, 4),))
    lstm = nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 4, 2, batch_first=True))
    twin = paddle.nn.Sequential(paddle.nn.Linear(4, 4), paddle.nn.LSTM(4, 4, 2))
    assert portamento.match(shaken(lstm), twin, inputs=(torch.randn(2, 9, 4),))
    assert portamento.verify(lstm, twin.eval() or twin, (torch.randn(2, 9, 4),), gradients=True)
