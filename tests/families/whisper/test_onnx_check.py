"""Whisper's graphs are opened, run and checked: right ones pass, and each planted fault fails and is named."""

import json
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import onnx
import pytest
import soundfile
import torch
import transformers
import whisper_graph_faults
from support import cli_json, close, refusal
from whisper_graph_faults import FAULTS, one_token_only, transposed

import portamento
from portamento.families.whisper.onnx_check.names import LayerNames
from portamento.formats.graph_files import graphs_among, graphs_with
from portamento.formats.hub_files import above_its_graphs, select
from portamento.model import LoadOptions
from portamento.sources.artifacts import open_artifact
from portamento.speech import error_rates
from portamento.speech.audio import PROBE_FILE, PROBE_TEXT

HIDDEN = ("torch", "torchaudio", "transformers", "paddle", "jax", "flax")


def opened(path):
    return open_artifact(path, LoadOptions())


@pytest.fixture(scope="module")
def exported(narrow_whisper, tmp_path_factory):
    """Copy one before changing it."""

    @cache
    def export(target):
        folder = tmp_path_factory.mktemp("graphs") / target
        portamento.convert(narrow_whisper, folder, target, verify=False)
        return folder

    return export


@pytest.fixture
def sherpa(exported, tmp_path):
    return shutil.copytree(exported("sherpa-onnx"), tmp_path / "sherpa")


def edit_metadata(path, **changes):
    model = onnx.load(path)
    stated = {entry.key: entry.value for entry in model.metadata_props} | changes
    onnx.helper.set_model_props(model, {key: value for key, value in stated.items() if value is not None})
    onnx.save(model, path)


def test_int8_is_taken_out_and_the_layers_pair_by_their_names(narrow_whisper, tmp_path):
    result = portamento.convert(narrow_whisper, tmp_path / "port", "onnx", quantize="int8", vary="none")
    assert set(vars(result.levels).values()) == {"passed"}, result.first_divergence
    paired = {row.port_name for row in result.layers}
    assert {"decoder.embed_tokens", "decoder.layers.2.encoder_attn.k_proj", "encoder.layers.1.fc2"} <= paired
    assert result.cost.snr_db < 60


@pytest.mark.parametrize("target", ["onnx", "sherpa-onnx"])
def test_steps_give_the_logits_of_transformers_at_every_position(narrow_whisper, exported, target):
    random = np.random.default_rng(0)
    features, tokens = random.uniform(-1, 1, (80, 3000)).astype(np.float32), random.integers(50_000, size=449).tolist()
    network = transformers.WhisperForConditionalGeneration.from_pretrained(narrow_whisper)
    with torch.no_grad():
        wanted = network(torch.from_numpy(features)[None], decoder_input_ids=torch.tensor([tokens[:-1]])).logits
    runtime = opened(exported(target)).decoder(threads=1)
    close(runtime.forced(runtime.encode(features), tokens[:4], tokens[4:]), wanted[0, 3:].numpy(), 2e-4)


def test_a_wrong_weight_is_located_and_named(narrow_whisper, tmp_path):
    layer = "decoder.layers.1.encoder_attn.k_proj"  # which sherpa-onnx has in the encoder's graph
    with transposed(layer):
        result = portamento.convert(narrow_whisper, tmp_path / "port", "sherpa-onnx", vary="none")
    assert result.first_divergence.port_layer == layer
    assert "transposed" in result.first_divergence.cause
    assert not (tmp_path / "port").exists()


