"""NeMo's archives of any model, and sentencepiece's models."""

import gzip
import io
import tarfile

import numpy as np
import pytest
import sentencepiece
import torch
from hypothesis import given
from hypothesis import strategies as st
from parakeet_models import Archive, trained_tokenizer
from support import all_bits, cli, cli_json, refusal

import portamento
from portamento.errors import PortamentoError
from portamento.formats import inner_files
from portamento.formats.sentencepiece import parse, serialise


def speaker_model():
    torch.manual_seed(0)
    weights = {"encoder.w": torch.randn(300, 200).T, "decoder.b": torch.randn(7).half(), "steps": torch.tensor(3)}
    return Archive({"target": "os.system", "encoder": {"size": 200}}, weights, {"labels.txt": b"a\nb\n"})


@pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])
@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_any_archive_opens_in_place_under_any_name(tmp_path, monkeypatch, mode, zipped):
    monkeypatch.setattr(inner_files, "_BETWEEN_RESUME_POINTS", 1)
    monkeypatch.setattr(inner_files, "_INFLATE_BYTES", 10_000)
    archive = speaker_model()
    path = archive.save(tmp_path / "download", mode, zipped)
    opened = portamento.open(path)
    assert (opened.format, opened.family, opened.settings) == ("nemo", None, archive.config)
    assert all_bits(opened) == all_bits(archive.weights)
    parts = cli_json("convert", path, tmp_path / "a.safetensors", "--to", "safetensors")["parts"]
    assert {"download/labels.txt", "encoder"} <= {part["name"] for part in parts if part["action"] == "dropped"}
    cli("diff", path, tmp_path / "a.safetensors")


@given(st.lists(st.tuples(st.integers(0, 90_000), st.integers(0, 40_000)), max_size=6), st.integers(0, 80_000))
def test_a_gzipped_file_reads_from_anywhere(tmp_path_factory, reads, second_stream):
    data = np.random.default_rng(0).integers(0, 4, 80_000, np.uint8).tobytes()
    path = tmp_path_factory.getbasetemp() / "anywhere.gz"
    path.write_bytes(gzip.compress(data[:second_stream]) + gzip.compress(data[second_stream:]))
    with pytest.MonkeyPatch.context() as patch:
        for name, nbytes in (("_BETWEEN_RESUME_POINTS", 9000), ("_INFLATE_BYTES", 2000), ("_READ_BYTES", 700)):
            patch.setattr(inner_files, name, nbytes)
        with inner_files.InflatedFile(inner_files.GzipIndex(path)) as file:
            for start, count in reads:
                file.seek(start)
                assert file.read(count) == data[start : start + count]


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@given(share=st.floats(0.001, 0.95))
def test_a_cut_off_archive_is_called_so(tmp_path_factory, mode, share):
    path = speaker_model().save(tmp_path_factory.getbasetemp() / "cut.nemo", mode)
    path.write_bytes(path.read_bytes()[: max(int(share * path.stat().st_size), 300)])
    with pytest.raises(PortamentoError, match="cut off"):
        portamento.open(path)


@given(st.integers(0, 6000), st.integers(1, 255))
def test_a_damaged_archive_is_refused_or_has_its_values(tmp_path_factory, place, flip):
    archive = speaker_model()
    path = archive.save(tmp_path_factory.getbasetemp() / "damaged.nemo")
    data = bytearray(path.read_bytes())
    data[place] ^= flip
    path.write_bytes(data)
    try:
        found = all_bits(portamento.open(path))
    except PortamentoError:
        return
    assert found == all_bits(archive.weights)


@pytest.mark.parametrize(
    ("name", "kind"), [("../up", tarfile.REGTYPE), ("/etc/x", tarfile.REGTYPE), ("./link", tarfile.SYMTYPE)]
)
def test_a_member_that_leads_outside_is_refused(tmp_path, name, kind):
    path = speaker_model().save(tmp_path / "a.nemo")
    with tarfile.open(path, "a") as tar:
        member = tarfile.TarInfo(name)
        member.type, member.linkname = kind, "../elsewhere"
        tar.addfile(member, io.BytesIO())
    assert "outside" in refusal("inspect", path)


def test_another_tar_is_still_no_checkpoint(tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("final.pt"))
    assert "Unpack it" in refusal("inspect", tmp_path / "a.tar")


@pytest.mark.parametrize("algorithm", ["bpe", "unigram", "char"])
def test_sentencepiece_reads_what_we_write_of_its_model(algorithm):
    data = trained_tokenizer(algorithm)
    model = parse(data, "a")
    original, written = (sentencepiece.SentencePieceProcessor(model_proto=one) for one in (data, serialise(model)))
    assert list(model.texts) == original.id_to_piece(list(range(len(original)))) and model.algorithm == algorithm
    assert written.encode("the ﬁne  Note") == original.encode("the ﬁne  Note")


@given(st.binary(max_size=60))
def test_any_bytes_are_a_tokenizer_or_are_refused(data):
    try:
        model = parse(b"\x0a\x03\x0a\x01a" + data, "a")
    except PortamentoError:
        return
    assert parse(serialise(model), "a").texts == model.texts
