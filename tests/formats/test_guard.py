"""Every flag that writes, against every file that is read; and what --report may replace."""

import itertools
import json
import os
import re
import shutil
import typing
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
import tiny
import torch
import yaml
from support import ROOT, cli, refusal

import portamento
from portamento.cli import app
from portamento.speech.audio import bundled_clip
from testbed.conformer import experiment, u2pp

STORED = ROOT / "tests/stored/1"
FIRST_REPORT = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>Portamento: PASSED</title>
"""  # as version 0.1.0 began one


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def sharded():
    tiny.transformers_model(num_hidden_layers=1).save_pretrained("in/model", max_shard_size="40KB")
    for name in ("preprocessor_config.json", "tokenizer_config.json"):
        shutil.copy(STORED / "transformers" / name, "in/model")
    Path("in/model/vocab.json").write_text(json.dumps({"<pad>": 0} | {chr(64 + n): n for n in range(1, 32)}))
    Path("in/model/language_model").mkdir()
    Path("in/model/language_model/5gram.bin").write_text("grams")
    return "in/model", "transformers", []


def wenet():
    """Its config and its units have names that no table of ours knows."""
    experiment(
        Path("in/exp"), u2pp(width=16, layers=1, units=4, hidden=16, heads=2), ["<blank>", "a", "b", "<sos/eos>"]
    )
    config = yaml.safe_load(Path("in/exp/train.yaml").read_text())
    config["tokenizer_conf"] = config.get("tokenizer_conf", {}) | {"symbol_table_path": "data/letters"}
    Path("in/exp/run_7.yaml").write_text(yaml.safe_dump(config))
    Path("in/exp/train.yaml").unlink()
    os.renames("in/exp/units.txt", "in/exp/data/letters")
    return "in/exp", "wenet", []


def external_data():
    Path("in").mkdir()
    onnx.save(onnx.load(STORED / "onnx/model.onnx"), "in/graph", save_as_external_data=True, location="values")
    return "in/graph", "npz", []


def package():
    shutil.copytree(STORED / "coreml.mlpackage", "in/model.mlpackage")
    return "in/model.mlpackage", "npz", []


def corpus():
    """More recordings than are run, a file that only goes with the manifest, and a config from elsewhere."""
    Path("in").mkdir()
    for number in range(10):
        soundfile.write(f"in/{number}.wav", bundled_clip(16_000).samples[4000:8000], 16_000)
    Path("in/wav.scp").write_text("".join(f"u{number} {number}.wav\n" for number in range(10)))
    Path("in/text").write_text("".join(f"u{number} a\n" for number in range(10)))
    for name, copy in (("model.safetensors", "weights"), ("config.json", "sizes"), ("vocab.json", "labels")):
        shutil.copy(STORED / "transformers" / name, f"in/{copy}")
    return "in/weights", "transformers", ["--manifest", "in/wav.scp", "--config", "in/sizes", "--vocab", "in/labels"]


def given(flag):
    Path("in").mkdir()
    if flag == "--audio":
        soundfile.write("in/given.wav", bundled_clip(16_000).samples[4000:8000], 16_000)
    else:
        np.savez("in/given.npz", audio=bundled_clip(16_000).samples[None, 4000:8000])
    return STORED / "transformers", "transformers", [flag, next(Path("in").iterdir())]


def spellings(path):
    """Other ways to name one file, without end."""
    for number in itertools.count():
        link = Path(f"link {number} to {path.name}")
        yield path
        link.symlink_to(path.absolute())
        yield link
        link.with_suffix(".hard").hardlink_to(path)
        yield link.with_suffix(".hard")
        link.with_suffix(".folder").symlink_to(path.parent.absolute())
        yield link.with_suffix(".folder") / ".." / path.parent.name / path.name


WRITES = {("convert", "report"), ("verify", "report"), ("verify", "fix"), ("trace", "output"), ("match", "output")}
READS = {"audio", "config", "inputs", "manifest", "pairs", "recipe", "text_file", "vocab"}
SOURCES = [sharded, wenet, external_data, package, corpus, lambda: given("--audio"), lambda: given("--inputs")]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_flags_that_name_a_file_are_all_known_here():
    hints = {one.callback.__name__: typing.get_type_hints(one.callback) for one in app.registered_commands}
    paths = {(command, name) for command in hints for name, kind in hints[command].items() if "Path" in str(kind)}
    assert {path for path in paths if path[1] not in READS} == WRITES


@pytest.mark.parametrize("make", SOURCES, ids=[*(make.__name__ for make in SOURCES[:5]), "audio", "inputs"])
def test_no_flag_that_writes_replaces_a_file_that_is_read(make):
    source, target, flags = make()
    before = contents("in")
    writers = [
        lambda file: ("convert", source, file, "--to", target, "--no-verify", "--force", *flags),
        lambda file: ("convert", source, "out", "--to", target, "--report", file, *flags),
        lambda file: ("verify", source, source, "--report", file, *flags),
        lambda file: ("verify", source, source, "--fix", file, "--force", *flags),
        lambda file: ("trace", source, "-o", file, "--force", *flags),
    ]
    if not flags and make is not wenet:  # which `match` reads no config of
        writers.append(lambda file: ("match", source, source, "-o", file, "--force"))
    for turn, file in enumerate(before):
        for writer, spelled in zip(writers, itertools.islice(spellings(file), turn % 4, None), strict=False):
            assert re.search("would (replace|write into the port)", refusal(*writer(spelled))), writer(spelled)
    assert contents("in") == before and not Path("out").exists() and not list(Path().rglob("*.partial"))


def test_nor_a_recipe_or_the_pairs_or_the_inputs_of_match():
    model = STORED / "transformers"
    Path("rules").write_text("version: 1\nunmatched: keep\nrules: []\n")
    Path("pairs").write_text("lm_head: lm_head\n")
    np.savez("inputs.npz", x=np.ones((1, 2), "f4"))
    before = contents(".")
    assert "would replace" in refusal("convert", model, "rules", "--to", "npz", "--recipe", "rules", "--force")
    assert "would replace" in refusal("verify", model, model, "--pairs", "pairs", "--report", "pairs")
    with pytest.raises(portamento.PortamentoError, match="would replace"):
        portamento.match(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2), "inputs.npz", "inputs.npz", force=True)
    assert contents(".") == before


def test_a_file_inside_the_output_folder_is_guarded_too():
    shutil.copytree(STORED / "transformers", "out")
    before, command = contents("out"), ("convert", STORED / "source.pt", "out", "--to", "transformers", "--force")
    assert "out/vocab.json" in refusal(*command, "--vocab", "out/vocab.json", "--set", "heads=2")
    assert "replace the source" in refusal("convert", "out", "out", "--to", "flax", "--force")
    assert contents("out") == before


def test_what_is_merely_near_the_source_may_be_replaced():
    Path("model").mkdir()
    torch.save({"w": torch.rand(3)}, "model/weights.ckpt")
    shutil.copytree(STORED / "transformers", "hf")
    for _ in range(2):
        cli("match", "model", "model", "-o", "model/recipe.yaml", "--force")
        cli("convert", "hf", "hf/flax", "--to", "flax", "--no-verify", "--force", "--report", "hf/report.html")
        cli("convert", "hf", "hf/weights.npz", "--to", "npz", "--force")


@pytest.fixture
def convert():
    torch.save({"w": torch.ones(2)}, "a.pt")
    return "convert", "a.pt", "a.npz", "--to", "npz", "--force"


@pytest.mark.parametrize(
    "older", ["", FIRST_REPORT, FIRST_REPORT.replace("\n", "\r\n")], ids=["empty", "first", "CRLF"]
)
def test_a_report_replaces_an_empty_file_or_an_earlier_report(convert, older):
    Path("page").write_bytes(older.encode())
    for _ in range(2):
        cli(*convert, "--report", "page")
        assert "<h1" in Path("page").read_text()


@pytest.mark.parametrize("older", ["notes", '<!doctype html>\n<html lang="en">\n<title>Portamento: my notes</title>'])
def test_a_report_replaces_nothing_else_even_with_force(convert, older):
    Path("report.html").write_text(older)
    assert "not an earlier report" in refusal(*convert, "--report", "report.html")
    assert Path("report.html").read_text() == older and not Path("a.npz").exists()


@pytest.mark.parametrize("report", ["a.pt/report.html", "folder", "loop", "pipe", "x" * 300, "out/model.safetensors"])
def test_a_reports_place_is_checked_before_the_source_is_opened(report):
    Path("a.pt").write_text("this would be refused too")
    Path("folder").mkdir()
    Path("loop").symlink_to("loop")
    os.mkfifo("pipe")
    assert report in refusal("convert", "a.pt", "out", "--to", "flax", "--report", report).splitlines()[0]


def test_a_report_may_go_inside_the_port_but_not_over_it(convert):
    command = ("convert", STORED / "transformers", "out", "--to", "transformers", "--no-verify", "--shard-size", "2KB")
    cli(*command, "--report", "out/report.html")
    shard = next(Path("out").glob("model-00001-*"))
    shutil.move("out", "first")
    for report in (shard, shard / "report.html", "out", "out/portamento.json"):
        assert "would replace the port" in refusal(*command, "--report", report)
    assert "would replace the port" in refusal(*convert, "--report", "a.npz/report.html")
    assert sorted(os.listdir()) == ["a.pt", "first"] and Path("first/report.html").is_file()


def test_a_file_that_takes_the_reports_place_meanwhile_is_kept(convert, monkeypatch):
    monkeypatch.setattr("portamento.report.html.page", lambda *_: Path("page").write_text("mine") and "page")
    assert "not an earlier report" in refusal(*convert, "--report", "page") and Path("page").read_text() == "mine"
