"""Variants, lossy ports, what each target refuses, and ports that are wrong."""

import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from parakeet_models import Archive, random_archive
from safetensors.numpy import load_file, save_file
from support import cli, cli_json, edit_json, refusal, without

import portamento
from portamento.families.parakeet.onnx import network

OLDER = {"subsampling": "striding", "subsampling_factor": 4, "conv_norm_type": "layer_norm", "use_bias": False}
BOTH = ("transducer", "ctc")


@pytest.mark.parametrize("target", ["nemo", "onnx", "sherpa-onnx"])
def test_the_older_conformer(tmp_path, target):
    source = random_archive(BOTH, (0, 1, 2), **OLDER).save(tmp_path / "a.nemo")
    result = portamento.convert(source, tmp_path / "port", target, require=["weights", "outputs", "task"])
    assert result and any("joint" in layer.name for layer in result.layers)
    assert any("own front end" in note for note in result.notes) == (target == "sherpa-onnx")


@pytest.mark.parametrize(
    ("archive", "refused", "reason"),
    [
        ({"heads": BOTH, "durations": (0, 2, 4)}, ["transformers", "onnx", "sherpa-onnx"], "index for its value"),
        ({"subsampling": "striding"}, ["transformers", "mlx"], "striding"),
        ({"conv_norm_type": "layer_norm"}, ["transformers", "mlx"], "layer_norm"),
    ],
)
def test_what_a_target_cant_hold(tmp_path, archive, refused, reason):
    source = random_archive(**archive).save(tmp_path / "a.nemo")
    for target in ("nemo", "transformers", "onnx", "sherpa-onnx", "mlx"):
        if target in refused:
            assert reason in refusal("convert", source, tmp_path / target, "--to", target)
            assert not (tmp_path / target).exists()
        else:
            assert portamento.convert(source, tmp_path / target, target, vary="none", require="task")


def test_a_hybrid_is_held_to_the_head_that_a_port_has(nemo, ported, tmp_path):
    for head in BOTH:
        verdict = portamento.verify(nemo("hybrid_rnnt"), ported("hybrid_rnnt", "onnx", head), vary="none")
        assert verdict and any(f"Only the {head} head" in note for note in verdict.notes)
    result = portamento.convert(nemo("hybrid_rnnt"), tmp_path / "a", "transformers", verify=False)
    dropped = {entry.sources[0]: entry.reason for entry in result.ledger if entry.action == "dropped"}
    assert "transducer" in dropped["ctc_decoder.decoder_layers.0.weight"]
    assert "only head" in refusal("convert", nemo("tdt"), tmp_path / "b", "--to", "onnx", "--option", "head=ctc")


@pytest.mark.parametrize(
    ("name", "target", "lossy"),
    [
        ("ctc", "onnx", {"quantize": "int8"}),
        ("tdt", "sherpa-onnx", {"quantize": "int8"}),
        ("hybrid_rnnt", "onnx", {"dtype": "float16"}),
        ("hybrid_rnnt", "nemo", {"dtype": "float16"}),
        ("tdt", "mlx", {"dtype": "bfloat16"}),
        ("tdt", "transformers", {"dtype": "bfloat16"}),
    ],
)
def test_a_lossy_port_is_right_without_its_rounding(nemo, tmp_path, name, target, lossy):
    result = portamento.convert(nemo(name), tmp_path / "port", target, require=["weights", "outputs", "task"], **lossy)
    assert result and result.cost.snr_db < 80


def test_writing_needs_no_torch(nemo, tmp_path):
    for target in ("onnx", "transformers", "nemo"):
        done = without(["torch", "transformers"], "convert", nemo("tdt"), tmp_path / target, "--to", target)
        assert done.returncode == 0 and "weights passed" in done.stdout, done.stderr


@pytest.mark.parametrize(
    ("tensor", "layer"),
    [
        ("encoder.layers.1.self_attn.relative_k_proj.weight", "encoder.layers.1.self_attn.linear_pos"),
        ("decoder.decoder_projector.weight", "joint.pred"),
    ],
)
def test_a_transposed_weight_is_named(nemo, ported, tmp_path, tensor, layer):
    folder = shutil.copytree(ported("tdt", "transformers"), tmp_path / "port")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {tensor: weights[tensor].T.copy()}, folder / "model.safetensors", {"format": "pt"})
    found = portamento.verify(nemo("tdt"), folder).first_divergence
    assert (found.layer, found.cause) == (layer, "transposed weight")


