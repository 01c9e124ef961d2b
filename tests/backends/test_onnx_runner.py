"""The ONNX runner, on graphs as exporters and optimisers leave them."""

import numpy as np
import onnx
import pytest

pytest.importorskip("torch")
pytest.importorskip("onnx_ir")

import torch
from backends.onnx_models import (
    FEATURES,
    Encoder,
    apart,
    dynamic,
    exported,
    opened,
    optimised,
    tapped,
    trained,
    written,
)

from portamento.backends.live import LiveArtifact
from portamento.backends.onnx import plan
from portamento.errors import PortamentoError
from portamento.model import CannotRun, Overrides
from portamento.model.randomness import Draws, nudged

INPUTS = {"x": FEATURES}
LAYERS = ["conv", "relu", "blocks.0.q", "blocks.0.norm", "blocks.1.fc1", "blocks.1.act", "blocks.1.fc2", "blocks.1"]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return exported(trained(Encoder), tmp_path_factory.mktemp("onnx") / "model.onnx")


def in_torch(model):
    layers = {}
    for name, module in model.named_modules():
        if name:
            module.register_forward_hook(lambda _, __, y, name=name: layers.update({name: y.detach().numpy()}))
    model(torch.from_numpy(FEATURES))
    return layers


def edited(path, edit):
    model = onnx.load(path)
    edit(model.graph)
    onnx.save(model, path.with_suffix(".edited.onnx"))
    return path.with_suffix(".edited.onnx")


def into_nodes(graph):
    graph.node.extend(onnx.helper.make_node("Constant", [], [one.name], value=one) for one in graph.initializer)
    graph.ClearField("initializer")


def with_external_data(path):
    onnx.save(onnx.load(path), path.with_suffix(".outside.onnx"), save_as_external_data=True, size_threshold=200)
    return path.with_suffix(".outside.onnx")


def by_dynamo(path):
    pytest.importorskip("onnxscript")
    options = {"dynamo": True, "dynamic_axes": None, "opset_version": 20}
    return exported(trained(Encoder), path.with_suffix(".dynamo.onnx"), **options)


def with_functions(path):
    return exported(trained(Encoder), path.with_suffix(".calls.onnx"), export_modules_as_functions={torch.nn.Linear})


FORMS = {
    "as exported": lambda path: path,
    "unsorted": lambda path: edited(path, lambda graph: graph.node.reverse()),
    "weights in nodes": lambda path: edited(path, into_nodes),
    "external data": with_external_data,
    "optimised": optimised,
    "dynamo": by_dynamo,
    "functions": with_functions,
}


@pytest.mark.parametrize("form", FORMS)
def test_layers_are_those_of_the_module(path, form):
    runner, wanted = opened(FORMS[form](path)).runner(), in_torch(trained(Encoder))
    layers, _ = tapped(runner, INPUTS)
    assert [name for name in LAYERS if name not in layers] == []
    assert [name for name in wanted if name in layers and apart(wanted[name], layers[name]) > 1e-5] == []
    assert not [name for name in layers if "#" in name]
    assert sorted(runner.weights()[name].size for name in runner.weights_of("blocks.1.fc1")) == [40, 640]


def test_fused_operators_are_tapped_in_parts(tmp_path):
    text = """g (float[2,9,16] x) => (float[2,9,16] y, float[2,9,16] total) {
        p = MatMul(x, w)  g = com.microsoft.BiasGelu(p, b)  f = com.microsoft.FastGelu(g, b)
        a = com.microsoft.Attention<num_heads=2>(f, qkv, qkv_bias)
        y, , , total = com.microsoft.SkipLayerNormalization<epsilon=0.1>(a, x, gain, b, b) }"""
    random = np.random.default_rng(0)
    shapes = {"w": (16, 16), "b": 16, "gain": 16, "qkv": (16, 48), "qkv_bias": 48}
    weights = {name: random.standard_normal(shape, np.float32) / 4 for name, shape in shapes.items()}
    layers, outputs = tapped(opened(written(tmp_path / "g.onnx", text, **weights)).runner(), INPUTS)
    assert {"p", "g", "f", "a"} < set(layers)
    assert all(apart(values, layers[name]) < 1e-5 for name, values in outputs.items())
    assert any(apart(layers["p"] + weights["b"], values) < 1e-6 for values in layers.values())


