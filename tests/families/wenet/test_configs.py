"""Whatever a config says is carried over, listed as left out, or refused by name."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from support import cli_json, close, refusal

import portamento
from portamento.speech import audio
from testbed.conformer import experiment, u2pp

UNITS = ["<blank>", "<unk>", "HH", "AH", "L", "OW", "SH", "<eos>"]
FBANK = {"type": "fbank_kaldi", "fs": 16_000, "n_mels": 80, "n_shift": 160, "win_length": 400, "dither": 0.1}
NORMALISE = {"type": "cmvn_json", "cmvn_path": "data/mean_std.json"}
MASKING = {"type": "freq_mask", "F": 30, "n_mask": 2}
MEAN, STD = np.linspace(8, 14, 80), np.linspace(2, 5, 80)
STATISTICS = {"mean_stat": (10 * MEAN).tolist(), "var_stat": (10 * (STD**2 + MEAN**2)).tolist(), "frame_num": 10}
TOKENIZER = {"symbol_table_path": "data/dict/units.txt", "bpe_path": None, "non_lang_syms_path": None}


def read(path):
    return yaml.safe_load(path.read_text(encoding="utf-8"))


def write(path, settings):
    path.parent.mkdir(exist_ok=True)
    path.write_text(yaml.safe_dump(settings))


def edit(path, **changes):
    write(path, read(path) | changes)


def ported(source, target, name=None):
    port = source.parent / (name or f"to {target}")
    return port, " ".join(portamento.convert(source, port, target, verify=False).notes)


def cmvn_of(folder):
    return [portamento.open(folder)[f"encoder.global_cmvn.{name}"] for name in ("mean", "istd")]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A WeNet experiment, and the same network as a PaddleSpeech recipe leaves it, with no CMVN inside."""
    folder, settings = tmp_path_factory.mktemp("originals"), u2pp(8, 1, 8, 8, 2)
    portamento.convert(experiment(folder / "wenet", settings, UNITS), folder / "port", "paddle", verify=False)
    weights = pickle.loads((folder / "port/model.pdparams").read_bytes())
    (folder / "recipe/data").mkdir(parents=True)
    (folder / "recipe/model.pdparams").write_bytes(pickle.dumps({k: v for k, v in weights.items() if "cmvn" not in k}))
    (folder / "recipe/data/mean_std.json").write_text(json.dumps(STATISTICS))
    (folder / "recipe/data/vocab.txt").write_text("".join(f"{unit}\n" for unit in UNITS))
    write(folder / "recipe/conf/preprocess.yaml", {"process": [FBANK, NORMALISE, MASKING]})
    config = {key: value for key, value in settings.items() if key.startswith(("encoder", "decoder", "model"))}
    config |= {"cmvn_file": None, "preprocess_config": "conf/preprocess.yaml", "n_epoch": 5}
    write(folder / "recipe/config.yaml", config | {"unit_type": "char", "vocab_filepath": "data/vocab.txt"})
    return folder


@pytest.fixture
def source(originals, tmp_path):
    return shutil.copytree(originals / "wenet", tmp_path / "source")


@pytest.fixture
def recipe(originals, tmp_path):
    return shutil.copytree(originals / "recipe", tmp_path / "recipe")


def test_the_cmvn_and_the_rate_of_a_paddlespeech_recipe_reach_both_libraries(recipe):
    steps = [FBANK | {"fs": 8000}, NORMALISE, MASKING]
    write(recipe / "conf/preprocess.yaml", {"process": steps})
    port, notes = ported(recipe, "wenet")
    close(cmvn_of(port), [MEAN, 1 / STD], 1e-5)
    dataset = read(port / "train.yaml")["dataset_conf"]
    assert dataset["resample_conf"] == {"resample_rate": 8000}
    assert dataset["fbank_conf"] == {"num_mel_bins": 80, "frame_length": 50, "frame_shift": 20, "dither": 0.1}
    assert "left out: n_epoch, preprocess_config's freq_mask." in notes

    again = read(ported(recipe, "paddle")[0] / "config.yaml")
    assert again["preprocess_config"] == {"process": [steps[0], MASKING]}
    assert again["cmvn_file"] == "global_cmvn" and again["n_epoch"] == 5