def without_key(path, *keys):
    settings = place = json.loads(path.read_text())
    for key in keys[:-1]:
        place = place[key]
    del place[keys[-1]]
    path.write_text(json.dumps(settings))


def with_metadata(path, **changes):
    model = onnx.load(path)
    onnx.helper.set_model_props(model, {one.key: one.value for one in model.metadata_props} | changes)
    onnx.save(model, path)


def with_lengths_halved(path):
    model = onnx.load(path)
    (last,) = (node for node in model.graph.node if "encoded_lengths" in node.output)
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = ["whole" if name == "encoded_lengths" else name for name in names]
    model.graph.node.append(onnx.helper.make_node("Div", ["whole", last.input[1]], ["encoded_lengths"]))
    onnx.save(model, path)


def with_labels_exchanged(path):
    path.write_text(path.read_text().replace("q 46", "q 47").replace("x 47", "x 46"))


@pytest.mark.parametrize(
    ("name", "target", "file", "spoil", "told"),
    [
        ("ctc", "mlx", "config.json", lambda path: without_key(path, "encoder", "xscaling"), "encoder.layers.0"),
        ("ctc", "transformers", "config.json", lambda path: edit_json(path, pad_token_id=0), "wrong blank"),
        ("ctc", "onnx", "config.json", lambda path: edit_json(path, subsampling_factor=4), "subsampling_factor"),
        ("ctc", "sherpa-onnx", "model.onnx", lambda path: with_metadata(path, normalize_type=""), "front end"),
        (
            "tdt",
            "transformers",
            "generation_config.json",
            lambda path: without_key(path, "suppress_tokens"),
            "suppress",
        ),
        ("tdt", "transformers", "preprocessor_config.json", lambda path: edit_json(path, preemphasis=0.9), "front end"),
        ("tdt", "transformers", "config.json", lambda path: edit_json(path, max_symbols_per_step=2), "max_symbols"),
        ("tdt", "onnx", "config.json", lambda path: edit_json(path, model_type="nemo-conformer-rnnt"), "durations"),
        (
            "tdt",
            "transformers",
            "generation_config.json",
            lambda path: edit_json(path, eos_token_id=48),
            "eos_token_id",
        ),
        ("tdt", "transformers", "processor_config.json", lambda path: edit_json(path, decoder_type="ctc"), "twice"),
        ("tdt", "mlx", "config.json", lambda path: without_key(path, "model_defaults"), "as an RNN-T"),
        ("tdt", "transformers", "generation_config.json", lambda path: edit_json(path, max_new_tokens=5), "max_new"),
        ("tdt", "transformers", "tokenizer.json", lambda path: edit_json(path, decoder=None), "into a space"),
        ("tdt", "transformers", "tokenizer_config.json", lambda path: edit_json(path, pad_token="he"), "as padding"),
        ("tdt", "onnx", "config.json", lambda path: path.unlink(), "features_size 128"),
        ("tdt", "onnx", "encoder-model.onnx", with_lengths_halved, "encoder_lengths"),
        ("hybrid_rnnt", "sherpa-onnx", "encoder.onnx", lambda path: with_metadata(path, url="tdt"), "no durations"),
        ("tdt", "onnx", "vocab.txt", with_labels_exchanged, "permuted vocabulary"),
        ("ctc", "onnx", "vocab.txt", lambda path: path.write_bytes(path.read_bytes() + b"\n"), "one space and an id"),
        ("tdt", "sherpa-onnx", "encoder.onnx", lambda path: with_metadata(path, url=""), "durations"),
        ("tdt", "sherpa-onnx", "encoder.onnx", lambda path: with_metadata(path, vocab_size="49"), "vocab_size"),
    ],
)
def test_a_wrong_setting_fails(nemo, ported, tmp_path, name, target, file, spoil, told):
    folder = shutil.copytree(ported(name, target), tmp_path / "port")
    spoil(folder / file)
    assert told in json.dumps(cli_json("verify", nemo(name), folder, "--vary", "none", status=1)["divergences"])


