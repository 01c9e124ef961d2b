"""What every backend's tape holds, and what becomes of a layer's output that is replaced."""

import json
import linecache

import numpy as np
import pytest
from backends.tape_models import BIASES, WEIGHTS, X, assert_no_gaps, linear, runner_in, sources, writers
from support import close

from portamento.model import PLAIN, Overrides
from portamento.model import tape as tape_module
from portamento.model.altered import Altered

INPUTS = {"x": X}
STORED = [*WEIGHTS.values(), *BIASES.values()]
LIVE = ("torch", "flax", "paddle")


@pytest.fixture(scope="module", params=[*LIVE, "onnx", "coreml"])
def backend(request):
    return request.param


@pytest.fixture(scope="module")
def runner(backend, tmp_path_factory):
    return runner_in(backend, tmp_path_factory.mktemp(backend))


def tapped(runner, overrides=PLAIN):
    heard = {}
    (heard["output"],) = runner.run(INPUTS, heard.__setitem__, overrides).values()
    return heard


def step_named(tape, name):
    """The block's own, on its frames."""
    own = (step for step in tape.steps if step.layer.lstrip("/").startswith("block"))
    return next(step for step in own if step.operation.name.lower() == name and tape.values[step.reads[0]].ndim == 3)


def test_the_dataflow_is_complete(runner):
    tape, heard = runner.tape(INPUTS, ()), tapped(runner)
    assert_no_gaps(tape, STORED)
    assert np.array_equal(tape.values[tape.inputs["x"]], X)
    for layer in ("first", "block.inner", "last"):
        assert writers(tape, heard[layer])[0].layer == layer
    assert {step.layer for step in tape.steps} <= {"", *runner.layers}
    used = sources(tape, writers(tape, heard["output"])[-1])
    assert tape.inputs["x"] in used
    assert sum(tape.values[key].shape == (8, 8) for key in used) == len(WEIGHTS)
    json.dumps([step.operation.arguments for step in tape.steps], allow_nan=False)


def test_a_step_is_the_call_that_its_author_wrote(backend, runner):
    tape = runner.tape(INPUTS, {"first", "block.inner"})
    pad, mul, gelu, add = steps = [step_named(tape, name) for name in ("pad", "mul", "gelu", "add")]
    assert pad.operation.arguments["mode"] == "reflect"
    assert 0.35 in mul.operation.arguments.values()
    assert {"tanh", "True", "TANH_APPROXIMATION"} & set(map(str, gelu.operation.arguments.values()))
    assert mul.reads[0] == pad.writes[0] and gelu.reads[0] == mul.writes[0] and add.reads[1] == pad.reads[0]
    for operation in (step.operation for step in steps):
        if backend in LIVE:
            assert linecache.getline(operation.file, operation.line).endswith(f"# {backend} {operation.name}\n")
        else:
            assert operation.file and operation.line is None


def test_an_agreed_layer_is_one_step(runner):
    tape, heard = runner.tape(INPUTS, {"first", "block", "block.inner"}), tapped(runner)
    first, block, *rest = tape.steps
    assert [(step.layer, step.sealed) for step in (first, block)] == [("first", True), ("block", True)]
    assert first.reads == (tape.inputs["x"],) and block.reads == first.writes
    close(tape.values[block.writes[0]], heard["block"], 1e-6)
    assert {(step.layer, step.sealed) for step in rest if step.layer} == {("last", False)}
    assert_no_gaps(tape, STORED)


@pytest.mark.parametrize("agreed", [(), ("block.inner",), ("block",)])
def test_a_tape_ends_with_the_layer_that_was_asked_for(runner, agreed):
    tape = runner.tape(INPUTS, agreed, Overrides(until="block.inner"))
    assert tape.steps[-1] in writers(tape, tapped(runner)["block.inner"])


def test_changed_weights_hold_through_a_wrapper(runner):
    (name,) = (name for name in runner.weights_of("first") if runner.weights()[name].shape == (8,))
    altered = Altered(runner, Overrides(weights={name: np.ones(8, np.float32)}))
    assert writers(altered.tape(INPUTS, ()), X @ WEIGHTS["first"] + 1)
    assert not writers(runner.tape(INPUTS, ()), X @ WEIGHTS["first"] + 1)


@pytest.mark.parametrize("frames", [5, 3], ids=["same shape", "another shape"])
def test_the_run_goes_on_from_a_substitute(runner, frames):
    plain = tapped(runner)
    wanted = 2 * plain["block"][:, :frames]
    overrides = Overrides(substitute={"block": lambda values: 2 * values[:, :frames]})
    heard = tapped(runner, overrides)
    close(heard["block"], wanted, 1e-6)
    close(heard["output"], linear("last", wanted), 1e-5)
    only_the_last = tapped(runner, Overrides(substitute=overrides.substitute, only=frozenset({"last"})))
    close(only_the_last["last"], heard["output"], 1e-6)
    close(*runner.run(INPUTS, None, overrides).values(), heard["output"], 1e-6)
    tape = runner.tape(INPUTS, (), overrides)
    assert_no_gaps(tape, STORED)
    assert writers(tape, wanted)[0].sealed and writers(tape, heard["output"])
    assert np.array_equal(tapped(runner)["output"], plain["output"])


def test_a_tape_holds_what_came_before_the_model_failed(runner):
    tape = runner.tape(INPUTS, (), Overrides(substitute={"first": lambda values: values[..., :3]}))
    assert tape.values[step_named(tape, "gelu").writes[0]].shape == (2, 6, 3)
    assert "last" not in {step.layer for step in tape.steps}


def test_a_full_tape_forgets_its_oldest_values(runner, monkeypatch):
    monkeypatch.setattr(tape_module, "MOST_TAPE_BYTES", 5 * X.nbytes)
    tape = runner.tape(INPUTS, ())
    assert sum(values.nbytes for values in tape.values.values()) <= 5 * X.nbytes
    close(tape.values[tape.steps[-1].writes[0]], tapped(runner)["output"], 1e-5)
