"""An experiment inside its recipe, whose config names files from the recipe's root."""

import pytest
from support import refusal

import portamento
from testbed.conformer import experiment, u2pp

NAMED = {"symbol_table_path": "data/char.txt", "bpe_path": "data/pieces.model", "non_lang_syms_path": "data/noises.txt"}


def table(letters):
    return "".join(f"{unit} {index}\n" for index, unit in enumerate(["<blank>", "<unk>", *letters, "<sos/eos>"]))


@pytest.fixture
def source(tmp_path):
    settings = u2pp(16, 1, 12, 24, 2) | {"tokenizer": "bpe", "tokenizer_conf": NAMED}
    (tmp_path / "data").mkdir()
    for name, text in zip(NAMED.values(), (table("abcdefghi"), "the pieces", "{NOISE}"), strict=True):
        (tmp_path / name).write_text(text)
    (tmp_path / "exp").mkdir()
    return experiment(tmp_path / "exp/model", settings)


def test_the_files_that_the_config_names_count_before_strays(source, tmp_path):
    (source / "units.txt").write_text(table("ZYXWVUTSR"))
    (source / "lm.model").write_text("another")
    result = portamento.convert(source, tmp_path / "port", "wenet", verify=False)
    assert (tmp_path / "port/units.txt").read_text() == table("abcdefghi")
    assert (tmp_path / "port/bpe.model").read_text() == "the pieces"
    assert any("since the config names it" in note and "units.txt" in note for note in result.notes)


@pytest.mark.parametrize(("target", "action"), [("wenet", "kept"), ("onnx", "dropped")])
def test_they_are_accounted_for(source, tmp_path, target, action):
    result = portamento.convert(source, tmp_path / "port", target, verify=False)
    assert {part.name: part.action for part in result.parts if part.name.startswith("..")} == {
        "../../data/char.txt": "changed",
        "../../data/pieces.model": action,
        "../../data/noises.txt": action,
    }


@pytest.mark.parametrize("name", NAMED.values())
def test_no_output_replaces_them(source, tmp_path, name):
    before = (tmp_path / name).read_bytes()
    assert "another input" in refusal("convert", source, tmp_path / name, "--to", "onnx", "--force", "--no-verify")
    assert (tmp_path / name).read_bytes() == before


@pytest.mark.parametrize(("target", "name"), [("wenet", "units.txt"), ("paddle", "vocab.txt"), ("onnx", "units.txt")])
def test_a_port_with_no_units_does_not_take_another_models(source, tmp_path, target, name):
    for units in (source / "units.txt", tmp_path / "data/char.txt"):
        units.unlink()
    (tmp_path / "port").mkdir()
    (tmp_path / "port" / name).write_text(table("ZYXWVUTSR"))
    message = refusal("convert", source, tmp_path / "port", "--to", target, "--force", "--no-verify")
    assert f"{name}, which would be loaded as the labels" in message
