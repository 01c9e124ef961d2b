"""A fault planted in the builder must fail at the weights level, with no framework there to run the source."""

import json
import subprocess
import sys

import pytest
from tiny import LAYER_NORM, saved_transformers

PLANT = """
import sys
sys.modules.update(dict.fromkeys(("torch", "transformers", "jax", "flax")))
from portamento.backends.coreml import builder
from portamento.cli import main
from portamento.families.wav2vec2.coreml_program import Wav2Vec2Program as Program
from portamento.tensors import Held

weight, weights, linear = builder.Builder.weight, Program._weights, Program._linear

def transposed(self, name, tensor):
    return weight(self, name, Held(tensor.read().T) if name.endswith("1.attention.v_proj.weight") else tensor)

def swapped(self, path, x):
    swaps = {"q_proj": "k_proj", "k_proj": "q_proj"}
    block, _, last = path.rpartition(".")
    return linear(self, f"{block}.{swaps[last]}" if last in swaps else path, x)

def without_bias(layer):
    def kept(self, path, *keys):
        return {key: value for key, value in weights(self, path, *keys).items() if (path, key) != (layer, "bias")}
    return kept
"""
DENSE, CONV = "encoder.layers.1.feed_forward.output_dense", "feature_extractor.conv_layers.2.conv"
FAULTS = {
    "none": ("", None),
    "transposed": ("builder.Builder.weight = transposed", "encoder.layers.1.attention.v_proj"),
    "swapped": ("Program._linear = swapped", "encoder.layers.0.attention.q_proj"),
    "lost bias": (f"Program._weights = without_bias({DENSE!r})", DENSE),
    "lost conv bias": (f"Program._weights = without_bias({CONV!r})", CONV),
}
LOSSY = {"float32": "", "float16": "--dtype float16", "int8": "--quantize int8 --option quantize_all=true"}
CASES = [(fault, "float32") for fault in FAULTS] + [("none", "int8"), ("transposed", "int8"), ("swapped", "float16")]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("planted") / "source"
    saved_transformers(folder, **LAYER_NORM)
    return folder


@pytest.mark.parametrize(("fault", "precision"), CASES)
def test_a_fault_in_the_builder_fails_at_the_weights(source, tmp_path, fault, precision):
    plant, layer = FAULTS[fault]
    arguments = ["convert", source, tmp_path / "a.mlpackage", "--to", "coreml", "--json", *LOSSY[precision].split()]
    code = f"{PLANT}\n{plant}\nmain()"
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == (1 if layer else 0), done.stderr
    result = json.loads(done.stdout)
    assert result["levels"] == {"weights": "failed" if layer else "passed", "outputs": "not_run", "task": "not_run"}
    if layer:
        assert result["first_divergence"]["layer"].endswith(layer)


def test_the_account_imports_nothing_of_the_builder():
    code = "import sys, portamento.families.wav2vec2.coreml_artifact; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not [name for name in loaded if name.endswith(("coreml.builder", "coreml_program", "coreml_export"))]
