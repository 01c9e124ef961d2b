"""--fix of folders and checkpoints. Each result is also loaded by its own library, and run against the reference."""

import json
import shutil
import zipfile

import numpy as np
import pytest
import tiny
import torch
import transformers
from mend_support import changed, contents, mend
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import all_bits, close, edit_json

import portamento
from testbed.weights import shaken

AUDIO = np.random.default_rng(0).standard_normal((1, 1400), np.float32)
LAYER = "wav2vec2.encoder.layers"
LABELS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ABCDEFGHIJKLMNOPQRSTUVWXYZ'"]


def edit_weights(path, changes):
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = load_file(path)
    save_file(tensors | {name: change(tensors[name]).contiguous() for name, change in changes.items()}, path, metadata)


def logits(folder):
    return transformers.Wav2Vec2ForCTC.from_pretrained(folder).float()(torch.from_numpy(AUDIO)).logits.detach()


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    tiny.saved_transformers(folder, num_hidden_layers=1)
    (folder / "vocab.json").write_text(json.dumps({label: index for index, label in enumerate(LABELS)}))
    transformers.Wav2Vec2CTCTokenizer(folder / "vocab.json").save_pretrained(folder)
    return folder


@pytest.fixture
def port(reference, tmp_path):
    return shutil.copytree(reference, tmp_path / "port")


def test_five_faults_in_wav2vec2(reference, port, tmp_path):
    faults = {f"{LAYER}.0.attention.q_proj.weight": torch.t, "lm_head.bias": torch.zeros_like}
    edit_weights(port / "model.safetensors", faults)
    edit_json(port / "config.json", layer_norm_eps=1e-2, num_attention_heads=2, hidden_act="relu", my_note="kept")
    edit_json(port / "config.json", hidden_dropout=0.3, ctc_loss_reduction="mean")
    (port / "notes").mkdir()
    (port / "notes/training.txt").write_text("kept")
    torch.save(load_file(port / "model.safetensors"), port / "pytorch_model.bin")

    fix = mend(reference, port, tmp_path / "fixed", (AUDIO,))
    assert fix.passed and changed(fix) == {*faults, "layer_norm_eps", "num_attention_heads", "hidden_act"}
    assert torch.equal(logits(fix.output), logits(reference))
    assert portamento.verify(reference, fix.output, (AUDIO,), vary="none").passed
    written, given = contents(fix.output), contents(port)
    assert all_bits(load_file(fix.output / "model.safetensors")) == all_bits(load_file(reference / "model.safetensors"))
    assert {name for name in given if written.get(name) != given[name]} == {
        "config.json",
        "model.safetensors",
        "pytorch_model.bin",
    }
    assert "pytorch_model.bin" not in written and "pytorch_model.bin" in fix.notes[0]
    config = json.loads(written["config.json"])
    assert (config["my_note"], config["hidden_dropout"], config["ctc_loss_reduction"]) == ("kept", 0.3, "mean")


def test_what_surrounds_the_network(reference, port, tmp_path, short_speech):
    edit_json(port / "preprocessor_config.json", do_normalize=False)
    edit_json(port / "vocab.json", A=6, B=5)
    fix = mend(reference, port, tmp_path / "fixed", audio=short_speech)
    assert fix.passed and changed(fix) == {"do_normalize", "vocab.json"}
    assert transformers.Wav2Vec2CTCTokenizer.from_pretrained(fix.output).decode([5, 6]) == "AB"
    assert transformers.Wav2Vec2FeatureExtractor.from_pretrained(fix.output).do_normalize
    assert torch.equal(logits(fix.output), logits(reference))


@pytest.mark.parametrize("kind", ["live", "trace", "torchaudio"])
def test_a_reference_with_no_such_config(reference, port, tmp_path, kind):
    other = tmp_path / "other.safetensors"
    if kind == "live":
        other = transformers.Wav2Vec2ForCTC.from_pretrained(reference)
    elif kind == "trace":
        portamento.trace(reference, other, (AUDIO,), vary="none")
    else:
        other = portamento.convert(reference, tmp_path / "other", kind, verify=False).output
    edit_weights(port / "model.safetensors", {f"{LAYER}.0.feed_forward.output_dense.bias": torch.neg})
    edit_json(port / "config.json", layer_norm_eps=1e-2, num_attention_heads=2)
    assert mend(other, port, tmp_path / "fixed", (AUDIO,)).passed
    assert torch.equal(logits(tmp_path / "fixed"), logits(reference))


def test_the_order_of_the_norms(tmp_path):
    tiny.saved_transformers(tmp_path / "reference", num_hidden_layers=1)
    port = shutil.copytree(tmp_path / "reference", tmp_path / "port")
    edit_json(port / "config.json", do_stable_layer_norm=True)
    fix = mend(tmp_path / "reference", port, tmp_path / "fixed", (AUDIO,))
    assert fix.passed and torch.equal(logits(fix.output), logits(tmp_path / "reference"))