def test_a_nudge_reaches_what_follows_and_nothing_else(path):
    runner = opened(path).runner()
    plain, _ = tapped(runner, INPUTS)
    moved, _ = tapped(runner, INPUTS, Overrides(nudge={"blocks.0.k": 0.1}))
    assert np.array_equal(moved["blocks.0.k"], nudged(plain["blocks.0.k"], 0.1))
    assert np.array_equal(moved["blocks.0.v"], plain["blocks.0.v"])
    assert apart(plain["blocks.0.norm"], moved["blocks.0.norm"]) > 1e-3


def test_jitter_is_small_and_repeats(path):
    runner = opened(path).runner()
    plain, one, again, other = (tapped(runner, INPUTS, Overrides(jitter=seed))[0]["head"] for seed in (None, 1, 1, 2))
    assert np.array_equal(one, again) and not np.array_equal(one, other)
    assert 0 < apart(plain, one) < 1e-5


def test_jitter_leaves_counts_whole(tmp_path):
    text = "g (float[2,9,16] x) => (float[2,9,16] y) { c = Ceil(x)  s = Add(c, c)  y = Floor(s) }"
    runner = opened(written(tmp_path / "g.onnx", text)).runner()
    assert np.array_equal(runner.run(INPUTS, None, Overrides(jitter=0))["y"], 2 * np.ceil(FEATURES))


def test_other_inputs_and_weights_need_no_new_session(path, monkeypatch):
    runner = opened(path).runner()
    plain, _ = tapped(runner, INPUTS)
    monkeypatch.setattr(plan, "open_session", None)
    tapped(runner, {"x": FEATURES[:1]})
    bias = runner.weights()["head.bias"].read()
    moved, _ = tapped(runner, INPUTS, Overrides(weights={"head.bias": bias + 1}))
    assert apart(plain["head"] + 1, moved["head"]) < 1e-6
    assert np.array_equal(tapped(runner, INPUTS)[0]["head"], plain["head"])


def test_settings_feed_watch_and_until(path):
    runner, name = opened(path).runner(), "blocks.0.norm"
    assert runner.settings(name) == {"epsilon": pytest.approx(1e-5), "axis": -1}
    overrides = Overrides(settings={name: {"epsilon": 0.5}}, feed={name: FEATURES}, watch=frozenset([name]), until=name)
    layers, outputs = tapped(runner, INPUTS, overrides)
    norm = trained(Encoder).blocks[0].norm
    norm.eps = 0.5
    assert apart(norm(torch.from_numpy(FEATURES)).detach().numpy(), layers[name]) < 1e-5
    assert np.array_equal(layers[f"{name}<"], FEATURES)
    assert list(layers)[-1] == name and not outputs


def test_a_quantised_weight_cannot_be_changed_in_place(path):
    runner = opened(dynamic(path)).runner()
    assert runner.weights_of("conv") == ["conv.weight", "conv.bias"]
    with pytest.raises(CannotRun, match="quantised"):
        runner.run(INPUTS, None, Overrides(weights={"conv.weight": np.zeros((16, 16, 3))}))


def test_what_a_graph_declines(path):
    runner = opened(path).runner()
    assert runner.declines({"features": FEATURES[:1]}) == ""
    assert runner.input_names({"features": FEATURES}) == {"features": "x"}
    assert "('any', 9, 16)" in runner.declines({"x": FEATURES[:, :5]})
    assert "3 axes, not 2" in runner.declines({"x": FEATURES[0]})
    assert "takes x" in runner.declines({"a": FEATURES, "b": FEATURES})
    with pytest.raises(CannotRun, match="fixed"):
        tapped(runner, {"x": FEATURES[:, :5]}, Overrides(jitter=0))


def test_sequences_scalars_and_constants(tmp_path):
    text = """g (float[2,9,16] x) => (seq(float[1,9,16]) parts, float top, float[1] fixed) {
        half = Constant<value_float=0.5>()  shape = Shape<start=2>(x)  ones = ConstantOfShape<value=float[1]{3}>(shape)
        table = Mul(ones, half)  y = Add(x, table)  parts = SplitToSequence(y)  top = ReduceMax<keepdims=0>(y)
        fixed = Constant<value=float[1]{7}>() }"""
    runner = opened(written(tmp_path / "g.onnx", text)).runner()
    for overrides in (Overrides(), Overrides(jitter=0)):
        assert list(runner.run(INPUTS, None, overrides)) == ["parts.0", "parts.1", "top", "fixed"]
    constants = {name: tensor.read().tolist() for name, tensor in runner.constants(INPUTS).items()}
    assert constants["half"] == 0.5 and constants["table"] == [1.5] * 16
    assert "y" not in constants and not runner.weights()


