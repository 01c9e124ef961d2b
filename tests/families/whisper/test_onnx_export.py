"""The graphs that we write, run by onnxruntime, sherpa-onnx and transformers.js, and held to transformers."""

import json
import shutil
import subprocess
import tracemalloc
from base64 import b64decode

import numpy as np
import onnx
import pytest
import sherpa_onnx
import soundfile
import torch
import transformers
from support import close, edit_json, refusal, without

import portamento
from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.sessions import open_session
from portamento.families.whisper.onnx_export.int8 import Int8Weights
from portamento.tensors import Held
from testbed.whisper_models import narrow

TOKENS = np.array([[50258, 50259, 50359, 50363, 400, 17, 9000], [50258, 50260, 50358, 50364, 3, 51000, 77]])
FEATURES = np.random.default_rng(0).uniform(-1, 1, (2, 80, 3000)).astype(np.float32)
CLIP, SPOKEN = "1688-142285-0007.flac", "I really was very much afraid of showing him how much"


def export(source, folder, target="onnx", **flags):
    portamento.convert(source, folder, target, verify=False, **flags)
    return folder


def in_transformers(folder, features=FEATURES, tokens=TOKENS):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        return model(torch.tensor(features), decoder_input_ids=torch.tensor(tokens), output_attentions=True)


def run(session, feeds):
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feeds), strict=True))


def optimum_steps(folder, features=FEATURES, tokens=TOKENS, dummy_past=0):
    """Each step's outputs: four tokens, then one, then all the rest at once."""
    decoder, encoder = (open_session(path, threads=1) for path in sorted(folder.glob("onnx/*.onnx")))
    feeds = {"encoder_hidden_states": run(encoder, {"input_features": features})["last_hidden_state"]}
    for given in decoder.get_inputs():
        if given.name.startswith("past_key_values"):
            feeds[given.name] = np.ones((len(tokens), given.shape[1], dummy_past, given.shape[3]), np.float32)
    steps = []
    for part in np.split(tokens, [4, 5], axis=1):
        outputs = run(decoder, feeds | {"input_ids": part, "use_cache_branch": np.array([bool(steps)])})
        for name, values in outputs.items():
            if name.startswith("present") and (".decoder." in name or not steps):
                feeds[name.replace("present", "past_key_values")] = values
        steps.append(outputs)
    return steps


def sherpa_steps(folder):
    encoder, decoder = (open_session(folder / f"{name}.onnx", threads=1) for name in ("encoder", "decoder"))
    feeds = run(encoder, {"mel": FEATURES})
    layers, batch, _, width = feeds["n_layer_cross_k"].shape
    caches = [f"n_layer_self_{letter}_cache" for letter in "kv"]
    feeds |= {f"in_{name}": np.ones((layers, batch, 448, width), np.float32) for name in caches}
    steps = []
    for offset, part in zip((0, 4, 5), np.split(TOKENS, [4, 5], axis=1), strict=True):
        steps.append(run(decoder, feeds | {"tokens": part, "offset": np.array([offset])}))
        feeds |= {f"in_{name}": steps[-1][f"out_{name}"] for name in caches}
    return steps


def joined(steps, name="logits", axis=1):
    return np.concatenate([step[name] for step in steps], axis)


