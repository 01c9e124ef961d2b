"""model.bin, against files that CTranslate2's own specifications save."""

import json
import struct
import tracemalloc

import numpy as np
import pytest
from ctranslate2.specs import common_spec, model_spec
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file
from support import all_bits, cli, refusal

from portamento import PortamentoError
from portamento.formats.ctranslate2 import vocabulary, writer
from portamento.formats.reading import open_checkpoint
from portamento.tensors import Held, Rounded
from portamento.tensors.dtypes import DTYPES

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
PRECISIONS = {
    "float32": ("float32", False),
    "float16": ("float16", False),
    "bfloat16": ("bfloat16", False),
    "int8": ("float32", True),
    "int8_float16": ("float16", True),
}


class ToySpec(model_spec.ModelSpec):
    name = "ToySpec"

    def __init__(self, values):
        super().__init__()
        self.conv = common_spec.Conv1DSpec()
        self.embeddings = common_spec.EmbeddingsSpec()
        self.projection = common_spec.LinearSpec()
        self.heads = None
        for name, value in values.items():
            scope, _, leaf = name.rpartition("/")
            setattr(getattr(self, scope) if scope else self, leaf, value.copy())


def toy(seed=0, rows=5, width=4, tied=True):
    random = np.random.default_rng(seed)
    table, other = random.standard_normal((2, rows, width), np.float32)
    table[-1] = 0
    return {
        "conv/bias": random.standard_normal(rows, np.float32),
        "conv/weight": random.standard_normal((rows, width, 3), np.float32),
        "embeddings/weight": table,
        "projection/weight": table if tied else other,
        "heads": np.int16(3),
    }


def saved(folder, values, quantization=None):
    spec = ToySpec(values)
    spec.validate()
    spec.optimize(quantization)
    folder.mkdir(exist_ok=True)
    spec.save(folder)
    return folder / "model.bin"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ctranslate2")


@seeded
@given(st.integers(0, 99), st.integers(1, 9), st.integers(1, 9), st.booleans(), st.sampled_from(list(PRECISIONS)))
def test_we_write_the_converters_bytes_and_read_the_values_back(folder, seed, rows, width, tied, quantization):
    values = toy(seed, rows, width, tied)
    floats, int8 = PRECISIONS[quantization]
    variables = {name: Held(np.asarray(value)) for name, value in values.items()}
    writer.write(folder / "ours", "ToySpec", 1, variables, writer.WeightTypes(DTYPES[floats], int8))
    assert (folder / "ours").read_bytes() == saved(folder, values, quantization).read_bytes()
    checkpoint = open_checkpoint(folder / "ours")
    assert checkpoint.settings["heads"] == 3 and set(checkpoint) == set(values) - {"heads"}
    for name, tensor in checkpoint.items():
        if int8 and name.endswith("weight"):
            least, most = tensor.bounds()
            assert (least <= values[name]).all() and (values[name] <= most).all()
        else:
            assert np.array_equal(tensor.read(), values[name].astype(DTYPES[floats]))


def test_tensors_that_only_start_alike_are_both_stored(tmp_path):
    first = np.ones((300, 300), np.float32)
    second = first.copy()
    second[-1, -1] = 2
    variables = {"a": Held(first), "b": Held(second), "c": Held(second.copy())}
    writer.write(tmp_path / "model.bin", "ToySpec", 1, variables, writer.WeightTypes(first.dtype))
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.settings["aliases"] == {"c": "b"} and checkpoint["c"].read()[-1, -1] == 2


@pytest.mark.parametrize(("quantization", "codes"), [("int8", 127), ("int16", 1024)])
def test_bounds_are_half_a_step_and_zeros_stand_for_zeros(tmp_path, quantization, codes):
    values = toy(rows=3000, width=40)
    original = values["embeddings/weight"]
    tensor = open_checkpoint(saved(tmp_path, values, quantization))["projection/weight"]
    assert isinstance(tensor, Rounded) and tensor.scheme == quantization
    least, most = tensor.bounds()
    steps = np.abs(original).max(axis=1 if quantization == "int8" else None, keepdims=True) / codes
    assert (least <= original).all() and (original <= most).all() and (most - least <= 1.001 * steps).all()


