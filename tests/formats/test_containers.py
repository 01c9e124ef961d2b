import json
import os
import pickle
from pathlib import PurePosixPath

import ml_dtypes
import numpy as np
import onnx
import paddle
import pytest
import torch
from flax import serialization
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper, numpy_helper
from safetensors.torch import load_file, save_file
from support import all_bits, bits, cli, refusal

import portamento
from portamento.backends.structure import leaves
from portamento.formats import msgpack
from portamento.formats.writing import CONTAINERS
from portamento.tensors.dtypes import DTYPES


def by_numpy(path):
    loaded = np.load(path)
    return {name: a.view(DTYPES[a.dtype.names[0]]) if a.dtype.names else a for name, a in loaded.items()}


def by_paddle(path):
    loaded = {name: tensor.numpy() for name, tensor in paddle.load(str(path)).items()}
    return {name: a.view(ml_dtypes.bfloat16) if a.dtype == np.uint16 else a for name, a in loaded.items()}


OWN_LIBRARY = {
    "safetensors": load_file,
    "torch": lambda path: torch.load(path, weights_only=True, mmap=True),
    "npz": by_numpy,
    "pdparams": by_paddle,
    "msgpack": lambda path: dict(leaves(serialization.msgpack_restore(path.read_bytes()))),
}


@st.composite
def views(draw, dtypes):
    """Two views into one storage of random bits, with any strides and offsets."""
    dtype = getattr(torch, draw(st.sampled_from(sorted(dtypes))))
    random = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    storage = (
        torch.randint(2 if dtype == torch.bool else 256, (400 * dtype.itemsize,), generator=random).byte().view(dtype)
    )
    state = {}
    for name in ("block.0.weight", "权重"):
        shape = draw(st.lists(st.integers(0, 4), max_size=4))
        strides = [draw(st.integers(0, 20)) for _ in shape]
        state[name] = storage.as_strided(shape, strides, draw(st.integers(0, 100)))
    return state


@pytest.mark.parametrize("container", CONTAINERS)
@given(data=st.data())
def test_any_view_of_any_dtype_reaches_the_formats_own_library(tmp_path, container, data):
    state = data.draw(views(CONTAINERS[container].dtypes))
    legacy = data.draw(st.booleans()) and state["权重"].dtype in (
        torch.float32,
        torch.int64,
        torch.bfloat16,
        torch.bool,
    )
    torch.save(state, tmp_path / "in", _use_new_zipfile_serialization=not legacy)
    assert portamento.convert(tmp_path / "in", tmp_path / "out", container, force=True).passed
    assert all_bits(OWN_LIBRARY[container](tmp_path / "out")) == all_bits(state)
    assert all_bits(portamento.open(tmp_path / "out")) == all_bits(state)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("source", [torch.float32, torch.float64, torch.float16, torch.float8_e4m3fn])
def test_casts_round_exactly_as_torch_does(tmp_path, source, dtype):
    grid = torch.arange(2**15, dtype=torch.int16).view(getattr(torch, dtype)).double()
    grid = grid[grid < 400]
    ties = (grid[1:] + grid[:-1]) / 2
    values = torch.cat([ties, -ties, ties * (1 + 1e-7), ties * (1 - 1e-7), ties * (1 + 1e-12)]).to(source)
    torch.save({"w": values}, tmp_path / "in")
    portamento.convert(tmp_path / "in", tmp_path / "out", "safetensors", dtype=dtype)
    assert bits(load_file(tmp_path / "out")["w"]) == bits(values.to(getattr(torch, dtype)))


def test_signal_constants_and_integers_are_not_cast(tmp_path):
    kept = (
        "mel_scale.fb",
        "stft.window",
        "encoder.global_cmvn.istd",
        "rotary_emb.inv_freq",
        "resampler.kernel",
        "mel_filters",
    )
    state = {name: torch.rand(5) for name in (*kept, "window_attention.weight", "dense.kernel")}
    torch.save(state | {"bn.num_batches_tracked": torch.tensor(70_001)}, tmp_path / "in")
    portamento.convert(tmp_path / "in", tmp_path / "out", "torch", dtype="float16")
    found = torch.load(tmp_path / "out")
    assert all(bits(found[name]) == bits(state[name]) for name in kept) and found["bn.num_batches_tracked"] == 70_001
    assert found["window_attention.weight"].dtype == found["dense.kernel"].dtype == torch.float16


def test_a_value_beyond_float16_is_refused_by_name(tmp_path):
    torch.save({"fine": torch.tensor([65_504.0, torch.inf]), "big": torch.tensor([1.0, -70_000.0])}, tmp_path / "in")
    assert "big holds 70000" in refusal(
        "convert", tmp_path / "in", tmp_path / "out", "--to", "npz", "--dtype", "float16"
    )
    assert os.listdir(tmp_path) == ["in"]


def test_shards_are_written_with_an_index_and_read_again(tmp_path):
    state = {f"w{n}": torch.randn(300) for n in range(5)}
    torch.save(state, tmp_path / "in")
    cli("convert", tmp_path / "in", tmp_path / "out", "--to", "safetensors", "--shard-size", "2.5kB")
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == 6000 and len(set(index["weight_map"].values())) == 3
    assert all_bits({n: load_file(tmp_path / "out" / f)[n] for n, f in index["weight_map"].items()}) == all_bits(state)
    assert all_bits(portamento.open(tmp_path / "out")) == all_bits(state)
    (tmp_path / "out/model-00002-of-00003.safetensors").unlink()
    assert "model-00002-of-00003.safetensors is missing" in refusal("inspect", tmp_path / "out")