def relative_error(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def in_sherpa(folder, samples, **settings):
    files = [str(folder / name) for name in ("encoder.onnx", "decoder.onnx", "tokens.txt")]
    recogniser = sherpa_onnx.OfflineRecognizer.from_whisper(*files, num_threads=1, **settings)
    stream = recogniser.create_stream()
    stream.accept_waveform(16_000, samples)
    recogniser.decode_stream(stream)
    return stream.result


@pytest.fixture(scope="module")
def expected(narrow_whisper):
    return in_transformers(narrow_whisper)


@pytest.fixture(scope="module")
def speech(shared):
    return soundfile.read(shared / "speech" / CLIP, dtype="float32")[0]


@pytest.fixture(scope="module")
def tuned_int8(tuned_whisper, tmp_path_factory):
    """With its weights beside the graphs, as large-v3 has them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("portamento.backends.onnx.builder.EMBEDDED_BYTES", 1000)
        folder = tmp_path_factory.mktemp("tuned_int8") / "port"
        return export(tuned_whisper, folder, quantize="int8", options={"word_times": True})


def test_optimums_graphs_are_transformers_with_or_without_a_past(narrow_whisper, expected, tmp_path):
    port = export(narrow_whisper, tmp_path / "port", options={"word_times": True})
    for path in port.glob("onnx/*.onnx"):
        onnx.checker.check_model(path, full_check=True)
    for dummy_past in (0, 1):
        steps = optimum_steps(port, dummy_past=dummy_past)
        close(joined(steps), expected.logits)
    for layer, attention in enumerate(expected.cross_attentions):
        close(joined(steps, f"cross_attentions.{layer}", axis=2), attention, 1e-6)
    stored = sum(path.stat().st_size for path in port.glob("onnx/*"))
    assert stored < 1.02 * (narrow_whisper / "model.safetensors").stat().st_size
    assert json.loads((port / "config.json").read_text())["transformers.js_config"] == {"dtype": "fp32"}


def test_sherpas_graphs_are_transformers_and_take_any_length(narrow_whisper, expected, tmp_path):
    port = export(narrow_whisper, tmp_path / "port", "sherpa-onnx", options={"word_times": True})
    steps = sherpa_steps(port)
    close(joined(steps), expected.logits)
    heads = json.loads((narrow_whisper / "generation_config.json").read_text())["alignment_heads"]
    timing = torch.stack([expected.cross_attentions[layer][:, head] for layer, head in heads], dim=1)
    close(joined(steps, "cross_attention_weights", axis=2), timing, 1e-6)
    encoder = open_session(port / "encoder.onnx", threads=1)
    for frames, halved in ((1, 1), (1001, 501)):
        assert run(encoder, {"mel": FEATURES[..., :frames]})["n_layer_cross_k"].shape == (3, 2, halved, 64)


@pytest.mark.parametrize("activation", ["gelu_new", "relu", "silu"])
def test_what_openais_design_has_no_place_for_is_kept(activation, tmp_path):
    changes = {"tie_word_embeddings": False, "decoder_ffn_dim": 75, "decoder_attention_heads": 4}
    source = narrow(tmp_path / "source", activation_function=activation, **changes)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    assert not torch.equal(model.proj_out.weight, model.model.decoder.embed_tokens.weight)
    model.model.encoder.embed_positions.weight.data += 0.1 * torch.randn(1500, 64)
    model.save_pretrained(source)
    logits = in_transformers(source).logits.numpy()
    close(joined(optimum_steps(export(source, tmp_path / "onnx"))), logits)
    int8 = export(source, tmp_path / "sherpa", "sherpa-onnx", quantize="int8")
    assert relative_error(joined(sherpa_steps(int8)), logits) < 0.05


def test_float16_halves_the_files(narrow_whisper, expected, tmp_path):
    port = export(narrow_whisper, tmp_path / "port", dtype="float16")
    assert 1e-5 < relative_error(joined(optimum_steps(port)), expected.logits.numpy()) < 2e-3
    stored = sum(path.stat().st_size for path in port.glob("onnx/*_fp16.onnx"))
    assert 0.5 < stored / (narrow_whisper / "model.safetensors").stat().st_size < 0.55


def test_int8_keeps_a_real_models_tokens(tuned_whisper, tuned_int8, speech):
    processor = transformers.WhisperProcessor.from_pretrained(tuned_whisper)
    features = processor(speech, sampling_rate=16_000, return_tensors="np").input_features
    tokens = np.array([[*TOKENS[0, :4], *processor.tokenizer.encode(f" {SPOKEN}", add_special_tokens=False)]])
    exact = in_transformers(tuned_whisper, features, tokens).logits[0, 3:].log_softmax(-1)
    found = torch.tensor(joined(optimum_steps(tuned_int8, features, tokens)))[0, 3:].log_softmax(-1)
    assert torch.equal(found.argmax(-1), exact.argmax(-1))
    assert (exact.exp() * (exact - found)).sum(-1).mean() < 0.02


@pytest.mark.parametrize("frames", [1, 9])
def test_int8_products_cannot_saturate(frames, tmp_path):
    """Every input is at the top of its grid, and neighbouring weights are both large."""
    weight = np.random.default_rng(0).uniform(0.9, 1, (32, 65)).astype(np.float32)
    weight[::2] *= -1
    graph = Graph()
    product = Int8Weights(graph, {"layer.weight": Held(weight)}).linear("layer", graph.input("x", [frames, 65]))
    graph.output("y", product, [frames, 32])
    graph.save(tmp_path / "product.onnx")
    codes = graph.weights["layer.int8"].read().astype(int)
    assert np.abs(codes[:-1:2] + codes[1::2]).max() * 255 < 2**15
    x = np.ones((frames, 65), np.float32)
    close(run(open_session(tmp_path / "product.onnx"), {"x": x})["y"], x @ weight.T, 0.2)


def test_sherpa_onnx_transcribes_and_times_tokens(tuned_whisper, speech, tmp_path):
    port = export(tuned_whisper, tmp_path / "port", "sherpa-onnx", quantize="int8", options={"word_times": True})
    result = in_sherpa(port, speech, language="", enable_token_timestamps=True)
    assert result.text.strip().startswith(SPOKEN) and result.lang == "en"
    assert len(result.timestamps) == len(result.tokens) and result.timestamps == sorted(result.timestamps)
    assert 1.2 < result.timestamps[result.tokens.index(" very")] < 1.9


def test_sherpa_onnx_writes_an_added_token(narrow_whisper, tmp_path):
    source = shutil.copytree(narrow_whisper, tmp_path / "source")
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokenizer.add_tokens(["Portamento"])
    tokenizer.save_pretrained(source)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    decoder = model.model.decoder
    decoder.layer_norm.weight.data[0] = 0
    decoder.layer_norm.bias.data[0] = 10
    decoder.embed_tokens.weight.data[-1, 0] = 10  # so it is always the likeliest
    model.save_pretrained(source)
    port = export(source, tmp_path / "port", "sherpa-onnx")
    assert in_sherpa(port, np.zeros(8000, np.float32), language="zh").text.startswith("PortamentoPortamento")
    stated = open_session(port / "encoder.onnx").get_modelmeta().custom_metadata_map
    for key, name in (("transcribe", "transcribe"), ("no_timestamps", "notimestamps"), ("eot", "endoftext")):
        assert int(stated[key]) == tokenizer.convert_tokens_to_ids(f"<|{name}|>")
    spelling, token = (port / "tokens.txt").read_text().splitlines()[-1].split()
    assert (b64decode(spelling), int(token)) == (b"Portamento", 51_865)


def test_sherpa_onnx_runs_an_english_model_with_its_weights_beside_it(speech, tmp_path, monkeypatch):
    monkeypatch.setattr("portamento.backends.onnx.builder.EMBEDDED_BYTES", 1000)
    port = export("openai/whisper-tiny.en", tmp_path / "port", "sherpa-onnx", quantize="int8")
    assert (port / "encoder.onnx_data").is_file()
    assert in_sherpa(port, speech).text.strip().startswith(SPOKEN)


_PIPELINE = """
import fs from "fs";
import { env, pipeline } from "@huggingface/transformers";
env.allowRemoteModels = false;
env.localModelPath = process.argv[2];
const samples = new Float32Array(new Uint8Array(fs.readFileSync("speech.raw")).buffer);
const hear = await pipeline("automatic-speech-recognition", "port", { session_options: { intraOpNumThreads: 1 } });
console.log(JSON.stringify(await hear(samples, { language: "en", return_timestamps: "word" })));
"""


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node")
def test_transformers_js_loads_the_folder_as_it_is(tuned_int8, speech, tmp_path):
    install = ["npm", "install", "--ignore-scripts", "--no-audit", "--prefix", ".", "@huggingface/transformers@4.3.2"]
    subprocess.run(install, cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "hear.mjs").write_text(_PIPELINE)
    speech.tofile(tmp_path / "speech.raw")
    ran = subprocess.run(["node", "hear.mjs", tuned_int8.parent], cwd=tmp_path, capture_output=True, text=True)
    shutil.rmtree(tmp_path / "node_modules")
    assert ran.returncode == 0, ran.stderr[-2000:]
    heard = json.loads(ran.stdout.splitlines()[-1])
    assert heard["text"].strip().startswith(SPOKEN)
    assert heard["chunks"][3] == {"text": " very", "timestamp": pytest.approx([1.56, 1.88], abs=0.2)}
    loading = json.loads((tuned_int8 / "config.json").read_text())["transformers.js_config"]
    listed = {f"{name}_data" for name in loading["use_external_data_format"]}
    assert listed == {path.name for path in tuned_int8.glob("onnx/*_data")} != set()


def test_writing_needs_no_framework(narrow_whisper, tmp_path):
    flags = ("--to", "onnx", "--quantize", "int8", "--no-verify")
    ran = without(("torch", "transformers"), "convert", narrow_whisper, tmp_path / "port", *flags)
    assert ran.returncode == 0, ran.stderr


def test_weights_stream(tuned_whisper, tmp_path):
    tracemalloc.start()
    try:
        export(tuned_whisper, tmp_path / "port")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < (tuned_whisper / "model.safetensors").stat().st_size / 2


def test_refusals(narrow_whisper, tmp_path):
    def refused(source, *flags):
        message = refusal("convert", source, tmp_path / "port", "--no-verify", "--to", *flags)
        assert not (tmp_path / "port").exists()
        return message

    assert "can't be bfloat16" in refused(narrow_whisper, "onnx", "--dtype", "bfloat16")
    assert "int4 is not offered" in refused(narrow_whisper, "onnx", "--quantize", "int4")
    assert "streaming WeNet" in refused(narrow_whisper, "sherpa-onnx", "--chunk-size", "16")
    short = narrow(tmp_path / "short", max_source_positions=500)
    edit_json(short / "preprocessor_config.json", chunk_length=10, n_samples=160_000, nb_max_frames=1000)
    assert "sherpa-onnx always uses 480000" in refused(short, "sherpa-onnx")
    model = transformers.WhisperForConditionalGeneration.from_pretrained(short)
    model.model.decoder.layers[1].fc1.weight.data[3, 3] = torch.inf
    model.save_pretrained(short)
    assert "decoder.layers.1.fc1.weight holds NaN or infinity" in refused(short, "onnx", "--quantize", "int8")
