"""Tokenizers, against those of the Hub and of openai-whisper."""

import importlib.util
import json
from dataclasses import replace

import pytest
import tokenizers
from whisper.tokenizer import LANGUAGES, TO_LANGUAGE_CODE, get_tokenizer

from portamento import PortamentoError
from portamento.families.whisper import standard
from portamento.families.whisper.ids import ids_by_size
from portamento.families.whisper.languages import language_code
from portamento.families.whisper.token_names import ids_in, with_names
from portamento.families.whisper.tokenizer import Tokenizer
from portamento.families.whisper.tokenizer_files import read_tokenizer
from portamento.families.whisper.tokenizer_texts import tokenizer_texts
from testbed.whisper_models import settings_files

MODELS = {51_864: "openai/whisper-tiny.en", 51_866: "openai/whisper-large-v3-turbo"}
TEXT = " It's 1,024\tnaïve   cafés.\n你好，世界 привет ♪♪ 🙂<|zh|><|translate|><|0.02|><|30.00|>"


def hub_folder(name):
    return settings_files(name)[0].parent


@pytest.mark.parametrize("size", MODELS)
def test_ranks_alone_give_back_the_hubs_tokenizer(size):
    ids, path = ids_by_size(size), hub_folder(MODELS[size]) / "tokenizer.json"
    written = tokenizer_texts(with_names(standard.standard_tokenizer(ids.end), ids, size))["tokenizer.json"]
    ours, hubs = tokenizers.Tokenizer.from_str(written), tokenizers.Tokenizer.from_file(str(path))
    assert json.loads(written)["model"]["merges"] == json.loads(path.read_text())["model"]["merges"]
    assert ours.get_vocab() == {name.replace("<|iw|>", "<|he|>"): n for name, n in hubs.get_vocab().items()}
    tokens = hubs.encode(TEXT).ids
    assert ours.encode(TEXT).ids == tokens
    assert ours.decode(tokens) == hubs.decode(tokens)
    read = read_tokenizer(path)
    assert read.text(tokens) == hubs.decode(tokens, skip_special_tokens=False)
    assert ids_in(read) == ids and standard.is_standard(read)
    assert read_tokenizer(path.with_name("vocab.json")) == read


@pytest.mark.parametrize(("size", "multilingual", "languages"), [(51_864, False, 99), (51_866, True, 100)])
def test_what_is_suppressed_is_what_openai_whisper_suppresses(size, multilingual, languages):
    theirs = get_tokenizer(multilingual, num_languages=languages)
    special = (theirs.sot, theirs.translate, theirs.transcribe, theirs.sot_lm, theirs.sot_prev, theirs.no_speech)
    generation = standard.default_generation(ids_by_size(size))
    assert generation.suppressed == (*theirs.non_speech_tokens, *special)
    assert generation.suppressed_first == (*theirs.encode(" "), theirs.eot)


def test_every_name_of_a_language():
    assert {name: language_code(name.title()) for name in TO_LANGUAGE_CODE} == TO_LANGUAGE_CODE
    assert [language_code(f"<|{code}|>") for code in LANGUAGES] == list(LANGUAGES)


def test_without_a_package_it_comes_from_the_hub_and_is_checked(monkeypatch):
    installed, fetch = standard.standard_tokenizer(50_257), standard.standard_tokenizer.__wrapped__
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if "whisper" in name else find(name, *rest)
    )
    assert fetch(50_257) == installed
    monkeypatch.setattr(standard, "locate_file", lambda *_: hub_folder(MODELS[51_864]) / "tokenizer.json")
    monkeypatch.setattr(standard, "read_tokenizer", lambda path: replace(installed, pieces=installed.pieces[::-1]))
    with pytest.raises(PortamentoError, match="has changed"):
        fetch(50_257)


def test_pieces_after_the_timestamps_and_a_gap_keep_their_ids(tmp_path):
    ids = replace(ids_by_size(51_865), end=256, start=257, translate=258, transcribe=259, previous=261, no_speech=262)
    ids = replace(ids, no_timestamps=263, languages={})
    named = with_names(Tokenizer(tuple(bytes([n]) for n in range(256))), ids, 270)
    tokenizer = replace(named, added={**named.added, 270: "Ġä½", 273: "naïve"}, late_pieces=frozenset({270}))
    for name, text in tokenizer_texts(tokenizer).items():
        (tmp_path / name).write_text(text)
    loaded = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert loaded.token_to_id("naïve") == 273
    assert loaded.decode([270, 0xA0]) == read_tokenizer(tmp_path).text([270, 0xA0]) == " 你"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", b'{"model": {"vocab": {"a": 0'),
        ("tokenizer.json", b'{"model": {"type": "Unigram", "vocab": [["a", 0.0]]}}'),
        ("vocab.json", b'{"a": 99999999999}'),
        ("vocab.json", b"[" * 100_000),
        ("vocab.json", b"{}"),
        ("ranks.tiktoken", b"IQ== 0\nIg== 2\n"),
        ("ranks.tiktoken", b""),
    ],
    ids=range(7),
)
def test_what_is_no_tokenizer_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(PortamentoError, match=name):
        read_tokenizer(tmp_path / name)
