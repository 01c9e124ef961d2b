import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from support import cli, cli_json, close
from tiny import LAYER_NORM, saved_transformers, torchaudio_model

import portamento
from portamento.speech.audio import read_audio
from testbed.programs import traced, with_random_weights
from testbed.weights import shaken

RANGE = (4000, 24_000, 8000)


def test_a_compiled_wavlm_large_matches_transformers_and_is_recovered(shared, tmp_path):
    program = tmp_path / "wavlm.mlmodelc"
    weights = with_random_weights(shared / "coreml/wavlm_large_int8.mlmodelc", program)
    assert (program / "weights/weight.bin").stat().st_size == 317_480_832
    sizes = {"hidden_size": 1024, "num_hidden_layers": 24, "num_attention_heads": 16, "intermediate_size": 4096}
    config = transformers.WavLMConfig(vocab_size=46, mask_time_prob=0.0, **sizes, **LAYER_NORM | {"conv_bias": False})
    with torch.device("meta"):
        model = transformers.WavLMForCTC(config).eval()
    folded = weights["weight_31_quantized"]
    parts = {
        "original0": np.linalg.norm(folded.astype(float), axis=(0, 1), keepdims=True).astype("f"),
        "original1": folded,
    }
    named = {name.removesuffix("_quantized"): values for name, values in weights.items()}
    state = {name: named.get(f"net_{name.replace('.', '_')}", parts.get(name[-9:])) for name in model.state_dict()}
    model.load_state_dict({name: torch.from_numpy(values) for name, values in state.items()}, assign=True)

    ours, audio = portamento.load_model(program), torch.randn(1, 29_001)
    for length in (16_000, 29_001):
        wanted = model(audio[:, :length])[0].detach().log_softmax(-1)
        close(ours.predict({"audio": audio[:, :length].numpy()})["logprobs"], wanted, 1e-4)
    del ours, model, state, named, weights
    result = portamento.convert(program, tmp_path / "back", "transformers", inputs={"audio": audio[:, :16_000]})
    assert result.levels.outputs == "passed" and any("155 as int8" in note for note in result.notes)
    back = transformers.AutoModelForCTC.from_pretrained(tmp_path / "back")
    assert type(back) is transformers.WavLMForCTC and back.config.max_bucket_distance == 800
    close(back(audio)[0].log_softmax(-1), wanted, 1e-4)


def test_a_program_without_its_weights_is_still_described_and_linted(shared):
    program = shared / "coreml/wavlm_large_int8.mlmodelc"
    found = cli_json("inspect", program)
    assert (found["format"], found["family"], found["config"]["layers"]) == ("coreml", "wav2vec2", 24)
    assert any("weight.bin is missing" in note for note in found["notes"])
    reasons = " ".join({one["reason"] for one in cli_json("lint", program, "--for", "ane", status=1)["findings"]})
    assert all(part in reasons for part in ("float32", "range of shapes", "of a softmax", "buckets"))
    assert "BREAKS LIMITS" in cli("lint", program, "--for", "ane", status=1).output


def masked(network, audio, mask):
    return network(audio * mask)[0]


TRACED = {
    "group norm": ("Wav2Vec2ForCTC", {}, {"samples": RANGE}),
    "fixed, float16": ("HubertForCTC", {"hidden_act": "relu"}, {"samples": 8000, "precision": "float16"}),
    "mask, iOS 16": (
        "Wav2Vec2ForCTC",
        LAYER_NORM,
        {"samples": 8000, "mask": True, "forward": masked, "target": "iOS16", "int8": 256},
    ),
    "buckets in float16": ("WavLMForCTC", LAYER_NORM, {"samples": RANGE, "precision": "float16", "int8": 256}),
    "folded buckets": ("WavLMForCTC", {}, {"samples": 8000}),
}


@pytest.mark.parametrize("name", TRACED)
def test_what_coremltools_traced_is_verified_and_recovered(tmp_path, name):
    kind, settings, how = TRACED[name]
    model = saved_transformers(
        tmp_path / "source", kind, initializer_range=0.1, attn_implementation="eager", **settings
    )
    program = traced(model, tmp_path / "traced.mlpackage", **how)
    verdict = portamento.verify(tmp_path / "source", program)
    assert verdict and verdict.levels.weights == "passed" and len(verdict.layers) > 30, verdict.first_divergence
    result = portamento.convert(program, tmp_path / "back", "transformers")
    assert result.levels.outputs == "passed", result.first_divergence
    assert json.loads((tmp_path / "back/config.json").read_text())["architectures"] == [kind]
    audio, lossy = torch.randn(1, 8000), "int8" in how or "precision" in how
    back = getattr(transformers, kind).from_pretrained(tmp_path / "back")
    close(back(audio)[0], model(audio)[0].detach(), 0.1 if lossy else 1e-4)
    moved = cli_json("diff", tmp_path / "source", program, status=1)
    assert moved["same"] + len(moved["changed"]) > 40

    shaken(model.lm_head, seed=1)
    model.save_pretrained(tmp_path / "source")
    assert portamento.verify(tmp_path / "source", program).first_divergence.layer in ("lm_head", "head")


