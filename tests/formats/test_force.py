"""--force on a folder, two runs at once, and runs that are stopped."""

import json
import os
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from support import ROOT, cli, cli_json, refusal

import portamento
from portamento.api import convert as converting
from portamento.api import delivery
from portamento.formats.scratch import Scratch
from portamento.formats.staging import staged

STORED = ROOT / "tests/stored/1"
SOURCE = STORED / "transformers"
MINE = {".git/HEAD": b"ref", "notes.txt": b"mine", "test_wavs/0.wav": b"RIFF", "Data/list.csv": b"a,b"}


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def put(folder, files):
    for name, data in files.items():
        Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
        Path(folder, name).write_bytes(data)


def convert(output, target, *flags):
    return "convert", SOURCE, output, "--to", target, "--no-verify", *flags


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "earlier", ["shards", "coreml", "stored transformers", "stored onnx", "stored coreml.mlpackage"]
)
def test_force_replaces_an_earlier_port_and_keeps_the_rest(earlier):
    if earlier.startswith("stored"):
        shutil.copytree(STORED / earlier.split()[1], "out")
    else:
        cli(
            *(convert("out", "transformers", "--shard-size", "2KB") if earlier == "shards" else convert("out", earlier))
        )
    put("out", MINE)
    notes = cli_json(*convert("out", "torchaudio", "--force"))["notes"]
    cli(*convert("fresh", "torchaudio"))
    assert contents("out") == contents("fresh") | MINE
    assert portamento.open("out").layout == "torchaudio" and "notes.txt" in notes[-1]


def test_a_file_that_the_user_changed_since_is_theirs():
    cli(*convert("out", "transformers"))
    weights = Path("out/model.safetensors")
    tuned = weights.read_bytes()[:-4] + b"\0\0\x80\x3f"
    weights.write_bytes(tuned)
    assert "model.safetensors" in refusal(*convert("out", "flax", "--force")) and weights.read_bytes() == tuned


def test_the_first_version_wrote_no_such_file_beside_a_wav2vec2_model():
    shutil.copytree(STORED / "transformers", "out")
    put("out", {"merges.txt": b"mine"})
    os.utime("out/merges.txt", (0, 0))
    cli(*convert("out", "torchaudio", "--force"))
    assert Path("out/merges.txt").exists() and not Path("out/vocab.json").exists()


def test_a_record_cannot_have_a_file_outside_its_folder_removed():
    cli(*convert("out", "transformers"))
    put("outside", {"vocab.json": Path("out/vocab.json").read_bytes()})
    Path("out/link").symlink_to("../outside")
    record = json.loads(Path("out/portamento.json").read_text())
    names = ("../outside/vocab.json", "link/vocab.json", str(Path("outside/vocab.json").absolute()))
    record["written"] |= dict.fromkeys(names, record["written"]["vocab.json"])
    Path("out/portamento.json").write_text(json.dumps(record))
    cli(*convert("out", "torchaudio", "--force"))
    assert Path("outside/vocab.json").exists()


@pytest.mark.parametrize(
    ("stale", "flags"),
    [
        ("model.safetensors", ["transformers", "--shard-size", "2KB"]),
        ("model.safetensors.index.json", ["transformers"]),
        ("adapter_config.json", ["transformers"]),
        ("processor_config.json", ["transformers"]),
        ("tokenizer.json", ["flax"]),
        ("pytorch_model.bin", ["torchaudio"]),
        ("model.mil", ["coreml"]),
        ("Data/com.apple.CoreML/model.mlmodel", ["flax"]),
    ],
)
def test_a_file_that_would_be_loaded_instead_is_refused_by_name(stale, flags):
    files = {stale: b'{"feature_extractor": {"do_normalize": false}}'}
    put("out", files)
    assert f"holds {stale}, which would be loaded" in refusal(*convert("out", *flags, "--force"))
    assert contents("out") == files and os.listdir() == ["out"]


def test_weights_that_come_after_ours_stay_and_transformers_loads_ours():
    from transformers import Wav2Vec2ForCTC

    put("out", {"pytorch_model.bin": b"older", "processor_config.json": b"{}"})
    cli(*convert("out", "transformers", "--force"))
    loaded = Wav2Vec2ForCTC.from_pretrained("out").lm_head.weight.detach().numpy()
    assert (loaded == portamento.open(SOURCE)["lm_head.weight"]).all() and Path("out/pytorch_model.bin").exists()