def test_every_file_that_a_recipe_was_read_from_is_accounted_for(recipe):
    (recipe / "data/other_mean_std.json").write_text(json.dumps(STATISTICS))
    parts = portamento.convert(recipe, recipe.parent / "port", "wenet", verify=False).parts
    assert {part.name: part.action for part in parts if part.kind == "file"} == {
        "model.pdparams": "changed",
        "config.yaml": "changed",
        "conf/preprocess.yaml": "changed",
        "data/mean_std.json": "changed",
        "data/vocab.txt": "changed",
        "data/other_mean_std.json": "dropped",
    }


def test_a_released_model_has_its_steps_its_statistics_and_its_units_inside_its_config(recipe):
    shutil.rmtree(recipe / "data")
    steps = [FBANK, NORMALISE | {"cmvn_path": STATISTICS, "norm_vars": False}]
    edit(recipe / "config.yaml", preprocess_config={"process": steps}, vocab_filepath=UNITS)
    port, _ = ported(recipe, "wenet")
    close(cmvn_of(port), [MEAN, np.ones(80)], 1e-5)
    assert (port / "units.txt").read_text().split()[::2] == UNITS


def test_a_recipes_paths_start_from_its_root(recipe):
    (recipe / "exp/u2/checkpoints").mkdir(parents=True)
    weights = (recipe / "model.pdparams").rename(recipe / "exp/u2/checkpoints/avg_5.pdparams")
    config = (recipe / "config.yaml").rename(recipe / "conf/u2.yaml")
    portamento.convert(weights, recipe.parent / "port", "wenet", config=config, verify=False)
    close(cmvn_of(recipe.parent / "port"), [MEAN, 1 / STD], 1e-5)


@pytest.mark.parametrize("twice", [True, False])
def test_cmvn_in_the_steps_and_in_the_checkpoint(originals, recipe, twice):
    """PaddleSpeech builds the network's own only if `cmvn_file` names one, and then applies both."""
    shutil.copyfile(originals / "port/model.pdparams", recipe / "model.pdparams")
    edit(recipe / "config.yaml", cmvn_file="elsewhere/stats.json" if twice else None)
    port, notes = ported(recipe, "wenet")
    feats = np.random.default_rng(0).normal(12, 4, (5, 80))
    (mean, istd), (second_mean, second_istd) = cmvn_of(port), cmvn_of(originals / "wenet")
    once = (feats - MEAN) / STD
    close((feats - mean) * istd, (once - second_mean) * second_istd if twice else once)
    assert ("normalises twice" if twice else "checkpoint's CMVN is left out") in notes


def test_paddlespeechs_other_files(recipe):
    """Its npz of statistics, and a dictionary without the blank and the end, which it adds."""
    np.savez(recipe / "data/mean_std.npz", mean=MEAN[None], std=STD[None])
    (recipe / "data/vocab.txt").write_text("".join(f"{unit} {n}\n" for n, unit in enumerate(UNITS[1:-1], 1)))
    edit(recipe / "config.yaml", preprocess_config=None, cmvn_file="data/mean_std.npz", cmvn_file_type="npz")
    port, notes = ported(recipe, "wenet")
    close(cmvn_of(port), [MEAN, 1 / STD], 1e-5)
    assert (port / "units.txt").read_text().split()[::2] == UNITS
    assert "doesn't say how its features were made" in notes


@pytest.mark.parametrize(
    ("steps", "words"),
    [
        ([FBANK, {"type": "utterance_cmvn"}], "step utterance_cmvn"),
        ([{"type": "fbank"}], "step fbank,"),
        ([NORMALISE, FBANK], "in that order"),
        ([FBANK | {"low_freq": 0}], "fbank_kaldi.low_freq"),
        ([FBANK | {"fs": 16}], "fbank_kaldi.fs can't be 16"),
        ([FBANK, {"type": "cmvn_json"}], "cmvn_json.cmvn_path is missing"),
        ([FBANK, NORMALISE | {"cmvn_path": "data/other.json"}], "data/other.json, which is not here"),
        ([FBANK, NORMALISE | {"cmvn_path": {"frame_num": 1}}], "cmvn_path is not this model's CMVN"),
        ("fbank_kaldi", "doesn't list"),
        (None, "conf/preprocess.yaml, which is not here"),
    ],
)
def test_preprocessing_that_we_can_not_follow_is_refused_by_name(recipe, steps, words):
    write(recipe / "conf/preprocess.yaml", {"process": steps})
    if steps is None:
        shutil.rmtree(recipe / "conf")
    assert words in " ".join(refusal("convert", recipe, recipe.parent / "port", "--to", "wenet").split())


