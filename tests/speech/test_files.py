import json

import numpy as np
import pytest
import soundfile

from portamento import PortamentoError
from portamento.speech.audio import read_audio
from portamento.speech.vocabularies import from_tokens, read_tokens


@pytest.mark.parametrize(
    ("kind", "subtype", "rate", "channels"),
    [
        ("WAV", "PCM_U8", 8000, 1),
        ("WAV", "FLOAT", 48_000, 6),
        ("FLAC", "PCM_24", 44_100, 2),
        ("MP3", None, 22_050, 2),
        ("OGG", None, 16_000, 1),
    ],
)
def test_any_recording_becomes_mono_at_the_models_rate(tmp_path, kind, subtype, rate, channels):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "名 clip.raw", np.tile(tone(rate)[:, None], channels), rate, subtype, format=kind)
    samples = read_audio(tmp_path / "名 clip.raw", 16_000)
    assert samples.shape == (16_000,) and np.abs(samples - tone(16_000))[1500:-1500].max() < 0.03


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
    ],
)
def test_vocabularies_as_people_save_them(tmp_path, text):
    (tmp_path / "labels").write_text(text, encoding="utf-8")
    assert read_tokens(tmp_path / "labels", 5) == TOKENS


def test_a_fairseq_dictionary_gets_its_special_symbols_and_its_blank(tmp_path):
    (tmp_path / "dict.ltr.txt").write_text("| 900\nE 800\n")
    vocabulary = from_tokens(read_tokens(tmp_path / "dict.ltr.txt", 6))
    assert (vocabulary.blank, vocabulary.text([5, 4, 1, 5])) == (0, "E E")
    with pytest.raises(PortamentoError, match="6 labels, but the model's head has 7"):
        read_tokens(tmp_path / "dict.ltr.txt", 7)
