import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import all_bits, cli, close, refusal

import portamento
from portamento.recipes.recipe import Recipe
from portamento.tensors import Held


@pytest.fixture
def convert(tmp_path):
    """Save a state, convert it under a recipe's rules, and return the result's tensors or the refusal."""

    def run(state, *flags, rules=None, refused=False):
        torch.save(state, tmp_path / "in")
        if rules:
            (tmp_path / "recipe.yaml").write_text(f"version: 1\nrules:\n{rules}")
            flags += ("--recipe", tmp_path / "recipe.yaml")
        arguments = ("convert", tmp_path / "in", tmp_path / "out", "--to", "torch", "--force", *flags)
        if refused:
            return refusal(*arguments)
        run.said = " ".join(cli(*arguments).stdout.split())
        return torch.load(tmp_path / "out")

    return run


def weights(value, prefix=""):
    return {f"{prefix}net.{n}.weight": torch.full((2, 2), value) for n in range(2)}


def test_every_operation(convert):
    qkv, conv, flat = torch.randn(8, 3), torch.randn(4, 3, 2), torch.arange(6.0)
    state = {"l.0.qkv": qkv, "l.0.conv": conv, "a": flat, "b": -flat, "flat": flat, "junk.x": flat, "stay": flat}
    found = convert(
        state,
        rules="""
        - {from: "l.{n}.qkv", to: ["m.{n}.q", "m.{n}.k", "m.{n}.v"], split: 0, sizes: [4, 2, 2]}
        - {from: "{layer*}.conv", to: "{layer*}.kernel", transpose: [2, 1, 0], flip: 0}
        - {from: [b, a], to: ba, join: 0}
        - {From: flat, TO: grid, reshape: [-1, 3], dtype: float16}
        - {drop: "junk.*", reason: not needed}
        - {keep: stay}
        """,
    )
    expected = {"m.0.q": qkv[:4], "m.0.k": qkv[4:6], "m.0.v": qkv[6:], "l.0.kernel": conv.permute(2, 1, 0).flip(0)}
    expected |= {"ba": torch.cat([-flat, flat]), "grid": flat.reshape(2, 3).half(), "stay": flat}
    assert all_bits(found) == all_bits(expected) and "not needed: junk.x" in convert.said


@pytest.mark.parametrize("axis", [0, 2])
def test_weight_norm_folds_and_unfolds_as_torch_has_it(convert, axis):
    direction = torch.randn(4, 3, 5)
    gain = torch.rand_like(torch.norm_except_dim(direction, 2, axis))
    folded = convert({"g": gain, "v": direction}, rules="- {from: [g, v], to: w, weight_norm: fold}")
    close(folded["w"], torch._weight_norm(direction, gain, axis), 1e-6)
    parts = convert(folded, rules=f"- {{from: w, to: [g, v], weight_norm: unfold, axis: {axis}}}")
    close(torch._weight_norm(parts["v"], parts["g"], axis), folded["w"], 1e-6)


@given(order=st.permutations(range(3)), flip=st.sets(st.integers(-3, -1)), axis=st.integers(0, 2))
def test_a_recipe_and_its_inverse_return_the_same_bits(order, flip, axis):
    rule = {
        "from": "a.{n}.{p:x|y}",
        "to": ["{p}.{n}.b", "{p}.{n}.c"],
        "transpose": order,
        "flip": list(flip),
        "split": axis,
    }
    recipe = Recipe.model_validate({"version": 1, "rules": [rule]})
    tensors = {"a.7.y": Held(torch.randn(2, 4, 6).numpy())}
    assert all_bits(recipe.inverse().apply(recipe.apply(tensors).tensors).tensors) == all_bits(tensors)


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ("- {from: net.0.weight, to: a}", "no rule of recipe.yaml takes net.1.weight"),
        ("- {from: weight, to: a}", "takes no tensor"),
        ('- {from: "net.{n}.weight", to: a}', "a would be filled twice"),
        ('- {from: "net.{n}.weight", to: "{m}"}', "which `from` doesn't have"),
        ('- {from: "{n*}", to: "{n*}", reshape: [3]}', "can't be reshaped"),
        ('- {from: "{n*}", to: "{n*}", transpos: [1, 0]}', "Did you mean transpose"),
        ('- {drop: "*"}', "needs a `reason`"),
        ("- from: {n}.weight", "line 3"),
        ("- !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
)
def test_a_bad_recipe_is_explained(convert, rules, words):
    assert words in convert(weights(1.0), rules=rules, refused=True)


