"""whisper.cpp's file format, against ggml's own quantisers and the gguf package."""

import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from ggml_files import FILE_TYPES, opening, quantised, record
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from support import bits, cli, cli_json, refusal

from portamento import PortamentoError
from portamento.formats.ggml import writer
from portamento.formats.ggml.header import TYPES, Header
from portamento.formats.ggml.quantise import on_float16_grid
from portamento.formats.hub_files import select
from portamento.formats.reading import open_checkpoint
from portamento.tensors import Held

HEADER = Header(9, 4, 32, 2, 1, 4, 32, 2, 1, 1, 1)
FILTERS = np.ones((1, 201), np.float32)
PADDING = {f"padding.{n}": np.float32([n]) for n in range(HEADER.tensor_count - 1)}


def parts_of(last, header=HEADER):
    """A file with as many tensors as its header implies."""
    return [opening(header, FILTERS, [b"a", b"", b"\xff"]), *(record(*one) for one in PADDING.items()), last]


def saved(path, last, header=HEADER):
    path.write_bytes(b"".join(parts_of(last, header)))
    return path


def weights(rows=300, columns=256):
    """Rows of every size that float16 has, with outliers, ties, zeros and constants. It holds none of the rest."""
    random = np.random.default_rng(0)
    values = random.standard_t(3, (rows, columns)) * np.geomspace(1e-8, 30, rows)[:, None]
    values[1] = 0
    values[2] = -0.3
    values[3] = np.abs(values[-1])
    values[4] = np.resize([127, -127, 0.5, -0.5, 1.5, 2.5, -126.5, 3], columns)
    values[5] = np.resize([-8, 8, 0.5, -0.5, 7.5, -7.5, 1, 3], columns)
    values[6] = -1e-9
    values[7, :32] *= 1e6
    return values.astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ggml")


@pytest.mark.parametrize("through_float16", [False, True])
@pytest.mark.parametrize("kind", FILE_TYPES)
def test_blocks_are_read_as_gguf_reads_them_and_bound_their_originals(tmp_path, kind, through_float16):
    exact = weights()
    given = exact.astype(np.float16) if through_float16 else exact
    tensor = open_checkpoint(saved(tmp_path / "m", record("w", given, kind)))["w"]
    assert np.array_equal(tensor.read(), gguf.dequantize(quantised(given, kind), gguf.GGMLQuantizationType[kind]))
    low, high = tensor.bounds()
    assert ((low <= exact) & (exact <= high)).all()
    # Evenly spread values are a quarter of a step from their rounding, so wider bounds would show here.
    ordinary = np.isfinite(high - low) & (np.arange(len(exact)) > 200)[:, None]
    assert np.median(np.abs(exact - tensor.read())[ordinary] / (high - low)[ordinary]) > 0.21


@pytest.mark.parametrize("kind", ["Q8_0", "Q5_0", "Q4_0"])
def test_the_bytes_are_those_of_ggmls_quantiser_on_the_float16_file(tmp_path, kind):
    exact = weights(3000, 96)
    writer.write(tmp_path / "m", HEADER, FILTERS, [], {"w": Held(exact)}, {"w": TYPES[kind.lower()]})
    assert (tmp_path / "m").read_bytes() == opening(HEADER, FILTERS, []) + record("w", exact.astype(np.float16), kind)
    assert record("w", exact, kind) != record("w", exact.astype(np.float16), kind)


