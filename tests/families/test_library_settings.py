"""Any class's preprocessor, tokenizer and generation config, against what transformers does with them."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from families.opening import fault_between, opened, surroundings
from support import edit_json
from tiny import small_dcae

from testbed.weights import shaken

AUDIO, TOKENIZER, GENERATION = "preprocessor_config.json", "tokenizer_config.json", "generation_config.json"
TOKENS = [*"HeloWrdits,.'Ġ1024", "He", "ll", "lo", *(f"x{n}" for n in range(300)), "<|endoftext|>", "<|start|>"]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder, end = tmp_path_factory.mktemp("whisper"), TOKENS.index("<|endoftext|>")
    torch.manual_seed(0)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    settings = {f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in sizes.items()}
    settings |= {"d_model": 16, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 40}
    settings |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"), end)
    settings |= {"vocab_size": len(TOKENS), "decoder_start_token_id": end + 1, "begin_suppress_tokens": None}
    config = transformers.WhisperConfig(**settings, init_std=0.5)
    shaken(transformers.WhisperForConditionalGeneration(config)).save_pretrained(folder)
    edit_json(folder / GENERATION, max_length=12, _from_model_config=False)
    transformers.WhisperFeatureExtractor(feature_size=8, chunk_length=1).save_pretrained(folder)
    vocabulary = {token: index for index, token in enumerate(TOKENS)}
    merges = [("H", "e"), ("l", "l"), ("l", "o")]
    transformers.WhisperTokenizer(vocab=vocabulary, merges=merges, pad_token="<|endoftext|>").save_pretrained(folder)
    return folder


def experience(folder):
    clip = np.random.default_rng(0).normal(0, 0.2, 12_000).astype(np.float32)
    features = transformers.AutoFeatureExtractor.from_pretrained(folder)(clip, sampling_rate=16_000).input_features
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    batch = tokenizer(["Hello World", "it"], padding="max_length", max_length=20).input_ids
    return features.tolist(), model.generate(torch.tensor(features)).tolist(), batch, tokenizer.decode(range(320))


CHANGES = [
    (AUDIO, {"n_fft": 512}, "input"),
    (AUDIO, {"padding_side": "left"}, "input"),
    (AUDIO, {"do_normalise": True, "n_samples": 1}, None),  # one is unknown, and the other worked out afresh
    (GENERATION, {"max_length": 5}, "decoding"),
    (GENERATION, {"no_repeat_ngram_size": 1}, "decoding"),
    (GENERATION, {"suppress_tokens": list(range(300))}, "decoding"),
    (GENERATION, {"num_beams": 1, "use_cache": False, "suppress_tokens": [], "comment": "hello"}, None),
    (GENERATION, {"top_k": 3, "length_penalty": 2.0, "eos_token_id": [TOKENS.index("<|endoftext|>")]}, None),
    (TOKENIZER, {"add_prefix_space": True}, "vocabulary"),
    (TOKENIZER, {"comment": "hello"}, None),
]


@pytest.mark.parametrize(("file", "changes", "layer"), CHANGES, ids=lambda value: str(value)[:40])
def test_a_change_is_a_fault_if_transformers_shows_it(whisper, tmp_path, file, changes, layer):
    port = shutil.copytree(whisper, tmp_path / "port")
    edit_json(port / file, **changes)
    assert (experience(port) == experience(whisper)) == (layer is None)
    fault = fault_between(whisper, port)
    assert (fault and fault.layer) == layer


def test_a_key_that_only_the_class_reads(whisper, tmp_path):
    port = shutil.copytree(whisper, tmp_path / "port")
    edit_json(port / GENERATION, language="fr")
    assert "generation_config[language]" in fault_between(whisper, port).evidence[0]


def test_two_exchanged_tokens_are_placed_in_a_long_table(whisper, tmp_path):
    port = shutil.copytree(whisper, tmp_path / "port")
    tokenizer = json.loads((port / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"x200": TOKENS.index("x201"), "x201": TOKENS.index("x200")}
    (port / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert experience(port) != experience(whisper)
    assert any("tokenizer.labels[from 216]" in line for line in fault_between(whisper, port).evidence)
    assert len(json.dumps([setting.value for setting in opened(port).settings().values()])) < 10_000


def test_a_lost_file_is_a_note_unless_its_default_gives_other_results(whisper, tmp_path):
    port = shutil.copytree(whisper, tmp_path / "port")
    for name in (AUDIO, TOKENIZER, "tokenizer.json"):
        (port / name).unlink()
    found = surroundings(whisper, port)
    assert found.input.status == "not_run" and "the preprocessor" in found.input.notes[0]
    assert found.decoding.fault is None and "the tokenizer" in found.decoding.notes[0]
    (port / GENERATION).unlink()
    assert "max_length] is 12 in the reference and 20" in fault_between(whisper, port).evidence[0]
    edit_json(port / "config.json", max_length=12)
    assert transformers.WhisperForConditionalGeneration.from_pretrained(port).generation_config.max_length == 12
    assert fault_between(whisper, port) is None


def test_a_tokenizer_that_does_not_load_is_a_fault(whisper, tmp_path):
    port = shutil.copytree(whisper, tmp_path / "port")
    (port / "tokenizer.json").write_text("{}")
    assert "refused by transformers" in fault_between(whisper, port).evidence[0]


def test_a_scaling_factor_that_the_network_never_applies(tmp_path):
    for name in ("reference", "port"):
        small_dcae().save_pretrained(tmp_path / name)
    assert surroundings(tmp_path / "reference", tmp_path / "port").decoding.status == "passed"
    edit_json(tmp_path / "port/config.json", scaling_factor=0.5)
    assert "scaling_factor" in fault_between(tmp_path / "reference", tmp_path / "port").evidence[0]


def test_a_folder_that_transformers_saved_again_is_the_same(whisper, tmp_path):
    reference = shutil.copytree(whisper, tmp_path / "reference")
    (reference / "normalizer.json").write_text(json.dumps({"colour": "color"}))
    for loader in (transformers.AutoProcessor, transformers.WhisperForConditionalGeneration):
        loader.from_pretrained(reference).save_pretrained(tmp_path / "port")
    found = surroundings(reference, tmp_path / "port")
    assert (found.input.status, found.decoding.status) == ("passed", "passed")