@pytest.mark.parametrize("gap", [b"  ", b"\t"])
def test_sherpas_labels_may_have_any_white_space_before_their_ids(nemo, ported, tmp_path, gap):
    folder = shutil.copytree(ported("ctc", "sherpa-onnx"), tmp_path / "port")
    (folder / "tokens.txt").write_bytes((folder / "tokens.txt").read_bytes().replace(b" ", gap))
    assert portamento.verify(nemo("ctc"), folder, vary="none", require="task")


def test_someone_elses_graphs_are_run_without_our_record(nemo, ported, tmp_path):
    folder = shutil.copytree(ported("tdt", "onnx"), tmp_path / "port")
    for path in folder.glob("*.onnx"):
        model = onnx.load(path)
        del model.metadata_props[:]
        onnx.save(model, path)
    assert portamento.verify(nemo("tdt"), folder, vary="none", require="task")
    decoder = onnx.load(folder / "decoder_joint-model.onnx")
    for node in (node for node in decoder.graph.node if node.op_type == "LSTM"):
        node.input[5], node.input[6] = node.input[6], node.input[5]  # which a state of zeros doesn't show
    onnx.save(decoder, folder / "decoder_joint-model.onnx")
    assert not portamento.verify(nemo("tdt"), folder)


def test_a_fault_of_the_builder_fails_by_its_weights_alone(nemo, tmp_path, monkeypatch):
    monkeypatch.setattr(network, "_ONNX_GATES", [0, 1, 2, 3])
    result = portamento.convert(nemo("tdt"), tmp_path / "port", "onnx")
    assert (result.levels.weights, result.levels.outputs) == ("failed", "failed") and not (tmp_path / "port").exists()
    assert result.first_divergence.layer.startswith("decoder.prediction.dec_rnn")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("encoder.att_context_size", [70, 13], "limited context"),
        ("encoder.att_context_size", [[70, 13], [70, 0]], "cache-aware streaming"),
        ("encoder.self_attention_model", "rel_pos_local_attn", "limited context"),
        ("encoder.conv_context_size", "causal", "causal convs"),
        ("encoder.causal_downsampling", True, "cache-aware streaming"),
        ("encoder.a_new_setting", 1, "encoder.a_new_setting"),
        ("encoder._target_", "os.system", "that class"),
        ("encoder.n_layers", 3, "disagrees with the weights"),
        ("encoder.n_heads", 2, "disagrees with the weights"),
        ("encoder.use_bias", True, "disagrees with the weights"),
        ("encoder.d_model", "${width}", "encoder.d_model"),
        ("encoder", None, "no section encoder"),
        ("preprocessor.normalize", "all_features", "that normalisation"),
        ("preprocessor.highfreq", 7600, "featurizer.fb"),
        ("decoding.durations", [0, 1, 2, 4, 8], "which NeMo goes by"),
        ("joint.jointnet.dropout", 0.0, "numbered otherwise"),
        ("joint.vocabulary", ["a", "b"], "another model's"),
        ("tokenizer.type", "agg", "one sentencepiece model"),
        ("tokenizer.model_path", "/etc/passwd", "tokenizer is missing"),
        ("target", "nemo.collections.asr.models.EncDecMultiTaskModel", "that class"),
    ],
)
def test_a_config_that_we_cant_follow_is_refused_and_still_inspected(nemo, tmp_path, key, value, cause):
    source = Archive.of(nemo("tdt")).set(key, value).save(tmp_path / "a.nemo")
    assert cause in " ".join(refusal("convert", source, tmp_path / "port", "--to", "onnx").split())
    assert cli_json("inspect", source)["format"] == "nemo" and not (tmp_path / "port").exists()


def test_a_tokenizer_that_is_missing_can_be_given(nemo, tmp_path):
    archive = Archive.of(nemo("ctc"))
    name = next(name for name in archive.files if name.endswith(".model"))
    (tmp_path / "tokenizer.model").write_bytes(archive.files.pop(name))
    source = archive.save(tmp_path / "a.nemo")
    assert "tokenizer is missing" in refusal("convert", source, tmp_path / "b.nemo", "--to", "nemo")
    cli("convert", source, tmp_path / "b.nemo", "--to", "nemo", "--vocab", tmp_path / "tokenizer.model", "--no-verify")
    assert portamento.verify(nemo("ctc"), tmp_path / "b.nemo", vary="none")


