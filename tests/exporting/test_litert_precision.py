"""float16 and int8 for a `.tflite` file that someone else exported."""

import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter
from small_net import EXPORTED, FEATURES, in_torch
from tflite_files import File

import portamento
from portamento.backends.litert import editing, narrowing
from portamento.errors import PortamentoError
from portamento.formats.tflite import reader
from portamento.model import LoadOptions
from portamento.sources.artifacts import open_artifact

FLOAT = EXPORTED / "float.tflite"
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.standard_normal((1, 20, 64), np.float32)
MATRICES = RANDOM.standard_normal((3, 64, 64), np.float32) / 8
SCHEMES = [{"quantize": "int8"}, {"dtype": "float16"}]


def dense(path, matrices=MATRICES):
    file = File()
    y = x = file.input("x", ROWS.shape)
    for number, matrix in enumerate(matrices):
        reads, name = [y, file.constant(matrix), -1], f"model/dense_{number}/MatMul"
        y = file.apply("FULLY_CONNECTED", reads, name, ROWS.shape, "FullyConnectedOptions", keepNumDims=True)
    file.sign("serving_default", {"x": x}, {"y": y})
    return file.save(path)


def run(path):
    return Interpreter(model_path=str(path)).get_signature_runner()(x=ROWS)["y"]


@pytest.mark.parametrize("scheme", SCHEMES)
def test_convs_are_lowered_and_the_rounding_comes_out(tmp_path, scheme):
    result = portamento.convert(FLOAT, tmp_path / "a.tflite", to="litert", inputs=(FEATURES,), **scheme)
    assert result.passed and result.levels.outputs == "passed"
    assert "conv.weight" in open_artifact(tmp_path / "a.tflite", LoadOptions()).rounding().tensors
    verdict = portamento.verify(in_torch(), tmp_path / "a.tflite", (FEATURES,))
    assert verdict.passed and verdict.levels.outputs == "passed"


@pytest.mark.parametrize(("scheme", "share"), list(zip(SCHEMES, (0.35, 0.55), strict=True)))
def test_it_is_smaller_and_keeps_its_attached_files(tmp_path, scheme, share):
    source, output = dense(tmp_path / "a.tflite"), tmp_path / "b.tflite"
    with zipfile.ZipFile(source, "a") as archive:
        archive.writestr("labels.txt", "yes\nno")
    assert portamento.convert(source, output, to="litert", inputs=(ROWS,), **scheme).passed
    assert output.stat().st_size < share * source.stat().st_size
    assert zipfile.ZipFile(output).read("labels.txt") == b"yes\nno"
    assert np.linalg.norm(run(output) - run(source)) < 0.05 * np.linalg.norm(run(source))


def test_a_layer_that_int8_would_ruin_is_spared(tmp_path):
    matrices = MATRICES.copy()
    matrices[0, 0] = 0
    matrices[1, :, 0] = 100  # on an input that is always zero, so it only coarsens every row's grid
    source = dense(tmp_path / "a.tflite", matrices)
    result = portamento.convert(source, tmp_path / "b.tflite", to="litert", inputs=(ROWS,), quantize="int8")
    assert result.passed
    assert [name for name, scheme in result.quantisation.schemes.items() if scheme == "float32"] == ["model.dense_1"]


def test_a_weight_past_float16_stays_in_float32(tmp_path):
    source = dense(tmp_path / "a.tflite", MATRICES * np.float32([1, 1e6, 1])[:, None, None])
    assert portamento.convert(source, tmp_path / "b.tflite", to="litert", inputs=(ROWS,), dtype="float16").passed
    assert reader.read(tmp_path / "b.tflite")["model.dense_1.weight"].dtype == np.float32


def test_a_fault_of_the_quantiser_is_caught(tmp_path, monkeypatch):
    right = narrowing.LiteWeight.in_int8.func
    monkeypatch.setattr(narrowing.LiteWeight, "in_int8", property(lambda one: (right(one)[0], 1.02 * right(one)[1])))
    source = dense(tmp_path / "a.tflite")
    result = portamento.convert(source, tmp_path / "b.tflite", to="litert", inputs=(ROWS,), quantize="int8", budget=0.5)
    assert not result.passed and not (tmp_path / "b.tflite").exists()


def test_a_file_that_is_already_narrow_is_refused(tmp_path):
    with pytest.raises(PortamentoError, match="float32"):
        portamento.convert(
            EXPORTED / "half.tflite", tmp_path / "a.tflite", to="litert", inputs=(FEATURES,), **SCHEMES[0]
        )


def test_a_large_models_values_follow_its_flatbuffer(tmp_path, monkeypatch):
    source, output = dense(tmp_path / "a.tflite"), tmp_path / "b.tflite"
    monkeypatch.setattr(editing, "_MOST_BYTES_INSIDE", 1000)
    editing.save(editing.load(source), output)
    assert output.read_bytes().endswith(MATRICES[-1].tobytes())
    np.testing.assert_array_equal(run(output), run(source))
    editing.save(editing.load(output), tmp_path / "again.tflite")
    assert (tmp_path / "again.tflite").read_bytes() == output.read_bytes()
