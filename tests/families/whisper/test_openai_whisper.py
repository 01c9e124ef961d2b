"""openai-whisper's file: written for `whisper.load_model`, and read however a fine-tuner saved it."""

import ast
import re
import shutil
import sys

import pytest
import torch
from support import all_bits, cli, cli_json, close, edit_json, refusal, without

import portamento

pytest.importorskip("whisper.model")

import openai_models as models
import whisper


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return models.with_trained_positions(tmp_path_factory.mktemp("source"), 0.05)


@pytest.fixture(scope="module")
def checkpoint(source):
    return models.renamed_for_openai(source)


@pytest.fixture(scope="module")
def added(tmp_path_factory):
    return models.with_added_token(tmp_path_factory.mktemp("added"))


def saved(value, path):
    torch.save(value, path)
    return path


def test_the_package_loads_the_file_and_gives_the_logits_of_transformers(source, checkpoint, tmp_path):
    result = portamento.convert(source, tmp_path / "model.pt", "openai-whisper", vary="none")
    assert (result.levels.weights, result.levels.outputs, result.levels.task) == ("passed",) * 3
    assert "proj_out" in str(result.layers)  # or a fault of the output layer would get no name
    written = torch.load(tmp_path / "model.pt", weights_only=True, mmap=True)
    assert written.keys() == checkpoint.keys() and written["dims"] == checkpoint["dims"]
    assert all_bits(written["model_state_dict"]) == all_bits(checkpoint["model_state_dict"])
    model = whisper.load_model(str(tmp_path / "model.pt"), "cpu")
    close(model(models.FEATURES, torch.tensor([models.TOKENS])), models.logits_of(source))


def test_writing_needs_no_framework_and_tells_the_settings_that_have_no_place(source, checkpoint, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    edit_json(folder / "generation_config.json", language="zh", suppress_tokens=[7, 9], alignment_heads=[[0, 1]])
    arguments = ("convert", folder, tmp_path / "half.pt", "--to", "openai-whisper", "--dtype", "float16", "--no-verify")
    done = without(("torch", "transformers", "whisper"), *arguments)
    assert done.returncode == 0, done.stderr
    assert "language='zh', suppress_tokens=[7, 9]" in " ".join(done.stdout.split())
    model = _whole_model(checkpoint)
    model.set_alignment_heads(ast.literal_eval(re.search(r"set_alignment_heads\((b'.*')\)", done.stdout)[1]))
    assert model.alignment_heads.indices().T.tolist() == [[0, 1]]
    halves = {name: tensor.half() for name, tensor in checkpoint["model_state_dict"].items()}
    assert all_bits(torch.load(tmp_path / "half.pt")["model_state_dict"]) == all_bits(halves)


def _whole_model(checkpoint):
    model = whisper.Whisper(whisper.ModelDimensions(**checkpoint["dims"]))
    model.load_state_dict(checkpoint["model_state_dict"])
    return model


SAVED_AS = {
    "dataclass": lambda saved: saved | {"dims": whisper.ModelDimensions(**saved["dims"])},
    "bare": lambda saved: saved["model_state_dict"],
    "lightning": lambda saved: {
        "state_dict": {f"model.{name}": tensor for name, tensor in saved["model_state_dict"].items()},
        "pytorch-lightning_version": "2.0.0",
    },
    "whole model": _whole_model,
}


@pytest.mark.parametrize("variant", SAVED_AS)
def test_a_fine_tuners_checkpoint_comes_back_as_openais_file(checkpoint, variant, tmp_path):
    path = saved(SAVED_AS[variant](checkpoint), tmp_path / "last.ckpt")
    settings = {} if variant == "dataclass" else {"heads": 2}
    result = portamento.convert(path, tmp_path / "model.pt", "openai-whisper", settings=settings, verify=False)
    written = torch.load(tmp_path / "model.pt")
    assert written["dims"] == checkpoint["dims"] and not result.assumptions
    assert all_bits(written["model_state_dict"]) == all_bits(checkpoint["model_state_dict"])


def test_heads_that_no_file_states_are_an_assumption(checkpoint, tmp_path):
    path = saved(checkpoint["model_state_dict"], tmp_path / "bare.pt")
    result = portamento.convert(path, tmp_path / "model.pt", "openai-whisper", verify=False)
    assert [(one.key, one.value) for one in result.assumptions] == [("heads", 1)]


def test_without_the_package_a_stand_in_runs_the_layers(source, checkpoint, tmp_path, monkeypatch):
    path = saved(checkpoint, tmp_path / "model.pt")
    for name in ("whisper", "whisper.model"):
        monkeypatch.setitem(sys.modules, name, None)
    verdict = portamento.verify(source, path, vary="none")
    assert verdict.passed and any("Only a stand-in ran" in note for note in verdict.notes)


def test_the_real_model_transcribes_as_the_package_does(tuned_whisper, tmp_path):
    import soundfile

    soundfile.write(tmp_path / "speech.wav", models.SPEECH, 16_000)
    path = saved(models.renamed_for_openai(tuned_whisper), tmp_path / "tiny.pt")
    said = cli("transcribe", path, tmp_path / "speech.wav", "--language", "en").stdout
    assert "glides from one note to the next" in " ".join(said.split())


@pytest.mark.parametrize("target", ["openai-whisper", "mlx"])
def test_an_added_token_and_an_untied_output_layer_are_refused(added, target, tmp_path):
    untied = models.shallow(tmp_path / "untied", tie_word_embeddings=False)
    assert "added token" in refusal("convert", added, tmp_path / "out", "--to", target)
    assert "untied" in refusal("convert", untied, tmp_path / "out", "--to", target)
    assert not (tmp_path / "out").exists()


def test_anothers_conversion_with_an_added_token_fails(added, tmp_path):
    theirs = saved(models.renamed_for_openai(added), tmp_path / "theirs.pt")
    verdict = cli_json("verify", added, theirs, "--vary", "none", status=1)
    assert verdict["first_divergence"]["cause"] == "shifted special tokens"


def test_another_tokenizer_is_refused(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "source")
    for name in ("tokenizer.json", "vocab.json"):
        text = (folder / name).read_text("utf-8")
        (folder / name).write_text(text.replace('"Ġsinger":', '"Ġzzzsinger":'), "utf-8")
    assert "isn't OpenAI's" in refusal("convert", folder, tmp_path / "out.pt", "--to", "openai-whisper")


@pytest.mark.parametrize(
    ("dims", "lost", "message"),
    [
        ({"n_text_layer": 10**9}, "", "n_text_layer is 1000000000"),
        ({"n_audio_head": 0}, "", "can't have 0 heads"),
        ({"n_mels": "many"}, "", "n_mels"),
        ({}, "decoder.blocks.1.attn.out.bias", "decoder.blocks.1.attn.out.bias has no source"),
    ],
)
def test_a_checkpoint_that_disagrees_with_itself_is_refused(checkpoint, dims, lost, message, tmp_path):
    state = {name: tensor for name, tensor in checkpoint["model_state_dict"].items() if name != lost}
    path = saved({"dims": checkpoint["dims"] | dims, "model_state_dict": state}, tmp_path / "bad.pt")
    assert message in refusal("convert", path, tmp_path / "out", "--to", "mlx")
