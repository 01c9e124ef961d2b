"""What a verdict and a table look like, in a terminal and in a notebook."""

import copy
import html

import numpy as np
import pytest
import torch
from support import cli

import portamento

FEATURES = torch.randn(1, 20, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def models():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(6))).eval()
    return model, copy.deepcopy(model)


def test_a_pass_leads_with_what_was_and_was_not_proven(models):
    lines = str(portamento.verify(*models, (FEATURES,), vary="length")).splitlines()
    text = " ".join(" ".join(lines).split())
    assert lines[0] == "PASSED" and len(lines) < 14 and "x noise" not in text
    assert "agree on 6 layers and 1 output" in text and "Not proven No transcripts" in text


def test_a_failure_leads_with_its_cause_and_then_has_the_layers(models):
    models[1][2].weight.data = models[1][2].weight.data.T
    verdict = portamento.verify(*models, (FEATURES,), vary="none")
    assert str(verdict).startswith("FAILED at 2: transposed weight\n") and "WRONG" in str(verdict)
    assert "Proven" not in str(verdict)
    frame = verdict._repr_html_()
    page = frame.partition('srcdoc="')[2].removesuffix('"></iframe>')
    assert frame.startswith("<iframe sandbox") and not set(page) & set('<>"')
    assert "transposed weight</h1>" in html.unescape(page)


def test_a_pass_claims_no_more_than_was_shown(models, tmp_path, monkeypatch):
    def told(verdict):
        return " ".join(str(verdict).split())

    lossy = portamento.verify(models[0], models[1].half(), (FEATURES,), vary="none")
    assert "With the rounding to fewer bits taken out" in told(lossy) and "taken out" in lossy._repr_html_()
    monkeypatch.chdir(tmp_path)
    torch.save(models[0].state_dict(), "model.pt")
    cast = told(portamento.convert("model.pt", "turbo", "torch", dtype="float16"))
    assert "right weights" not in cast and "12 cast to float16" in cast and "torch.load('./turbo')" in cast


def test_every_layer_is_printed_on_request(models, tmp_path):
    trace = portamento.trace(models[0], tmp_path / "trace.safetensors", (FEATURES,), vary="none").output
    assert " ok" not in cli("verify", trace, trace).stdout
    assert cli("verify", trace, trace, "--layers").stdout.count(" ok\n") == 7


def test_a_long_name_stays_whole_and_the_figures_stay_in_their_columns(tmp_path, monkeypatch):
    long = "model.encoder.layers.attention.relative_position_bias.projection_of_the_keys.weight_g"
    np.savez(tmp_path / "a.npz", **{long: np.ones((1024, 512), np.float32), "b": np.ones(2, np.float32)})
    monkeypatch.setenv("COLUMNS", "80")
    table = cli("inspect", tmp_path / "a.npz").stdout.partition("\n\n")[2].splitlines()
    figures = [line for line in table if line.endswith(("dtype", "float32"))]
    assert f"{long} (1024, 512)" in table
    assert len(figures) == 3 and len(set(map(len, figures))) == 1 and len(figures[0]) <= 80
