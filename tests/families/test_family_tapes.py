"""The runners that the families put around their exports keep tapes too."""

import numpy as np
import pytest
import tiny
from backends.tape_models import sources, writers

import portamento
from portamento.model import LoadOptions, Overrides
from portamento.sources.artifacts import open_artifact

RANDOM = np.random.default_rng(0)


def check(runner, inputs, *roles):
    """With all before it agreed, a layer's output is written last, from the inputs, and can be replaced."""
    heard = {}
    runner.run(inputs, heard.__setitem__)
    layer, later = (next(name for name in heard if role in (name, runner.layer(name).role)) for role in roles)
    earlier = list(heard)[: list(heard).index(layer)]
    tape = runner.tape(inputs, earlier, Overrides(until=layer))
    last = writers(tape, heard[layer])[-1]
    assert last is tape.steps[-1] and not last.sealed
    assert tape.inputs[next(iter(inputs))] in sources(tape, last)
    assert {step.layer for step in tape.steps if step.sealed} <= set(earlier)
    assert any(step.sealed for step in tape.steps)
    changed = {}
    runner.run(inputs, changed.__setitem__, Overrides(substitute={layer: lambda _: -heard[layer]}, until=later))
    assert np.abs(changed[later] - heard[later]).max() > 1e-2


@pytest.mark.parametrize("target", ["onnx", "coreml", "flax"])
def test_wav2vec2(tmp_path, target):
    port = tmp_path / {"onnx": "port.onnx", "coreml": "port.mlpackage"}.get(target, "port")
    options = {"min_length": 4000, "default_length": 4000, "max_length": 8000} if target == "coreml" else {}
    portamento.convert(tiny.torchaudio_file(tmp_path / "model.pt"), port, target, options=options, verify=False)
    runner = open_artifact(port, LoadOptions()).load().runner
    # JAX compiles each operation by itself here, so it stops early.
    stack, end = ("feature_extractor.conv_layers", ".conv") if target == "flax" else ("encoder.layers", "")
    check(runner, {"audio": RANDOM.standard_normal((1, 4000), np.float32)}, f"{stack}.0", f"{stack}.1{end}")


def test_a_tape_goes_on_from_one_of_wenets_graphs_into_the_next(shared, tmp_path):
    portamento.convert(shared / "wenet/u2pp", tmp_path / "port", "onnx", verify=False)
    runner = open_artifact(tmp_path / "port", LoadOptions()).load().runner
    check(runner, {"feats": RANDOM.standard_normal((1, 40, 80), np.float32)}, "ctc.ctc_lo", "ctc")
