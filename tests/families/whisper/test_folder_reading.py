"""Folders of transformers, however they were saved, and those whose files contradict each other."""

import importlib.util
import json
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.numpy import load_file
from support import cli_json, edit_json, refusal
from whisper_folders import EMBEDDING, TOKENIZER, change_weights, copied, read, resize, stated

import portamento
from portamento.families import FAMILIES
from portamento.families.whisper.ids import ids_by_size
from portamento.families.whisper.standard import tokenizer_of
from portamento.model import Prompt

GENERATION, AUDIO = "generation_config.json", "preprocessor_config.json"


@pytest.fixture
def folder(narrow_whisper, tmp_path):
    return copied(narrow_whisper, tmp_path / "folder")


@pytest.fixture
def trained(narrow_whisper, tmp_path):
    """As a Trainer leaves it: with no tokenizer and no feature extractor."""
    return copied(narrow_whisper, tmp_path / "trained", (*TOKENIZER, AUDIO))


def refused_for_runtimes(folder):
    message = refusal("convert", folder, folder.with_name("out"), "--to", "ctranslate2", "--no-verify")
    assert not folder.with_name("out").exists()
    return " ".join(message.split())


def defects(folder):
    return FAMILIES["whisper"].artifact(read(folder)).defects()


def test_each_way_of_saving_reads_alike(narrow_whisper, tmp_path):
    wanted = read(narrow_whisper).config
    model = transformers.WhisperForConditionalGeneration.from_pretrained(narrow_whisper)
    newer, older = tmp_path / "newer", copied(narrow_whisper, tmp_path / "older", ("model.safetensors", TOKENIZER[0]))
    torch.save(model.state_dict(), older / "pytorch_model.bin")
    model.bfloat16().save_pretrained(newer, max_shard_size="4MB")
    transformers.WhisperProcessor.from_pretrained(narrow_whisper).save_pretrained(newer)
    assert not (newer / AUDIO).exists()
    for found in (read(newer).config, read(older).config):
        assert (found.ids, found.tokenizer, found.generation) == (wanted.ids, wanted.tokenizer, wanted.generation)
        assert (found.features, found.tied, found.obstacles) == (wanted.features, True, ())
    assert wanted.ids == ids_by_size(51_865)


@pytest.mark.parametrize(
    "changes",
    [
        {"language": "Haitian Creole"},
        {"language": "<|zh|>", "task": "translate"},
        {"language": "hi", "forced_decoder_ids": [[1, 50_259], [2, 50_358]]},
        {"forced_decoder_ids": [[1, 50_261], [2, 50_358], [3, 50_363]]},
        {"forced_decoder_ids": None},  # config.json's are then taken
    ],
    ids=str,
)
def test_the_prompt_is_the_one_that_generate_makes(trained, changes):
    edit_json(trained / GENERATION, **changes)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(trained)
    theirs = model._retrieve_init_tokens(None, 1, model.generation_config, model.config, 3000, {})
    config = read(trained).config
    assert config.ids.opening(Prompt(config.generation.language, config.generation.translate)) == theirs[0].tolist()


def test_a_trainers_checkpoint_gets_openais_tokenizer(narrow_whisper, trained):
    (trained / GENERATION).unlink()
    model, whole = read(trained), read(narrow_whisper).config
    assert model.assumes("tokenizer") and tokenizer_of(model) == whole.tokenizer
    assert (model.config.ids, model.config.features) == (whole.ids, whole.features)
    assert list(model.config.generation.suppressed) == stated(trained / "config.json")["suppress_tokens"]


