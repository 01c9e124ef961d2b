import json
import os
import shutil
import signal
import threading
import time

import jiwer
import pytest
from distributed import Client, LocalCluster
from support import cli_json, refusal

import portamento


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
        refusal("evaluate", model, *manifest, "--workers", 1)
    found = cli_json("evaluate", model, *manifest, "--workers", 2)
    assert found["resumed"] == 10 and found["models"][0]["wer"] == pytest.approx(wer)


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
