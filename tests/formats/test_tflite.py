"""`.tflite` files as checkpoints, held to what LiteRT itself makes of them."""

import zipfile

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from hypothesis import given
from hypothesis import strategies as st
from small_net import EXPORTED, in_torch
from tflite_files import File, edited, made, packed, schema, unpacked

import portamento
from portamento.api.inspect import diff
from portamento.errors import DamagedFile, PortamentoError
from portamento.formats.reading import open_checkpoint

FLOAT = EXPORTED / "float.tflite"


def test_weights_are_named_for_their_layers_and_the_signature_is_shown():
    found, source = portamento.open(FLOAT), in_torch().state_dict()
    for name in ("head.weight", "head.bias", "conv.bias"):
        np.testing.assert_array_equal(found[name], source[name])
    np.testing.assert_array_equal(found["conv.weight"][:, 0], source["conv.weight"].transpose(1, 2))
    assert found.settings["signatures"]["serving_default"]["inputs"] == {"args_0": "float32[1, 4, 12]"}
    assert found.settings["description"] == "MLIR Converted."


def test_diff_and_match_go_by_those_names(tmp_path):
    other = edited(FLOAT, tmp_path / "other.tflite", np.negative, "FULLY_CONNECTED", 2, nth=-1)
    assert [changed.name for changed in diff(FLOAT, other).changed] == ["head.bias"]
    rounded = diff(FLOAT, EXPORTED / "int8.tflite")
    assert rounded.changed and not rounded.only_in_a and all(one.relative < 0.02 for one in rounded.changed)
    matching = portamento.match(in_torch(), FLOAT)
    assert {"conv.weight", "head.weight"}.isdisjoint(matching.unfilled + matching.unused)


@pytest.mark.parametrize(("kind", "bits"), [("INT8", 8), ("UINT8", 8), ("INT4", 4), ("INT2", 2)])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_quantised_values_are_those_that_litert_works_out(tmp_path, kind, bits, axis):
    random, shape = np.random.default_rng(0), (3, 8)
    count = 1 if axis is None else shape[axis]
    zeros = random.integers(0, 2 if bits == 8 else 1, count) * 5
    grid = made("QuantizationParameters", scale=random.random(count, np.float32), zeroPoint=zeros)
    grid.quantizedDimension = axis or 0
    file = File()
    codes = file.constant(random.integers(256, size=3 * bits, dtype=np.uint8), "w", kind, shape, quantization=grid)
    path = file.save(tmp_path / "w.tflite", file.apply("DEQUANTIZE", [codes], "real", shape))
    interpreter = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_REF)
    interpreter.allocate_tensors()
    interpreter.invoke()
    np.testing.assert_allclose(portamento.open(path)["w"], interpreter.get_tensor(1), rtol=1e-6)
    assert any(f"fewer bits (1 as int{bits})" in note for note in portamento.open(path).notes)


def test_scales_by_block_are_applied_and_not_listed(tmp_path):
    random, file = np.random.default_rng(0), File()
    x = file.input("x", (64, 64))
    blocks = made("BlockwiseQuantization", zeroPoints=-1, blockSize=32)
    blocks.scales = file.constant((0.5 + random.random((4, 2))).astype(np.float16), "scales")
    grid = made("QuantizationParameters", detailsType=schema.QuantizationDetails.BlockwiseQuantization, details=blocks)
    weight = file.constant(random.integers(256, size=128, dtype=np.uint8), "w", "INT4", (4, 64), quantization=grid)
    y = file.apply("FULLY_CONNECTED", [x, weight, -1], "dense/MatMul", (64, 4), "FullyConnectedOptions")
    interpreter = Interpreter(str(path := file.save(tmp_path / "w.tflite", y)))
    interpreter.allocate_tensors()
    interpreter.set_tensor(x, np.eye(64, dtype=np.float32))
    interpreter.invoke()
    assert list(portamento.open(path)) == ["dense.weight"]
    np.testing.assert_allclose(portamento.open(path)["dense.weight"], interpreter.get_tensor(y).T, rtol=1e-2, atol=1e-4)


def test_values_past_the_flatbuffer_are_read_and_run(tmp_path):
    model, values, start = unpacked(FLOAT), b"", 2**14
    for buffer in (buffer for buffer in model.buffers if buffer.data is not None):
        data, buffer.data = buffer.data.tobytes(), None
        buffer.offset, buffer.size = start + len(values), len(data)
        values += data + bytes(-len(data) % 16)
    path = tmp_path / "large.tflite"
    path.write_bytes(packed(model).ljust(start, b"\0") + values)
    assert diff(FLOAT, path).equal
    assert portamento.verify(FLOAT, path, (np.ones((1, 4, 12), np.float32),), vary="none").passed
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(DamagedFile, match="cut off"):
        portamento.open(path)


def test_metadata_and_attached_files_are_accounted_for(tmp_path):
    model = unpacked(FLOAT)
    model.buffers.append(made("Buffer", data=np.arange(200, dtype=np.uint8)))
    model.metadata.append(made("Metadata", name="TFLITE_METADATA", buffer=len(model.buffers) - 1))
    (path := tmp_path / "described.tflite").write_bytes(packed(model))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("labels.txt", "yes\nno\n")
    assert portamento.open(path).settings["TFLITE_METADATA"].startswith("200 bytes")
    assert diff(FLOAT, path).notes == ["Metadata only in B: TFLITE_METADATA, attached file labels.txt."]


def test_a_sparse_tensor_is_refused_by_name(tmp_path):
    file = File()
    table = file.constant(np.ones(4, np.float32), "pruned", shape=(4, 4), sparsity=made("SparsityParameters"))
    with pytest.raises(PortamentoError, match=r"pruned in .* is stored sparse"):
        portamento.open(file.save(tmp_path / "sparse.tflite", table))


@given(st.integers(8, FLOAT.stat().st_size - 16))
def test_a_file_that_is_cut_off_is_refused(tmp_path, length):
    (path := tmp_path / "cut.tflite").write_bytes(FLOAT.read_bytes()[:length])
    with pytest.raises(DamagedFile):
        open_checkpoint(path)


@given(st.lists(st.tuples(st.integers(0, 2**16), st.integers(0, 255)), min_size=5, max_size=30))
def test_a_damaged_file_is_read_or_refused(tmp_path, damage):
    data = bytearray((EXPORTED / "int8.tflite").read_bytes())
    for place, byte in damage:
        data[place % len(data)] = byte
    (path := tmp_path / "damaged.tflite").write_bytes(data)
    try:
        checkpoint = open_checkpoint(path)
    except PortamentoError as error:
        assert path.name in error.problem
    else:
        with np.errstate(all="ignore"):
            assert all(tensor.read().shape == tensor.shape for tensor in checkpoint.values())
