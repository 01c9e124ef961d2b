import contextlib
import errno
import json
import os
import pickle
import signal
import struct
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from support import cli, refusal

import portamento
from portamento.formats import safetensors
from portamento.formats.writing import CONTAINERS

STATE = {"layer.weight": torch.arange(2000.0).reshape(40, 50), "layer.steps": torch.tensor(3)}


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    torch.save({"model": STATE, "view": STATE["layer.weight"].T[3:]}, folder / "zip")
    torch.save(STATE, folder / "legacy", _use_new_zipfile_serialization=False)
    np.savez_compressed(folder / "deflated.npz", w=np.arange(500), state={"v": np.ones(3)})
    tensor = onnx.numpy_helper.from_array(np.ones((4, 5), np.float32), "w")
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [tensor])), folder / "onnx")
    for container in CONTAINERS:
        portamento.convert(folder / "legacy", folder / container, container)
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}


@settings(max_examples=600)
@given(data=st.data())
def test_a_damaged_file_converts_or_gives_only_our_own_error(samples, tmp_path, data):
    content = bytearray(samples[data.draw(st.sampled_from(list(samples)))])
    for _ in range(data.draw(st.integers(1, 4))):  # the structure is at the two ends
        content[data.draw(st.integers(-min(500, len(content)), min(500, len(content) - 1)))] = data.draw(
            st.integers(0, 255)
        )
    (tmp_path / "in").write_bytes(content)
    with contextlib.suppress(portamento.PortamentoError):
        portamento.open(tmp_path / "in")
        portamento.convert(tmp_path / "in", tmp_path / "out", "safetensors", force=True)


@pytest.mark.parametrize("share", [0.3, 0.6, 0.99])
def test_a_cut_off_download_is_called_that(samples, tmp_path, share):
    for content in samples.values():
        (tmp_path / "in").write_bytes(content[: int(len(content) * share)])
        assert "cut off" in refusal("convert", tmp_path / "in", tmp_path / "out", "--to", "npz")


@pytest.mark.parametrize("view", [slice(None), slice(10, 20), slice(10, None)])
def test_a_flipped_bit_fails_the_crc_and_the_older_output_stays(tmp_path, view):
    torch.save({"w": STATE["layer.weight"][view]}, tmp_path / "in")
    content = (tmp_path / "in").read_bytes()
    (tmp_path / "in").write_bytes(content.replace(struct.pack("<f", 777), struct.pack("<f", 778)))
    (tmp_path / "out").write_text("older")
    assert "CRC" in refusal(
        "convert", tmp_path / "in", tmp_path / "out", "--to", "safetensors", "--force", "--no-verify"
    )
    assert (tmp_path / "out").read_text() == "older" and sorted(os.listdir(tmp_path)) == ["in", "out"]


def doubled(times, container):
    value = container([np.ones(1) if container is list else 1])
    for _ in range(times):
        value = container([value, value])
    return value


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "Git LFS pointer"),
        (b"\n<!DOCTYPE html><html>403</html>", "HTML page"),
        (b'{"error": "Entry not found"}', "is JSON"),
        (b"", "empty"),
        (struct.pack("<Q", 2**31) + b'{"a', "limit on header bytes"),
        (b"\x81\xa1a" * 5000 + b"\x01", "limit on nesting"),
        (b"\x80\x02" + b"]" * 5000 + b"a" * 4999 + b".", "limit on nesting"),
        (pickle.dumps(doubled(60, list)), "limit on the number of values"),
        (b"\x80\x02}" + pickle.dumps(doubled(60, tuple), 2)[2:-1] + b"Ns.", "limit on nesting in a key"),
    ],
    ids=range(9),
)
def test_what_is_not_a_checkpoint_is_named(tmp_path, content, cause):
    (tmp_path / "model.safetensors").write_bytes(content)
    assert cause in refusal("inspect", tmp_path / "model.safetensors")


def test_a_tiny_file_that_describes_terabytes_is_refused(tmp_path):
    torch.save({"w": torch.ones(1).expand(10**6, 10**6)}, tmp_path / "in")
    assert "limit on expansion" in refusal("convert", tmp_path / "in", tmp_path / "out", "--to", "npz")


@pytest.mark.parametrize(("file", "name"), [("global_step9/x", "DeepSpeed"), ("__0_0.distcp", "torch distributed")])
def test_rank_sharded_folders_are_refused_by_name(tmp_path, file, name):
    (tmp_path / file).parent.mkdir(exist_ok=True)
    (tmp_path / file).write_bytes(b"\x80\x02}.")
    assert name in refusal("inspect", tmp_path)


@pytest.mark.parametrize("how", ["relative", "absolute", "link"])
def test_an_index_or_a_graph_cannot_lead_outside_its_folder(tmp_path, how):
    save_file({"w": torch.ones(2)}, tmp_path / "outside")
    folder = tmp_path / "model"
    folder.mkdir()
    (folder / "link").symlink_to(tmp_path / "outside")
    name = {"relative": "../outside", "absolute": str(tmp_path / "outside"), "link": "link"}[how]
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": name}}))
    assert "outside its folder" in refusal("inspect", folder)
    tensor = onnx.TensorProto(
        name="w", dims=[2], data_type=1, data_location=1, external_data=[{"key": "location", "value": name}]
    )
    (folder / "graph").write_bytes(
        onnx.helper.make_model(onnx.helper.make_graph([], "g", [], [], [tensor])).SerializeToString()
    )
    assert "outside its folder" in refusal("inspect", folder / "graph")


def test_the_output_may_never_be_the_source(tmp_path):
    torch.save(STATE, tmp_path / "in")
    (tmp_path / "link").symlink_to(tmp_path / "in")
    os.link(tmp_path / "in", tmp_path / "hard")
    for output in ("in", "link", "hard", "."):
        assert "replace the source" in refusal("convert", tmp_path / "in", tmp_path / output, "--to", "npz", "--force")


@pytest.mark.parametrize(
    ("fault", "status"), [(OSError(errno.ENOSPC, "No space left on device"), 2), (KeyboardInterrupt(), 130)]
)
def test_a_full_disk_or_ctrl_c_leaves_the_older_output_whole(tmp_path, monkeypatch, fault, status):
    def fail(file, tensor):
        raise fault

    torch.save(STATE, tmp_path / "in")
    (tmp_path / "out").write_text("older")
    monkeypatch.setattr(safetensors, "write_values", fail)
    cli("convert", tmp_path / "in", tmp_path / "out", "--to", "safetensors", "--force", status=status)
    assert (tmp_path / "out").read_text() == "older" and sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_a_kill_leaves_the_older_output_whole_and_the_next_run_tidies_up(tmp_path):
    torch.save(STATE, tmp_path / "in")
    (tmp_path / "out").write_text("older")
    code = (
        "import os, portamento; from portamento.formats import safetensors;"
        "safetensors.write_values = lambda *_: os.kill(os.getpid(), 9);"
        "portamento.convert('in', 'out', 'safetensors', force=True)"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert (tmp_path / "out").read_text() == "older"
    assert portamento.convert(tmp_path / "in", tmp_path / "out", "safetensors", force=True).passed
    assert sorted(os.listdir(tmp_path)) == ["in", "out"]


def test_reading_back_catches_a_bad_write(tmp_path, monkeypatch):
    torch.save(STATE, tmp_path / "in")
    monkeypatch.setattr(safetensors, "write_values", lambda file, tensor: file.write(tensor.read().tobytes()[::-1]))
    result = portamento.convert(tmp_path / "in", tmp_path / "out", "safetensors")
    assert result.levels.weights == "failed" and not (tmp_path / "out").exists()