def test_rounding_to_float16_is_numpys_at_every_tie_and_beside_it():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves[1:] + halves[:-1]) / 2
    values = np.concatenate([halves, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.concatenate([values, -values])
    assert np.array_equal(on_float16_grid(values), values.astype(np.float16))


@pytest.mark.parametrize("kind", ["float16", "q8_0"])
@pytest.mark.parametrize("value", [-65520, np.nan])
def test_a_value_that_float16_lacks_is_refused(tmp_path, kind, value):
    values = np.float32([[1] * 31 + [value]])
    with pytest.raises(PortamentoError, match=r"w holds .* float16"):
        writer.write(tmp_path / "m", HEADER, FILTERS, [], {"w": Held(values)}, {"w": TYPES[kind]})


@given(
    st.lists(st.binary(max_size=9), max_size=9),
    arrays(st.sampled_from([np.float32, np.float16]), array_shapes(min_dims=0, max_dims=4)),
    arrays(np.float32, (2, 201)),
)
def test_what_is_written_is_read(folder, tokens, values, filters):
    tensors = {"w": values} | PADDING
    held = {name: Held(one) for name, one in tensors.items()}
    writer.write(folder / "trip", HEADER, filters, tokens, held, {n: TYPES[t.dtype.name] for n, t in tensors.items()})
    found = open_checkpoint(folder / "trip")
    assert {name: bits(one) for name, one in found.items()} == {name: bits(one) for name, one in tensors.items()}
    assert found.contents.header == HEADER and list(found.contents.tokens) == tokens
    assert bits(found.contents.filters) == bits(filters)


@pytest.fixture(scope="module")
def parts():
    return parts_of(record("w", weights()[-2:, :32], "Q5_1"))


@settings(max_examples=200)
@given(st.data())
def test_any_cut_is_called_one(folder, parts, data):
    whole = b"".join(parts)
    between_tensors = st.sampled_from(np.cumsum([len(part) for part in parts[:-1]]).tolist())
    (folder / "cut").write_bytes(whole[: data.draw(st.integers(4, len(whole) - 1) | between_tensors)])
    with pytest.raises(PortamentoError, match="is cut off"):
        open_checkpoint(folder / "cut")


@settings(max_examples=150)
@given(st.data())
def test_any_changed_byte_is_refused_or_changes_one_thing(folder, parts, data):
    def contents(path):
        found = open_checkpoint(path)
        stored = [(name, bits(tensor)) for name, tensor in found.items()]

        return [*found.contents.header, bits(found.contents.filters), found.contents.tokens, *stored]

    whole = bytearray(b"".join(parts))
    (folder / "flipped").write_bytes(whole)
    before = contents(folder / "flipped")
    places = st.integers(0, 56) | st.integers(len(parts[0]) - 20, len(whole) - 1)
    whole[data.draw(places)] ^= data.draw(st.integers(1, 255))
    (folder / "flipped").write_bytes(whole)
    tracemalloc.start()
    try:
        after = contents(folder / "flipped")
    except PortamentoError:
        return
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**22
    assert sum(one != other for one, other in zip(before, after, strict=True)) == 1


@pytest.mark.parametrize(
    ("last", "ftype", "said"),
    [
        (struct.pack("<4i", 1, 1, 20, 32) + b"w" + bytes(18), 1, "iq4_nl"),
        (struct.pack("<5i", 2, 1, 12, 384, 2) + b"w" + bytes(432), 2012, "whole blocks of 256"),
        (struct.pack("<5i", 2, 1, 2, 32, 8) + b"w" + bytes(8 * 20), 1002, "early ggml"),
        (record("padding.0", np.float32([1])), 1, "padding.0 twice"),
        (struct.pack("<5i", 2, 1, 0, 2**31 - 1, 2**31 - 1) + b"w", 1, "cut off"),
    ],
    ids=range(5),
)
def test_what_cannot_be_read_is_named(tmp_path, last, ftype, said):
    assert said in refusal("inspect", saved(tmp_path / "m", last, HEADER._replace(ftype=ftype)))


def test_it_goes_into_a_container_and_its_tables_are_named_as_left_out(tmp_path):
    source = saved(tmp_path / "ggml-model.bin", record("w", weights(), "Q5_1"))
    result = cli_json("convert", source, tmp_path / "out.safetensors", "--to", "safetensors")
    assert any("mel_filters, tokens" in note for note in result["notes"])
    cli("diff", source, tmp_path / "out.safetensors")


def test_beside_its_original_it_is_passed_over(tmp_path):
    saved(tmp_path / "ggml-model.bin", record("w", np.float32([1])))
    np.savez(tmp_path / "mel_filters.npz", mel_80=FILTERS)
    assert open_checkpoint(tmp_path).format == "ggml"
    np.savez(tmp_path / "mine.npz", w=FILTERS)
    (tmp_path / "mel_filters.npz").unlink()
    assert open_checkpoint(tmp_path).path.name == "mine.npz"


@pytest.mark.parametrize(
    ("files", "named", "taken"),
    [
        ("ggml-tiny-q5_1.bin ggml-tiny-encoder.mlmodelc.zip", "", "ggml-tiny-q5_1.bin"),
        ("ggml-tiny.bin ggml-base.bin", "ggml-base.bin", "ggml-base.bin"),
        ("ggml-model.bin mine.pt", "", "mine.pt"),
    ],
)
def test_one_file_is_taken_from_the_hub(files, named, taken):
    selection = select(dict.fromkeys(files.split(), 1), named, "o/n", "")
    assert selection.weights + selection.companions == [taken]
