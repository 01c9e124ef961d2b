"""`transcribe` on several files, and on a folder."""

import json
import string

import pytest
import soundfile
import tiny
from support import cli, cli_json, refusal

from portamento.sources.hearing import Transcriber
from portamento.speech.audio import bundled_clip


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny.saved_transformers(folder, "Wav2Vec2ForCTC", initializer_range=0.1, **tiny.LAYER_NORM)
    labels = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]
    (folder / "vocab.json").write_text(json.dumps({token: index for index, token in enumerate(labels)}))
    return folder


@pytest.fixture
def talks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "talks/later").mkdir(parents=True)
    for number, name in enumerate(("2.wav", "10.WAV", "later/1.flac"), 1):
        soundfile.write(tmp_path / "talks" / name, bundled_clip(16_000).samples[: 8000 * number], 16_000)
    (tmp_path / "talks/notes.txt").write_text("not audio")
    (tmp_path / "talks/._2.wav").write_text("a Mac's")
    return ["talks/2.wav", "talks/10.WAV", "talks/later/1.flac"]


def test_a_folder_gives_what_its_recordings_give_and_names_its_other_files(model, talks):
    found = cli_json("transcribe", model, "talks")
    assert found["results"] == cli_json("transcribe", model, *talks)["results"] and found["failed"] == []
    assert len({one["text"] for one in found["results"]}) == 3
    assert "notes.txt" in found["notes"][0] and "._2" not in found["notes"][0]
    assert cli("transcribe", model, "talks/later").stdout.startswith("talks/later/1.flac\t")


def test_bad_files_cost_only_their_own_results(model, talks, tmp_path):
    (tmp_path / "talks/3.wav").write_text("<html>")
    soundfile.write("talks/4.wav", [0.1], 16_000)
    (tmp_path / "empty").mkdir()
    found = cli_json("transcribe", model, "absent.wav", "talks", "empty", status=2)
    assert [one["audio"] for one in found["results"]] == talks
    assert [one["audio"] for one in found["failed"]] == ["absent.wav", "talks/3.wav", "talks/4.wav", "empty"]
    assert "no such file" in found["error"] and found["advice"]
    printed = cli("transcribe", model, "talks", status=2)
    assert len(printed.stdout.splitlines()) == 3 and printed.stderr.count("error: ") == 2
    assert "has no recordings" in refusal("transcribe", model, "empty")


def test_an_interruption_keeps_what_is_done(model, talks, monkeypatch):
    transcribe = Transcriber.transcribe

    def until_the_last(self, path):
        if path.suffix == ".flac":
            raise KeyboardInterrupt
        return transcribe(self, path)

    monkeypatch.setattr(Transcriber, "transcribe", until_the_last)
    printed = cli("transcribe", model, "talks", status=130)
    assert len(printed.stdout.splitlines()) == 2 and "after 2 of 3 files" in printed.stderr
