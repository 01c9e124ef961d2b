"""What users' programs rely on. Add to these lists, and never take from them."""

import inspect
import re

import pytest
import typer.main
from support import ROOT, cli, cli_json

import portamento
from portamento.cli import app
from portamento.conversion.targets import destinations
from portamento.targets.runtimes import RUNTIMES

READ = "adapter take config vocab settings"
PROBE = f"audio text manifest gradients device vary {READ}"
FUNCTIONS = {  # positional arguments in order, then those given by name
    "open": ("source", f"weights {READ}"),
    "load_model": ("source", f"weights {READ}"),
    "convert": (
        "source output to",
        "recipe average options dtype quantize shard_size chunk_size left_chunks verify force inputs budget report "
        "require state weights " + PROBE,
    ),
    "verify": ("reference port inputs", f"budget pairs report require state fix force weights {PROBE}"),
    "assert_same": ("reference port inputs", ""),
    "trace": ("model output inputs", f"force weights {PROBE}"),
    "match": ("a b output inputs", "force weights take"),
}

READ_FLAGS = "--adapter --take --config --vocab --set"
PROBE_FLAGS = f"--audio --text --manifest --inputs --gradients --device --vary {READ_FLAGS}"
DECODE_FLAGS = f"--language --search --chunk-size --left-chunks {READ_FLAGS}"
COMMANDS = {
    "inspect": f"--tensors --weights {READ_FLAGS}",
    "convert": "--to --recipe --average --option --dtype --shard-size --quantize --chunk-size --left-chunks "
    f"--no-verify --force --layers --budget --report --require --state --weights {PROBE_FLAGS}",
    "diff": "--weights --adapter --take",
    "verify": f"--pairs --layers --budget --report --require --state --fix --force --weights {PROBE_FLAGS}",
    "trace": f"-o --output --force --weights {PROBE_FLAGS}",
    "match": "-o --output --force --inputs --weights --take",
    "transcribe": DECODE_FLAGS,
    "align": f"--text --text-file --format --lines {READ_FLAGS}",
    "evaluate": f"--manifest --scheduler --workers {DECODE_FLAGS}",
    "lint": "--for",
}
OPTIONS = {
    "transformers": "head",
    "flax": "head",
    "nemo": "head",
    "mlx": "head",
    "ace-step": "run",
    "onnx": "lengths normalize cpu word_times fixed_length head",
    "sherpa-onnx": "streaming cpu word_times head",
    "bpu": "layer_norm",
    "coreml": "min_length max_length default_length lengths deployment_target normalize quantize_all fixed_length",
    "litert": "fixed_length",
}

STORED = ROOT / "tests/stored/1"
REFERENCE = (ROOT / "docs/reference.md").read_text()


def test_the_public_names_and_the_commands():
    assert set(portamento.__all__) == {*FUNCTIONS, "PortamentoError"}
    assert set(typer.main.get_command(app).commands) == set(COMMANDS)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_keeps_its_arguments(name):
    positional, named = map(str.split, FUNCTIONS[name])
    found = inspect.signature(getattr(portamento, name)).parameters.values()
    assert [p.name for p in found if p.kind is p.POSITIONAL_OR_KEYWORD] == positional
    assert {p.name for p in found if p.kind is p.KEYWORD_ONLY and p.default is not p.empty} == set(named)
    assert f"`{name}(" in REFERENCE
    docstring = getattr(portamento, name).__doc__
    assert [p.name for p in found if f"\n        {p.name}: " not in docstring] == []
    assert f"portamento.{name}(" in docstring.partition("Example:")[2]


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_keeps_its_flags_and_explains_them(name):
    parameters = typer.main.get_command(app).commands[name].params
    flags = {flag for parameter in parameters for flag in parameter.opts if flag.startswith("-")}
    assert flags == {*COMMANDS[name].split(), "--json"}
    assert flags <= set(re.findall(r"(?<=[` ])--?[a-z-]+", REFERENCE))
    assert f"Example: portamento {name} " in cli(name, "--help").stdout


def test_each_target_keeps_its_options_and_the_manual_has_them():
    offered = {
        name: {option for target in destination.exporters.values() for option in target.options}
        for name, destination in destinations().items()
    }
    for name, runtime in RUNTIMES.items():
        offered[name] |= set(runtime.options)
    assert {name: options for name, options in offered.items() if options} == {
        name: set(options.split()) for name, options in OPTIONS.items()
    }
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    assert [key for key in " ".join(OPTIONS.values()).split() if not re.search(rf"\b{key}\b", manual)] == []


def test_a_verdict_has_its_json_keys_as_attributes():
    sides = STORED / "source.pt", STORED / "transformers"
    verdict, data = portamento.verify(*sides), cli_json("verify", *sides)
    keys = "passed levels first_divergence layers gradients assumptions reference port cost cases padding transcripts"
    assert {*keys.split(), "unpaired", "notes", "coverage"} <= set(data) and all(hasattr(verdict, key) for key in data)
    coverage = "shortest_input longest_input variations skipped outputs_left_out weights_unreached"
    coverage += " outputs_only windowed"
    assert set(coverage.split()) <= set(data["coverage"])
    assert data["levels"] == {key: getattr(verdict.levels, key) for key in ("weights", "outputs", "task")}
    for key, inner in {
        "layers": "name port_name error noise tolerance times_noise passed",
        "assumptions": "key value reason override status",
    }.items():
        assert all(data[key][0][part] == getattr(getattr(verdict, key)[0], part) for part in inner.split())
