import json
import pickle
import shutil
import struct

import numpy as np
import pytest
import torch
import yaml
from support import cli, cli_json, close, refusal

import portamento
from testbed.conformer import AISHELL_2021, experiment, u2pp


def small(**encoder):
    return u2pp(width=16, layers=2, units=12, hidden=24, heads=2, **encoder)


@pytest.fixture
def copy_of(shared, tmp_path):
    def copy(case):
        folder = tmp_path / case
        folder.mkdir()
        for name in ("final.pt", "train.yaml", "units.txt", "global_cmvn"):
            shutil.copyfile(shared / "wenet" / case / name, folder / name)
        return folder

    return copy


def edit_yaml(path, section=None, **changes):
    settings = yaml.safe_load(path.read_text())
    (settings[section] if section else settings).update(changes)
    path.write_text(yaml.safe_dump(settings))


def test_the_full_size_2021_model_verifies_with_gradients(tmp_path):
    source = experiment(tmp_path / "source", AISHELL_2021)
    sizes = {tensor.name: int(np.prod(tensor.shape)) for tensor in portamento.open(source).tensors}
    learned = [
        size for name, size in sizes.items() if not any(part in name for part in ("running_", "num_batches", "cmvn"))
    ]
    assert (len(sizes), sum(sizes.values()), len(learned), sum(learned)) == (701, 49_355_454, 663, 49_349_138)
    feats = np.random.default_rng(0).normal(12, 4, (16, 207, 80)).astype(np.float32)
    inputs = {"feats": feats, "feats_lengths": np.repeat([207, 180, 163, 141], 4)}
    result = portamento.convert(source, tmp_path / "port", "paddle", inputs=inputs, gradients=True)
    assert result.passed and result.padding == "padded" and len(result.gradients) == 3 + 663 - 48


@pytest.mark.parametrize(
    "settings",
    [
        small(input_layer="conv2d6", pos_enc_layer_type="abs_pos", macaron_style=False, normalize_before=False),
        small(use_cnn_module=False, use_dynamic_chunk=False, static_chunk_size=3, activation_type="gelu"),
        small() | {"encoder": "transformer", "model_conf": {"length_normalized_loss": True, "ctc_weight": 1.0}},
    ],
    ids=["conv2d6", "static chunks", "transformer"],
)
def test_variants_agree_across_frameworks_and_stream_as_they_run_whole(tmp_path, short_speech, settings):
    source = experiment(tmp_path / "source", settings)
    assert portamento.convert(source, tmp_path / "port", "paddle", audio=short_speech, gradients=True)
    model, feats = portamento.load_model(source), torch.randn(1, 95, 80) * 4 + 12
    stride, caches, outputs = 3 * model.config.stride, (None, None), []
    for start in range(0, 95 - model.config.right_context, stride):
        window = feats[:, start : start + stride - model.config.stride + model.config.right_context + 1]
        hidden, *caches = model.encoder.forward_chunk(window, 3 * len(outputs), 6, *caches)
        outputs.append(hidden)
    close(torch.cat(outputs, 1), model.encoder(feats, torch.tensor([95]), 3, 2)[0].detach())


def test_assumptions_follow_the_era_and_set_overrides_them(shared, tmp_path):
    def assumed(case, *flags):
        return {one["key"]: one["value"] for one in cli_json("inspect", shared / "wenet" / case, *flags)["assumptions"]}

    assert assumed("aishell_2021") == {"layer_norm_eps": 1e-12, "mask_rule": "old", "sos": 49, "eos": 49}
    assert assumed("u2pp") == {"layer_norm_eps": 1e-5, "mask_rule": "new"}
    source = shared / "wenet/aishell_2021"
    cli("convert", source, tmp_path / "port", "--to", "paddle", "--set", "layer_norm_eps=1e-5", "--no-verify")
    assert cli_json("verify", source, tmp_path / "port", status=1)["first_divergence"]["cause"] == "norm epsilon"


