import argparse
import json

import numpy as np
import pytest
import soundfile
import tiny
import torch
import transformers
from support import FRAMEWORKS, cli, cli_json, close, edit_json, refusal, without

import portamento

KEY = "encoder.transformer.layers.1.attention.k_proj.weight"


@pytest.fixture
def source(tmp_path):
    return tiny.torchaudio_file(tmp_path / "model.pt")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("Wav2Vec2Model", {"num_conv_pos_embeddings": 15, "conv_stride": [4, 2, 2, 2, 2, 2, 1]}),
        ("Wav2Vec2ForAudioFrameClassification", {"num_labels": 5, "do_stable_layer_norm": True}),
        ("Wav2Vec2ForPreTraining", {"feat_extract_norm": "layer", "layer_norm_eps": 1e-3}),
        ("HubertForCTC", {"feat_proj_layer_norm": False, "hidden_act": "relu"}),
        ("WavLMForCTC", {"num_buckets": 16, "max_bucket_distance": 20}),
    ],
)
def test_variants_run_in_flax_as_in_transformers(tmp_path, short_speech, kind, settings):
    model = tiny.transformers_model(kind, **settings)
    model.save_pretrained(tmp_path / "source")
    assert portamento.convert(tmp_path / "source", tmp_path / "port", "flax", audio=short_speech).passed
    audio = torch.randn(1, 8000)
    expected = (model.wav2vec2 if "PreTraining" in kind else model)(audio)[0]
    close(portamento.load_model(tmp_path / "port")(audio.numpy()), expected.detach())


@pytest.mark.parametrize("labels", [28, 29, 31, 32])
@pytest.mark.parametrize(("head", "kind"), [("ctc", "ForCTC"), ("frames", "ForAudioFrameClassification")])
def test_the_folder_is_complete(tmp_path, labels, head, kind):
    source = tiny.torchaudio_file(tmp_path / "model.pt", labels=labels)
    cli("convert", source, tmp_path / "port", "--to", "transformers", "--option", f"head={head}", "--no-verify")
    model, report = getattr(transformers, f"Wav2Vec2{kind}").from_pretrained(
        tmp_path / "port", output_loading_info=True
    )
    processor = transformers.AutoProcessor.from_pretrained(tmp_path / "port")
    assert not any(report.values()) and processor.feature_extractor.do_normalize
    assert processor.tokenizer.pad_token_id == model.config.pad_token_id == 0
    assert len(processor.tokenizer) == labels
    first = 1 if labels < 30 else 4
    assert processor.decode([0, first + 1, first + 1, 0, first + 1, first + 2]) == (
        "EET" if labels in (29, 32) else "iie"
    )


def test_assumptions_are_listed_and_set_overrides_them(source, tmp_path, short_speech):
    result = cli_json("convert", source, tmp_path / "a", "--to", "transformers", "--audio", short_speech)
    heads = next(one for one in result["assumptions"] if one["key"] == "heads")
    assert (heads["value"], heads["status"], heads["override"]) == (2, "unconfirmed", "--set heads=2")
    result = cli_json("convert", source, tmp_path / "b", "--to", "flax", "--set", "Heads = 4", "--no-verify")
    assert result["passed"] is None and "heads" not in {one["key"] for one in result["assumptions"]}
    assert json.loads((tmp_path / "b/config.json").read_text())["num_attention_heads"] == 4
    assert str(tmp_path) not in (tmp_path / "a/portamento.json").read_text()


def test_a_lightning_file_with_folded_weight_norm(tmp_path, short_speech):
    model = tiny.torchaudio_model()
    torch.nn.utils.parametrize.remove_parametrizations(model.encoder.transformer.pos_conv_embed.conv, "weight")
    state = {f"model._orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    saved = {"state_dict": state, "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}]}
    torch.save(saved | {"hyper_parameters": argparse.Namespace(rate=0.1)}, tmp_path / "epoch=3.ckpt")
    assert portamento.convert(str(tmp_path / "epoch=3.ckpt"), tmp_path / "port", "transformers", audio=short_speech)
    audio = torch.randn(1, 8000)
    close(portamento.load_model(tmp_path / "port")(audio).logits, model(audio)[0].detach())


