"""FILE.py:NAME and MODULE:NAME: what is run, and what is said when it fails."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from own_models import NET, export, write
from support import all_bits, cli, cli_json, refusal, without

import portamento
from portamento.sources.user_code import class_named

QUICK = ("--weights", "last.ckpt", "--inputs", "x.npz", "--vary", "none")


def test_a_class_verifies_against_its_export_and_not_against_another(model):
    export(model, (torch.randn(1, 400),), "port.onnx")
    verdict = cli_json("verify", "model.py:Net", "port.onnx", *QUICK)
    assert verdict["passed"] and "loss.weight" in str(verdict["notes"]) and "exp_avg" in str(verdict["notes"])
    assert cli_json("verify", "port.onnx", "model:Net", *QUICK)["passed"]
    np.savez("dotted.npz", **{"input.1": np.load("x.npz")["x"]})
    cli("verify", "model.py:Net", "port.onnx", *QUICK, "--inputs", "dotted.npz")
    model.head.bias.data += 0.1
    export(model, (torch.randn(1, 400),), "port.onnx")
    assert cli_json("verify", "model.py:Net", "port.onnx", *QUICK, status=1)["first_divergence"]["layer"] == "head"
    assert "random" in str(cli_json("verify", "model.py:Net", "port.onnx", *QUICK[2:], status=1)["notes"])


@pytest.mark.parametrize("where", ["top", "forward"])
def test_two_folders_keep_their_own_neighbours(model, where):
    source = NET.replace(".tanh()", ".tanh() * parts.GAIN")
    source = "import parts\n" + source if where == "top" else source.replace("  hidden =", "  import parts; hidden =")
    for folder, gain in (("a", 1), ("b: two", 2), ("c", 1)):
        write(Path(folder, "model.py"), source)
        write(Path(folder, "parts.py"), f"GAIN = {gain}")
    path = list(sys.path)
    imported = {name: sys.modules.get(name) for name in ("parts", "model")}  # other tests have a package named parts
    cli("verify", "a/model.py:Net", "b: two/model.py:Net", *QUICK, status=1)
    cli("verify", "a/model.py:Net", "c/model.py:Net", *QUICK)
    assert sys.path == path and not list(Path().rglob("*.pyc"))
    assert all(sys.modules.get(name) is module for name, module in imported.items())


@pytest.mark.parametrize("init", [True, False])
def test_a_package_with_relative_imports_and_a_dataclass(model, init):
    write(Path("src/pack/layers.py"), NET)
    source = """
        from __future__ import annotations
        from dataclasses import dataclass
        from ..layers import Net

        @dataclass
        class Config:
            width: int = 6

        def build(config: Config = Config()):
            return Net()

        instance = Net()
    """
    write(Path("src/pack/nets/small.py"), source)
    for folder in ("src/pack", "src/pack/nets") if init else ():
        write(Path(folder, "__init__.py"))
    for name in ("src/pack/nets/small.py:build", "src.pack.nets.small:instance"):
        assert all_bits(portamento.open(name, weights="last.ckpt")) == all_bits(model.state_dict())


@pytest.mark.parametrize("folder", ["code", "onnx"])
def test_a_folder_with_the_name_of_another_package(model, folder):
    write(Path(folder, "layers.py"), NET)
    write(Path(folder, "helper.py"), "from .layers import Net")
    assert all_bits(portamento.open(f"{folder}/helper.py:Net", weights="last.ckpt")) == all_bits(model.state_dict())


def test_a_loaded_class_is_in_evaluation_mode_and_can_be_pickled(model, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    loaded = portamento.load_model(f"{write(Path('kept_net.py'), NET)}:Net", weights="last.ckpt")
    x = torch.randn(1, 400)
    assert torch.equal(pickle.loads(pickle.dumps(loaded))(x), model(x))
    del sys.modules["kept_net"]


def test_a_script_that_prints_and_parses_arguments_leaves_one_json_object(model):
    noise = "import argparse, os\nargparse.ArgumentParser().parse_args()\nprint('hello')\nos.write(1, b'native')"
    write(Path("wave.py"), noise, NET)
    result = without((), "inspect", "wave.py:Net", "--json")
    assert json.loads(result.stdout)["format"] == "class" and "native" in result.stderr


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("import nowhere" + NET, "import nowhere"),
        ("def broken(:" + NET, "SyntaxError"),
        ("import sys; sys.exit(0)" + NET, "__main__"),
        (NET.replace("nn.Dropout()", "nn.Dropout(7)"), "nn.Dropout(7)"),
        (NET.replace("transpose(1, 2)", "transpose(0, 1)"), "in forward"),
        (NET.replace(".tanh()", ".tanh() * open('gain.txt')"), "FileNotFoundError"),
        (NET.replace(".tanh()", ".tanh() * __import__('sys').exit(1)"), "SystemExit"),
    ],
    ids=["import", "syntax", "exit", "constructor", "forward", "file", "exit in forward"],
)
def test_an_error_shows_the_users_frames_only(model, source, wanted):
    write(Path("port.py"), source)
    for command in (("verify", "model.py:Net", "port.py:Net"), ("trace", "port.py:Net", "-o", "t.safetensors")):
        lines = cli_json(*command, *QUICK, status=2)["advice"]
        frames = [line for line in lines if line.strip().startswith("File ")]
        assert frames and all("port.py" in line for line in frames) and wanted in "\n".join(lines)
    with pytest.raises(portamento.PortamentoError, match=r"port\.py"):
        portamento.verify("port.py:Net", "model.py:Net", "x.npz", weights="last.ckpt", vary="none")


@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("model.py", "It defines Net, Wide, number"),
        ("model.py:Net()", "model.py:NAME"),
        ("model.py:Nett", "Did you mean Net?"),
        ("model.py:Wide", "def build(): return Wide(width=...)"),
        ("model.py:number", "not a model"),
        ("other.py:Net", "other.py does not exist"),
        ("no.such:Net", "no module no"),
    ],
)
def test_a_slip_in_the_name_gets_the_next_step(model, name, wanted):
    write(Path("model.py"), NET, "class Wide(nn.Module):\n  def __init__(self, width): ...\ndef number(): return 3")
    assert wanted in refusal("inspect", name)


def test_nothing_runs_that_was_not_named_so(model):
    write(Path("model.py"), "open('ran', 'w')", NET)
    torch.save(model.state_dict(), "model:Net")
    assert portamento.open("model:Net").format == "torch"
    for command in (("transcribe", "model.py:Net", "x.wav"), ("align", "model.py:Net", "x.wav", "--text", "a")):
        assert "labels" in refusal(*command)
    assert "labels" in refusal("evaluate", "model.py:Net", "--manifest", "list.jsonl")
    assert "safetensors" in refusal("convert", "model.py:Net", "out", "--to", "flax")
    assert "does not exist" in refusal("inspect", "model.py:Net", "--weights", "./missing.ckpt")
    refusal("inspect", "model.py")
    assert not Path("ran").exists()


@given(st.from_regex(r"(?a)[\w-]{1,8}/[\w-]{1,8}(/\w{1,5})?(@[\w:]{1,8})?", fullmatch=True))
def test_a_hub_id_is_no_class(name):
    assert class_named(name) is None


def test_no_output_replaces_the_code_or_the_weights(model):
    write(Path("port.py"), "from model import Net")
    for output in ("port.py", "model.py", "last.ckpt"):
        assert "would replace" in refusal("trace", "port.py:Net", "-o", output, "--force", *QUICK)
        arguments = ("port.py:Net", output, "--to", "torch", "--force", *QUICK[:2])
        assert "would replace" in refusal("convert", *arguments)


def test_a_class_is_traced_converted_and_compared(model):
    cli("trace", "model.py:Net", "-o", "trace.safetensors", *QUICK)
    cli("verify", "trace.safetensors", "model.py:Net", *QUICK[:2])
    cli("convert", "model.py:Net", "out.pt", "--to", "torch", *QUICK[:2])
    assert all_bits(torch.load("out.pt")) == all_bits(model.state_dict())
    cli("diff", "out.pt", "model.py:Net", *QUICK[:2])
    cli("diff", "out.pt", "model.py:Net", status=1)


def test_an_untrained_twin_is_matched_from_the_command_line(model):
    table = "self.register_buffer('table', torch.arange(3.0), persistent=False)\n        self.drop ="
    write(Path("port.py"), NET.replace("self.head", "self.out").replace("self.drop =", table))
    assert cli_json("match", "model.py:Net", "port.py:Net", "-o", "recipe.yaml", *QUICK[:4])["method"] == "order"
    cli("convert", "model.py:Net", "port.npz", "--to", "npz", "--recipe", "recipe.yaml", *QUICK[:2])
    cli("verify", "model.py:Net", "port.py:Net", *QUICK, "--weights", "port.npz")


def test_the_form_of_a_state_is_checked(model):
    sides = ("verify", "model.py:Net", "model.py:Net")
    assert "twice" in refusal(*sides, "--state", "h=a", "--state", "h=b")
    assert "INPUT=OUTPUT" in refusal(*sides, "--state", "h=") and "INPUT=OUTPUT" in refusal(*sides, "--state", "h")
    with pytest.raises(portamento.PortamentoError, match="not a mapping"):
        portamento.verify(*sides[1:], state=["h=a"])
