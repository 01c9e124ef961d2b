import json
import pprint
import random

import pytest
import yaml

from portamento import PortamentoError
from portamento.speech.vocabularies import from_tokens, read_tokens

TOKENS = ["<pad>", "|", "é", "1", ","]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(dict(zip(TOKENS[::-1], range(4, -1, -1), strict=True))),
        json.dumps(TOKENS),
        "\n".join(TOKENS),
        "\ufeff" + "\r\n\r\n".join(f"{token}\t{n} " for n, token in enumerate(TOKENS)),
        "My labels\ntoken;id\n" + "\n".join(f"{token};{n}" for n, token in enumerate(TOKENS)),
        "\n".join(f'"{token}",{n}' for n, token in enumerate(TOKENS)),
        "\n".join(f'"{token}", {n}' for n, token in enumerate(TOKENS)),
        '"Token","ID","Note"\n,,\n' + "\n".join(f'"{token}","{n}.0",fine' for n, token in enumerate(TOKENS)),
        "id,token\n" + "\n".join(f'{n},"{token}"' for n, token in enumerate(TOKENS)),
        "\n".join(f"{token};{n};;" for n, token in enumerate(TOKENS)),
        "Version 2\n" + "\n".join(f"{token}, {n}" for n, token in enumerate(TOKENS)),
        "\n".join(f"{token}|{n}" for n, token in enumerate(TOKENS)),
        "\n".join(f"{token} | {n}" for n, token in enumerate(TOKENS)),
        "\n".join(f"{token}{' ,;'[n % 3]}{n}" for n, token in enumerate(TOKENS)),
        "\n".join(f"{n} {token}" for n, token in enumerate(TOKENS) if token != "1") + '\n3 "1"',
        "\n".join(f"{n}; {token}" for n, token in enumerate(TOKENS)),
        yaml.safe_dump({token: n for n, token in enumerate(TOKENS)}, allow_unicode=True),
        pprint.pformat({token: n for n, token in enumerate(TOKENS)}, width=1),
        "# labels\n" + "\n".join(f"{token!r} => {n}" for n, token in enumerate(TOKENS)),
        "\n".join(f"{token}={n}" for n, token in enumerate(TOKENS)),
    ],
)
def test_vocabularies_as_people_save_them(tmp_path, text):
    (tmp_path / "labels").write_text(text, encoding="utf-8")
    assert read_tokens(tmp_path / "labels", 5) == TOKENS


def test_a_hash_is_a_token(tmp_path):
    for text in ("token,id\n#,0\n##a,1\n", "# 0\n##a 1\n", "#\n##a\n"):
        (tmp_path / "labels").write_text(text)
        assert read_tokens(tmp_path / "labels", 2) == ["#", "##a"]


def test_a_fairseq_dictionary_gets_its_special_symbols_and_its_blank(tmp_path):
    (tmp_path / "dict.ltr.txt").write_text("| 900\nE 800\n")
    vocabulary = from_tokens(read_tokens(tmp_path / "dict.ltr.txt", 6))
    assert (vocabulary.blank, vocabulary.text([5, 4, 1, 5])) == (0, "E E")
    with pytest.raises(PortamentoError, match="6 labels, but the model's head has 7"):
        read_tokens(tmp_path / "dict.ltr.txt", 7)


def test_a_colon_that_only_some_tokens_have_is_theirs(tmp_path):
    (tmp_path / "labels").write_text("<blank> 0\na 1\na: 2\ne: 3\ni: 4\n")
    assert read_tokens(tmp_path / "labels", 5) == ["<blank>", "a", "a:", "e:", "i:"]


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("# one label a line\n \na\nb\n_\n", [" ", "a", "b", "_"]),
        ("<blk> 0\r\n  1\r\na 2\r\nb 3\r\n", ["<blk>", " ", "a", "b"]),
        ("_\n \na\nb\nc\n", ["_", "a", "b", "c"]),
        ('<blank>\n","\n""""\na\n', ["<blank>", ",", '"', "a"]),
        ("'a' => 1\n'b' => 2\n'c' => 3\n'_' => 0\n================\n'starting_index' => 0\n", ["_", "a", "b", "c"]),
    ],
)
def test_spaces_quotes_remarks_and_footers(tmp_path, text, tokens):
    (tmp_path / "labels").write_bytes(text.encode())
    assert read_tokens(tmp_path / "labels", 4) == tokens


def test_a_row_without_its_number_is_named(tmp_path):
    (tmp_path / "labels").write_text("a,0\nb,1\nc\nd,3\n")
    with pytest.raises(PortamentoError, match="the row 'c' among rows of a token and a number"):
        read_tokens(tmp_path / "labels", 4)


@pytest.mark.parametrize("seed", range(40))
def test_tokens_that_look_like_separators_survive_any_separator(tmp_path, seed):
    chance = random.Random(seed)
    tokens = chance.sample([*"abcdefgh", ",", ";", "|", '"', "'", "a,", "b;", "<|en|>", "7", "▁"], 16)
    separator = chance.choice([" ", "\t", ",", ";", "|", ", ", " | ", "   "])
    rows = [f"{token}{separator}{number}" for number, token in enumerate(tokens)]
    chance.shuffle(rows)
    (tmp_path / "labels").write_text("\n".join(rows), encoding="utf-8")
    assert read_tokens(tmp_path / "labels", 16) == tokens
