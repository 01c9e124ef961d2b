"""What holds for every family and every target."""

import json
import pathlib
import pkgutil
import re
from importlib import import_module

import pytest
import tiny
import torch
from parakeet_models import random_archive
from support import FRAMEWORKS, cli, cli_json, refusal, without

from portamento.conversion.targets import destinations, is_one_file
from portamento.families import FAMILIES
from testbed.conformer import experiment, u2pp
from testbed.whisper_models import narrow

TARGETS = list(destinations())
CONTAINERS = {"safetensors", "torch", "npz", "pdparams", "msgpack"}
SUITS = {
    "wav2vec2": {"transformers", "torchaudio", "flax", "onnx", "coreml"},
    "wenet": {"wenet", "paddle", "onnx", "sherpa-onnx", "bpu"},
    "whisper": {"transformers", "openai-whisper", "ctranslate2", "whisper-cpp", "mlx", "onnx", "sherpa-onnx"},
    "parakeet": {"nemo", "transformers", "onnx", "sherpa-onnx", "mlx"},
    "acestep": {"ace-step"},
    "library": {"diffusers"},
    None: set(),
}
# These go through torch's exporters, which are slow, so tests/exporting runs them.
EXPORTED = {"wav2vec2": {"litert"}, "library": {"onnx", "coreml", "litert"}}
NOT_LOADED_HERE = {
    ("acestep", "ace-step"),
    ("wenet", "bpu"),
    ("wenet", "onnx"),
    ("whisper", "onnx"),
    ("parakeet", "nemo"),
}


def loaded_by(usage):
    """Run the verdict's line, with the imports that a user would add."""
    scope = {"pathlib": pathlib, "mlx": import_module("mlx")}
    called = usage.partition("(")[0]
    if called[0].isupper():
        name = called.partition(".")[0]
        scope[name] = getattr(import_module("diffusers" if name.startswith("Autoencoder") else "transformers"), name)
    else:
        pkgutil.resolve_name(called)
        package = called.partition(".")[0]
        scope[package] = import_module(package)
    return eval(usage, scope)


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources") / "модели [1] 音"
    units = ["<blank>", "<unk>", *"abcde", "<sos/eos>"]
    wenet = experiment(folder / "wenet", u2pp(width=32, layers=1, units=8, hidden=64, heads=2), units)
    dcae = tiny.small_dcae()
    dcae = type(dcae).from_config(dcae.config, in_channels=3)  # for pictures, so that it isn't ACE-Step's
    dcae.save_pretrained(folder / "dcae")
    torch.save(torch.nn.Linear(3, 4).state_dict(), folder / "own.pt")
    whisper = narrow(folder / "whisper", "turbo", encoder_layers=1, decoder_layers=2)
    parakeet = random_archive(("transducer",), (0, 1, 2)).save(folder / "a.nemo")
    files = tiny.torchaudio_file(folder / "a.pt"), wenet, whisper, parakeet, tiny.ace_step_file(folder / "b.pt")
    return dict(zip(SUITS, (*files, folder / "dcae", folder / "own.pt"), strict=True))


def test_every_family_and_target_has_its_row():
    assert set(SUITS) == {*FAMILIES, None} and CONTAINERS.union(*SUITS.values(), *EXPORTED.values()) == set(TARGETS)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", SUITS)
def test_a_port_is_verified_and_opens_again_or_the_targets_that_suit_are_listed(sources, tmp_path, family, target):
    output = tmp_path / "порт [1] 音"
    command = ("convert", sources[family], output, "--to", target)
    exported = EXPORTED.get(family, set())
    if target in exported:
        assert "fixed_length" in refusal(*command, "--option", "unknown=1") and not list(tmp_path.iterdir())
        return
    if target not in SUITS[family] | CONTAINERS:
        listed = re.search(r"Targets that suit it: (.*)\.", refusal(*command))[1]
        assert set(listed.split(", ")) == SUITS[family] | CONTAINERS | exported and not list(tmp_path.iterdir())
        return
    result, runs = cli_json(*command), target not in {*CONTAINERS, "ace-step"}
    assert result["passed"] and result["first_divergence"] is None and list(tmp_path.iterdir()) == [output]
    assert (result["levels"]["weights"], result["levels"]["outputs"]) == ("passed", "passed" if runs else "not_run")
    assert bool(result["layers"]) == runs and "--force" in refusal(*command)
    accounted = {name for entry in result["ledger"] for name in entry["sources"]}
    assert accounted == {tensor["name"] for tensor in cli_json("inspect", sources[family])["tensors"]}
    if (family, target) not in NOT_LOADED_HERE:
        assert loaded_by(result["usage"]) is not None
    if target in CONTAINERS:
        cli("diff", sources[family], output)
        return
    if is_one_file(target):
        assert output.is_file() and cli_json("inspect", output)["family"] == family
        return
    record = (output / "portamento.json").read_text()
    assert json.loads(record)["version"] == 1 and str(tmp_path.parent) not in record
    if runs:
        assert cli_json("inspect", output)["record"] == json.loads(record)
        shown = cli("verify", sources[family], output, "--vary", "none").stdout.splitlines()
        assert shown[0] == "PASSED" and max(map(len, shown)) <= 80 and not any("x noise" in line for line in shown)


@pytest.mark.parametrize(("family", "target"), [("wav2vec2", "flax"), ("wenet", "paddle"), ("library", "diffusers")])
def test_with_no_extra_a_port_between_layouts_says_that_outputs_were_not_run(sources, tmp_path, family, target):
    done = without(FRAMEWORKS, "convert", sources[family], tmp_path / "port", "--to", target)
    assert done.returncode == 0 and "outputs were not run" in done.stdout and not done.stderr, done.stderr
