"""--weights: any checkpoint, loaded strictly."""

from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from own_models import NET, built, write
from support import all_bits, cli, cli_json, refusal

import portamento

QUICK = ("--inputs", "x.npz", "--vary", "none")


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def loaded(name, weights, **options):
    return all_bits(portamento.open(name, weights=weights, **options))


@pytest.mark.parametrize(
    "wrap",
    [
        dict,
        lambda state: under("module.", state),
        lambda state: {"model": under("_orig_mod.", state), "step": torch.tensor(3)},
        lambda state: {"state_dict": under("net._orig_mod.module.", state) | {"critic.weight": torch.ones(2)}},
    ],
)
def test_wrappers_come_off(model, wrap):
    torch.save(wrap(model.state_dict()), "w.pt")
    assert loaded("model.py:Net", "w.pt") == all_bits(model.state_dict())


def test_other_containers_and_a_choice_of_models(model):
    state = model.state_dict()
    np.savez("w.npz", **{name: tensor.numpy() for name, tensor in state.items()})
    zeros = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    safetensors.torch.save_file(under("student.", zeros) | under("teacher.", state), "two.safetensors")
    assert (
        loaded("model.py:Net", "w.npz") == loaded("model.py:Net", "two.safetensors", take="teacher") == all_bits(state)
    )
    assert "--take: student, teacher" in refusal("inspect", "model.py:Net", "--weights", "two.safetensors")


@pytest.mark.parametrize("prefix", ["", "model."])
def test_what_does_not_fit_is_named(model, prefix):
    state = model.state_dict()
    for wanted, faulty in {
        "lacks norm.running_var": {name: tensor for name, tensor in state.items() if name != "norm.running_var"},
        f"no place for {prefix}gate.weight": state | {"gate.weight": torch.ones(2)},
        "head.weight is (6, 4) in the file and (4, 6)": state | {"head.weight": state["head.weight"].T},
        "head.bias is int8": state | {"head.bias": torch.ones(4, dtype=torch.int8)},
    }.items():
        torch.save(under(prefix, faulty), "w.pt")
        assert wanted in refusal("inspect", "model.py:Net", "--weights", "w.pt")


ODD = """
    import torch
    from torch import nn

    def build(norm):
        net = nn.Sequential(norm(nn.Linear(4, 4)), nn.Linear(4, 4), nn.Linear(4, 4))
        net[2].weight = net[1].weight
        net.register_buffer("table", torch.arange(4.0), persistent=False)
        return net

    def old(): return build(nn.utils.weight_norm)
    def new(): return build(nn.utils.parametrizations.weight_norm)
    def lazy(): return nn.Sequential(nn.LazyLinear(4))
"""


@pytest.mark.parametrize(("saved", "named"), [("old", "new"), ("new", "old")])
def test_weight_norms_tied_weights_and_computed_buffers(model, saved, named):
    original = built(write(Path("odd.py"), ODD), saved)
    state, x = original.state_dict(), torch.randn(2, 4)
    for fitting in (state, {name: t for name, t in state.items() if name != "1.weight"} | {"table": torch.ones(4)}):
        torch.save(fitting, "w.pt")
        assert portamento.verify(original, f"odd.py:{named}", (x,), weights="w.pt", vary="none")
    torch.save(state | {"2.weight": torch.ones(4, 4)}, "w.pt")
    assert "tied" in refusal("inspect", f"odd.py:{named}", "--weights", "w.pt")


def test_lazy_layers_are_refused_with_the_next_step(model):
    assert "calls it once" in refusal("inspect", f"{write(Path('odd.py'), ODD)}:lazy")


def test_one_checkpoint_is_for_both_classes_and_two_for_one_each(model):
    write(Path("port.py"), NET.replace("self.head", "self.out"), "Same = __import__('model').Net")
    renamed = {name.replace("head", "out"): tensor for name, tensor in model.state_dict().items()}
    torch.save(renamed, "port.pt")
    cli("verify", "model.py:Net", "port.py:Same", "--weights", "last.ckpt", *QUICK)
    assert "Give a second" in refusal("verify", "model.py:Net", "port.py:Net", "--weights", "last.ckpt", *QUICK)
    cli("verify", "model.py:Net", "port.py:Net", "--weights", "last.ckpt", "--weights", "port.pt", *QUICK)
    assert "no class" in refusal("verify", "port.pt", "port.pt", "--weights", "last.ckpt")
    assert "2 times" in refusal("verify", "model.py:Net", "port.pt", "--weights", "last.ckpt", "--weights", "port.pt")


@pytest.mark.parametrize(
    ("read", "port"),
    [("torch.load('w.pt')", "net"), ("safetensors.torch.load_file('w.safetensors')", "net.bfloat16()")],
)
def test_a_port_that_loads_its_own_weights_keeps_their_faults(model, read, port):
    state = model.state_dict() | {"head.bias": torch.zeros(4)}
    torch.save(state, "w.pt")
    safetensors.torch.save_file(state, "w.safetensors")
    factory = f"import safetensors.torch\ndef build():\n  net = Net()\n  net.load_state_dict({read})\n  return {port}"
    write(Path("port.py"), NET, factory)
    verdict = cli_json("verify", "model.py:Net", "port.py:build", "--weights", "last.ckpt", *QUICK, status=1)
    assert verdict["first_divergence"]["layer"] == "head"


@pytest.mark.parametrize(
    ("source", "weight"),
    [
        ("from flax import nnx\ndef build(): return nnx.Linear(4, 3, rngs=nnx.Rngs(0))", "kernel"),
        ("import paddle\ndef build(): return paddle.nn.Linear(4, 3)", "weight"),
    ],
    ids=["flax", "paddle"],
)
def test_a_class_of_another_framework(model, source, weight):
    original = torch.nn.Linear(4, 3)
    np.savez("w.npz", **{weight: original.weight.detach().numpy().T, "bias": original.bias.detach().numpy()})
    write(Path("port.py"), source)
    assert portamento.verify(original, "port.py:build", (torch.randn(2, 4),), weights="w.npz", vary="none")
