"""--dtype float16 of anyone's ONNX graph."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper, parser

import portamento
from portamento.errors import PortamentoError
from portamento.measure.groups import choose_in_groups
from portamento.measure.sensitivity import Damage

WIDTH = 48
FEATURES = np.random.default_rng(1).normal(size=(1, 20, WIDTH)).astype(np.float32)


def matrix(seed, gain=1.0):
    return np.random.default_rng(seed).normal(0, gain * WIDTH**-0.5, (WIDTH, WIDTH))


def save(path, body, constants, **external):
    model = parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17]> net (float[b, t, {WIDTH}] x) => (float[b, t, {WIDTH}] y) {{{body}}}'
    )
    for name, values in constants.items():
        values = np.asarray(values)
        stored = values.astype(np.float32) if values.dtype.kind == "f" else values
        model.graph.initializer.append(numpy_helper.from_array(stored, name))
    helper.set_model_props(model, {"author": "someone"})
    onnx.save(model, path, **external)
    return path


def halve(tmp_path, body, constants, budget=None, **external):
    """The result, and the names of the weights and of the values that are float16."""
    source = save(tmp_path / "net.onnx", body, constants, **external)
    result = portamento.convert(source, tmp_path / "out", "onnx", dtype="float16", inputs=(FEATURES,), budget=budget)
    assert result.passed, result.first_divergence
    assert result.levels.outputs == "passed"
    onnx.checker.check_model(tmp_path / "out" / "model.onnx", full_check=True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "out" / "model.onnx")).graph
    halves = {one.name for one in graph.initializer if one.data_type == TensorProto.FLOAT16}
    halves |= {one.name for one in graph.value_info if one.type.tensor_type.elem_type == TensorProto.FLOAT16}
    return result, halves


def test_it_is_half_the_size_and_takes_and_gives_float32(tmp_path):
    body = "h = MatMul(x, a) g = Add(h, bias) r = Relu(g) y = MatMul(r, w)"
    result, halves = halve(tmp_path, body, {"a": matrix(0), "bias": matrix(2)[0], "w": matrix(3)})
    assert halves >= {"a", "bias", "w", "h", "g", "r"}
    written = tmp_path / "out" / "model.onnx"
    assert written.stat().st_size < 0.56 * (tmp_path / "net.onnx").stat().st_size
    session = onnxruntime.InferenceSession(written)
    assert session.run(["y"], {"x": FEATURES})[0].dtype == np.float32
    assert session.get_modelmeta().custom_metadata_map["author"] == "someone"
    assert 0 < result.cost.fraction < 0.002


def test_what_overflows_or_underflows_computes_in_float32(tmp_path):
    body = "loud = MatMul(x, a) back = Mul(loud, tiny) h = MatMul(back, w) y = MatMul(h, faint)"
    constants = {"a": matrix(0, 5e4), "tiny": 2e-5, "w": matrix(2), "faint": matrix(3, 1e-6)}
    result, halves = halve(tmp_path, body, constants)
    assert halves >= {"a", "w", "h"}
    assert halves.isdisjoint({"loud", "back", "faint"})
    assert any("too large or too small" in note for note in result.notes)


def test_logs_squares_epsilons_and_masks_stay_float32(tmp_path):
    body = """
        h = MatMul(x, a) power = Mul(h, h) bands = MatMul(power, bank) floored = Add(bands, eps) logs = Log(floored)
        scores = MatMul(logs, w) masked = Add(scores, mask) y = Softmax(masked)
    """
    mask = np.where(np.arange(WIDTH) < 40, 0, -1e9)
    constants = {"a": matrix(0), "bank": np.abs(matrix(2)), "eps": 1e-10, "w": matrix(3), "mask": mask}
    _, halves = halve(tmp_path, body, constants)
    assert halves >= {"h", "bank", "scores"}
    assert halves.isdisjoint({"power", "bands", "eps", "floored", "logs", "mask", "masked"})


def test_positions_stay_float32_for_lengths_that_were_not_measured(tmp_path):
    body = """
        shape = Shape<start=1, end=2>(x) times = Slice(positions, zero, shape) angle = MatMul(times, rates)
        waves = Sin(angle) h = Add(x, waves) y = MatMul(h, w)
    """
    constants = {"positions": np.arange(5000.0)[:, None], "zero": [0], "rates": matrix(0)[:1], "w": matrix(2)}
    _, halves = halve(tmp_path, body, constants)
    assert halves.isdisjoint({"positions", "rates", "angle"})


def test_the_layer_that_costs_too_much_is_found(tmp_path):
    # The second product takes a small difference of two large numbers.
    body = "h = MatMul(x, a) two = Concat<axis=-1>(h, h) g = MatMul(two, touchy)"
    body += " i = MatMul(g, w) j = MatMul(i, v) y = MatMul(j, u)"
    touchy = np.concatenate([matrix(2, 500) + matrix(4), -matrix(2, 500)])
    wide = {"a": matrix(0), "touchy": touchy, "w": matrix(3), "v": matrix(5), "u": matrix(6)}
    result, halves = halve(tmp_path, body, wide)
    assert halves >= {"a", "w", "v", "u"}
    assert "touchy" not in halves
    assert max(result.quantisation.layers, key=lambda layer: layer.cost).scheme == "float32"


def test_weights_in_branches_and_in_a_data_file_are_halved(tmp_path):
    body = """
        h = MatMul(x, a) count = Size(x) long = Greater(count, least)
        y = If(long) <
            then_branch = one () => (float[b, t, 48] first) { first = MatMul(h, w) },
            else_branch = other () => (float[b, t, 48] second) { g = MatMul(h, w) second = MatMul(g, a) }
        >
    """
    constants = {"a": matrix(0), "least": 15 * WIDTH, "w": matrix(2)}
    _, halves = halve(tmp_path, body, constants, save_as_external_data=True, location="net.data")
    assert halves >= {"a", "w", "h"}


def test_a_budget_that_no_choice_meets_writes_nothing(tmp_path):
    source = save(tmp_path / "net.onnx", "y = MatMul(x, a)", {"a": matrix(0)})
    result = portamento.convert(source, tmp_path / "out", "onnx", dtype="float16", inputs=(FEATURES,), budget=1e-6)
    assert result.first_divergence.cause == "cost over budget"
    assert "int8" not in str(result.first_divergence)
    assert not (tmp_path / "out").exists()


def test_a_graph_with_no_weights_is_refused(tmp_path):
    source = save(tmp_path / "net.onnx", "y = Mul(x, gain)", {"gain": 0.5})
    with pytest.raises(PortamentoError, match="nothing would be saved"):
        portamento.convert(source, tmp_path / "out", "onnx", dtype="float16", inputs=(FEATURES,))


@pytest.mark.parametrize("seed", range(10))
def test_a_few_costly_layers_among_many_are_found_in_few_runs(seed):
    random = np.random.default_rng(seed)
    names = [f"layer{number}" for number in range(200)]
    costly = set(random.choice(names, 3, replace=False))
    runs = []

    def damage(levels):
        runs.append(levels)
        cost = float(np.linalg.norm([0.5 if name in costly else 1e-4 for name in levels]))
        return Damage(cost, cost)

    choice = choose_in_groups(dict.fromkeys(names, 1), dict.fromkeys(names, 0), ("half", "exact"), damage, 0.1)
    assert {name for name, scheme in choice.schemes.items() if scheme == "exact"} == costly
    assert choice.met
    assert len(runs) < 60


class Spectra(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(64))
        self.head = torch.nn.Linear(33, 8)

    def forward(self, audio):
        spectrum = torch.stft(audio, 64, 16, window=self.window, return_complex=True)
        return self.head(spectrum.abs().transpose(1, 2))


def test_a_table_that_only_the_export_has_is_unrounded_too(tmp_path):
    torch.manual_seed(0)
    inputs = (torch.randn(1, 800),)
    result = portamento.convert(Spectra().eval(), tmp_path / "out", "onnx", dtype="float16", inputs=inputs, vary="none")
    assert result.levels.outputs == "passed"
