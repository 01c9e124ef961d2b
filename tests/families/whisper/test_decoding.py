"""The stage that runs a port's own runtime. Each check fails on a fault that no layer shows."""

import numpy as np
import pytest
import soundfile
from support import without

import portamento
from portamento.families.whisper.ctranslate2.runtime import InCTranslate2
from portamento.families.whisper.openai.runtime import InOpenAIWhisper
from portamento.model import CannotRun
from portamento.speech.audio import PROBE_TEXT, bundled_clip


@pytest.fixture(scope="module")
def port(narrow_whisper, tmp_path_factory):
    return portamento.convert(
        narrow_whisper, tmp_path_factory.mktemp("port") / "ct2", "ctranslate2", verify=False
    ).output


def plant(monkeypatch, method, change, runtime=InCTranslate2):
    """`change` gets the method's result and then its arguments."""
    right = getattr(runtime, method)
    monkeypatch.setattr(runtime, method, lambda self, *given: change(right(self, *given), *given))


def late_rows_moved(logits, encoded, opening, written):
    logits[300:] *= 1.001
    return logits


def always_transcribing(opening, prompt):
    return [50_359 if token == 50_358 else token for token in opening]


def another_word_in_chinese(written, encoded, prompt, most):
    return [*written[:2], 1000] if prompt.language == "zh" and not prompt.timestamps else written


def breaking(*_):
    raise CannotRun("out of range")


@pytest.mark.parametrize(
    ("method", "change", "level", "cause", "where"),
    [
        ("forced", late_rows_moved, "outputs", "the runtime computes something else", "position 304"),
        ("opening", always_transcribing, "task", "shifted special tokens", "translated"),
        ("decode", another_word_in_chinese, "task", "another text", "as zh"),
        ("transcribe", breaking, "task", "the runtime fails", "out of range"),
    ],
)
def test_a_fault_in_the_runtime_alone(narrow_whisper, port, monkeypatch, method, change, level, cause, where):
    plant(monkeypatch, method, change)
    verdict = portamento.verify(narrow_whisper, port, vary="length" if method == "forced" else "none")
    fault = verdict.first_divergence
    assert all(row.passed for row in verdict.layers) and getattr(verdict.levels, level) == "failed"
    assert fault.cause == cause and where in " ".join([fault.case, *fault.evidence])


def test_a_pipeline_that_loses_the_words_fails(tuned_whisper, tmp_path, monkeypatch):
    port = portamento.convert(tuned_whisper, tmp_path / "tiny.pt", "openai-whisper", verify=False).output
    plant(monkeypatch, "transcribe", lambda *_: "Thank you for watching.", InOpenAIWhisper)
    verdict = portamento.verify(tuned_whisper, port, vary="none")
    assert verdict.first_divergence.cause == "the runtime's own pipeline"
    assert verdict.transcripts[0].port == PROBE_TEXT


def test_without_its_runtime_a_port_is_checked_in_the_stand_in_and_says_so(narrow_whisper, port):
    done = without(["ctranslate2", "faster_whisper"], "verify", narrow_whisper, port, "--vary", "none")
    printed = " ".join(done.stdout.split())
    assert done.returncode == 0 and "Only a stand-in ran the port" in printed and "[ctranslate2]" in printed


def test_a_long_recording_is_checked_in_windows_against_a_live_model(narrow_whisper, port, tmp_path):
    soundfile.write(tmp_path / "long.wav", np.resize(bundled_clip(16_000).samples, 33 * 16_000), 16_000)
    live = portamento.load_model(narrow_whisper)
    verdict = portamento.verify(live, port, audio=tmp_path / "long.wav", vary="none")
    assert verdict and len(verdict.cases) == 2 and verdict.coverage.windowed
    assert verdict.port.name.startswith("CTranslate2")
    assert verdict.levels.task == "not_run" and not verdict.transcripts  # nothing says what its tokens mean


def test_a_trace_takes_the_place_of_the_reference(narrow_whisper, port, tmp_path):
    trace = portamento.trace(narrow_whisper, tmp_path / "trace.safetensors", vary="none").output
    assert portamento.verify(trace, port, require=["outputs", "task"])
