"""The HTML report, in a real browser."""

import os
import shutil

import pytest
import tiny
import torch
from playwright.sync_api import sync_playwright
from support import cli

import portamento

HOSTILE = "<img src=x onerror=document['title']='ran'>$\\frac$"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


def opened(browser, path):
    page, asked = browser.new_page(), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(path.as_uri())
    assert [url for url in asked if not url.startswith("data:")] == [path.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return page


def test_a_failure_shows_its_cause_and_pictures_and_names_stay_text(browser, tmp_path):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(torch.nn.Sequential().eval())
        models[-1].add_module(HOSTILE, torch.nn.Linear(16, 16).eval())
    models[1][0].weight.data = models[1][0].weight.data.T
    portamento.verify(*models, (torch.randn(1, 40, 16),), report=tmp_path / "report.html")
    page = opened(browser, tmp_path / "report.html")
    assert page.inner_text("h1") == f"FAILED at {HOSTILE}: transposed weight" and page.title() != "ran"
    assert page.evaluate("[...document.images].map(image => image.id + (image.naturalWidth > 500))") == [
        "depthtrue",
        "layertrue",
    ]


def test_a_conversion_shows_its_ledger_and_transcripts(browser, tmp_path, short_speech):
    source = tiny.torchaudio_file(tmp_path / "model.pt")
    cli(
        "convert",
        source,
        tmp_path / "port",
        "--to",
        "transformers",
        "--audio",
        short_speech,
        "--report",
        tmp_path / "r.html",
    )
    page = opened(browser, tmp_path / "r.html")
    assert page.inner_text("h1") == "PASSED" and "lm_head.weight" not in page.inner_text("body")
    page.click("text=Ledger")
    assert "aux.weight\tlm_head.weight\trenamed" in page.inner_text("body") and "short.wav" in page.inner_text("body")