def test_all_that_an_archive_holds_is_carried_or_named(nemo, tmp_path):
    archive = Archive.of(nemo("tdt")).set("optim.lr", 0.1).set("my_notes", "1e5")
    archive.files["notes.txt"] = b"mine"
    source = archive.save(tmp_path / "a.nemo")
    for target, action in (("nemo", "kept"), ("onnx", "dropped"), ("safetensors", "dropped")):
        parts = portamento.convert(source, tmp_path / target, target, verify=False).parts
        fates = {part.name.rpartition(":")[2]: part.action for part in parts}
        assert [fates[name] for name in ("a.nemo/notes.txt", "optim", "my_notes")] == [action] * 3
    back = Archive.of(tmp_path / "nemo")
    assert back.files == archive.files and back.config["my_notes"] == "1e5"
    assert all(torch.equal(tensor, back.weights[name]) for name, tensor in archive.weights.items())


def test_mlx_refuses_a_blank_whose_embedding_is_not_zero(nemo, tmp_path):
    archive = Archive.of(nemo("tdt"))
    archive.weights["decoder.prediction.embed.weight"][-1] = torch.from_numpy(np.linspace(-1, 1, 24))
    assert "zeros" in refusal("convert", archive.save(tmp_path / "a.nemo"), tmp_path / "port", "--to", "mlx")


def test_a_fine_tune_with_a_new_tokenizer_keeps_its_old_labels_in_the_config(nemo, tmp_path):
    source = Archive.of(nemo("tdt")).set("labels", ["old", "pieces"]).save(tmp_path / "a.nemo")
    assert portamento.convert(source, tmp_path / "b.nemo", "nemo", vary="none")
    assert len(Archive.of(tmp_path / "b.nemo").config["labels"]) == 48


def test_an_archive_that_nemo_cant_restore_or_whose_filters_differ_is_no_port(nemo, tmp_path):
    archive = Archive.of(nemo("tdt")).set("model_defaults.enc_hidden", 64)
    verdict = portamento.verify(nemo("tdt"), archive.save(tmp_path / "a.nemo"), vary="none")
    assert verdict.first_divergence.cause == "NeMo can't load it"
    archive.weights["preprocessor.featurizer.fb"] += 1e-4
    assert "featurizer.fb" in refusal("verify", nemo("tdt"), archive.save(tmp_path / "b.nemo"))


def test_right_graphs_pass_beside_a_trace_an_mlx_model_and_as_the_reference(nemo, ported, tmp_path):
    graphs = ported("hybrid_rnnt", "onnx")
    trace = portamento.trace(
        nemo("hybrid_rnnt"), tmp_path / "a.safetensors", vary="none", settings={"head": "transducer"}
    ).output
    for pair in ((trace, graphs), (ported("hybrid_rnnt", "mlx"), graphs), (graphs, nemo("hybrid_rnnt"))):
        verdict = portamento.verify(*pair, vary="none")
        assert verdict, verdict.first_divergence


def test_a_runtimes_own_limit_of_tokens_is_told_where_it_matters(nemo, ported, shared):
    port = ported("tdt", "transformers")
    verdict = portamento.verify(nemo("tdt"), port, audio=shared / "speech/1688-142285-0005.flac", vary="none")
    assert any("transformers has no limit" in note for note in verdict.notes)
    inputs = nemo("tdt").with_name("expected.safetensors")
    assert not any("no limit" in note for note in portamento.verify(nemo("tdt"), port, inputs=inputs).notes)


def test_nan_in_the_joint_is_a_failure_and_no_crash(nemo, tmp_path):
    archive = Archive.of(nemo("tdt"))
    archive.weights["joint.enc.weight"][0, 0] = np.nan
    assert not portamento.verify(nemo("tdt"), archive.save(tmp_path / "a.nemo"), vary="none")
    assert not portamento.convert(tmp_path / "a.nemo", tmp_path / "port", "onnx", vary="none")
