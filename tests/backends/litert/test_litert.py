"""`.tflite` files as models: litert-torch's own exports, and graphs that are written here."""

import sys

import numpy as np
import pytest
import torch
from small_net import EXPORTED, FEATURES, in_torch
from support import cli
from tflite_files import File, edited, schema

import portamento
from portamento.errors import PortamentoError
from portamento.model import CannotRun, LoadOptions, Overrides
from portamento.sources.artifacts import open_artifact

FLOAT = EXPORTED / "float.tflite"
ROWS = np.random.default_rng(0).standard_normal((2, 9, 8), np.float32)


def runner_of(path):
    return open_artifact(path, LoadOptions()).load().runner


def heard(runner, overrides):
    layers = {}
    outputs = runner.run({"x": FEATURES}, layers.__setitem__, overrides)
    return layers | outputs


def dense_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 16), torch.nn.GELU()).eval()


def as_tensorflow_writes(model, path, lengths=(-1, -1), activation="RELU", approximate=False):
    file = File()
    x, shape = file.input("serving_default_x:0", (*lengths, 8)), (*lengths, 16)
    names = ("model/dense/MatMul;model/dense/Relu;model/dense/BiasAdd", "model/dense_1/MatMul;model/dense_1/BiasAdd")
    y = x
    for layer, name, fused in zip(model[::2], names, (activation, "NONE"), strict=True):
        reads = [y, *(file.constant(tensor.detach().numpy()) for tensor in layer.parameters())]
        options = {"keepNumDims": True, "fusedActivationFunction": getattr(schema.ActivationFunctionType, fused)}
        y = file.apply("FULLY_CONNECTED", reads, name, shape, "FullyConnectedOptions", **options)
    y = file.apply("GELU", [y], "StatefulPartitionedCall:0", shape, "GeluOptions", approximate=approximate)
    file.sign("serving_default", {"x": x}, {"y": y})
    return file.save(path)


def test_layers_have_their_modules_names_and_values():
    verdict = portamento.verify(in_torch(), FLOAT, (FEATURES,))
    assert verdict.passed and verdict.levels.weights == "passed"
    paired = {row.name for row in verdict.layers if row.name == row.port_name}
    assert paired >= {"conv", "relu", "block.mix", "block.act", "block", "head"}
    assert any("fixed to the shape (1, 4, 12)" in note for note in verdict.notes)


def test_the_outputs_are_those_of_the_file_in_litert():
    users = portamento.load_model(FLOAT).get_signature_runner()(args_0=FEATURES)
    np.testing.assert_array_equal(heard(runner_of(FLOAT), Overrides())["output_0"], users["output_0"])


