"""A table of labels gives the same labels however it was saved, or is refused."""

import pytest

import portamento
from portamento.speech.vocabularies import read_tokens

TOKENS = ["<blank>", "▁a", "7", ",", "b"]


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{token}\t{-index * 1.5 if index else 0}\n" for index, token in enumerate(TOKENS)),
        "".join(f"{token}\t-{index}\n" for index, token in enumerate(TOKENS)),
        "id\ttoken\n" + "".join(f"{index}\t{token}\n" for index, token in reversed(list(enumerate(TOKENS)))),
        "".join(f"{index} {token}\r\n" for index, token in enumerate(TOKENS)),
        "".join(f'"{token}",\n' for token in TOKENS),
        str(dict(zip(map(str, range(5)), TOKENS, strict=True))).replace("'", '"'),
    ],
)
def test_labels_as_people_save_them(tmp_path, text):
    (tmp_path / "labels").write_text(text, encoding="utf-8")
    assert read_tokens(tmp_path / "labels", len(TOKENS)) == TOKENS


def test_other_columns_never_become_part_of_a_label(tmp_path):
    (tmp_path / "labels").write_text("a 0 vowel\nb 1 stop\n")
    with pytest.raises(portamento.PortamentoError, match="a 0 vowel"):
        read_tokens(tmp_path / "labels", 2)
