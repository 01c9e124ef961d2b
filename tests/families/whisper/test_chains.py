"""Models that have been through other formats, held to their originals and to each other."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from ggml_files import converted
from safetensors.numpy import load_file, save_file
from support import edit_json

import portamento
from portamento.verification.originals.pool import Pool
from testbed.whisper_models import narrow

EMBEDDING = "model.decoder.embed_tokens.weight"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return narrow(tmp_path_factory.mktemp("source"), num_hidden_layers=1, encoder_layers=1)


def written(source, path, to, **options):
    return portamento.convert(source, path, to, verify=False, **options).output


def with_one_weight_moved(source, folder, by):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    tensors[EMBEDDING][40_000, 3] += by
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_model_back_from_ggml_is_a_port_of_its_original(source, tmp_path):
    back = written(converted(source, tmp_path / "model.bin"), tmp_path / "back", "transformers")
    assert portamento.verify(source, back, vary="none").passed


def test_transformers_loads_a_ggml_files_vectors_unrounded(source, tmp_path):
    back = written(written(source, tmp_path / "model.bin", "whisper-cpp"), tmp_path / "back", "transformers")
    loaded = transformers.WhisperForConditionalGeneration.from_pretrained(back, dtype="auto").state_dict()
    name = "model.decoder.layer_norm.weight"
    assert np.array_equal(loaded[name], load_file(source / "model.safetensors")[name])


def test_a_prompt_that_is_stated_in_other_keys_still_has_to_be_the_same(source, tmp_path):
    port = shutil.copytree(source, tmp_path / "port")
    edit_json(port / "generation_config.json", forced_decoder_ids=None, task="translate")
    assert "translates" in " ".join(portamento.verify(source, port, vary="none").first_divergence.evidence)


def test_a_model_with_the_classs_default_ids_can_be_copied(tmp_path):
    sizes = {f"{side}_{key}": 1 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
    torch.manual_seed(0)
    config = transformers.WhisperConfig(d_model=16, encoder_ffn_dim=64, decoder_ffn_dim=64, **sizes)
    transformers.WhisperForConditionalGeneration(config).save_pretrained(tmp_path / "plain")
    assert portamento.convert(tmp_path / "plain", tmp_path / "copy", "transformers", vary="none").passed


def test_a_lost_merge_fails(source, tmp_path):
    port = written(source, tmp_path / "port", "ctranslate2")
    pairs = json.loads((port / "tokenizer.json").read_text())["model"]
    del pairs["merges"][0]
    edit_json(port / "tokenizer.json", model=pairs)
    verdict = portamento.verify(source, port, vary="none")
    assert not verdict and "merges" in verdict.first_divergence.evidence[0]


def test_a_quantised_port_of_a_near_model_is_named_without_a_search(source, tmp_path, monkeypatch):
    port = written(source, tmp_path / "port", "ctranslate2", quantize="int8")
    monkeypatch.delattr(Pool, "rearranged")
    fault = portamento.verify(with_one_weight_moved(source, tmp_path / "near", 0.02), port, vary="none")
    assert fault.first_divergence.cause == "different weights"


def test_two_ports_on_one_grid_may_not_be_one_step_apart(source, tmp_path):
    step = np.abs(load_file(source / "model.safetensors")[EMBEDDING][40_000]).max() / 127
    near = with_one_weight_moved(source, tmp_path / "near", step)
    ports = [written(one, tmp_path / f"{n}", "ctranslate2", quantize="int8") for n, one in enumerate((source, near))]
    assert portamento.verify(*ports, vary="none").levels.weights == "failed"


def test_a_quantised_source_is_not_called_float16(source, tmp_path):
    quantised = converted(source, tmp_path / "model.bin", "Q5_0")
    notes = " ".join(portamento.convert(quantised, tmp_path / "model.pt", "openai-whisper", vary="none").notes)
    assert "reference is partly float16" in notes


def test_a_port_of_the_base_is_told_once_and_not_layer_by_layer(source, tmp_path):
    tuned = shutil.copytree(source, tmp_path / "tuned")
    tensors, random = load_file(tuned / "model.safetensors"), np.random.default_rng(0)
    for name in filter(lambda name: name.endswith("_proj.weight"), tensors):
        tensors[name] += 0.002 * random.standard_normal(tensors[name].shape, np.float32)
    save_file(tensors, tuned / "model.safetensors", {"format": "pt"})
    verdict = portamento.verify(tuned, written(source, tmp_path / "port", "ctranslate2", quantize="int8"), vary="none")
    assert [fault.cause for fault in verdict.divergences] == ["different weights"]
    assert "another checkpoint" in " ".join(verdict.notes)