@pytest.fixture(scope="module")
def converted_without_torch(narrow_whisper, tmp_path_factory):
    hide = f"import runpy, sys; sys.modules.update(dict.fromkeys({HIDDEN!r}))"
    code = f"{hide}; runpy.run_path({whisper_graph_faults.__file__!r}, run_name='__main__')"
    folder = tmp_path_factory.mktemp("planted")
    done = subprocess.run([sys.executable, "-c", code, narrow_whisper, folder], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("fault", FAULTS)
def test_only_a_right_builder_passes_with_torch_absent(converted_without_torch, fault):
    found, (*_, layer, words) = converted_without_torch[fault], FAULTS[fault]
    assert found["outputs"] == "not_run"
    assert (found["layer"], found["written"]) == (layer, layer is None), found
    assert words in found["fault"]
    assert layer or found["weights"] == "passed"


def test_a_reshape_that_sherpa_would_only_log_fails_and_says_why(narrow_whisper, tmp_path, short_speech):
    with one_token_only():
        portamento.convert(narrow_whisper, tmp_path / "port", "sherpa-onnx", verify=False)
    for name in ("encoder.onnx", "decoder.onnx"):
        edit_metadata(tmp_path / "port" / name, portamento=None)
    fault = cli_json("verify", narrow_whisper, tmp_path / "port", "--vary", "none", status=1)["first_divergence"]
    assert "Reshape" in fault["evidence"][0] and "empty transcript" in fault["evidence"][1]
    assert "dynamo=False" in fault["fix"]
    assert "Reshape" in refusal("transcribe", tmp_path / "port", short_speech)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"no_speech": None}, "no no_speech"),
        ({"n_text_ctx": "many"}, "many in n_text_ctx"),
        ({"eot": "60000"}, "60000 in eot"),
        ({"sot_sequence": "50258"}, "sot_sequence"),
        ({"sot_sequence": "50258,50259,50358"}, "transcribe (50359)"),
        ({"all_language_codes": "en,zh"}, "2 language codes for 99"),
        ({"n_text_layer": "2"}, "in_n_layer_self_k_cache"),
        ({"n_mels": "128"}, "will give it (1, 128,"),
    ],
)
def test_metadata_that_sherpa_would_fail_on_never_reaches_it(sherpa, short_speech, changes, words):
    edit_metadata(sherpa / "encoder.onnx", **changes)
    assert words in refusal("transcribe", sherpa, short_speech)


def test_missing_metadata_fails_a_verification(narrow_whisper, sherpa):
    edit_metadata(sherpa / "encoder.onnx", n_text_layer=None, model_type=None, portamento=None)
    verdict = portamento.verify(narrow_whisper, sherpa, vary="none")
    assert verdict.first_divergence.cause == "wrong metadata"


def shift_ids(folder):
    edit_metadata(folder / "encoder.onnx", translate="50359", transcribe="50360", sot_sequence="50258,50259,50360")


def shift_tokens(folder):
    lines = [line.split() for line in (folder / "tokens.txt").read_text().splitlines()]
    (folder / "tokens.txt").write_text("".join(f"{text} {int(token) - 1}\n" for text, token in lines[1:]))


@pytest.mark.parametrize(
    ("edit", "cause"), [(shift_ids, "shifted special tokens"), (shift_tokens, "another vocabulary")]
)
def test_wrong_ids_and_tokens_are_named(narrow_whisper, sherpa, short_speech, edit, cause):
    edit(sherpa)
    verdict = portamento.verify(narrow_whisper, sherpa, audio=short_speech, vary="none")
    assert (verdict.levels.outputs, verdict.first_divergence.cause) == ("passed", cause)


@pytest.mark.parametrize(("target", "file"), [("sherpa-onnx", "tokens.txt"), ("onnx", "generation_config.json")])
def test_a_missing_file_is_a_defect(exported, tmp_path, target, file):
    folder = shutil.copytree(exported(target), tmp_path / "port")
    assert not opened(folder).defects()
    (folder / file).unlink()
    assert [(defect.layer, defect.cause) for defect in opened(folder).defects()] == [(file, "a missing file")]


def test_a_folder_is_both_graphs(exported, tmp_path):
    folder = exported("onnx")
    found = portamento.open(folder)
    assert (found.family, found.layout) == ("whisper", "onnx")
    assert "decoder_model_merged.onnx/decoder.embed_tokens.weight" in found
    assert set(folder.glob("onnx/*")) <= set(opened(folder).files)
    assert list(portamento.load_model(folder)) == ["encoder_model.onnx", "decoder_model_merged.onnx"]
    assert "not read back" in refusal("convert", folder, tmp_path / "back", "--to", "transformers")
    shutil.copytree(folder / "onnx", tmp_path / "bare")
    assert "config.json is missing" in refusal("transcribe", tmp_path / "bare", PROBE_FILE)


def test_a_graph_that_is_named_beside_another_kind_of_model_is_only_itself(narrow_whisper, exported, tmp_path):
    encoder = transformers.WhisperForConditionalGeneration.from_pretrained(narrow_whisper).model.encoder
    inputs = {"input_features": np.random.default_rng(0).uniform(-1, 1, (1, 80, 3000)).astype(np.float32)}
    graph = exported("onnx") / "onnx/encoder_model.onnx"
    verdict = portamento.verify(encoder, graph, inputs=inputs, vary="none")
    assert verdict.levels.outputs == "passed", verdict.first_divergence
    assert [one.name for one in portamento.load_model(graph).get_outputs()] == ["last_hidden_state"]


