import json
import os
import shutil
import signal
import sys
import threading
import time

import jiwer
import numpy as np
import pytest
import soundfile
from distributed import Client, LocalCluster
from support import cli_json, refusal

import portamento
from portamento.api.evaluate import evaluate, journal_folder
from portamento.model import LoadOptions
from portamento.speech.listen import Listener


def test_a_piped_command_is_refused(shared, tmp_path):
    (tmp_path / "wav.scp").write_text(f"a touch {tmp_path}/ran |\n")
    assert "never run" in refusal("evaluate", shared / "wenet/u2pp", "--manifest", tmp_path / "wav.scp")
    assert not (tmp_path / "ran").exists()


@pytest.fixture
def corpus(learned, tmp_path, monkeypatch):
    """A model that says its three clips, and 60 copies of them, of which a third have a wrong transcript."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    portamento.convert(learned[0] / "wenet", tmp_path / "model", "onnx", verify=False)
    texts = ["THE SINGER", "NOTE SINGER NOTE", "好 THE"]
    rows = [
        {"wav": str(shutil.copy(learned[0] / f"{n % 3}.wav", tmp_path / f"{n}.wav")), "txt": texts[n % 3]}
        for n in range(60)
    ]
    (tmp_path / "data.list").write_text("\n".join(map(json.dumps, rows)))
    wer = jiwer.wer(texts, ["THE SINGER", "NOTE NOTE", "好 THE"])
    return tmp_path / "model", ("--manifest", tmp_path / "data.list"), wer


def test_two_models_are_compared_and_unreadable_clips_are_listed(shared, corpus, tmp_path):
    model, manifest, wer = corpus
    for n in range(3):
        (tmp_path / f"{n}.wav").write_text("not audio")
    found = cli_json("evaluate", model, shared / "wenet/u2pp", *manifest, "--workers", 1)
    assert found["utterances"] == 57 and [one["key"] for one in found["unreadable"]] == ["0", "1", "2"]
    good, noise = found["models"]
    assert good["wer"] == pytest.approx(wer) and found["disagreements"]
    assert 0 < noise["difference"]["low"] < noise["wer"] - wer < noise["difference"]["high"]


def test_an_interrupted_run_resumes(corpus, monkeypatch):
    from portamento.measure import corpus as running

    model, manifest, wer = corpus
    with monkeypatch.context() as patch:
        saved, plain = [], running.asdict

        def save_ten(heard):
            if len(saved) == 10:
                raise portamento.PortamentoError("stopped", "Run it again.")
            saved.append(heard)
            return plain(heard)

        patch.setattr(running, "asdict", save_ten)
        assert "10 results are kept" in refusal("evaluate", model, *manifest, "--workers", 1)
    found = cli_json("evaluate", model, *manifest, "--workers", 2)
    assert found["resumed"] == 10 and found["models"][0]["wer"] == pytest.approx(wer)


def test_an_interruption_carries_a_note_of_what_was_kept(corpus, monkeypatch):
    model, manifest, _ = corpus
    heard = iter(["a", "b", "c"])

    def hear_three(*_):
        if text := next(heard, None):
            return text
        raise KeyboardInterrupt

    monkeypatch.setattr(Listener, "transcribe", hear_three)
    with pytest.raises(KeyboardInterrupt) as interruption:
        evaluate([model], manifest[1], LoadOptions(), workers=1)
    assert interruption.value.__notes__[0].startswith("3 results are kept")


def test_times_choose_what_is_heard_and_a_span_past_the_end_is_listed(corpus, tmp_path):
    model, _, _ = corpus
    first, second = (soundfile.read(tmp_path / f"{n}.wav")[0] for n in (0, 1))
    soundfile.write(tmp_path / "both.flac", np.concatenate([first, second]), 16_000)
    middle, end = len(first) / 16_000, (len(first) + len(second)) / 16_000
    rows = f"text,path,start_time,end_time\n#NOTE NOTE,both.flac,{middle},{end}\nTHE,both.flac,0,{1000 * middle}\n"
    (tmp_path / "m.csv").write_text(rows)
    found = cli_json("evaluate", model, "--manifest", tmp_path / "m.csv", "--workers", 1)
    assert (found["utterances"], found["models"][0]["wer"]) == (1, 0)
    assert "past its end" in found["unreadable"][0]["reason"]


def test_progress_is_not_kept_in_a_file_that_is_read(corpus, tmp_path, monkeypatch):
    model, manifest, _ = corpus
    monkeypatch.setattr(sys.modules[evaluate.__module__], "digest", lambda *_: "same")
    (journal := journal_folder() / "same-0.jsonl").parent.mkdir(parents=True)
    journal.symlink_to(tmp_path / "59.wav")
    assert "59.wav" in refusal("evaluate", model, *manifest, "--workers", 1)


def test_a_cluster_finishes_when_a_worker_is_killed(corpus):
    model, manifest, wer = corpus
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster, Client(cluster) as client:
        killed = []

        def kill_a_busy_worker():
            for _ in range(6000):
                if busy := [address for address, tasks in client.processing().items() if tasks]:
                    killed.extend(w.pid for w in cluster.workers.values() if w.worker_address == busy[0])
                    os.kill(killed[0], signal.SIGKILL)
                    return
                time.sleep(0.01)

        threading.Thread(target=kill_a_busy_worker, daemon=True).start()
        found = cli_json("evaluate", model, *manifest, "--scheduler", cluster.scheduler_address)
    assert killed and found["utterances"] == 60 and found["models"][0]["wer"] == pytest.approx(wer)
