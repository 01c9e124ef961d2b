"""With the real weights of facebook/wav2vec2-base-960h."""

import json

import pytest
import soundfile
import torch
import transformers
from support import cli_json
from torchaudio.models.wav2vec2.utils import import_huggingface_model

from portamento.families.wav2vec2 import read
from portamento.families.wav2vec2.family import Wav2Vec2Family
from portamento.formats.reading import open_checkpoint
from portamento.model import LoadOptions
from portamento.sources.artifacts import with_inferred_config
from portamento.sources.probes import Probe


@pytest.fixture(scope="module")
def bare(real_960h, tmp_path_factory):
    """Re-laid by torchaudio's own importer, with nothing beside it."""
    path = tmp_path_factory.mktemp("bare") / "model.pt"
    torch.save(import_huggingface_model(transformers.Wav2Vec2ForCTC.from_pretrained(real_960h)).state_dict(), path)
    return path


def test_a_bare_file_comes_back_through_transformers_and_flax_with_the_same_words(shared, real_960h, bare, tmp_path):
    rows = [json.loads(line) for line in (shared / "speech/librispeech.list").read_text().splitlines()]
    clips = sorted((shared / "speech" / row["wav"] for row in rows), key=lambda path: path.stat().st_size)[:4]
    # The Hub's copy normalises its input. Nothing in a bare file says so, and torchaudio's own copy doesn't.
    result = cli_json("convert", bare, tmp_path / "hf", "--to", "transformers", "--set", "normalize=true")
    assert result["levels"] == {"weights": "passed", "outputs": "passed", "task": "passed"}
    assert result["transcripts"][0]["port"] == "THE YOUNG SINGER GLIDES FROM ONE NOTE TO THE NEXT WITHOUT A BREAK"
    confirmed = {one["key"] for one in result["assumptions"] if one["status"] == "confirmed"}
    assert confirmed == {"heads", "norm_first", "vocabulary"}
    cli_json("convert", tmp_path / "hf", tmp_path / "flax", "--to", "flax", "--no-verify")

    def by_transformers(folder):
        processor = transformers.AutoProcessor.from_pretrained(folder)
        model = transformers.AutoModelForCTC.from_pretrained(folder)
        fed = (processor(soundfile.read(clip)[0], sampling_rate=16_000, return_tensors="pt") for clip in clips)
        with torch.no_grad():
            return [processor.decode(model(**one).logits[0].argmax(-1)) for one in fed]

    expected = by_transformers(real_960h)
    assert by_transformers(tmp_path / "hf") == expected
    assert [said["text"] for said in cli_json("transcribe", tmp_path / "flax", *clips)["results"]] == expected


def test_speech_corrects_a_wrong_default(bare, monkeypatch):
    monkeypatch.setitem(read._RELEASED_HEADS, 768, 16)
    model = Wav2Vec2Family().read(open_checkpoint(bare), LoadOptions())
    assert model.config.heads == 16
    model = with_inferred_config(model, Probe())
    assert (model.config.heads, model.config.norm_first) == (12, False)