def test_fairseq_without_a_projection_and_with_old_arguments(shared, tmp_path, short_speech):
    state = {
        n[6:]: torch.tensor(v) for n, v in portamento.open(shared / "fairseq/hubert").items() if "post_extract" not in n
    }
    torch.manual_seed(0)
    state["feature_extractor.conv_layers.6.0.weight"] = torch.randn(32, 16, 2) / 4
    state |= {"layer_norm.weight": torch.rand(32) + 0.5, "layer_norm.bias": torch.randn(32)}
    convs = "[(16,10,4)] + 4 * [(16,3,2)] + [(16,2,2), (32,2,2)]"
    args = argparse.Namespace(
        encoder_attention_heads=4, layer_norm_first=False, normalize=True, conv_feature_layers=convs
    )
    torch.save({"args": args, "model": state}, tmp_path / "old.pt")
    result = portamento.convert(tmp_path / "old.pt", tmp_path / "port", "transformers", audio=short_speech)
    assert result.passed and [entry.action for entry in result.ledger].count("made") == 2
    config = json.loads((tmp_path / "port/config.json").read_text())
    assert (config["model_type"], config["num_attention_heads"], config["conv_stride"][0]) == ("hubert", 4, 4)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda state: state.pop(KEY), (f"{KEY} has no source", "1 of the 2")),
        (lambda state: state.update({KEY: torch.ones(128, 64)}), (KEY, "(128, 64)", "(128, 128)")),
        (lambda state: state.update({"extra.weight": torch.ones(2)}), ("extra.weight has no place",)),
        (lambda state: state.update({"encoder.transformer.layers.0.x": torch.ones(2)}), ("layers.0.x has no place",)),
        (
            lambda state: state.update({"encoder.transformer.layers.0.adapter_layer.w": torch.ones(2)}),
            ("MMS language adapters",),
        ),
        (lambda state: (state.clear(), state.update(w=torch.ones(2))), ("unknown architecture", "safetensors")),
    ],
)
def test_a_damaged_model_is_refused_and_nothing_is_written(tmp_path, change, words):
    state = tiny.torchaudio_model().state_dict()
    change(state)
    torch.save(state, tmp_path / "model.pt")
    message = refusal("convert", tmp_path / "model.pt", tmp_path / "port", "--to", "flax")
    assert all(word in message for word in words), message
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"intermediate_size": 40}, ("intermediate_size is 40", "(48, 32)", "(40, 32)")),
        ({"num_hidden_layers": 3}, ("num_hidden_layers is 3",)),
        ({"adapter_attn_dim": 16}, ("MMS language adapters",)),
        ({"hidden_act": "mish"}, ("mish",)),
        ({"num_attention_heads": 5}, ("5 heads",)),
    ],
)
def test_a_config_that_does_not_fit_is_refused(tmp_path, change, words):
    tiny.transformers_model().save_pretrained(tmp_path / "source")
    edit_json(tmp_path / "source/config.json", **change)
    message = refusal("convert", tmp_path / "source", tmp_path / "port", "--to", "flax")
    assert all(word in message for word in words), message


def test_bad_flags_and_audio_are_refused(source, tmp_path):
    soundfile.write(tmp_path / "click.wav", np.ones(100), 16_000)
    (tmp_path / "notes.wav").write_text("not audio")
    for flags, words in (
        (("--set", "head=3"), "Did you mean heads"),
        (("--set", "heads=many"), "can't be 'many'"),
        (("--option", "head=vector"), "ctc"),
        (("--dtype", "int3"), "float16"),
        (("--audio", tmp_path / "click.wav"), "too short"),
        (("--audio", tmp_path / "notes.wav"), "can't be read as audio"),
        (("--device", "cpu,cuda:7"), "CUDA GPU"),
    ):
        assert words in refusal("convert", source, tmp_path / "port", "--to", "transformers", *flags)
        assert not (tmp_path / "port").exists()
    (tmp_path / "port").mkdir()
    assert "--force" in refusal("convert", source, tmp_path / "port", "--to", "flax")


def test_with_no_framework_the_port_is_written_and_outputs_are_not_run(source, tmp_path):
    done = without(FRAMEWORKS, "convert", source, tmp_path / "port", "--to", "flax", "--json")
    assert json.loads(done.stdout)["levels"] == {"weights": "passed", "outputs": "not_run", "task": "not_run"}
    done = without(FRAMEWORKS, "verify", source, tmp_path / "port")
    assert done.returncode == 2 and "pip install 'portamento[torch]'" in done.stderr


@pytest.mark.parametrize("target", ["transformers", "torchaudio", "flax"])
def test_inspect_and_transcribe_work_on_every_layout(source, tmp_path, short_speech, target):
    portamento.convert(source, tmp_path / "port", target, verify=False)
    found = cli_json("inspect", tmp_path / "port")
    assert (found["family"], found["layout"]) == ("wav2vec2", target)
    assert "0..1 x2" in cli("inspect", tmp_path / "port").stdout
    texts = [cli_json("transcribe", model, short_speech)["results"][0]["text"] for model in (source, tmp_path / "port")]
    assert texts[0] == texts[1] != ""