def test_one_more_token_is_not_taken_for_large_v3(narrow_whisper, trained, tmp_path):
    resize(trained, 51_866)
    assert read(trained).config.ids == ids_by_size(51_865)
    message = refused_for_runtimes(trained)
    assert "missing tokenizer that can't be inferred" in message and "--vocab" in message

    tokenizer = transformers.AutoTokenizer.from_pretrained(narrow_whisper)
    tokenizer.add_tokens(["<|rw|>", "beyond"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    languages = stated(trained / GENERATION)["lang_to_id"] | {"<|rw|>": 51_865}
    edit_json(trained / GENERATION, lang_to_id=languages, language="<|rw|>")
    model = read(trained, vocab=tmp_path / "tokenizer/tokenizer.json")
    assert model.config.ids.opening(Prompt(model.config.generation.language)) == [50_258, 51_865, 50_359, 50_363]
    assert model.config.tokenizer.size == 51_866 and "51,867 tokens" in model.notes[0]


def test_a_word_that_an_older_tokenizer_json_lacks(folder, tmp_path):
    resize(folder, 51_866)
    added = stated(folder / "tokenizer_config.json")["added_tokens_decoder"]
    word = added["50364"] | {"content": "naïveté"}
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=added | {"51865": word})
    portamento.convert(folder, tmp_path / "out", "ctranslate2", verify=False)
    assert tokenizers.Tokenizer.from_file(str(tmp_path / "out/tokenizer.json")).token_to_id("naïveté") == 51_865


def test_ranks_are_taken_only_if_they_are_the_models(trained):
    assets = Path(importlib.util.find_spec("whisper").origin).with_name("assets")
    assert not read(trained, vocab=assets / "multilingual.tiktoken").config.obstacles
    assert "the tokenizer 50,256" in read(trained, vocab=assets / "gpt2.tiktoken").config.obstacles[0][0]


def test_another_class_with_whispers_tensors_is_not_taken_for_it(trained):
    edit_json(trained / "config.json", model_type="murmur", architectures=["Murmur"])
    assert "is of a Murmur" in refused_for_runtimes(trained)


def test_a_trimmed_vocabulary_has_its_own_ids(narrow_whisper, trained):
    whole, cut = stated(narrow_whisper / "tokenizer.json"), 50_257 - 1000
    whole["model"]["vocab"] = {piece: n for piece, n in whole["model"]["vocab"].items() if n < 1000}
    whole["added_tokens"] = [token | {"id": token["id"] - cut} for token in whole["added_tokens"]]
    (trained / "tokenizer.json").write_text(json.dumps(whole))
    resize(trained, 51_865 - cut)
    assert "<|endoftext|> at 50257, and the tokenizer has it at 1000" in refused_for_runtimes(trained)
    (trained / GENERATION).write_text(json.dumps({"eos_token_id": 1000, "decoder_start_token_id": 1001}))
    assert read(trained).config.ids.opening(Prompt("zh")) == [1001, 1003, 50_359 - cut, 50_363 - cut]


@pytest.mark.parametrize(
    ("file", "changes", "words", "is_defect"),
    [
        (GENERATION, {"task_to_id": {"translate": 50_359, "transcribe": 50_360}}, "<|translate|> at 50359", True),
        (GENERATION, {"language": "klingon"}, "language = 'klingon'", True),
        (GENERATION, {"suppress_tokens": "all"}, "suppress_tokens in generation_config.json", True),
        (AUDIO, {"feature_size": 128}, "feature_size = 128", True),
        (AUDIO, {"chunk_length": 10}, "chunk_length = 10", False),
        (AUDIO, {"padding_value": 0.5}, "padding_value = 0.5", False),
        ("tokenizer.json", {"model": None}, "tokenizer.json is not a tokenizer's file", True),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_fault_in_a_small_file_stops_only_other_targets(folder, tmp_path, file, changes, words, is_defect):
    edit_json(folder / file, **changes)
    assert words in refused_for_runtimes(folder)
    portamento.convert(folder, tmp_path / "copy", "transformers", verify=False)
    assert (tmp_path / "copy" / file).read_bytes() == (folder / file).read_bytes()
    assert defects(tmp_path / "copy") == defects(folder) and bool(defects(folder)) == is_defect


@pytest.mark.parametrize(
    "changes",
    [
        {"decoder_layers": 2},
        {"vocab_size": 51_866},
        {"max_target_positions": 225},
        {"encoder_attention_heads": 5},
        {"tie_word_embeddings": False},
        {"num_mel_bins": "many"},
    ],
    ids=str,
)
def test_a_config_that_disagrees_with_the_weights(trained, tmp_path, changes):
    edit_json(trained / "config.json", **changes)
    assert next(iter(changes)) in refusal("convert", trained, tmp_path / "out", "--to", "transformers")


def test_settings_that_other_runtimes_lack_are_listed(folder, tmp_path):
    edit_json(folder / GENERATION, num_beams=5, repetition_penalty=1.0, no_repeat_ngram_size=3)
    edit_json(folder / AUDIO, dither=1e-4)
    notes = portamento.convert(folder, tmp_path / "out", "ctranslate2", verify=False).notes
    followed = [note.rpartition(": ")[2] for note in notes if "has to follow them" in note]
    assert followed == ["num_beams, no_repeat_ngram_size.", "dither."]


def test_an_output_layer_that_the_config_ties_in_vain(trained, tmp_path):
    change_weights(trained, lambda weights: weights | {"proj_out.weight": weights[EMBEDDING].copy()})
    assert read(trained).config.tied and not read(trained).assumes("tied")
    change_weights(trained, lambda weights: weights | {"proj_out.weight": weights[EMBEDDING] * 2})
    assert read(trained).assumes("tied") and read(trained, tied="true").config.tied
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(trained).proj_out.weight
    assert torch.equal(portamento.load_model(trained).proj_out.weight, theirs)
    portamento.convert(trained, tmp_path / "out", "transformers", verify=False)
    assert stated(tmp_path / "out/config.json")["tie_word_embeddings"] is False
    assert np.array_equal(load_file(tmp_path / "out/model.safetensors")["proj_out.weight"], theirs.detach())


def test_a_bare_state_dict_under_a_wrapper(narrow_whisper, tmp_path):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(narrow_whisper)
    path = tmp_path / "last.ckpt"
    torch.save({"state_dict": {f"asr.{name}": value for name, value in model.state_dict().items()}}, path)
    guessed = read(path)
    assert guessed.config.encoder.heads == 1 and guessed.assumes("heads") and guessed.config.ids == ids_by_size(51_865)
    configured = read(path, config=narrow_whisper / "config.json")
    assert not configured.assumptions and configured.config.generation == read(narrow_whisper).config.generation
    portamento.convert(path, tmp_path / "out", "transformers", settings={"heads": 2}, verify=False)
    inputs = {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": torch.tensor([[50_258, 50_259]])}
    written = transformers.WhisperForConditionalGeneration.from_pretrained(tmp_path / "out")
    with torch.no_grad():
        assert torch.equal(written(**inputs).logits, model(**inputs).logits)


def test_inspect_shows_no_table(narrow_whisper):
    found = cli_json("inspect", narrow_whisper)
    assert found["family"] == "whisper" and len(json.dumps(found["config"])) < 5000
