"""At its real size, the position conv's weight norm comes out differently in torch's float32 than in float64."""

import pytest
from safetensors.torch import save_file
from tiny import saved_transformers

import portamento
from testbed.programs import traced

WIDE = {"hidden_size": 256, "num_conv_pos_embeddings": 128, "num_conv_pos_embedding_groups": 2, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    model = saved_transformers(folder, attn_implementation="eager", **WIDE)
    parts = model.wav2vec2.encoder.pos_conv_embed.conv.parametrizations.weight
    parts.original1.data **= 3  # heavy tails, as after training
    parts.original1.data /= parts.original1.data.std()
    model.save_pretrained(folder)
    gain, direction = parts.original0.double(), parts.original1.double()
    assert (parts() / (gain * direction / direction.norm(dim=(0, 1))) - 1).abs().max() > 3e-6
    return folder, model


@pytest.mark.parametrize("int8", [False, 2048])
def test_a_program_that_torch_folded_is_right_and_one_with_another_gain_is_not(source, tmp_path, int8):
    folder, model = source
    program = traced(model, tmp_path / "traced.mlpackage", 8000, int8=int8)
    verdict = portamento.verify(folder, program)
    assert verdict and verdict.levels.weights == "passed", verdict.first_divergence

    weights = model.state_dict()
    name = next(name for name in weights if name.endswith("original0"))
    model.save_pretrained(tmp_path / "louder", state_dict=weights | {name: weights[name] * 1.001})
    assert portamento.verify(tmp_path / "louder", program).levels.weights == "failed"


def test_a_model_that_was_folded_and_unfolded_has_the_same_weights(source, tmp_path, short_speech):
    folder, model = source
    portamento.convert(
        traced(model, tmp_path / "traced.mlpackage", 8000), tmp_path / "back", "transformers", verify=False
    )
    verdict = portamento.verify(folder, tmp_path / "back", audio=short_speech)
    assert verdict.levels.weights == "passed", verdict.first_divergence


def test_match_finds_the_fold(source, tmp_path):
    conv = source[1].wav2vec2.encoder.pos_conv_embed.conv
    save_file(conv.state_dict(), tmp_path / "a")
    save_file({"weight": conv.weight.detach(), "bias": conv.bias.detach()}, tmp_path / "b")
    portamento.match(tmp_path / "a", tmp_path / "b", tmp_path / "recipe.yaml")
    assert "weight_norm: fold" in (tmp_path / "recipe.yaml").read_text()
