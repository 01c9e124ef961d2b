import pytest

from portamento import PortamentoError
from portamento.formats.text import read_settings, read_yaml
from portamento.report.files import read_pairs


def test_a_pair_is_not_lost_to_a_later_one(tmp_path):
    (path := tmp_path / "pairs.yaml").write_text("a: b\nc: d\na: e\n")
    with pytest.raises(PortamentoError, match="line 1: a is given twice"):
        read_pairs(path)
    assert read_settings(path) == {"a": "e", "c": "d"}


@pytest.mark.parametrize("text", ["# mine\nreference,port\n# the encoder, first\na#2,b\n", "# one note\n#two\na#2 b\n"])
def test_remarks_among_pairs_are_skipped(tmp_path, text):
    (path := tmp_path / "pairs.txt").write_text(text)
    assert read_pairs(path) == {"a#2": "b"}


def test_yaml_with_a_tuple_is_read_and_other_python_tags_are_not(tmp_path):
    (path := tmp_path / "train.yaml").write_text("betas: !!python/tuple [0.9, 0.98]")
    assert read_yaml(path) == {"betas": [0.9, 0.98]}
    path.write_text("a: !!python/name:os.getcwd")
    with pytest.raises(PortamentoError, match="not valid YAML"):
        read_yaml(path)
