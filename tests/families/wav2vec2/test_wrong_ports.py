import json
import shutil
import sys

import pytest
import tiny
from safetensors.torch import load_file, save_file
from support import cli, cli_json, edit_json

import portamento
from portamento.families.wav2vec2 import layouts

LAYER = "wav2vec2.encoder.layers.1"


@pytest.fixture
def pair(tmp_path):
    source = tiny.torchaudio_file(tmp_path / "model.pt")
    portamento.convert(source, tmp_path / "port", "transformers", verify=False)
    return source, tmp_path / "port"


def failure(pair, short_speech):
    result = cli_json("verify", *pair, "--audio", short_speech, status=1)
    assert result["passed"] is False
    return result["levels"], result["first_divergence"]


def edit_weights(port, change):
    tensors = load_file(port / "model.safetensors")
    tensors |= {name: tensor.clone().contiguous() for name, tensor in change(tensors).items()}
    save_file(tensors, port / "edited", {"format": "pt"})
    (port / "edited").replace(port / "model.safetensors")


def test_the_right_port_passes_all_three_levels(pair, short_speech):
    result = cli_json("verify", *pair, "--audio", short_speech)
    assert set(result["levels"].values()) == {"passed"} and result["first_divergence"] is None
    assert result["coverage"]["variations"] == ["length", "batch", "level", "repeat"]
    assert result["padding"] == "padded"


def test_an_untransposed_square_matrix(pair, short_speech):
    name = f"{LAYER}.attention.out_proj.weight"
    edit_weights(pair[1], lambda tensors: {name: tensors[name].T})
    levels, found = failure(pair, short_speech)
    assert (levels["weights"], levels["outputs"]) == ("failed", "failed")
    assert (found["layer"], found["cause"]) == ("encoder.transformer.layers.1.attention.out_proj", "transposed weight")


def test_swapped_tensors(pair, short_speech):
    a, b = f"{LAYER}.layer_norm.weight", f"{LAYER}.final_layer_norm.weight"
    edit_weights(pair[1], lambda tensors: {a: tensors[b], b: tensors[a]})
    found = failure(pair, short_speech)[1]
    assert (found["layer"], found["cause"]) == ("encoder.transformer.layers.1.layer_norm", "swapped tensors")


@pytest.mark.parametrize(
    ("file", "change"), [("config", {"pad_token_id": 1}), ("tokenizer_config", {"pad_token": "<s>"})]
)
def test_a_wrong_blank_fails_although_the_logits_are_equal(pair, short_speech, file, change):
    edit_json(pair[1] / f"{file}.json", **change)
    levels, found = failure(pair, short_speech)
    assert (levels["outputs"], levels["task"], found["cause"]) == ("passed", "failed", "wrong blank")


def test_two_rare_letters_swapped_in_the_vocabulary(pair, short_speech):
    ids = json.loads((pair[1] / "vocab.json").read_text())
    edit_json(pair[1] / "vocab.json", q=ids["x"], x=ids["q"])
    assert failure(pair, short_speech)[1]["cause"] == "permuted vocabulary"


def test_missing_normalisation(pair, short_speech):
    edit_json(pair[1] / "preprocessor_config.json", do_normalize=False)
    assert failure(pair, short_speech)[1]["cause"] == "input normalisation"


@pytest.mark.parametrize(
    ("change", "layer", "cause"),
    [
        ({"num_attention_heads": 4}, "layers.0.attention", "head count"),
        ({"layer_norm_eps": 1e-3}, "feature_projection.layer_norm", "norm epsilon"),
        ({"hidden_act": "gelu_new"}, "layers.0.feed_forward", "another activation"),
    ],
)
def test_a_wrong_setting_in_the_port(pair, short_speech, change, layer, cause):
    edit_json(pair[1] / "config.json", **change)
    found = failure(pair, short_speech)[1]
    assert layer in found["layer"] and found["cause"] == cause


def test_set_does_not_paper_over_what_the_port_records(pair, short_speech):
    edit_json(pair[1] / "config.json", num_attention_heads=4)
    cli("verify", *pair, "--audio", short_speech, "--set", "heads=2", status=1)


@pytest.mark.parametrize("real_library", [True, False])
def test_q_and_k_swapped_in_the_sources_own_recipe(tmp_path, monkeypatch, short_speech, real_library):
    recipes = shutil.copytree(layouts.RECIPES, tmp_path / "recipes")
    swaps = "".join(
        f"  - from: encoder.transformer.layers.{{n}}.attention.{a}_proj.{{t}}\n"
        f"    to: encoder.layers.{{n}}.attention.{b}_proj.{{t}}\n"
        for a, b in ("qk", "kq")
    )
    (recipes / "torchaudio.yaml").write_text(
        (recipes / "torchaudio.yaml").read_text().replace("rules:\n", f"rules:\n{swaps}")
    )
    monkeypatch.setattr(layouts, "RECIPES", recipes)
    if not real_library:
        monkeypatch.setitem(sys.modules, "torchaudio", None)
    source = tiny.torchaudio_file(tmp_path / "model.pt")
    result = cli_json("convert", source, tmp_path / "port", "--to", "transformers", "--audio", short_speech, status=1)
    assert result["reference"]["stand_in"] != real_library
    assert result["first_divergence"]["layer"].endswith("layers.0.attention.q_proj")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.pt", "recipes"]


def test_a_wrong_user_recipe_fails_too(pair, tmp_path, short_speech):
    rule = '{from: "{l*}.out_proj.weight", to: "{l*}.out_proj.weight", transpose: [1, 0]}'
    (tmp_path / "recipe.yaml").write_text(f"version: 1\nunmatched: keep\nrules: [{rule}]")
    result = portamento.convert(
        pair[0], tmp_path / "out", "transformers", recipe=tmp_path / "recipe.yaml", audio=short_speech
    )
    assert result.passed is False and result.output is None


def test_a_trace_stands_in_for_either_side(pair, tmp_path, short_speech):
    for model, name in zip(pair, "ab", strict=True):
        cli("trace", model, "-o", tmp_path / name, "--audio", short_speech)
    for sides in ((tmp_path / "a", pair[1]), (pair[0], tmp_path / "b"), (tmp_path / "a", tmp_path / "b")):
        assert cli_json("verify", *sides)["levels"] == {"weights": "passed", "outputs": "passed", "task": "passed"}
    edit_weights(pair[1], lambda tensors: {"lm_head.bias": tensors["lm_head.bias"] * 0})
    assert cli_json("verify", tmp_path / "a", pair[1], status=1)["first_divergence"]["layer"] == "aux"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_lossy_port_is_asked_whether_it_is_right_and_what_it_costs(pair, tmp_path, short_speech, dtype):
    result = portamento.convert(pair[0], tmp_path / "half", "transformers", dtype=dtype, audio=short_speech)
    assert result.passed and 20 < result.cost.snr_db < 80
    name = f"{LAYER}.attention.v_proj.weight"
    edit_weights(tmp_path / "half", lambda tensors: {name: tensors[name] * 1.01})
    assert portamento.verify(pair[0], tmp_path / "half", audio=short_speech).first_divergence.layer.endswith("v_proj")