def test_wrappers_are_removed_and_that_is_said(convert):
    state = {
        "module.enc._orig_mod.w": torch.ones(1),
        "module.dec.module.w": torch.ones(1),
        "module.submodule.w": torch.ones(1),
    }
    assert list(convert(state)) == ["enc.w", "dec.w", "submodule.w"] and "module. and _orig_mod." in convert.said


@pytest.mark.parametrize(
    "state",
    [
        {"model": weights(1.0), "ema": weights(2.0)},
        {"state_dict": weights(1.0), "ema_state_dict": weights(2.0, "module."), "step": torch.tensor(5)},
        {
            "state_dict": weights(1.0, "model.")
            | weights(2.0, "model_ema.")
            | {"model_ema.num_updates": torch.tensor(5)}
        },
        weights(1.0) | weights(2.0, "ema."),
    ],
)
def test_between_plain_and_ema_weights_the_user_chooses(convert, state):
    assert "--take ema" in convert(state, refused=True)
    assert all_bits(convert(state, "--take", "model")) == all_bits(weights(1.0))
    assert all_bits(convert(state, "--take", "ema")) == all_bits(weights(2.0))


@pytest.mark.parametrize("holder", [None, "ema_model_state_dict"])
def test_the_only_set_is_taken_and_named(convert, holder):
    state = weights(2.0, "ema_model.") | {"initted": torch.tensor(True), "step": torch.tensor(9)}
    assert all_bits(convert({holder: state} if holder else state)) == all_bits(weights(2.0))
    assert "Took the EMA weights" in convert.said


def test_a_layer_that_is_just_called_ema_is_part_of_the_model(convert):
    state = weights(1.0) | {"quantizer.ema.cluster_size": torch.ones(3), "quantizer.embed_avg": torch.ones(3)}
    assert all_bits(convert(state)) == all_bits(state)


def test_take_matches_whole_parts_and_names_what_it_leaves(convert):
    state = {"state_dict": weights(1.0, "vae.") | weights(2.0, "vae2.") | {"stray": torch.ones(1)}}
    assert all_bits(convert(state, "--take", "vae")) == all_bits(weights(1.0)) and "stray" in convert.said
    assert all_bits(convert(state, "--take", "state_dict.vae.")) == all_bits(weights(1.0))
    assert "--take can be: vae, vae2" in convert(state, "--take", "va", refused=True)


def test_average_and_compose(tmp_path):
    states = [{"w": torch.randn(300_000), "steps": torch.tensor(n)} for n in range(3)]
    for number, state in enumerate(states):
        torch.save(state, tmp_path / str(number))
    portamento.convert(tmp_path / "0", tmp_path / "0.npz", "npz")
    sources = [tmp_path / name for name in ("0.npz", "1", "2")]
    portamento.convert(sources, tmp_path / "mean", "torch", average=True)
    mean = (sum(state["w"].double() for state in states) / 3).float()
    assert all_bits(torch.load(tmp_path / "mean")) == all_bits({"w": mean, "steps": torch.tensor(2)})
    cli("convert", f"a={sources[0]}", f"b.c={sources[1]}", tmp_path / "both", "--to", "torch")
    expected = {
        f"{prefix}.{name}": t for prefix, state in zip(("a", "b.c"), states, strict=False) for name, t in state.items()
    }
    assert all_bits(torch.load(tmp_path / "both")) == all_bits(expected)
    assert "--average" in refusal("convert", *sources, tmp_path / "x", "--to", "torch")
    assert "only one of them has" in refusal(
        "convert", sources[0], tmp_path / "both", tmp_path / "x", "--to", "torch", "--average"
    )