def _outcome(path):
    """The tensors, or None if the file is refused."""
    tracemalloc.start()
    try:
        return all_bits({name: tensor.read() for name, tensor in open_checkpoint(path).items()})
    except PortamentoError as error:
        assert error.advice
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**24


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_every_truncation_is_refused(tmp_path, quantization):
    whole = saved(tmp_path, toy(), quantization).read_bytes()
    for length in range(len(whole)):
        (tmp_path / "model.bin").write_bytes(whole[:length])
        with pytest.raises(PortamentoError, match="cut off" if length >= 14 else "is empty|not a checkpoint"):
            open_checkpoint(tmp_path / "model.bin")


@settings(seeded, max_examples=600)
@given(st.sampled_from([None, "int8", "int16"]), st.data())
def test_a_changed_byte_is_refused_or_changes_only_what_it_belongs_to(folder, quantization, data):
    path = saved(folder, toy(tied=True), quantization)
    before = _outcome(path)
    damaged = bytearray(path.read_bytes())
    damaged[data.draw(st.integers(0, len(damaged) - 1))] ^= data.draw(st.integers(1, 255))
    path.write_bytes(damaged)
    if (after := _outcome(path)) is not None:  # the format has no checksum
        changed = {name for name in before if after.get(name) != before[name]}
        assert len(changed) <= 1 or changed == {"embeddings/weight", "projection/weight"}


def _text(text):
    return struct.pack("<H", len(text) + 1) + text + b"\0"


def test_an_early_version_counts_elements_and_leaves_the_int16_scale_out(tmp_path):
    header = struct.pack("<I", 2) + _text(b"TransformerBase") + struct.pack("<II", 1, 1)
    weight = _text(b"linear/weight") + struct.pack("<BIIBI2h", 2, 1, 2, 2, 2, 500, -2000)
    (tmp_path / "model.bin").write_bytes(header + weight)
    assert open_checkpoint(tmp_path)["linear/weight"].read().tolist() == [[0.5, -2.0]]


def test_a_later_version_and_a_huge_shape_are_refused(tmp_path):
    path = saved(tmp_path, toy())
    whole = path.read_bytes()
    path.write_bytes(b"\x07" + whole[1:])
    assert "version 7" in refusal("inspect", tmp_path)
    path.write_bytes(whole[:22] + _text(b"a") + struct.pack("<BIBI", 1, 2**30 - 1, 0, 2**32 - 4))
    assert "cut off" in refusal("inspect", tmp_path)


def test_the_commands_take_any_specification(tmp_path):
    values = toy()
    saved(tmp_path / "plain", values)
    saved(tmp_path / "other", toy(seed=1))
    assert "ctranslate2" in cli("inspect", tmp_path / "plain").stdout
    cli("convert", tmp_path / "plain", tmp_path / "out.safetensors", "--to", "safetensors")
    del values["heads"]
    assert all_bits(load_file(tmp_path / "out.safetensors")) == all_bits(values)
    cli("diff", tmp_path / "plain", tmp_path / "out.safetensors")
    cli("diff", tmp_path / "plain", tmp_path / "other", status=1)


def test_a_vocabulary_is_json_or_lines(tmp_path):
    tokens = ["a", "", "Ġb\x85"]
    for name, text in {"a.json": json.dumps(tokens), "b.txt": "a\n\nĠb\x85\n", "c.txt": "a\r\n\r\nĠb\x85\r\n"}.items():
        (tmp_path / name).write_bytes(text.encode())
        assert vocabulary.read(tmp_path / name) == tokens
