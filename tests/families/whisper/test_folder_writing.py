"""Folders that transformers 4 and 5 load and transcribe with, and the classes that stay with the library."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from families.opening import opened, surroundings
from support import edit_json
from whisper_folders import TOKENIZER, copied, stated

import portamento
from portamento.speech.audio import bundled_clip
from testbed.weights import shaken

# Runs in either version: the pipeline with word times, and our own runtime, with every warning an error.
TRANSCRIBE = """
import json, sys, warnings, transformers
from portamento.model import LoadOptions
from portamento.sources.artifacts import open_artifact
from portamento.speech.audio import bundled_clip

samples = bundled_clip(16_000).samples
transformers.WhisperProcessor.from_pretrained(sys.argv[1])
pipeline = transformers.pipeline("automatic-speech-recognition", sys.argv[1], device="cpu")
timed = pipeline(samples, return_timestamps="word", num_beams=1)
print("ours", file=sys.stderr, flush=True)
warnings.simplefilter("error", FutureWarning)
runtime = open_artifact(sys.argv[1], LoadOptions()).decoder()
encoded = runtime.encode(runtime.features(samples))
stepped = runtime.text(runtime.decode(encoded, runtime.prompt_for(encoded, None), 100))
print(json.dumps([transformers.__version__, timed["chunks"], runtime.transcribe(samples, None), stepped]))
"""


def words(text):
    return "".join(letter for letter in text.lower() if letter.isalpha() or letter == " ").split()


@pytest.fixture(scope="module")
def from_ggml(tuned_whisper, tmp_path_factory):
    """A ggml file has no merges, no names of special tokens, and no generation settings."""
    folder = tmp_path_factory.mktemp("from_ggml")
    portamento.convert(tuned_whisper, folder / "model.bin", "whisper-cpp", verify=False)
    portamento.convert(folder / "model.bin", folder / "back", "transformers", dtype="float32", verify=False)
    return folder / "back"


@pytest.mark.parametrize("version", ["4", "5"])
def test_a_model_that_survived_only_as_ggml_transcribes(from_ggml, version):
    older = [str(Path(sys.prefix, "transformers4"))] if version == "4" else []
    paths = os.pathsep.join([*older, str(Path(portamento.__file__).parents[1])])
    command = [sys.executable, "-c", TRANSCRIBE, from_ggml]
    run = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": paths, "USE_FLAX": "0"}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert run.stderr.endswith("ours\n"), run.stderr
    used, chunks, text, stepped = json.loads(run.stdout)
    assert used.startswith(version) and text == stepped
    assert words(text) == words("".join(chunk["text"] for chunk in chunks))
    spoken = words(bundled_clip(16_000).text)
    assert len(set(spoken) & set(words(text))) >= 0.8 * len(set(spoken))
    starts = [chunk["timestamp"][0] for chunk in chunks]
    assert starts == sorted(starts) and len(set(starts)) > len(starts) // 2


def test_the_written_tokenizer_prompts_as_the_hubs_does(from_ggml, tuned_whisper):
    ours, hubs = (
        transformers.AutoTokenizer.from_pretrained(folder, language="zh", task="translate")
        for folder in (from_ggml, tuned_whisper)
    )
    tokens = hubs(" 你好, it's me").input_ids
    assert ours(" 你好, it's me").input_ids == tokens and ours.all_special_ids == hubs.all_special_ids
    timed = [50_364, *tokens[4:-1], 50_414]
    assert ours.decode(timed, decode_with_timestamps=True) == hubs.decode(timed, decode_with_timestamps=True)


def test_a_folders_own_files_go_along_and_what_it_lacks_is_added(narrow_whisper, tmp_path):
    portamento.convert(narrow_whisper, tmp_path / "whole", "transformers", shard_size="4MB", verify=False)
    for name in (*TOKENIZER, "generation_config.json", "preprocessor_config.json"):
        assert (tmp_path / "whole" / name).read_bytes() == (narrow_whisper / name).read_bytes()
    trained = copied(narrow_whisper, tmp_path / "trained", (*TOKENIZER, "preprocessor_config.json"))
    portamento.convert(trained, tmp_path / "out", "transformers", dtype="float16", verify=False)
    assert stated(tmp_path / "out/config.json")["dtype"] == "float16"
    assert len(transformers.WhisperProcessor.from_pretrained(tmp_path / "out").tokenizer) == 51_865


def test_a_teachers_alignment_heads_are_replaced(narrow_whisper, tmp_path):
    distilled = copied(narrow_whisper, tmp_path / "distilled")
    edit_json(distilled / "generation_config.json", alignment_heads=[[1, 0], [25, 6]])
    notes = portamento.convert(distilled, tmp_path / "out", "ctranslate2", verify=False).notes
    assert stated(tmp_path / "out/config.json")["alignment_heads"] == [[1, 0], [1, 1], [2, 0], [2, 1]]
    assert any("another model's" in note for note in notes)


def test_the_librarys_settings_are_compared_only_between_its_folders(narrow_whisper, tmp_path):
    port = copied(narrow_whisper, tmp_path / "port", TOKENIZER)
    edit_json(port / "generation_config.json", num_beams=4)
    assert "num_beams" in surroundings(narrow_whisper, port).decoding.fault.evidence[0]
    portamento.convert(port, tmp_path / "model.pt", "openai-whisper", verify=False)
    found = surroundings(port, tmp_path / "model.pt")
    assert not [
        note for note in found.input.notes + found.decoding.notes if "preprocessor" in note or "_config" in note
    ]


def small(kind, folder, **changes):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "max_source_positions": 50}
    sizes |= {f"{side}_{k}": v for side in ("encoder", "decoder") for k, v in (("attention_heads", 2), ("ffn_dim", 64))}
    ids = {"decoder_start_token_id": 50_258, "eos_token_id": 50_257}
    shaken(getattr(transformers, kind)(transformers.WhisperConfig(**sizes | ids | changes))).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("kind", ["WhisperModel", "WhisperForAudioClassification", "WhisperForCausalLM"])
def test_other_classes_stay_with_the_library(tmp_path, kind):
    assert opened(small(kind, tmp_path)).family.name == "library"
    assert type(portamento.load_model(tmp_path)).__name__ == kind


def test_a_whisper_model_without_its_head_goes_to_a_runtime(tmp_path):
    source = small("WhisperModel", tmp_path / "source", max_source_positions=1500, max_target_positions=16)
    portamento.convert(source, tmp_path / "copy", "transformers", verify=False)
    assert stated(tmp_path / "copy/config.json")["architectures"] == ["WhisperModel"]
    portamento.convert(source, tmp_path / "model.pt", "openai-whisper", dtype="float32", verify=False)
    verdict = portamento.verify(source, tmp_path / "model.pt", vary="none")
    assert verdict.passed and verdict.levels.task == "passed"


def test_inputs_of_ones_own_need_no_cache(tmp_path):
    source = small("WhisperForConditionalGeneration", tmp_path)
    inputs = {"input_features": np.ones((1, 80, 100), np.float32), "decoder_input_ids": np.array([[50_258, 7]])}
    inputs["decoder_attention_mask"] = np.array([[0, 1]])
    outputs = opened(source).load().runner.run(inputs)
    assert set(outputs) == {"logits", "encoder_last_hidden_state"}
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    logits = theirs(**{name: torch.from_numpy(value) for name, value in inputs.items()}).logits
    assert np.array_equal(outputs["logits"], logits.detach())
