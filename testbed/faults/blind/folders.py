"""Saved wav2vec2 folders that were copied with a change."""

import json
import math
import shutil
import string
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .models import wav2vec2_sizes
from .port import Cases, Port, arrays, error, new_folder, seeded, voice

CASES = Cases()
TOKENS = ["<pad>", "<unk>", "|", "'", *string.ascii_lowercase]


@cache
def published() -> Path:
    """A group-norm model, as wav2vec2-base is: it takes no attention mask."""
    import transformers as hf

    folder = new_folder()
    seeded(hf.Wav2Vec2ForCTC, hf.Wav2Vec2Config(**wav2vec2_sizes())).save_pretrained(folder)
    vocabulary = folder / "vocab.json"
    vocabulary.write_text(json.dumps({token: index for index, token in enumerate(TOKENS)}))
    hf.Wav2Vec2CTCTokenizer(str(vocabulary), bos_token=None, eos_token=None).save_pretrained(folder)
    hf.Wav2Vec2FeatureExtractor(return_attention_mask=False).save_pretrained(folder)
    return folder


def copied() -> Path:
    return shutil.copytree(published(), new_folder() / "port")


def update(file: Path, **changes: Any) -> None:
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def transcribe(folder: Path) -> tuple[list[np.ndarray], str]:
    """The scores of a padded batch, and the text of a sentence that has every token."""
    import transformers as hf

    clips = voice(2, 12_000).numpy()
    extractor = hf.Wav2Vec2FeatureExtractor.from_pretrained(folder)
    batch = extractor([clips[0], clips[1, :7000]], sampling_rate=16_000, padding=True, return_tensors="pt")
    with torch.no_grad():
        scores = hf.Wav2Vec2ForCTC.from_pretrained(folder)(**batch).logits
    text = hf.Wav2Vec2CTCTokenizer.from_pretrained(folder).decode([9, *range(len(TOKENS))])
    return arrays(scores), text


def folders_apart(reference: Path, port: Path) -> float:
    expected_scores, expected_text = transcribe(reference)
    scores, text = transcribe(port)
    if text != expected_text:
        return math.inf
    return error(expected_scores, scores)


def against_published(folder: Path, *, right: bool) -> Port:
    return Port(published(), folder, None, right, partial(folders_apart, published(), folder))


@CASES.add
def padded_on_the_left() -> Port:
    """The porter took the padding side from a language model's settings."""
    folder = copied()
    update(folder / "preprocessor_config.json", padding_side="left")
    return against_published(folder, right=False)


@CASES.add
def padded_with_ones() -> Port:
    """The porter set the audio's padding value to fairseq's padding index."""
    folder = copied()
    update(folder / "preprocessor_config.json", padding_value=1.0)
    return against_published(folder, right=False)


@CASES.add
def words_joined_by_underscores() -> Port:
    """The porter's tokenizer writes an underscore between words."""
    folder = copied()
    update(folder / "tokenizer_config.json", replace_word_delimiter_char="_")
    return against_published(folder, right=False)


@CASES.add
def right_resaved_in_shards_for_training() -> Port:
    """The porter saved the weights in shards, reordered the vocabulary's file and changed training settings."""
    from transformers import Wav2Vec2ForCTC

    folder = copied()
    (folder / "model.safetensors").unlink()
    Wav2Vec2ForCTC.from_pretrained(published()).save_pretrained(folder, max_shard_size="30KB")
    update(folder / "config.json", hidden_dropout=0.3, layerdrop=0.0, ctc_loss_reduction="mean", mask_time_prob=0.2)
    vocabulary = json.loads((folder / "vocab.json").read_text())
    (folder / "vocab.json").write_text(json.dumps(dict(reversed(vocabulary.items()))))
    return against_published(folder, right=True)
