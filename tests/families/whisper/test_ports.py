"""A real fine-tune with an adapter goes to every runtime, and each of them transcribes."""

import pytest
from support import cli_json

import portamento
from portamento.speech.audio import PROBE_TEXT
from portamento.speech.error_rates import words
from testbed.whisper_adapters import dora_adapter

RUNTIMES = {
    "transformers": "transformers",
    "openai-whisper": "openai-whisper",
    "ctranslate2": "CTranslate2",
    "whisper-cpp": "whisper.cpp",
    "mlx": "mlx-whisper",
    "onnx": "onnxruntime",
    "sherpa-onnx": "onnxruntime",
}


@pytest.fixture(scope="module")
def adapter(tuned_whisper, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dora") / "adapter"
    dora_adapter(tuned_whisper, folder)
    return folder


@pytest.mark.parametrize("target", RUNTIMES)
def test_the_port_passes_in_its_real_runtime_and_transcribes(tuned_whisper, adapter, shared, tmp_path, target):
    result = portamento.convert(tuned_whisper, tmp_path / "port", target, adapter=adapter, vary="none")
    assert result and set(vars(result.levels).values()) == {"passed"}
    assert RUNTIMES[target] in result.port.name and not result.port.stand_in
    assert len(result.transcripts) == 4 and words(result.transcripts[0].port) == words(PROBE_TEXT)
    heard = cli_json("transcribe", result.output, shared / "speech/jfk.flac", "--language", "en")["results"][0]["text"]
    assert "what your country can do for you" in " ".join(words(heard))