def test_a_file_never_replaces_a_folder_that_has_anything_in_it():
    put("models", {".keep": b""})
    for command in (
        convert("models/", "npz"),
        convert("models", "safetensors", "--force"),
        convert("models", "safetensors", "--force", "--shard-size", "1GB"),
        ("trace", SOURCE, "-o", "models", "--force"),
        ("match", SOURCE, SOURCE, "-o", "models", "--force"),
    ):
        message = refusal(*command)
        assert "is a folder that holds .keep" in message and "--force" not in message
    put("out", {"config.json/mine": b"mine"})
    assert "config.json is a folder" in refusal(*convert("out", "flax", "--force"))
    Path("models/.keep").unlink()
    cli(*convert("models", "npz", "--force"))
    assert Path("models").is_file() and contents("out") == {"config.json/mine": b"mine"}


def test_nothing_is_written_through_a_link_inside_the_output():
    put("elsewhere", {"config.json": b"mine"})
    Path("out").mkdir()
    Path("out/config.json").symlink_to("../elsewhere/config.json")
    Path("out/Data").symlink_to("../elsewhere")
    assert "out/Data is a file or a link" in refusal(*convert("out", "coreml", "--force"))
    cli(*convert("out", "flax", "--force"))
    assert contents("elsewhere") == {"config.json": b"mine"}


def test_permissions_are_kept():
    commands = convert("out", "flax", "--force"), convert("a.npz", "npz", "--force", "--report", "page")
    modes = {"out": 0o2750, "out/flax_model.msgpack": 0o400, "out/config.json": 0o664, "a.npz": 0o600, "page": 0o640}
    for command in commands:
        cli(*command)
    for name, mode in modes.items():
        Path(name).chmod(mode)
    os.utime("a.npz", (0, 0))
    for command in commands:
        cli(*command)
    assert {name: stat.S_IMODE(Path(name).stat().st_mode) for name in modes} == modes
    assert Path("a.npz").stat().st_mtime > 0


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("target", ["npz", "flax"])
def test_a_slow_run_does_not_replace_what_a_quicker_one_wrote(monkeypatch, target, force):
    from concurrent.futures import ThreadPoolExecutor

    def quick():
        portamento.convert(SOURCE, "out", target, dtype="float16", verify=False, force=force)

    def slow(*arguments):
        monkeypatch.setattr(converting, "plan_conversion", plan)
        with ThreadPoolExecutor() as other:
            other.submit(quick).result()
        return plan(*arguments)

    if force:
        cli(*convert("out", target))
    plan = converting.plan_conversion
    monkeypatch.setattr(converting, "plan_conversion", slow)
    with pytest.raises(portamento.PortamentoError, match="written by something else"):
        portamento.convert(SOURCE, "out", target, verify=False, force=force)
    assert {tensor.dtype for tensor in portamento.open("out").tensors} == {"float16"}


def test_a_run_at_work_is_not_disturbed():
    with staged(Path("a.npz")) as stage:
        stage.path.write_text("first")
        assert "another run is writing" in refusal(*convert("a.npz", "npz"))
        cli(*convert("b.npz", "npz"))
        stage.commit()
    assert Path("a.npz").read_text() == "first"


MERGE = """
import os, sys
from pathlib import Path
from portamento.formats.staging import staged

def merge(step, stop):
    moves, rename = iter(range(99)), os.rename
    os.rename = lambda *paths: stop() if next(moves) == step else rename(*paths)
    try:
        with staged(Path(f"out{step}"), lambda folder: ["old/c"]) as stage:
            (stage.path / "sub").mkdir(parents=True)
            for name in ("a", "sub/b"):
                (stage.path / name).write_text("new")
            stage.commit()
    finally:
        os.rename = rename
"""
OLDER, MOVES = {"a": b"old", "old/c": b"old", "mine": b"mine"}, 4