def test_a_port_whose_preprocessing_has_another_rate_fails(source):
    port, _ = ported(source, "paddle")
    edit(port / "config.yaml", preprocess_config={"process": [FBANK | {"fs": 8000}]})
    assert portamento.verify(source, port, vary="none").first_divergence.cause == "another front end"


def test_a_config_of_2021_gets_the_sections_that_todays_scripts_index(source):
    collate = {"feature_extraction_conf": {"mel_bins": 80}, "feature_dither": 0.0, "speed_perturb": True}
    collate |= {"spec_aug_conf": {"max_t": 50, "warp_for_time": False}, "wav_distortion_conf": {"wav_dither": 0.1}}
    edit(source / "train.yaml", collate_conf=collate, dataset_conf={"max_length": 900, "batch_size": 3, "sort": True})
    port, notes = ported(source, "wenet")
    assert read(port / "train.yaml")["dataset_conf"] == {
        "filter_conf": {"max_length": 900},
        "batch_conf": {"batch_type": "static", "batch_size": 3},
        "fbank_conf": {"num_mel_bins": 80, "frame_length": 25, "frame_shift": 10, "dither": 0.1},
        "resample_conf": {"resample_rate": 16_000},
        "shuffle_conf": {"shuffle_size": 1500},
        "sort_conf": {"sort_size": 500},
        "spec_aug_conf": {"max_t": 50},
        "speed_perturb": True,
        "sort": True,
    }
    assert "left out: collate_conf.feature_dither, collate_conf.spec_aug_conf.warp_for_time." in notes


@pytest.mark.parametrize(
    ("kind", "stated", "files"),
    [
        ("char", {"connect_symbol": " ", "split_with_space": True}, {}),
        ("char", {"connect_symbol": "-", "non_lang_syms_path": "/far/noises"}, {"noises": "non_lang_syms_path"}),
        ("bpe", {"bpe_path": "data/unigram.model"}, {"unigram.model": "bpe_path"}),
        ("sentencepiece", {"model_path": "data/all.model"}, {"all.model": "model_path"}),
        ("paraformer", {"seg_dict_path": "words"}, {"words": "seg_dict_path"}),
        ("whisper", {"is_multilingual": True, "num_languages": 100}, {}),
    ],
)
def test_a_tokenizer_comes_back_from_paddle_with_its_class_its_settings_and_its_files(source, kind, stated, files):
    edit(source / "train.yaml", tokenizer=kind, tokenizer_conf=TOKENIZER | stated)
    for name in files:
        (source / name).write_text(f"the bytes of {name}")
    for port in (ported(source, "wenet")[0], ported(ported(source, "paddle")[0], "wenet", "back")[0]):
        settings = read(port / "train.yaml")
        found = settings["tokenizer_conf"]
        assert settings["tokenizer"] == kind
        assert all(found[key] == value for key, value in stated.items() if key not in files.values())
        assert all((port / found[key]).read_text() == f"the bytes of {name}" for name, key in files.items())
        assert (port / found["symbol_table_path"]).read_text() == (source / "units.txt").read_text()


def test_a_tokenizer_whose_model_is_missing_keeps_its_class(source):
    edit(source / "train.yaml", tokenizer="bpe", tokenizer_conf=TOKENIZER | {"bpe_path": "data/unigram.model"})
    port, notes = ported(source, "wenet")
    assert read(port / "train.yaml")["tokenizer"] == "bpe" and "Copy that file into the port as bpe.model" in notes


