"""`transcribe` and `evaluate`, for a model that writes token by token."""

import json
import shutil

import numpy as np
import pytest
import soundfile
import tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file, save_file
from support import cli_json, refusal, without

import portamento
from portamento.model import LoadOptions
from portamento.sources.artifacts import open_artifact
from portamento.speech.audio import PROBE_FILE, PROBE_TEXT, read_audio
from portamento.speech.dictation import Dictation, joined
from portamento.speech.error_rates import errors, words
from portamento.speech.pauses import pieces_at_pauses
from testbed.whisper_adapters import dora_adapter

RATE = 16_000


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.integers(0, 30_000), st.integers(1, 40), st.booleans())
def test_every_sample_is_in_one_piece(length, blocks, silent):
    window = 6_000
    samples = np.random.default_rng(length).standard_normal(length, np.float32) * (not silent)
    pieces = list(pieces_at_pauses(np.array_split(samples, blocks), window, 1_000))
    assert np.array_equal(np.concatenate([samples[:0], *pieces]), samples)
    assert all(len(piece) <= window for piece in pieces)
    assert len(pieces) <= 1 if length <= window else min(map(len, pieces)) >= window // 6


def test_a_pause_is_found_under_hum_and_preferred_to_a_dropout():
    seconds = np.arange(40 * RATE) / RATE
    speech = 0.05 * np.random.default_rng(0).standard_normal(len(seconds))
    speech[(seconds > 21) & (seconds < 21.5)] *= 0.05
    speech[(seconds > 27) & (seconds < 27.02)] = 0
    hum = 0.5 * np.sin(2 * np.pi * 50 * seconds)
    first, _ = pieces_at_pauses([(speech + hum).astype(np.float32)], 30 * RATE, RATE)
    assert 21.1 < len(first) / RATE < 21.4


def test_pieces_are_joined_as_their_script_is_written():
    assert joined(["Hello.", "", "There"]) == "Hello. There"
    assert joined(["你好。", "世界", "OK"]) == "你好。世界 OK"
    assert joined(["안녕", "하세요"]) == "안녕 하세요"


def test_case_and_punctuation_are_no_errors():
    assert words("“It’s well-known,” he said… 你好，世界。") == words("IT'S WELL KNOWN HE SAID 你好世界")


@pytest.fixture(scope="module")
def port(tuned_whisper, tmp_path_factory):
    folder = tmp_path_factory.mktemp("transcribe")
    adapter = dora_adapter(tuned_whisper, folder / "adapter")
    return portamento.convert(tuned_whisper, folder / "port", "ctranslate2", adapter=adapter, verify=False).output


def test_a_long_recording_with_silence_loses_and_invents_nothing(port, shared, tmp_path):
    listed = [json.loads(line) for line in (shared / "speech/librispeech.list").read_text().splitlines()][:7]
    clips = [read_audio(shared / "speech" / one["wav"], RATE) for one in listed]
    assert sum(map(len, clips)) > 35 * RATE
    soundfile.write(tmp_path / "long.wav", np.concatenate([*clips, np.zeros(70 * RATE)]), RATE)
    soundfile.write(tmp_path / "silent.wav", np.zeros(RATE), RATE)
    run = without(["torch"], "transcribe", port, tmp_path / "long.wav", tmp_path / "silent.wav", "--json")
    long, silent = (words(one["text"]) for one in json.loads(run.stdout)["results"])
    wanted = words(" ".join(one["txt"] for one in listed))
    assert errors(wanted, long) < 0.2 * len(wanted)
    assert long[-1] == wanted[-1]
    assert silent == []


def test_evaluate_compares_a_fine_tune_with_its_port(tuned_whisper, port, tmp_path):
    manifest = tmp_path / "data.list"
    manifest.write_text(json.dumps({"key": "probe", "wav": str(PROBE_FILE), "txt": PROBE_TEXT.upper()}))
    flags = ("--manifest", manifest, "--adapter", port.parent / "adapter")
    source, ported = cli_json("evaluate", tuned_whisper, port, *flags, "--language", "EN")["models"]
    assert source["wer"] == ported["wer"] == 0
    assert ported["bytes"] == (port / "model.bin").stat().st_size
    weights = (tuned_whisper / "model.safetensors", port.parent / "adapter/adapter_model.safetensors")
    assert source["bytes"] == pytest.approx(sum(path.stat().st_size for path in weights), abs=5_000)

    ctc = tmp_path / "ctc"
    tiny.saved_transformers(ctc)
    message = refusal("evaluate", port, ctc, "--manifest", manifest, "--language", "en")
    assert "takes no --language" in message and "kept" not in message


