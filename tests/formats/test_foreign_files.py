"""Sound models of formats that we don't read are called what they are, whatever their names."""

import pickle
import shutil
import zipfile

import numpy as np
import onnxruntime
import pytest
import torch
from support import ROOT, cli, refusal

STORED = ROOT / "tests/stored/1"
SAVED_MODEL = b"\x08\x01\x12\x9a\x05\n\xe2\x04\x12\xd8\x04\n\x12\n\x10AssignVariableOp"
STARTS = {  # the first five are as h5py, TensorFlow's protos, gguf and flatbuffers write them
    "HDF5": b"\x89HDF\r\n\x1a\n\x00\x00\x00\x00\x00\x08\x08\x00",
    "SavedModel": SAVED_MODEL,
    "frozen TensorFlow graph": b"\n1\n\x15serving_default_input\x12\x0bPlaceholder*\x0b",
    "GGUF": b"GGUF\x03\x00\x00\x00\x01\x00\x00\x00\x00\x00\x00\x00",
    "ggml": (0x67676D6C).to_bytes(4, "little") + (32000).to_bytes(4, "little"),
    "voice activity": b"lmgg\x0a\0\0\0silero-16k",
    "OpenVINO": b'<?xml version="1.0"?>\n<net name="Model0" version="11">',
    "Kaldi": b"\0B<TransitionModel> <Topology> ",
}


def problem(path):
    return refusal("inspect", path).splitlines()[0].replace(str(path), "")


@pytest.mark.parametrize("name", STARTS)
def test_a_file_is_named_alone_in_its_folder_and_in_the_folder_above(tmp_path, name):
    (tmp_path / "1").mkdir()
    (tmp_path / "1/weights").write_bytes(STARTS[name] + bytes(600))
    (tmp_path / "1/config.json").write_text("{}")
    for path in ("1/weights", "1", "."):
        assert name in problem(tmp_path / path)


def test_onnx_runtimes_own_format(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "model.ort")
    onnxruntime.InferenceSession(STORED / "onnx/model.onnx", options)
    assert "ORT format" in problem(tmp_path / "model.ort") and "ORT format" in problem(tmp_path)
    shutil.copy(STORED / "onnx/model.onnx", tmp_path / "other.onnx")
    cli("inspect", tmp_path)


def test_an_archive_of_keras(tmp_path):
    with zipfile.ZipFile(tmp_path / "a", "w") as archive:
        for name in ("metadata.json", "config.json", "model.weights.h5"):
            archive.writestr(name, "{}")
    assert "Keras" in problem(tmp_path / "a")


def test_bare_values_are_known_by_the_files_around_them(tmp_path):
    files = {
        "tf/step-9.index": b"\0\0",
        "tf/step-9.data-00000-of-00001": b"\x83 starts as msgpack does",
        "ov/model.xml": STARTS["OpenVINO"],
        "ov/model.bin": b"\x83" * 99,
        "saved/saved_model.pb": SAVED_MODEL,
        "saved/variables/variables.data-00000-of-00001": bytes(999),
    }
    for name, data in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(data)
    for path in ("tf", "tf/step-9", "tf/step-9.index"):
        assert "TensorFlow checkpoint" in problem(tmp_path / path)
    assert "OpenVINO" in problem(tmp_path / "ov") and "SavedModel" in problem(tmp_path / "saved")


def test_a_pickle_beside_it_is_not_taken_for_the_model_but_weights_are(tmp_path):
    (tmp_path / "tf_model.h5").write_bytes(STARTS["HDF5"])
    (tmp_path / "labels.pkl").write_bytes(pickle.dumps(["a"]))
    assert "HDF5" in problem(tmp_path)
    (tmp_path / "labels.pkl").unlink()
    np.savez(tmp_path / "weights.npz", w=np.ones(2))
    cli("inspect", tmp_path)


@pytest.mark.parametrize("name", ["model.h5", "model.keras", "model.pdiparams", "ggml-base.bin", "model.nemo"])
def test_a_checkpoint_under_a_foreign_name_still_opens(tmp_path, name):
    torch.save({"w": torch.ones(2)}, tmp_path / name)
    cli("inspect", tmp_path / name)