BRANCHES = """g (float[2,9,16] x, bool c) => (float[2,9,16] y) {
    y = If(c) <then_branch = a () => (float[2,9,16] r) { p = MatMul(x, w)  n = RandomNormalLike(p)  r = Add(p, n) },
               else_branch = b () => (float[2,9,16] r) { r = Neg(x) }> }"""
LOOP = """g (float[2,9,16] x) => (float[2,9,16] y) {
    count = Constant<value=int64{3}>()
    y = Loop(count, , x) <body = b (int64 i, bool go, float[2,9,16] h) => (bool on, float[2,9,16] r) {
        on = Identity(go)  r = STEP }> }"""
DOUBLE = 2 * np.eye(16, dtype=np.float32)


def test_only_the_branch_that_is_taken_is_tapped(tmp_path):
    runner = opened(written(tmp_path / "g.onnx", BRANCHES, w=DOUBLE)).runner()
    layers, outputs = tapped(runner, INPUTS | {"c": np.array(True)})
    assert np.array_equal(layers["p"], 2 * FEATURES)
    assert np.array_equal(outputs["y"], 2 * FEATURES + Draws().draw("normal", FEATURES.shape))
    layers, outputs = tapped(runner, INPUTS | {"c": np.array(False)})
    assert "p" not in layers and np.array_equal(outputs["y"], -FEATURES)


def test_a_loop_reads_weights_from_outside(tmp_path):
    runner = opened(written(tmp_path / "g.onnx", LOOP.replace("STEP", "MatMul(h, w)"), w=DOUBLE)).runner()
    assert np.array_equal(runner.run(INPUTS, None, Overrides(weights={"w": -DOUBLE}))["y"], -8 * FEATURES)


def test_noise_inside_a_loop_is_refused(tmp_path):
    runner = opened(written(tmp_path / "g.onnx", LOOP.replace("STEP", "RandomNormalLike(h)"))).runner()
    with pytest.raises(PortamentoError, match="draws noise inside a loop"):
        runner.run(INPUTS)


def test_random_nodes_honour_their_attributes(tmp_path):
    text = """g (float[2,9,16] x) => (float[4] n, float[2,9,16] u, float[2,9,16] b) {
        n = RandomNormal<shape=[4], mean=3.0, scale=0.5>()  u = RandomUniformLike<low=0.25, high=0.75>(x)
        b = Bernoulli(u) }"""
    outputs, draws = opened(written(tmp_path / "g.onnx", text)).runner().run(INPUTS), Draws()
    assert np.allclose(outputs["n"], 3 + draws.draw("normal", (4,)) / 2)
    assert np.allclose(outputs["u"], 0.25 + draws.draw("uniform", FEATURES.shape) / 2)
    assert np.array_equal(outputs["b"], draws.draw("uniform", FEATURES.shape) < outputs["u"])


def test_a_module_and_its_export_get_the_same_noise(tmp_path):
    class Noisy(torch.nn.Module):
        def forward(self, x):
            x = x + torch.randn_like(x) * torch.rand(x.shape[0], 1, 16)
            return torch.nn.functional.dropout(x, 0.3, training=True) + torch.randn_like(x)

    model = Noisy().eval()
    options = {"training": torch.onnx.TrainingMode.PRESERVE, "do_constant_folding": False}
    (found,) = opened(exported(model, tmp_path / "model.onnx", **options)).runner().run(INPUTS).values()
    (wanted,) = LiveArtifact(model, {}).load().runner.run(INPUTS).values()
    assert apart(wanted, found) < 1e-6 < apart(FEATURES, found)


def test_a_graph_with_a_cycle_is_refused(tmp_path):
    path = written(tmp_path / "g.onnx", "g (float[2] x) => (float[2] y) { a = Add(x, y)  y = Neg(a) }")
    with pytest.raises(PortamentoError, match="Export it again"):
        opened(path).load()
