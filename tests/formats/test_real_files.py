"""Public checkpoints, converted and compared bit for bit with their own framework's reading."""

import json
import pickle

import numpy as np
import onnx
import paddle
import pytest
import torch
from flax.serialization import msgpack_restore
from safetensors.torch import load_file
from support import FRAMEWORKS, all_bits, cli, without

import portamento
from portamento.backends.structure import leaves


class _Absent(pickle.Unpickler):
    """For torch.load on a file that names a project we don't have."""

    def find_class(self, module, name):
        if module.split(".")[0] in ("torch", "collections", "numpy", "_codecs", "__builtin__"):
            return super().find_class(module, name)
        return type(name, (dict,), {"__setstate__": lambda *_: None})


def by_torch(path):
    module = type("module", (), {"Unpickler": _Absent, "load": pickle.load, "__name__": "pickle"})
    loaded = torch.load(path, "cpu", pickle_module=module, weights_only=False)
    return loaded.get("state_dict", loaded.get("model", loaded))


def by_onnx(path):
    def walk(graph):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        for node in graph.node:
            for attribute in node.attribute:
                if node.op_type == "Constant" and attribute.HasField("t"):
                    yield node.output[0], attribute.t
                yield from walk(attribute.g)

    return {name: onnx.numpy_helper.to_array(tensor) for name, tensor in walk(onnx.load(path).graph)}


def arrays(tree):
    return {name: value for name, value in leaves(tree) if isinstance(value, np.ndarray)}


READERS = {
    "burn_bfloat16.pt": by_torch,
    "burn_legacy_uncloned_views.pt": by_torch,
    "chemprop_regression_mol.ckpt": by_torch,
    "gtcrn_dns3.tar": by_torch,
    "torchcrepe_tiny.pth": by_torch,
    "silero_vad.jit": lambda path: torch.jit.load(path).state_dict(),
    "silero_vad_16k.safetensors": load_file,
    "gtcrn_stream.onnx": by_onnx,
    "silero_vad.onnx": by_onnx,
    "chgnet_0.3.0.pdparams": lambda path: arrays(paddle.load(str(path), return_numpy=True)["model"]["state_dict"]),
    "scico_dncnn6M.mpk": lambda path: arrays(msgpack_restore(path.read_bytes())),
    "whisper_mel_filters.npz": lambda path: dict(np.load(path)),
}


def test_every_shared_file_is_covered(shared):
    assert {path.name for path in (shared / "checkpoints").iterdir()} == {*READERS, "SOURCES.tsv"}


@pytest.mark.parametrize("name", READERS)
def test_it_converts_bit_for_bit_with_no_framework(shared, tmp_path, name):
    source = shared / "checkpoints" / name
    done = without(FRAMEWORKS, "convert", source, tmp_path / "out", "--to", "safetensors", "--json")
    assert json.loads(done.stdout)["levels"]["weights"] == "passed"
    expected = all_bits(READERS[name](source))
    assert expected and all_bits(load_file(tmp_path / "out")) == expected
    assert "EQUAL" in cli("diff", source, tmp_path / "out").stdout
    assert "Component" in cli("inspect", source).stdout


def test_optimizer_state_is_left_out_and_counted(shared, tmp_path):
    source = shared / "checkpoints/gtcrn_dns3.tar"
    optimizer = sum(isinstance(v, torch.Tensor) for _, v in leaves(torch.load(source, "cpu")["optimizer"]))
    assert f"{optimizer} left out, optimizer state" in cli("convert", source, tmp_path / "out", "--to", "npz").stdout
    assert sum(tensor.role == "optimizer" for tensor in portamento.open(source).tensors) == optimizer