def test_a_static_int8_file_is_checked_exactly(tmp_path):
    right = portamento.verify(in_torch(), EXPORTED / "static.tflite", (FEATURES,))
    assert right.passed and right.levels.outputs == "passed" and right.cost.fraction > 1e-3
    wrong = edited(EXPORTED / "static.tflite", tmp_path / "wrong.tflite", lambda bias: bias // 2, "CONV_2D", 2)
    assert portamento.verify(in_torch(), wrong, (FEATURES,), budget=1).first_divergence.layer == "conv"


def test_a_wrong_epsilon_is_found_in_its_norm(tmp_path):
    wrong = edited(FLOAT, tmp_path / "wrong.tflite", lambda eps: 100 * eps, "ADD", 1)
    assert portamento.verify(in_torch(), wrong, (FEATURES,)).first_divergence.layer == "block.norm"
    runner = runner_of(wrong)
    assert runner.settings("block.norm")["eps"] == pytest.approx(1e-3)
    mended = heard(runner, Overrides(settings={"block.norm": {"eps": 1e-5}}))
    np.testing.assert_allclose(mended["output_0"], in_torch()(torch.from_numpy(FEATURES)).detach(), atol=1e-5)


def test_a_norm_whose_gain_was_folded_is_not_blamed_for_the_next_layer(tmp_path):
    wrong = edited(FLOAT, tmp_path / "wrong.tflite", np.negative, "FULLY_CONNECTED", 2)
    assert portamento.verify(in_torch(), wrong, (FEATURES,)).first_divergence.layer == "block.mix"


def test_free_lengths_are_varied(tmp_path):
    verdict = portamento.verify(dense_model(), as_tensorflow_writes(dense_model(), tmp_path / "a.tflite"), (ROWS,))
    assert verdict.passed and {"length", "batch"} <= set(verdict.coverage.variations)
    assert [row.port_name for row in verdict.layers][:2] == ["model.dense", "model.dense_Relu"]


def test_causes_are_proven_in_the_file(tmp_path):
    right = as_tensorflow_writes(dense_model(), tmp_path / "right.tflite")
    wrong = {
        ("2", "transposed weight"): edited(right, tmp_path / "turned.tflite", np.transpose, "FULLY_CONNECTED", 1, 1),
        ("3", "another activation"): as_tensorflow_writes(dense_model(), tmp_path / "tanh.tflite", approximate=True),
        ("1", "another activation"): as_tensorflow_writes(dense_model(), tmp_path / "six.tflite", activation="RELU6"),
    }
    for wanted, path in wrong.items():
        found = portamento.verify(dense_model(), path, (8 * ROWS,), vary="none").first_divergence
        assert (found.layer, found.cause) == wanted


def test_a_layer_can_be_fed_replaced_and_nudged():
    runner, model = runner_of(FLOAT), in_torch()
    plain = heard(runner, Overrides(watch=frozenset({"head"})))
    np.testing.assert_array_equal(plain["head<"].ravel(), plain["block"].ravel())
    for overrides in (Overrides(feed={"head": 0 * plain["head<"]}), Overrides(substitute={"block": np.zeros_like})):
        np.testing.assert_array_equal(heard(runner, overrides)["output_0"][0, 0], model.head.bias.detach())
    nudged = heard(runner, Overrides(nudge={"block.mix": 0.1}, until="block"))
    assert "head" not in nudged and np.array_equal(nudged["relu"], plain["relu"])
    assert np.abs(nudged["block"] - plain["block"]).max() > 0.01
    np.testing.assert_array_equal(heard(runner, Overrides())["head"], plain["head"])


def test_a_norm_whose_gain_was_folded_takes_no_other_values():
    runner = runner_of(FLOAT)
    assert "block.mix<" not in heard(runner, Overrides(watch=frozenset({"block.mix"})))
    with pytest.raises(CannotRun, match="gain"):
        heard(runner, Overrides(substitute={"block.norm": np.zeros_like}))


def test_a_tape_has_arguments_names_and_dataflow():
    tape = runner_of(FLOAT).tape({"x": FEATURES}, {"block.norm"}, Overrides(until="block"))
    steps = {step.operation.name: step for step in tape.steps}
    conv = steps["conv_2d"].operation
    assert conv.arguments["padding"] == "same" and conv.arguments["weight"] == "tensor(32, 1, 3, 4)"
    assert "Conv1d_conv" in conv.file and conv.line is None
    assert tape.steps[0].reads[0] == tape.inputs["x"] and steps["LayerNorm"].sealed
    assert steps["fully_connected"].reads[0] == steps["LayerNorm"].writes[0]
    assert set(steps["add"].reads) == {steps["LayerNorm"].reads[0], steps["gelu"].writes[0]}
    assert tape.steps[-1] is steps["add"] and steps["add"].layer == "block"


def test_inputs_go_by_the_signature(tmp_path):
    class Difference(torch.nn.Module):
        def forward(self, *given):
            return given[2] - given[10]

    file = File()
    inputs = {f"args_{n}": file.input(f"tensor {n}", ROWS.shape) for n in reversed(range(11))}
    file.sign("main", inputs, {"y": file.apply("SUB", [inputs["args_2"], inputs["args_10"]], "y", ROWS.shape)})
    given = tuple(n * n * ROWS for n in range(11))
    assert portamento.verify(Difference(), file.save(tmp_path / "a.tflite"), given, vary="none").passed


def test_the_signature_that_takes_the_inputs_is_run_and_the_rest_are_named(tmp_path):
    file = File()
    for key, operator, shape in (("encode", "EXP", (5,)), ("decode", "TANH", ROWS.shape)):
        if key == "decode":
            file.new_graph()
        x = file.input("x", shape)
        file.sign(key, {"x": x}, {"y": file.apply(operator, [x], "y", shape)})
    verdict = portamento.verify(torch.nn.Tanh(), file.save(tmp_path / "a.tflite"), (ROWS,), vary="none")
    assert verdict.passed and any("Not checked: encode" in note for note in verdict.notes)


def test_noise_is_drawn_as_in_torch(tmp_path):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            return x + torch.randn_like(x)

    file = File()
    x, shape = file.input("x", ROWS.shape), file.constant(np.int32(ROWS.shape))
    noise = file.apply("RANDOM_STANDARD_NORMAL", [shape], "noise", ROWS.shape, "RandomOptions")
    path = file.save(tmp_path / "a.tflite", file.apply("ADD", [x, noise], "y", ROWS.shape))
    assert portamento.verify(Noisy(), path, (ROWS,), vary="none").passed


def test_a_loop_runs_its_own_graphs(tmp_path):
    class Thrice(torch.nn.Module):
        def forward(self, x):
            return x.sin().sin().sin()

    file = File()
    reads = [file.constant(np.int32(0)), file.input("x", ROWS.shape)]
    file.graph.outputs = [file.tensor("y", ROWS.shape)]
    writes = [file.tensor("count", (), "INT32"), *file.graph.outputs]
    file.node("WHILE", reads, writes, "WhileOptions", condSubgraphIndex=1, bodySubgraphIndex=2)
    file.new_graph()
    count, _ = file.input("count", (), "INT32"), file.input("x", ROWS.shape)
    file.graph.outputs = [file.apply("LESS", [count, file.constant(np.int32(3))], "more", (), kind="BOOL")]
    file.new_graph()
    count, x = file.input("count", (), "INT32"), file.input("x", ROWS.shape)
    count = file.apply("ADD", [count, file.constant(np.int32(1))], "next", (), kind="INT32")
    path = file.save(tmp_path / "a.tflite", count, file.apply("SIN", [x], "sine", ROWS.shape))
    assert portamento.verify(path, Thrice(), (ROWS,), vary="none").passed
    np.testing.assert_allclose(
        runner_of(path).run({"x": ROWS}, None, Overrides(jitter=0))["y"], Thrice()(torch.tensor(ROWS)), atol=1e-6
    )


def test_a_variable_that_outlives_a_call_is_found(tmp_path):
    file = File()
    file.new_graph()
    handle = file.apply("VAR_HANDLE", [], "handle", (), "VarHandleOptions", "RESOURCE", sharedName="last")
    file.node("ASSIGN_VARIABLE", [handle, file.constant(0 * ROWS)], [])
    file.graph = file.model.subgraphs[0]
    x = file.input("x", ROWS.shape)
    file.node("CALL_ONCE", [], [], "CallOnceOptions", initSubgraphIndex=1)
    handle = file.apply("VAR_HANDLE", [], "handle", (), "VarHandleOptions", "RESOURCE", sharedName="last")
    y = file.apply("ADD", [x, file.apply("READ_VARIABLE", [handle], "last", ROWS.shape)], "y", ROWS.shape)
    file.node("ASSIGN_VARIABLE", [handle, y], [])
    path = file.save(tmp_path / "a.tflite", y)
    once = portamento.verify(torch.nn.Identity(), path, (ROWS,), vary="none")
    assert once.passed and any("only its outputs" in note for note in once.notes)
    assert not portamento.verify(torch.nn.Identity(), path, (ROWS,), vary="repeat").passed


def test_an_operator_that_litert_lacks_is_named(tmp_path):
    file = File()
    y = file.apply("CUSTOM", [file.input("x", ROWS.shape)], "y", ROWS.shape)
    file.model.operatorCodes[0].customCode = "MyFilter"
    with pytest.raises(PortamentoError, match=r"LiteRT can't load .*MyFilter"):
        portamento.verify(torch.nn.Identity(), file.save(tmp_path / "a.tflite", y), (ROWS,))


def test_without_the_extra_a_file_is_inspected_and_not_run(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    np.savez(tmp_path / "inputs.npz", x=FEATURES)
    assert "head.weight" in cli("inspect", FLOAT, "--tensors").stdout
    refused = cli("verify", FLOAT, FLOAT, "--inputs", tmp_path / "inputs.npz", status=2)
    assert "pip install 'portamento[litert]'" in refused.stderr
