"""Files that a release wrote. They are never made again: every later release has to open them as they are."""

import json
import shutil

import pytest
from support import ROOT, cli, cli_json, edit_json, refusal

import portamento

STORED = ROOT / "tests/stored/1"


def test_a_recipe(tmp_path):
    cli("convert", STORED / "source.pt", tmp_path / "port", "--to", "safetensors", "--recipe", STORED / "recipe.yaml")
    cli("diff", tmp_path / "port", STORED / "transformers")


@pytest.mark.parametrize("port", ["transformers", "onnx", "coreml.mlpackage"])
def test_a_trace_and_the_ports_of_its_model(port):
    for reference in ("trace.safetensors", "source.pt"):
        verdict = portamento.verify(STORED / reference, STORED / port)
        assert verdict.levels.task == "passed" and verdict and len(verdict.layers) > 10


def test_a_record(tmp_path):
    stored = json.loads((STORED / "transformers/portamento.json").read_text())
    assert portamento.open(STORED / "transformers").record == stored
    assert "from source.pt to transformers" in cli("inspect", STORED / "transformers").stdout
    edit_json(shutil.copytree(STORED / "transformers", tmp_path / "later") / "portamento.json", version=99)
    assert any("version 99" in note for note in cli_json("inspect", tmp_path / "later")["notes"])


def test_a_later_recipe_is_refused(tmp_path):
    (tmp_path / "recipe.yaml").write_text((STORED / "recipe.yaml").read_text().replace("version: 1", "version: 99"))
    assert "99" in refusal(
        "convert", STORED / "source.pt", tmp_path / "a", "--to", "npz", "--recipe", tmp_path / "recipe.yaml"
    )


@pytest.mark.parametrize("port", ["transformers", "onnx"])
def test_a_trace_of_the_second_version(port):
    verdict = portamento.verify(STORED.with_name("2") / "trace.safetensors", STORED / port)
    assert verdict.levels.task == "passed" and verdict and len(verdict.layers) > 10
    assert {"batch", "level", "repeat"} <= set(verdict.coverage.variations)
