"""Tapes and settings of graphs that branch, that were quantised, or that a family drives."""

import json

import numpy as np
import pytest
from backends.coreml.test_loops import Recurrent, traced
from backends.onnx_models import FEATURES, Encoder, dynamic, exported, opened, optimised, tapped, trained, written
from backends.tape_models import X, assert_no_gaps, in_onnx, sources, writers
from support import close
from torch import nn

from portamento.backends.coreml.runner import MilRunner
from portamento.formats.reading import open_checkpoint
from portamento.model import Overrides


def arrays(runner):
    return [tensor.read() for tensor in runner.graph.tensors.values()]


@pytest.mark.parametrize("made", ["plain", "dynamo", "optimised", "unrounded"])
def test_every_layer_of_an_export_has_a_step_that_wrote_it(tmp_path, made):
    options = {"dynamo": True, "dynamic_axes": None, "opset_version": 20} if made == "dynamo" else {}
    path = exported(trained(Encoder), tmp_path / "a.onnx", **options)
    artifact = opened(optimised(path) if made == "optimised" else path)
    if made == "unrounded":
        artifact = opened(dynamic(path)).rounding().without({})
    runner, inputs = artifact.load().runner, {"x": FEATURES}
    heard, _ = tapped(runner, inputs)
    tape = runner.tape(inputs, ())
    assert_no_gaps(tape, arrays(runner))
    assert all(writers(tape, values) for values in heard.values())
    sealed = runner.tape(inputs, {"blocks.0"}, Overrides(until="blocks.1"))
    assert_no_gaps(sealed, arrays(runner))
    block = [step for step in sealed.steps if step.layer.startswith("blocks.0")]
    # The optimiser leaves a residual sum with no scope in the middle of the block.
    assert len(block) == (2 if made == "optimised" else 1) and all(step.sealed for step in block)
    assert block[-1] in writers(sealed, heard["blocks.0"]) and sealed.steps[-1] in writers(sealed, heard["blocks.1"])


def test_values_are_followed_through_branches_and_sequences(tmp_path):
    text = """g (float[2,5,8] x, bool c) => (float[2,5,8] y) {
        parts = SplitToSequence<axis=2>(x)
        whole = ConcatFromSequence<axis=2>(parts)
        doubled = Add(whole, whole)
        z = If(c) <then_branch = a () => (float[2,5,8] t) { t = MatMul(doubled, w) },
                   else_branch = b () => (float[2,5,8] e) { e = Neg(doubled) }>
        y = If(c) <then_branch = a () => (float[2,5,8] u) { u = Abs(z) },
                   else_branch = b () => (float[2,5,8] v) { v = Sin(z) }>
    }"""
    runner = opened(written(tmp_path / "a.onnx", text, w=np.eye(8, dtype=np.float32))).load().runner
    for taken, wanted in ((True, np.abs(2 * X)), (False, np.sin(-2 * X))):
        tape = runner.tape({"x": X, "c": np.array(taken)}, ())
        assert_no_gaps(tape, arrays(runner))
        assert tape.inputs["x"] in sources(tape, writers(tape, wanted)[-1])
        assert tape.steps[2].reads == 2 * tape.steps[1].writes


def test_values_are_followed_through_a_core_ml_loop_and_its_lists(tmp_path):
    runner = MilRunner(open_checkpoint(traced(Recurrent(nn.GRU, 1, False).eval(), tmp_path / "a.mlpackage", "FLOAT32")))
    inputs = {"x": X[:1, :, :6]}
    (output,) = runner.run(inputs).values()
    tape = runner.tape(inputs, ())
    constants = runner.checkpoint.constants | runner.checkpoint.tensors
    assert_no_gaps(tape, [tensor.read() for tensor in constants.values() if tensor.dtype.kind != "U"])
    assert tape.inputs["x"] in sources(tape, writers(tape, output)[-1])
    assert "while_loop" in {step.operation.name for step in tape.steps}
    assert all(values.dtype.kind in "fiub" for values in tape.values.values())
    json.dumps([step.operation.arguments for step in tape.steps], allow_nan=False)


def test_a_value_that_leaves_a_sealed_layer_and_comes_back_is_read_after_it_is_written(tmp_path):
    text = """g (float[2,5,8] x) => (float[2,5,8] y) {
        ["/a/Sin"] s = Sin(x)
        ["/b/Cos"] c = Cos(s)
        ["/a/Add"] y = Add(s, c)
    }"""
    tape = opened(written(tmp_path / "a.onnx", text)).load().runner.tape({"x": X}, {"a"})
    assert [step.layer for step in tape.steps] == ["a", "b", "a"]
    assert_no_gaps(tape, [])


def test_attributes_of_every_plain_type_are_settings(tmp_path):
    text = """g (float[2,5,8] x) => (float[N,C,T] y) {
        ["/conv/Conv"] c = Conv<pads=[1,1]>(x, w)
        ["/pad/Pad"] p = Pad<mode="reflect">(c, pads)
        ["/soft/Softmax"] y = Softmax(p)
    }"""
    constants = {"w": np.random.default_rng(0).standard_normal((4, 5, 3), np.float32), "pads": np.array([0, 0, 1] * 2)}
    runner = opened(written(tmp_path / "a.onnx", text, **constants)).load().runner
    assert runner.settings("conv")["pads"] == [1, 1]
    assert runner.settings("pad") == {"mode": "reflect"} and runner.settings("soft") == {"axis": -1}
    changes = {"conv": {"pads": [4, 0], "dilations": [2]}, "pad": {"mode": "edge"}, "soft": {"axis": 1}}
    text = text.replace("pads=[1,1]", "pads=[4,0], dilations=[2]").replace("reflect", "edge")
    other = written(tmp_path / "b.onnx", text.replace("Softmax(", "Softmax<axis=1>("), **constants)
    wanted = opened(other).load().runner.run({"x": X})["y"]
    close(runner.run({"x": X}, None, Overrides(settings=changes))["y"], wanted, 1e-6)
    assert np.abs(runner.run({"x": X})["y"] - wanted).max() > 0.1
    tape = runner.tape({"x": X}, (), Overrides(settings=changes))
    assert tape.steps[1].operation.arguments == {"data": "tensor(2, 4, 8)", "pads": [0, 0, 1] * 2, "mode": "edge"}


def test_a_factor_in_a_constant_node_can_be_changed(tmp_path):
    runner = opened(in_onnx(tmp_path)).load().runner
    (layer,) = (name for name, layer in runner.layers.items() if layer.kind == "Mul")
    ((name, factor),) = runner.scalars_of(layer).items()
    assert factor == np.float32(0.35)
    plain, _ = tapped(runner, {"x": X})
    changed, _ = tapped(runner, {"x": X}, Overrides(weights={name: 2 * factor}))
    close(changed[layer], 2 * plain[layer], 1e-6)
