"""Each page's commands and Python are run in order, in a folder of small files with the names that the pages use."""

import contextlib
import json
import re
import runpy
import shlex
import shutil
import string
import subprocess
import sys
import warnings

import library_folders
import numpy as np
import pytest
import soundfile
import tiny
import torch
from parakeet_models import random_archive
from small_net import EXPORTED
from support import ROOT, cli

import portamento
from portamento.speech.audio import PROBE_TEXT, bundled_clip
from testbed.conformer import experiment, u2pp
from testbed.whisper_adapters import dora_adapter
from testbed.whisper_models import narrow

PAGES = {page.name: page.read_text() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page], re.DOTALL)


WALKS = {
    "README.md": blocks("README.md", "sh")[1:],
    "tutorial.md": blocks("tutorial.md", "sh"),
    "debugging.md": blocks("debugging.md", "sh")[:3],
}
"""Commands that are run on the files that a reader has, each followed on its page by what it prints."""


def printed_by(command):
    words = shlex.split(command.partition(" > ")[0], comments=True)[1:]
    return cli(*words, status=int(command.endswith("# exits 1"))).stdout


def without_figures(text):
    """Errors and noise differ between processors in their last digits."""
    return " ".join(re.sub(r"(?<![\w:.])\d[\d.]*(e[+-]\d+)?", "N", text).split())


@pytest.mark.parametrize("page", WALKS)
def test_a_walk_prints_what_its_page_shows(page, tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "src").symlink_to(ROOT / "src")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    for commands, shown in zip(WALKS[page], blocks(page, "text"), strict=True):
        *preparations, command = commands.splitlines()
        for program, *words in map(shlex.split, preparations):
            if program == "cd":
                monkeypatch.chdir(words[0])
            else:
                subprocess.run([sys.executable if program == "python" else program, *words], check=True)
        printed = without_figures(printed_by(command))
        assert [part for part in map(without_figures, shown.split("...\n")) if part not in printed] == []


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docs")
    shutil.copytree(ROOT / "examples", folder / "examples")
    soundfile.write(folder / "talk.flac", bundled_clip(16_000).samples, 16_000)
    (folder / "talk.txt").write_text(PROBE_TEXT)
    (folder / "data.list").write_text(json.dumps({"key": "talk", "wav": "talk.flac", "txt": PROBE_TEXT}))
    tiny.torchaudio_file(folder / "model.pt")
    for name, kind in (("wavlm-ctc", "WavLMForCTC"), ("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC")):
        tiny.saved_transformers(folder / name, kind, initializer_range=0.1, **tiny.LAYER_NORM)
        (folder / name / "vocab.json").write_text(json.dumps({token: n for n, token in enumerate(LETTERS)}))
    units = ["<blank>", "<unk>", "▁", *string.ascii_uppercase, "<sos/eos>"]
    for name in ("conformer", "u2pp"):
        experiment(folder / "exp" / name, u2pp(width=32, layers=1, units=30, hidden=64, heads=2), units)
    dora_adapter(narrow(folder / "my-whisper", encoder_layers=1), folder / "my-lora")
    random_archive(("transducer", "ctc"), (0, 1, 2)).save(folder / "tuned.nemo")
    library_folders.classifier(folder / "keywords")
    tiny.ace_step_file(folder / "last.ckpt")
    tiny.small_dcae().save_config(folder)
    torch.save({f"vae.{name}": t for name, t in tiny.small_dcae().state_dict().items()}, folder / "vae.ckpt")
    for epoch in (28, 29, 30):
        torch.save(torch.nn.Linear(4, 4).state_dict(), folder / f"{epoch}.pt")
    torch.save({key: torch.nn.Linear(4, 4).state_dict() for key in ("state_dict", "ema")}, folder / "trained.ckpt")
    shapes = {"blocks.0.qkv.weight": (12, 4), "conv.weight_g": (4, 1, 1), "conv.weight_v": (4, 4, 3)}
    shapes |= {"head.bias": (5,), "loss.scale": (2,)}
    torch.save({name: torch.randn(shape) for name, shape in shapes.items()}, folder / "packed.pt")
    (folder / "recipe.yaml").write_text(blocks("recipes.md", "yaml")[0])
    portamento.convert(folder / "wavlm-ctc", folder / "graph", "onnx", verify=False)
    for name in ("model.onnx", "port.onnx"):
        shutil.copy(folder / "graph/model.onnx", folder / name)
    shutil.copy(EXPORTED / "float.tflite", folder / "net.tflite")
    shutil.copy(EXPORTED / "int8.tflite", folder / "net-int8.tflite")
    np.savez(folder / "inputs.npz", audio=bundled_clip(16_000).samples[None, 4000:9000])
    with contextlib.chdir(folder), warnings.catch_warnings(action="ignore"):
        for example in ("denoiser", "wake_word"):
            runpy.run_path(f"examples/{example}.py", run_name="__main__")
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "(?:sh|python)") and page != "tutorial.md"])
def test_a_page_does_what_it_says(files, page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "my files, 音声"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shown = "".join(block for block in blocks(page, "sh") if block not in WALKS.get(page, ()))
    lines = shown.replace("\\\n", "").splitlines()
    commands = [line for line in lines if line.startswith("portamento ")]
    assert commands or blocks(page, "python")
    assert all(map(printed_by, commands))
    code = "\n".join(blocks(page, "python"))
    capsys.readouterr()
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == re.findall(r"^# (.*)", code, re.MULTILINE)


@pytest.mark.parametrize("page", ["README.md", "CONTRIBUTING.md"])
def test_every_link_leads_to_a_file_and_a_heading(page):
    """MkDocs checks the manual's own."""
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        target = ROOT / (path or page)
        assert target.is_file(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