def test_units_that_are_joined_with_spaces_are_so_in_every_port(source, short_speech):
    def said(model):
        return cli_json("transcribe", model, Path(audio.__file__).with_name("probe.flac"))["results"][0]["text"]

    together = said(source)
    edit(source / "train.yaml", tokenizer="char", tokenizer_conf=TOKENIZER | {"connect_symbol": " "})
    apart = said(source)
    assert apart != together == apart.replace(" ", "") and set(apart.split()) <= set(UNITS)
    graphs, notes = ported(source, "onnx")
    assert said(graphs) == apart and "runtimes have no such setting" in notes
    assert read(ported(source, "paddle")[0] / "config.yaml")["unit_type"] == "word"

    port, _ = ported(source, "wenet")
    edit(port / "train.yaml", tokenizer_conf=read(port / "train.yaml")["tokenizer_conf"] | {"connect_symbol": ""})
    wrong = portamento.verify(source, port, audio=short_speech, vary="none").first_divergence
    assert wrong.cause == "another vocabulary" and "connect_symbol" in wrong.evidence[0]


def test_an_unknown_key_is_named_and_kept_and_one_with_no_place_is_listed(source):
    settings = read(source / "train.yaml")
    settings["dataset_conf"]["loudness_norm"] = True
    settings["encoder_conf"]["use_sdpa"] = True
    write(source / "train.yaml", settings | {"house_style": 3, "use_amp": True})
    port, notes = ported(source, "wenet")
    kept = read(port / "train.yaml")
    assert "didn't apply: house_style, dataset_conf.loudness_norm." in notes and "left out" not in notes
    assert kept["house_style"] == 3 and kept["use_amp"] and kept["dataset_conf"]["loudness_norm"]
    assert kept["encoder_conf"]["use_sdpa"]
    assert "left out: use_amp, encoder_conf.use_sdpa." in ported(source, "paddle")[1]
    assert "house_style, use_amp, encoder_conf.use_sdpa." in ported(source, "onnx")[1]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"tokenizer": "huggingface"}, "tokenizer: huggingface"),
        ({"unit_type": "phone"}, "unit_type: phone"),
        ({"dataset_conf": {"resample_conf": {"lowpass": 6}}}, "resample_conf.lowpass"),
        ({"dataset_conf": {}, "collate_conf": {"feature_extraction_conf": {"low_freq": 0}}}, "low_freq"),
    ],
)
def test_a_setting_that_we_can_not_follow_is_refused_by_name(source, change, words):
    edit(source / "train.yaml", **change)
    assert words in refusal("convert", source, source.parent / "port", "--to", "wenet")


@pytest.mark.parametrize("row", ['"{} {}"', "{} {},x"])
def test_units_that_a_spreadsheet_has_changed_are_refused(source, row):
    (source / "units.txt").write_text("".join(row.format(unit, n) + "\n" for n, unit in enumerate(UNITS)))
    assert "<blank> 0" in refusal("convert", source, source.parent / "port", "--to", "wenet")


def test_a_cmvn_file_that_wenet_would_not_use_is_not_used(source):
    state = torch.load(source / "final.pt")
    torch.save({name: tensor for name, tensor in state.items() if "cmvn" not in name}, source / "final.pt")
    (source / "global_cmvn").write_text(json.dumps(STATISTICS))
    edit(source / "train.yaml", cmvn=None, cmvn_file=None, cmvn_conf={"cmvn_file": "global_cmvn"})
    port, notes = ported(source, "wenet")
    assert not any("cmvn" in name for name in portamento.open(port)) and "global_cmvn is not used" in notes


@pytest.mark.parametrize("sign", ["tensors", "config.yaml", "model.json"])
def test_espnet_is_named(source, sign):
    settings = read(source / "train.yaml")
    (source / "train.yaml").unlink()
    if sign == "tensors":
        torch.save(
            torch.load(source / "final.pt") | {"frontend.logmel.melmat": torch.ones(257, 80)}, source / "final.pt"
        )
    elif sign == "config.yaml":
        write(source / sign, settings | {"token_list": UNITS, "frontend": None, "normalize": "utterance_mvn"})
    else:
        (source / sign).write_text(json.dumps([83, 8, {"model_module": "espnet.nets.pytorch_backend.e2e_asr:E2E"}]))
    assert "is an ESPnet model" in refusal("convert", source, source.parent / "port", "--to", "paddle")
    assert portamento.open(source).family == "espnet"
    assert portamento.convert(source, source.parent / "moved.safetensors", "safetensors")
