"""What verification asks of a program's runner and of its rounding."""

import coremltools as ct
import numpy as np
import pytest
from coremltools.converters.mil import Builder as mb
from support import close

from portamento.backends.coreml import apple
from portamento.backends.coreml.artifact import ProgramArtifact
from portamento.backends.coreml.mil.machine import OPERATORS
from portamento.formats.reading import open_checkpoint
from portamento.model import CannotRun, Case, Overrides
from portamento.model.randomness import Draws, nudged
from portamento.tasks import SIGNAL
from portamento.tensors import Held

WEIGHT, X = np.random.default_rng(0).standard_normal((2, 8, 8), np.float32)
SLOPE = 0.1234567


def artifact(path, function, precision="FLOAT32"):
    program = mb.program(input_specs=[mb.TensorSpec(X.shape)], opset_version=ct.target.iOS17)(function)
    how = {"minimum_deployment_target": ct.target.iOS17, "compute_precision": ct.precision[precision]}
    passes = ct.PassPipeline.EMPTY if precision == "FLOAT32" else None
    ct.convert(program, skip_model_load=True, pass_pipeline=passes, **how).save(str(path / "a.mlpackage"))
    return ProgramArtifact(open_checkpoint(path / "a.mlpackage"))


def two_branches(x):
    hidden = mb.linear(x=x, weight=WEIGHT, name="hidden")
    scaled = mb.mul(x=mb.tanh(x=hidden), y=SLOPE, name="scaled")
    return scaled, mb.add(x=x, y=1e-5, name="memory"), mb.reduce_argmax(x=hidden, name="codes")


def test_a_nudge_reaches_only_what_depends_on_the_layer(tmp_path):
    runner, heard = artifact(tmp_path, two_branches).load().runner, {}
    plain = runner.run({"x": X})
    moved = runner.run({"x": X}, heard.__setitem__, Overrides(nudge={"hidden": 0.5}))
    close(heard["hidden"], nudged(X @ WEIGHT.T, 0.5), 1e-5)
    close(moved["scaled"], np.tanh(heard["hidden"]) * SLOPE, 1e-6)
    assert np.array_equal(moved["memory"], plain["memory"]) and plain["codes"].dtype == np.int32


@pytest.mark.parametrize(("precision", "most"), [("FLOAT32", 1e-6), ("FLOAT16", 1e-2)])
def test_jitter_is_as_small_as_the_programs_own_precision(tmp_path, precision, most):
    runner = artifact(tmp_path, two_branches, precision).load().runner
    plain, first, again = (runner.run({"x": X}, overrides=Overrides(jitter=seed))["scaled"] for seed in (None, 0, 0))
    assert np.array_equal(first, again) and most / 30 < np.abs(first / plain - 1).max() < most


def test_noise_is_the_same_on_every_run_and_in_every_precision(tmp_path):
    def noisy(x):
        normal = mb.random_normal(shape=[8, 8], mean=1.0, stddev=2.0, seed=7)
        uniform = mb.random_uniform(shape=[8, 8], low=-1.0, high=3.0)
        coins = mb.random_bernoulli(shape=[8, 8], prob=0.25)
        return [mb.add(x=x, y=noise) for noise in (normal, uniform, coins)]

    program, draws = artifact(tmp_path, noisy), Draws()
    wanted = [1 + 2 * draws.draw("normal", X.shape), 4 * draws.draw("uniform", X.shape) - 1]
    wanted.append(draws.draw("uniform", X.shape) < 0.25)
    runner = program.load().runner
    for overrides in (Overrides(), Overrides(), Overrides(np.dtype(np.float64))):
        for found, noise in zip(runner.run({"x": X}, overrides=overrides).values(), wanted, strict=True):
            close(found, X + noise, 1e-6)
    assert all(not tensor.shape for tensor in runner.constants({"x": X}).values())
    assert "draws noise" in program.notes[0]


