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
        ("<blk>, 0\n , 1\nE, 2\nT, 3\n", ["<blk>", " ", "E", "T"]),
        ("My labels\n_\n \nE\nT\n", ["_", " ", "E", "T"]),
        ("<blk> 3\na,0\nb,1\nc,2\n", ["a", "b", "c", "<blk>"]),
        ("<blk>\na|1\na|2\nb|1\n", ["<blk>", "a|1", "a|2", "b|1"]),
        ("0 <blk>\n1 a\n2 ▁,\n3 b\n", ["<blk>", "a", "▁,", "b"]),
        ("0 0\n1 1\n2 2\n3 <blk>\n", ["0", "1", "2", "<blk>"]),
        ("<unk>\t0.0\na\t-1.5\nb\t-2\nc\t-3\n", ["<unk>", "a", "b", "c"]),
        ("_\n \na\nb\nc\n", ["_", "a", "b", "c"]),
        ('<blank>\n","\n""""\na\n', ["<blank>", ",", '"', "a"]),
        ("'a' => 1\n'b' => 2\n'c' => 3\n'_' => 0\n================\n'starting_index' => 0\n", ["_", "a", "b", "c"]),
    ],
)
def test_spaces_quotes_remarks_and_footers(tmp_path, text, tokens):
    (tmp_path / "labels").write_bytes(text.encode())
    assert read_tokens(tmp_path / "labels", 4) == tokens


@pytest.mark.parametrize("separator", "\t,")
def test_first_rows_with_another_separator_are_no_title(tmp_path, separator):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "|", *"abcde"]  # as many as fairseq would put in their place
    rows = [f"{token}{' ' if n < 4 else separator}{n}" for n, token in enumerate(tokens)]
    (tmp_path / "labels").write_text("\n".join(rows))
    assert read_tokens(tmp_path / "labels", 9) == tokens


@pytest.mark.parametrize(
    ("text", "size"),
    [("<blk> 0 500\na 1 90\nb 2 30\n", 7), ("0,<blk>,,\n1, ,,\n2,E,,\n3,T,,\n", 4), (f"a 0\nb 1\nc {'9' * 5000}", 3)],
    ids=["a third column", "a lost token", "a huge id"],
)
def test_what_cannot_be_read_is_refused(tmp_path, text, size):
    (tmp_path / "labels").write_text(text)
    with pytest.raises(PortamentoError):
        read_tokens(tmp_path / "labels", size)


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