def test_what_each_library_would_compute_instead_is_said_and_measured(shared, tmp_path):
    def notes(case, target):
        return " ".join(portamento.convert(shared / "wenet" / case, tmp_path / case / target, target).notes)

    assert "U2Model" not in notes("aishell_2021", "paddle") and "no_pos" in notes("bpu", "paddle")
    said = notes("u2pp", "paddle")
    assert all(part in said for part in ("1e-12", "sos and eos 49", "ctc_log_probs by up to"))
    assert "mask rule of 2021" in notes("aishell_2021", "wenet")
    written = yaml.safe_load((tmp_path / "aishell_2021/wenet/train.yaml").read_text())
    assert written["encoder_conf"]["norm_eps"] == written["decoder_conf"]["norm_eps"] == 1e-12
    assert written["cmvn"] == "global_cmvn" and written["tokenizer_conf"]["special_tokens"]["<sos>"] == 49


def test_a_wrong_loss_setting_fails_although_every_layer_agrees(shared, tmp_path):
    portamento.convert(shared / "wenet/u2pp", tmp_path / "port", "paddle", verify=False)
    edit_yaml(tmp_path / "port/config.yaml", "model_conf", lsm_weight=0.2)
    assert "loss" in portamento.verify(shared / "wenet/u2pp", tmp_path / "port").first_divergence.layer


@pytest.mark.parametrize("form", ["json", "text", "binary", "ours"])
def test_cmvn_from_a_file_that_the_yaml_places_on_another_machine(copy_of, tmp_path, form):
    folder = copy_of("aishell_2021")
    stats, state = json.loads((folder / "global_cmvn").read_text()), torch.load(folder / "final.pt")
    sums = np.array([[*stats["mean_stat"], stats["frame_num"]], [*stats["var_stat"], 0]])
    if form == "text":
        (folder / "global_cmvn").write_text(" [\n" + "\n".join(" ".join(map(str, row)) for row in sums) + " ]\n")
    elif form == "binary":
        (folder / "global_cmvn").write_bytes(b"\0BDM " + struct.pack("<bibi", 4, 2, 4, 81) + sums.tobytes())
    elif form == "ours":
        portamento.convert(folder, tmp_path / "first", "wenet", verify=False)
        shutil.copyfile(tmp_path / "first/global_cmvn", folder / "global_cmvn")
    torch.save({name: tensor for name, tensor in state.items() if "cmvn" not in name}, folder / "final.pt")
    edit_yaml(folder / "train.yaml", cmvn_file="/home/someone/exp/conformer/global_cmvn")
    portamento.convert(folder, tmp_path / "port", "paddle", verify=False)
    for name in ("encoder.global_cmvn.mean", "encoder.global_cmvn.istd"):
        close(portamento.open(tmp_path / "port")[name], state[name], 1e-6)
    (folder / "global_cmvn").unlink()
    assert "CMVN file" in refusal("convert", folder, tmp_path / "other", "--to", "paddle")


def test_a_paddle_dict_inside_an_npz(shared, tmp_path, short_speech):
    portamento.convert(shared / "wenet/aishell_2021", tmp_path / "port", "paddle", verify=False)
    np.savez(tmp_path / "port/wenet.npz", state=pickle.loads((tmp_path / "port/model.pdparams").read_bytes()))
    assert portamento.verify(shared / "wenet/aishell_2021", tmp_path / "port/wenet.npz", audio=short_speech)


@pytest.mark.parametrize(
    ("section", "change", "words"),
    [
        (None, {"model": "transducer"}, "transducer"),
        (None, {"encoder": "sanm_encoder"}, "Paraformer"),
        ("encoder_conf", {"pos_enc_layer_type": "rope_pos"}, "rotary positions"),
        ("encoder_conf", {"brand_new": 1}, "encoder_conf.brand_new"),
        ("decoder_conf", {"tie_word_embedding": True}, "tie_word_embedding"),
        ("encoder_conf", {"linear_units": 64}, "linear_units: 64"),
        ("encoder_conf", {"num_blocks": "two"}, "num_blocks can't be 'two'"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(copy_of, tmp_path, section, change, words):
    folder = copy_of("u2pp")
    edit_yaml(folder / "train.yaml", section, **change)
    assert words in refusal("convert", folder, tmp_path / "port", "--to", "paddle")
