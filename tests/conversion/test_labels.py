"""A table of labels gives the same labels however it was saved, or is refused."""

import json

import pytest
from conversion.folders import wav2vec2
from support import edit_json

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


@pytest.mark.parametrize(
    ("labels", "pad", "blank", "assumed"),
    [
        ([*"|ABC", "<unk>", "_"], 5, 5, False),
        ([*"|ABC", "<unk>", "<pad>"], 5, 5, False),
        ([*"|ABC", "<unk>", "<pad>"], 0, 5, True),
        (["<s>", "<pad>", "</s>", "<unk>", *"|A"], 1, 0, True),
    ],
)
def test_given_labels_keep_the_configs_blank_or_say_why_not(tmp_path, labels, pad, blank, assumed):
    source = wav2vec2(tmp_path / "source", labels, pad_token=labels[pad])
    edit_json(source / "config.json", pad_token_id=pad)
    result = portamento.convert(source, tmp_path / "port", "transformers", vocab=source / "vocab.json", verify=False)
    assert json.loads((tmp_path / "port/config.json").read_text())["pad_token_id"] == blank
    assert any(one.key == "blank" for one in result.assumptions) == assumed
