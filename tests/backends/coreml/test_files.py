import re
import shutil

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from coremltools.libmilstoragepython import _BlobStorageReader, _BlobStorageWriter
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support import FRAMEWORKS, bits, cli_json, refusal, without

import portamento
from portamento.formats.coreml.blobs import FILE, Blobs, BlobWriter
from portamento.tensors import Held

TYPES = {"fp32": (np.float32, "float"), "int8": (np.int8, "int8"), "uint8": (np.uint8, "uint8")}
PACKED = {"int4": (-8, 7), "uint1": (0, 1), "uint2": (0, 3), "uint3": (0, 7), "uint4": (0, 15), "uint6": (0, 63)}


def compiled(folder, values, older=False):
    """A program that adds `values`, in either dialect."""
    dtype, text = values.dtype.name.replace("float", "fp"), str(np.vectorize(float.hex)(values.astype(float)).tolist())
    kind, string = f"tensor<{dtype}, {list(values.shape)}>", "tensor<string, []>" if older else "string"
    folder.mkdir(exist_ok=True)
    (folder / "model.mil").write_text(f"""program({1.0 if older else 1.3})
[buildInfo = dict<{string}, {string}>({{{{"coremlc-version", "1"}}}})]
{{
    func main<ios16>({kind} x) {{
        {kind} w = const()[name = {string}("w"), val = {kind}({text.replace("'", "")})];
        {kind} y = add(x = x, y = w)[name = {string}("y")];
    }} -> (y);
}}""")
    return folder


@given(
    st.sampled_from([np.float16, np.float32]).flatmap(
        lambda d: arrays(d, array_shapes(), elements={"allow_nan": False})
    ),
    st.booleans(),
)
def test_inline_values_are_read_to_the_bit(tmp_path, values, older):
    assert bits(portamento.open(compiled(tmp_path / "a.mlmodelc", values, older))["w"]) == bits(values)


@given(st.integers(0, 400), st.integers(0, 6), st.text('[](){}<>,="?-x1 \n', max_size=3))
def test_any_edit_of_the_text_is_run_or_refused(tmp_path, place, removed, added):
    path = compiled(tmp_path / "a.mlmodelc", np.ones((2, 2), np.float32)) / "model.mil"
    text = path.read_text()
    path.write_text(text[:place] + added + text[place + removed :])
    try:
        assert portamento.load_model(path.parent).predict({"x": np.ones((2, 2), np.float32)})
    except portamento.PortamentoError as error:
        assert error.advice


@given(st.lists(st.sampled_from([*TYPES, *PACKED]), min_size=1, max_size=4), st.integers(1, 200))
def test_blobs_that_coremltools_wrote(tmp_path, dtypes, count):
    (tmp_path / "weights").mkdir(exist_ok=True)
    random, writer, written = np.random.default_rng(count), _BlobStorageWriter(str(tmp_path / "weights/weight.bin")), []
    for dtype in dtypes:
        kind, word = TYPES.get(dtype, (np.int8 if dtype == "int4" else np.uint8, dtype))
        values = random.integers(*PACKED.get(dtype, (0, 127)), count, endpoint=True).astype(kind)
        written.append((dtype, values, getattr(writer, f"write_{word}_data")(values)))
    del writer
    for dtype, values, offset in written:
        assert bits(Blobs(tmp_path / "model.mil").tensor(FILE, offset, dtype, (count,)).read()) == bits(values)


@given(st.lists(arrays(np.float32, st.integers(1, 40)), min_size=1, max_size=4))
def test_coremltools_reads_our_blobs(tmp_path, blobs):
    with (tmp_path / "weight.bin").open("wb") as file:
        writer = BlobWriter(file)
        offsets = [writer.add(Held(values), "fp32") for values in blobs]
        writer.finish()
    reader = _BlobStorageReader(str(tmp_path / "weight.bin"))
    assert [bits(reader.read_float_data(offset)) for offset in offsets] == list(map(bits, blobs))


def rewrite(path, change):
    path.write_bytes(change(path.read_bytes()))


DAMAGE = {
    "weight.bin is missing": lambda folder: (folder / "weights/weight.bin").unlink(),
    "is too short": lambda folder: rewrite(folder / "weights/weight.bin", lambda data: data[:-100]),
    "bad offset 65": lambda folder: rewrite(folder / "model.mil", lambda text: text.replace(b"[]>(64)", b"[]>(65)")),
    "no blob at offset 128": lambda folder: rewrite(
        folder / "model.mil", lambda text: text.replace(b"[]>(64)", b"[]>(128)")
    ),
    r"syntax error on line \d\d": lambda folder: rewrite(
        folder / "model.mil", lambda text: text.replace(b"= sqrt(", b"= sqrt((")
    ),
    "operator cbrt": lambda folder: rewrite(folder / "model.mil", lambda text: text.replace(b"= sqrt(", b"= cbrt(")),
    "older neural-network": lambda folder: (folder / "model.mil").rename(folder / "model.espresso.net"),
}


@pytest.mark.parametrize("said", DAMAGE)
def test_a_damaged_model_is_refused_with_its_cause(shared, tmp_path, said):
    folder = shutil.copytree(
        shared / "coreml/silero_v6_fp16.mlmodelc", tmp_path / "a.mlmodelc", copy_function=shutil.copyfile
    )
    for one in (folder, folder / "weights"):
        one.chmod(0o755)
    DAMAGE[said](folder)
    assert re.search(said, refusal("trace", folder, "-o", tmp_path / "trace.safetensors"))


@pytest.mark.parametrize("name", ["old.mlmodel", "old.mlpackage"])
def test_the_older_format_is_refused_by_name(tmp_path, name):
    program = mb.program(input_specs=[mb.TensorSpec((1, 4))])(lambda x: mb.relu(x=x))
    ct.convert(program, convert_to="neuralnetwork", skip_model_load=True).save(str(tmp_path / name))
    assert "older neural-network format" in refusal("inspect", tmp_path / name)


def test_a_compiled_model_runs_with_no_extra(tmp_path):
    folder = compiled(tmp_path / "a.mlmodelc", np.ones((2, 2), np.float32))
    assert without(FRAMEWORKS, "verify", folder, folder).returncode == 0


def test_lint_names_what_float16_cannot_hold(tmp_path):
    def hazards(value):
        folder = compiled(tmp_path / "a.mlmodelc", np.array([value], np.float32))
        return [
            one["reason"]
            for one in cli_json("lint", folder, "--for", "ane", status=value != 1)["findings"]
            if one["kind"] == "float16"
        ]

    assert not hazards(1)
    assert "isn't finite" in hazards(-np.inf)[0] and "65,504" in hazards(1e9)[0] and "epsilon" in hazards(1e-12)[0]