def test_shards_in_float16_with_a_weight_norm(reference, tmp_path):
    model = transformers.Wav2Vec2ForCTC.from_pretrained(reference).half()
    model.save_pretrained(tmp_path / "right")
    model.wav2vec2.encoder.pos_conv_embed.conv.parametrizations.weight.original0.data *= 2
    model.lm_head.weight.data = model.lm_head.weight.data.flip(0)
    port = tmp_path / "port"
    model.save_pretrained(port, max_shard_size="10KB")
    shutil.copy(reference / "preprocessor_config.json", port)

    fix = mend(reference, port, tmp_path / "fixed", (AUDIO,))
    written, given = contents(fix.output), contents(port)
    assert fix.passed and len(fix.changes) == 2
    assert {name: len(data) for name, data in written.items()} == {name: len(data) for name, data in given.items()}
    close(logits(fix.output), logits(tmp_path / "right"), 2e-2)


def test_five_faults_in_whisper(tmp_path):
    sizes = {"d_model": 16, "vocab_size": 60, "num_mel_bins": 8, "max_source_positions": 10, "max_target_positions": 20}
    sizes |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
    sizes |= {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 24, "decoder_ffn_dim": 24, "init_std": 0.3}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(**sizes, **tokens, begin_suppress_tokens=None)
    model = shaken(transformers.WhisperForConditionalGeneration(config))
    reference, port = tmp_path / "reference", tmp_path / "port"
    model.save_pretrained(reference)
    transformers.WhisperFeatureExtractor(feature_size=8).save_pretrained(reference)
    shutil.copytree(reference, port)
    faults = {
        "model.encoder.layers.0.self_attn.v_proj.weight": torch.t,
        "model.decoder.embed_positions.weight": lambda table: torch.cat([table[:15], 0 * table[15:]]),
    }
    edit_weights(port / "model.safetensors", faults)
    edit_json(port / "config.json", activation_function="relu")
    edit_json(port / "preprocessor_config.json", hop_length=200)
    edit_json(port / "generation_config.json", num_beams=3)

    fix = mend(reference, port, tmp_path / "fixed")
    assert fix.passed and changed(fix) == {*faults, "activation_function", "hop_length", "num_beams"}
    mended = transformers.WhisperForConditionalGeneration.from_pretrained(fix.output)
    inputs = {"input_features": torch.randn(1, 8, 20), "decoder_input_ids": torch.arange(20)[None]}
    assert torch.equal(mended(**inputs).logits, model(**inputs).logits)
    assert mended.generation_config.num_beams in (None, 1)
    assert transformers.WhisperFeatureExtractor.from_pretrained(fix.output).hop_length == 160


def test_a_training_checkpoint_keeps_all_else(tmp_path):
    state = tiny.torchaudio_model(width=16).state_dict()
    torch.save(state, tmp_path / "reference.pt")
    turned = "encoder.transformer.layers.0.attention.out_proj.weight"
    wrong = state | {turned: state[turned].T, "aux.bias": state["aux.bias"] + 1}
    rest = {"epoch": 7, "optimizer": {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": (0.1, 2)}]}}
    saved = {"state_dict": {f"module.{name}": tensor for name, tensor in wrong.items()}} | rest
    torch.save(saved, tmp_path / "last.ckpt")

    fix = mend(tmp_path / "reference.pt", tmp_path / "last.ckpt", tmp_path / "fixed.ckpt", (AUDIO,))
    assert fix.passed and changed(fix) == {f"state_dict.module.{turned}", "state_dict.module.aux.bias"}
    loaded = torch.load(fix.output, mmap=True)
    assert all_bits({name[7:]: tensor for name, tensor in loaded.pop("state_dict").items()}) == all_bits(state)
    assert repr(loaded) == repr(rest)
    assert zipfile.ZipFile(fix.output).testzip() is None


def test_two_tensors_of_one_storage_are_parted(tmp_path):
    state = tiny.torchaudio_model(width=16).state_dict()
    torch.save(state, tmp_path / "reference.pt")
    query, key = (f"encoder.transformer.layers.1.attention.{name}_proj.weight" for name in "qk")
    torch.save(state | {key: state[query]}, tmp_path / "port.pt")
    fix = mend(tmp_path / "reference.pt", tmp_path / "port.pt", tmp_path / "fixed.pt", (AUDIO,))
    assert fix.passed and all_bits(torch.load(fix.output)) == all_bits(state)

    torch.save({"model": state | {key: state[query]}, "epoch": 3}, tmp_path / "port.pt")
    fix = mend(tmp_path / "reference.pt", tmp_path / "port.pt", tmp_path / "other.pt", (AUDIO,))
    assert fix.output is None and key in fix.notes[0] and not (tmp_path / "other.pt").exists()