def test_constants_hold_scalars_and_what_is_made_from_shapes(tmp_path):
    def ramp(x):
        return mb.add(x=mb.mul(x=x, y=SLOPE), y=mb.sin(x=mb.fill_like(ref_tensor=x, value=2.0), name="table"))

    runner = artifact(tmp_path, ramp).load().runner
    found = {name: tensor.read() for name, tensor in runner.constants({"0": X}).items()}
    close(found["table"], np.full(X.shape, np.sin(2)), 1e-6)
    assert np.float32(SLOPE) in [values for values in found.values() if not values.shape]
    assert runner.input_names({"0": X}) == {"0": "x"} and runner.input_names({"x": X}) == {"x": "x"}


def test_float16_is_taken_out_of_weights_scalars_and_arithmetic(tmp_path):
    assert artifact(tmp_path, two_branches).rounding() is None
    program = artifact(tmp_path, two_branches, "FLOAT16")
    rounding = program.rounding()
    assert rounding.scheme == "float16" and rounding.in_float16 is not None and not rounding.calibrated
    originals = {np.float16(values).tobytes(): Held(np.asarray(values, np.float32)) for values in (WEIGHT, SLOPE)}
    stored = {name: tensor.read().tobytes() for name, tensor in rounding.tensors.items()}
    exact = {name: originals[data] for name, data in stored.items() if data in originals}
    wide = rounding.without(exact)
    assert len(exact) == 2 and wide.rounding() is None and wide.weights().keys() == program.weights().keys()
    assert wide.load().runner.layers.keys() == program.load().runner.layers.keys()
    found = wide.load().runner.run({"x": X})
    close(found["scaled"], np.tanh(X @ WEIGHT.T) * SLOPE, 1e-7)
    assert np.array_equal(found["memory"], X + np.float32(1e-5)), "a scalar with no original is read as it was meant"


@pytest.mark.parametrize(("back", "taken_out"), [(0.01, True), (0.02, False)])
def test_quantised_activations_are_taken_out_only_if_they_come_back_on_their_grid(tmp_path, back, taken_out):
    def round_trip(x):
        codes = mb.quantize(input=x, scale=0.01, zero_point=np.uint8(100), output_dtype="uint8")
        return mb.dequantize(input=mb.transpose(x=codes, perm=[1, 0]), scale=back, zero_point=np.uint8(100), name="y")

    program = artifact(tmp_path, round_trip)
    close(program.native().predict({"x": X})["y"], np.rint(X.T / 0.01).clip(-100, 155) * back, 1e-6)
    rounding = program.rounding()
    assert (rounding is not None) is taken_out
    if taken_out:
        assert rounding.calibrated and np.array_equal(rounding.without({}).native().predict({"x": X})["y"], X.T)


@pytest.mark.parametrize(("raised", "seen"), [(MemoryError, MemoryError), (RuntimeError, CannotRun)])
def test_lack_of_memory_is_not_the_programs_fault(tmp_path, monkeypatch, raised, seen):
    def fail(x):
        raise raised

    runner = artifact(tmp_path, two_branches).load().runner
    monkeypatch.setitem(OPERATORS, "tanh", fail)
    with pytest.raises(seen):
        runner.run({"x": X})


@pytest.mark.parametrize("spoilt", [None, "scaled", "memory", "codes"])
def test_apples_runtime_is_held_to_the_interpreter_on_every_output(tmp_path, monkeypatch, spoilt):
    program, cases = artifact(tmp_path, two_branches), [Case("given", {"x": X}), Case("longer", {"x": X.repeat(2, 0)})]
    monkeypatch.setattr(apple, "available", lambda: False)
    assert program.check_own_runtime(cases, SIGNAL, 0.01).notes == (apple.NOT_APPLE,)

    class Mock:
        def __init__(self, path):
            pass

        def predict(self, inputs):
            return {name: values + (name == spoilt) for name, values in program.native().predict(inputs).items()}

    monkeypatch.setattr(apple, "available", lambda: True)
    monkeypatch.setattr(ct.models, "MLModel", Mock)
    outcome = program.check_own_runtime(cases, SIGNAL, 0.01)
    assert (outcome.fault.layer if outcome.fault else None) == spoilt
    assert outcome.status == ("failed" if spoilt else "passed")