def test_sharded_bin_files_behind_the_hub_caches_links(tmp_path):
    snapshot, blobs = tmp_path / "models--a--b/snapshots/abc", tmp_path / "models--a--b/blobs"
    snapshot.mkdir(parents=True), blobs.mkdir()
    state = {"a": torch.randn(3), "b": torch.randn(2)}
    for name, tensor in state.items():
        torch.save({name: tensor}, blobs / name)
        (snapshot / f"{name}.bin").symlink_to(f"../../blobs/{name}")
    (snapshot / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "a.bin", "b": "b.bin"}}')
    assert all_bits(portamento.open(snapshot)) == all_bits(state)


def test_a_whole_pickled_module_gives_its_state_dict(tmp_path):
    shared = torch.nn.Linear(3, 3)
    model = torch.nn.Sequential(shared, torch.nn.BatchNorm1d(3), torch.nn.GRU(3, 2), shared)
    model.register_buffer("scratch", torch.ones(2), persistent=False)
    torch.save(model, tmp_path / "in")
    assert all_bits(portamento.open(tmp_path / "in")) == all_bits(model.state_dict())


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("kind", ["zip", "legacy", "pickle", "npz"])
def test_nothing_that_a_pickle_names_is_called(tmp_path, kind):
    import argparse

    settings = {
        "args": argparse.Namespace(rate=np.float32(0.5), data=PurePosixPath("/data/x")),
        "trap": Trap(tmp_path / "ran"),
    }
    path, values = tmp_path / "in.npz", np.arange(3.0)
    if kind == "npz":
        np.savez(path, state=settings | {"w": values})
    elif kind == "pickle":
        path.write_bytes(pickle.dumps(settings | {"w": values}, protocol=2).replace(b"numpy._core", b"numpy.core"))
    else:
        torch.save(settings | {"w": torch.tensor(values)}, path, _use_new_zipfile_serialization=kind == "zip")
    found = portamento.open(path)
    assert found.settings.get("state", found.settings)["args"] == {"rate": 0.5, "data": "/data/x"}
    assert [bits(values) for values in found.values()] == [bits(values)] and not (tmp_path / "ran").exists()


def test_omegaconf_settings_are_plain_data(shared):
    assert portamento.open(shared / "fairseq/hubert").settings["cfg"]["model"]["label_rate"] == 50


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_numpy_orders_and_byte_orders(tmp_path, save):
    values = np.random.default_rng(0).standard_normal((700, 300))
    save(tmp_path / "in.npz", fortran=np.asfortranarray(values), swapped=values.astype(">f8"), note="text")
    found = portamento.open(tmp_path / "in.npz")
    assert bits(found["fortran"]) == bits(found["swapped"]) == bits(values) and found.settings == {"note": "text"}
    assert portamento.convert(tmp_path / "in.npz", tmp_path / "out", "torch").passed


@pytest.mark.parametrize("protocol", [2, 4])
def test_what_paddle_saves(tmp_path, protocol):
    layer = paddle.nn.Linear(70, 30)
    paddle.save(layer.state_dict(), str(tmp_path / "in"), protocol=protocol)
    assert all_bits(portamento.open(tmp_path / "in")) == all_bits({n: t.numpy() for n, t in layer.state_dict().items()})


def test_chunked_msgpack_in_both_directions_under_a_wrong_name(tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 1000)
    monkeypatch.setattr(msgpack, "CHUNK_BYTES", 1024)
    tree = {"params": {"kernel": np.arange(900, dtype=np.float32).reshape(30, 30)}}
    (tmp_path / "in.npz").write_bytes(serialization.msgpack_serialize(tree))
    portamento.convert(tmp_path / "in.npz", tmp_path / "out", "msgpack")
    assert b"chunked" in (tmp_path / "out").read_bytes()
    assert all_bits(OWN_LIBRARY["msgpack"](tmp_path / "out")) == {"params.kernel": bits(tree["params"]["kernel"])}


@pytest.mark.parametrize("external", [False, True])
def test_onnx_weights_in_every_encoding(tmp_path, external):
    arrays = {name: np.array([[0, 1, 3], [4, 6, 8]]).astype(DTYPES[name]) for name in DTYPES if "e8m0" not in name}
    arrays["negative"] = np.array([[-1, -(2**40), 5]])
    tensors = [numpy_helper.from_array(values, name) for name, values in arrays.items()]
    for name, values in list(arrays.items()):
        code = helper.np_dtype_to_tensor_dtype(values.dtype)
        tensors.append(helper.make_tensor(f"typed {name}", code, values.shape, values.ravel()))
        arrays[f"typed {name}"] = values
    model = helper.make_model(helper.make_graph([], "g", [], [], tensors))
    onnx.save(model, tmp_path / "in", save_as_external_data=external, location="data", size_threshold=0)
    assert all_bits(portamento.open(tmp_path / "in")) == all_bits(arrays)


def test_diff_reports_names_shapes_and_movement(tmp_path):
    same = torch.tensor([1.0, torch.nan])
    torch.save(
        {"same": same, "moved": torch.tensor([3.0, 4.0]), "shape": torch.ones(2), "a": torch.ones(1)}, tmp_path / "a"
    )
    save_file(
        {"same": same, "moved": torch.tensor([3.0, 4.5]), "shape": torch.ones(3), "b": torch.ones(1)}, tmp_path / "b"
    )
    found = json.loads(cli("diff", tmp_path / "a", tmp_path / "b", "--json", status=1).stdout)
    assert (found["same"], found["only_in_a"], found["only_in_b"]) == (1, ["a"], ["b"])
    moved, shape = found["changed"]
    assert (moved["changed"], moved["largest"], moved["relative"], shape["shapes"]) == (1, 0.5, 0.1, [[2], [3]])
    assert "DIFFERENT" in cli("diff", tmp_path / "a", tmp_path / "b", status=1).stdout
