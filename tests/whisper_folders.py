"""Change a copy of a Whisper folder, and read it without running it."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file

from portamento.families import FAMILIES
from portamento.formats.reading import open_checkpoint
from portamento.sources.source import load_options_of, take_from

EMBEDDING = "model.decoder.embed_tokens.weight"
TOKENIZER = ("tokenizer.json", "vocab.json", "merges.txt", "added_tokens.json", "tokenizer_config.json")
TOKENIZER += ("special_tokens_map.json", "normalizer.json")


def copied(folder, to, without=()):
    return shutil.copytree(folder, to, ignore=lambda _, names: list(without))


def stated(path):
    return json.loads(path.read_text())


def change_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    save_file(change(weights), folder / "model.safetensors", {"format": "pt"})


def resize(folder, vocabulary):
    change_weights(folder, lambda weights: weights | {EMBEDDING: np.resize(weights[EMBEDDING], (vocabulary, 64))})
    (folder / "config.json").write_text(json.dumps(stated(folder / "config.json") | {"vocab_size": vocabulary}))


def read(path, config=None, vocab=None, **settings):
    options = load_options_of(None, config, vocab, settings)
    return take_from(open_checkpoint(path), options).read(FAMILIES["whisper"], options)