def test_what_such_a_model_cannot_do_is_refused(port, tmp_path):
    assert "--search beam" in refusal("transcribe", port, PROBE_FILE, "--search", "beam")
    assert "--chunk-size" in refusal("transcribe", port, PROBE_FILE, "--chunk-size", "16")
    assert "no language klingon" in refusal("transcribe", port, PROBE_FILE, "--language", "klingon")
    assert "token by token" in refusal("align", port, PROBE_FILE, "--text", PROBE_TEXT)
    soundfile.write(tmp_path / "click.wav", np.ones(10) / 2, RATE)
    assert "too short" in refusal("transcribe", port, tmp_path / "click.wav")
    missing = without(["ctranslate2", "faster_whisper"], "transcribe", port, PROBE_FILE)
    assert missing.returncode == 2 and "portamento[ctranslate2]" in missing.stderr


def test_a_language_is_given_by_its_name_too(port, shared):
    clip = shared / "speech/aishell-BAC009S0724W0121.wav"
    assert "州市" in cli_json("transcribe", port, clip, "--language", "Chinese")["results"][0]["text"]


@pytest.mark.parametrize("to", ["transformers", "openai-whisper", "ctranslate2", "whisper-cpp", "onnx", "sherpa-onnx"])
def test_a_text_that_a_runtime_cuts_short_gets_a_note(narrow_whisper, tmp_path, to):
    """A random model never ends its text, so each runtime runs into its own limit."""
    name = {"openai-whisper": "model.pt", "whisper-cpp": "model.bin"}.get(to, "port")
    endless = portamento.convert(narrow_whisper, tmp_path / name, to, verify=False).output
    (note,) = cli_json("transcribe", endless, PROBE_FILE, "--language", "en")["notes"]
    assert "words may be missing" in note and PROBE_FILE.name in note


def test_speech_with_more_tokens_than_a_runtime_writes_is_heard_in_shorter_pieces(port, shared, tmp_path, monkeypatch):
    listed = [json.loads(line) for line in (shared / "speech/librispeech.list").read_text().splitlines()][:3]
    clips = [read_audio(shared / "speech" / one["wav"], RATE) for one in listed]
    soundfile.write(tmp_path / "dense.wav", np.concatenate(clips), RATE)
    # In English, a limit of 40 tokens is what the real one of 224 is in Hindi.
    most = 40
    decoder = open_artifact(port, LoadOptions()).decoder(1)
    monkeypatch.setattr(decoder._whisper, "max_length", 2 * most)
    last_word = words(listed[-1]["txt"])[-1]
    assert words(decoder.transcribe(np.concatenate(clips), "en"))[-1] != last_word
    written = Dictation(decoder, "en").transcribe(tmp_path / "dense.wav")
    wanted = words(" ".join(one["txt"] for one in listed))
    assert errors(wanted, words(written.text)) < 0.2 * len(wanted)
    assert words(written.text)[-1] == last_word
    assert "shorter pieces" in written.notes[0]


def test_sherpa_keeps_characters_that_take_several_tokens(tuned_whisper, shared, tmp_path):
    port = portamento.convert(tuned_whisper, tmp_path / "port", "sherpa-onnx", verify=False).output
    heard = cli_json("transcribe", port, shared / "speech/aishell-BAC009S0724W0121.wav", "--language", "zh")
    assert "州市" in heard["results"][0]["text"]
    assert heard["notes"] == []


def test_a_model_that_writes_only_the_first_timestamp_is_heard_once(narrow_whisper, tmp_path, monkeypatch):
    """faster-whisper goes on from the last timestamp, and would never leave the start."""
    shutil.copytree(narrow_whisper, tmp_path / "broken")
    tensors = load_file(narrow_whisper / "model.safetensors")
    tensors["model.decoder.layer_norm.bias"] += 2
    tensors["model.decoder.embed_tokens.weight"][50364] = 1
    save_file(tensors, tmp_path / "broken/model.safetensors")
    port = portamento.convert(tmp_path / "broken", tmp_path / "port", "ctranslate2", verify=False).output
    decoder = open_artifact(port, LoadOptions()).decoder(1)
    passes = [decoder._whisper.encode]
    monkeypatch.setattr(decoder._whisper, "encode", lambda features: passes.pop()(features))
    decoder.transcribe(read_audio(PROBE_FILE, RATE), "en")
    assert not passes