@pytest.mark.parametrize("step", range(MOVES + 1))
def test_an_interruption_at_any_move_leaves_the_older_folder_whole(step):
    def stop():
        raise KeyboardInterrupt

    put(f"out{step}", OLDER)
    exec(MERGE, script := {})
    if step == MOVES:
        script["merge"](step, stop)
        assert contents(f"out{step}") == {"a": b"new", "sub/b": b"new", "mine": b"mine"}
        return
    with pytest.raises(KeyboardInterrupt):
        script["merge"](step, stop)
    assert contents(f"out{step}") == OLDER and os.listdir() == [f"out{step}"] and not Path(f"out{step}/sub").exists()


def test_after_a_kill_at_any_move_the_next_run_nearby_puts_the_older_folder_back():
    for step in range(MOVES):
        put(f"{step}/out{step}", OLDER)
    kills = f"""
for step in range({MOVES}):
    if not os.fork():
        os.chdir(str(step))
        merge(step, lambda: os.kill(os.getpid(), 9))
    assert os.wait()[1] == 9
"""
    subprocess.run([sys.executable, "-c", MERGE + kills], check=True)
    assert contents(f"{MOVES - 1}/out{MOVES - 1}") != OLDER
    for step in range(MOVES):
        cli(*convert(f"{step}/other", "npz"))
        assert contents(f"{step}/out{step}") == OLDER and sorted(os.listdir(str(step))) == ["other", f"out{step}"]


def test_an_output_that_the_first_version_left_stepping_aside_comes_back():
    put(".out.partial", {"lock": b"", "new/out/config.json": b"new", "older/notes.txt": b"mine"})
    assert "already exists" in refusal(*convert("out", "flax"))
    assert contents(".") == {"out/notes.txt": b"mine"}


def test_a_folder_that_only_has_the_name_of_ours_is_kept():
    put(".out.partial", {"lock": b"", "new/a": b"mine", "thesis.tex": b"mine"})
    assert "thesis.tex" in refusal(*convert("out", "npz")) and len(contents(".")) == 3


STOPPED = """
import os, signal, sys, portamento
from portamento.cli import main
from portamento.formats import safetensors

write = safetensors.write
def stopped(*arguments, **more):
    write(*arguments, **more)
    os.kill(os.getpid(), signal.{name})
safetensors.write = stopped
signal.signal(signal.{name}, signal.{disposition})
sys.argv[1:] = "convert in out --to safetensors --force".split()
{call}
"""


@pytest.mark.parametrize(
    ("name", "disposition", "call", "status"),
    [
        ("SIGHUP", "SIG_DFL", "main()", 130),
        ("SIGTERM", "SIG_DFL", "main()", 130),
        ("SIGTERM", "SIG_DFL", "portamento.convert('in', 'out', 'safetensors', force=True)", -signal.SIGTERM),
        ("SIGHUP", "SIG_IGN", "main()", 0),
    ],
    ids=["hang-up", "kill", "kill in Python", "nohup"],
)
def test_a_signal_cleans_up(name, disposition, call, status):
    torch.save({"w": torch.ones(2)}, "in")
    Path("out").write_text("older")
    code = STOPPED.format(name=name, disposition=disposition, call=call)
    assert subprocess.run([sys.executable, "-c", code]).returncode == status
    assert sorted(os.listdir()) == ["in", "out"] and (Path("out").read_bytes() == b"older") == bool(status)


def test_an_interruption_after_the_port_is_in_place_says_so(monkeypatch, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    monkeypatch.setattr(delivery, "write_report", lambda *_: signal.raise_signal(signal.SIGINT))
    assert cli(*convert("out", "npz"), status=130).stderr == "interrupted: out was written\n"


def test_a_command_clears_the_temporary_folders_of_killed_runs_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    code = "import os; from portamento.formats.scratch import Scratch; held = Scratch(); os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", code], env=os.environ | {"TMPDIR": str(tmp_path)})
    assert len(os.listdir()) == 1
    put(".", {"portamento-old/spool": b"", "portamento-recent/spool": b"", "portamento-checkout/README.md": b""})
    for name in ("portamento-old/spool", "portamento-checkout/README.md"):
        os.utime(name, (0, 0))
    with Scratch() as live:
        cli("inspect", SOURCE)
        assert set(os.listdir()) == {Path(live).name, "portamento-recent", "portamento-checkout"}
    assert not Path(live).exists()