def test_a_damaged_decoder_stops_the_model_and_not_its_encoder(exported, tmp_path):
    graph = shutil.copytree(exported("onnx"), tmp_path / "port") / "onnx/encoder_model.onnx"
    decoder = graph.with_name("decoder_model_merged.onnx")
    decoder.write_bytes(decoder.read_bytes()[:100_000])
    assert "cut off" in refusal("transcribe", graph, PROBE_FILE)
    assert list(opened(graph).alone(["input_features"]).load().runner.inputs) == ["input_features"]


def share_wrong(text):
    words = error_rates.words(PROBE_TEXT)
    return error_rates.errors(words, error_rates.words(text)) / len(words)


def test_sherpa_itself_transcribes_and_prints_nothing(tuned_whisper, tmp_path, capfd):
    portamento.convert(tuned_whisper, tmp_path / "port", "sherpa-onnx", verify=False)
    runtime = opened(tmp_path / "port").decoder(threads=1)
    samples, _ = soundfile.read(PROBE_FILE, dtype="float32")
    capfd.readouterr()
    assert runtime.description.startswith("sherpa-onnx")
    assert share_wrong(runtime.transcribe(samples, None)) < 0.25
    assert share_wrong(runtime.transcribe(samples, "ja")) > 0.5
    assert capfd.readouterr() == ("", "")


def test_optimums_own_export_on_the_hub_transcribes():
    heard = cli_json("transcribe", "Xenova/whisper-tiny/onnx/encoder_model_quantized.onnx", PROBE_FILE)
    assert share_wrong(heard["results"][0]["text"]) < 0.25


@pytest.mark.parametrize(
    ("side", "scope", "role"),
    [
        ("encoder", "layers.1.fc1", "encoder.layers.1.fc1"),
        ("encoder", "audioEncoder.blocks.1.mlp.2", "encoder.layers.1.fc2"),
        ("encoder", "value_2", "decoder.layers.2.encoder_attn.v_proj"),
        ("decoder", "value_2", "decoder.layers.2.self_attn.v_proj"),
        ("decoder", "query_3", "decoder.layers.1.encoder_attn.q_proj"),
        ("decoder", "model.decoder.layer_norm", "decoder.layer_norm"),
        ("decoder", "blocks[1].cross_attn.multiHeadAttention.out", "decoder.layers.1.encoder_attn.out_proj"),
        ("decoder", "model", None),
    ],
)
def test_other_exporters_layers_get_their_canonical_names(exported, side, scope, role):
    assert LayerNames(opened(exported("sherpa-onnx")).model.config, side)(scope) == role


def test_which_files_go_together():
    sherpa = ["tiny-encoder.onnx", "tiny-decoder.onnx", "tiny-encoder.int8.onnx", "tiny-decoder.int8.onnx"]
    assert graphs_among(sherpa) == sherpa[:2]
    assert graphs_with(sherpa[3], sherpa) == sherpa[2:]
    assert graphs_among([*sherpa, "base-encoder.onnx", "base-decoder.onnx"]) == []
    optimum = ["encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx"]
    assert graphs_among(optimum) == optimum
    merged = ["decoder_model_merged.onnx", "decoder_model_merged_q4.onnx"]
    assert graphs_among(optimum + merged) == [optimum[0], merged[0]]
    assert graphs_with(merged[1], optimum + merged) == [optimum[0], merged[1]]

    sizes = dict.fromkeys(["config.json", *(f"onnx/{name}" for name in optimum + merged)], 1)
    chosen = select(sizes, "", "org/name", "")
    assert (chosen.weights, chosen.companions) == ([f"onnx/{optimum[0]}", f"onnx/{merged[0]}"], ["config.json"])
    assert select(sizes | {"model.safetensors": 1}, "", "org/name", "").weights == ["model.safetensors"]
    assert above_its_graphs("onnx", sizes) == ("", "onnx")
    assert above_its_graphs("onnx", {"onnx/model.onnx": 1}) is None


def test_graphs_that_would_be_taken_instead_of_the_new_ones_are_refused(narrow_whisper, exported, tmp_path):
    shutil.copytree(exported("onnx") / "onnx", tmp_path / "port/onnx")
    arguments = "--to", "onnx", "--quantize", "int8", "--no-verify", "--force"
    assert "onnx/encoder_model.onnx" in refusal("convert", narrow_whisper, tmp_path / "port", *arguments)