def test_a_traced_torchaudio_model_that_normalises_and_decodes_is_recovered(tmp_path):
    def forward(network, audio):
        return network(torch.nn.functional.layer_norm(audio, (8000,)))[0].argmax(-1)

    model, audio = torchaudio_model(), torch.randn(1, 9000)
    program = traced(model, tmp_path / "traced.mlpackage", 8000, forward=forward)
    assert portamento.convert(program, tmp_path / "back", "transformers").levels.outputs == "passed"
    close(transformers.AutoModelForCTC.from_pretrained(tmp_path / "back")(audio)[0], model(audio)[0].detach())
    assert json.loads((tmp_path / "back/preprocessor_config.json").read_text())["do_normalize"]


class Detector(torch.nn.Module):
    def __init__(self, fused):
        super().__init__()
        self.front = torch.nn.Conv1d(1, 16, 64, 32)
        self.norm = torch.nn.BatchNorm1d(16) if fused else torch.nn.Identity()
        self.decide = torch.nn.Linear(16, 24)

    def forward(self, audio):
        return self.decide(self.norm(self.front(audio[:, None])).relu().transpose(1, 2))


@pytest.mark.parametrize("fused", [False, True])
def test_a_live_model_of_no_family_against_its_int8_program(tmp_path, fused):
    torch.manual_seed(0)
    model = shaken(Detector(fused))
    program = traced(model, tmp_path / "a.mlpackage", 4000, "float16", 256, forward=lambda net, audio: net(audio))
    verdict = portamento.verify(model, program)
    assert verdict and verdict.cost and verdict.levels.outputs == "passed"
    model.decide.weight.data[2, 3] += 0.02
    assert portamento.verify(model, program).first_divergence.layer == "decide"


def speech_probabilities(step, state, shared):
    audio = np.pad(read_audio(shared / "speech/jfk.flac", 16_000), (64, 0))
    found = []
    for start in range(0, len(audio) - 575, 512):
        probability, state = step(audio[None, start : start + 576], state)
        found.append(probability.item())
    return np.array(found)


def test_silero_streams_as_its_onnx_twin_does(shared):
    def stream(name):
        model = portamento.load_model(shared / "coreml" / name)

        def step(window, state):
            out = model.predict({"audio_input": window, "hidden_state": state[0], "cell_state": state[1]})
            return out["vad_output"], (out["new_hidden_state"], out["new_cell_state"])

        return speech_probabilities(step, np.zeros((2, 1, 128), np.float32), shared)

    session = onnxruntime.InferenceSession(shared / "coreml/silero_v6.onnx")
    twin = speech_probabilities(
        lambda window, state: session.run(None, {"input": window, "state": state, "sr": np.array(16_000)}),
        np.zeros((2, 1, 128), np.float32),
        shared,
    )
    found = {name: stream(f"silero_v6_{name}.mlmodelc") for name in ("fp16", "int8", "faulty")}
    assert np.array_equal(found["fp16"], stream("silero_v6_fp16.mlpackage"))
    errors = {name: float(f"{np.abs(values - twin).max():.2g}") for name, values in found.items()}
    assert errors == {"fp16": 0.042, "int8": 0.22, "faulty": 0.96}


def test_the_faulty_silero_fails_where_the_graphs_part(shared, tmp_path):
    good, package, faulty = (
        shared / f"coreml/silero_v6_{n}" for n in ("fp16.mlmodelc", "fp16.mlpackage", "faulty.mlmodelc")
    )
    assert cli_json("verify", good, package)["levels"]["weights"] == "passed"
    assert cli_json("diff", good, package)["equal"]
    wrong = cli_json("verify", good, faulty, status=1)["first_divergence"]
    assert wrong["cause"] == "another operator" and "has pad where the port has expand_dims" in wrong["evidence"][-1]
    cli("convert", good, tmp_path / "weights.safetensors", "--to", "safetensors")
    assert sum(values.size for values in load_file(tmp_path / "weights.safetensors").values()) > 300_000
    shutil.copytree(good, tmp_path / "a b 音")
    cli("trace", tmp_path / "a b 音", "-o", tmp_path / "trace.safetensors")
    cli("verify", tmp_path / "trace.safetensors", faulty, status=1)
