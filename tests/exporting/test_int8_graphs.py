"""int8 for an ONNX file that someone else exported."""

import json

import numpy as np
import onnx
import pytest
import soundfile
from onnx import helper, numpy_helper

import portamento
from portamento.api.transcribe import transcribe
from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.graph import read_graph
from portamento.backends.onnx.int8 import schemes
from portamento.backends.onnx.int8.weights import Product, weights_of
from portamento.backends.onnx.layers import FLOAT, INT8, INT8_FRAMES
from portamento.backends.onnx.sessions import open_session
from portamento.backends.onnx.storing import nodes_of, store
from portamento.errors import PortamentoError
from portamento.formats.reading import read_file
from portamento.model import LoadOptions
from portamento.speech.audio import bundled_clip

WIDTH = 192
FEATURES = {"features": np.random.default_rng(1).standard_normal((1, WIDTH, 40), np.float32)}


class Net(Graph):
    def __init__(self, opset=17, seed=0):
        super().__init__(opset)
        self.random = np.random.default_rng(seed)

    def drawn(self, name, *shape, fan=WIDTH):
        return self.constant(name, self.random.standard_normal(shape) / fan**0.5)

    def features(self):
        return self.input("features", ["batch", WIDTH, "frames"])

    def conv(self, name, x, kernel=3, **attributes):
        weight = self.drawn(f"{name}.weight", WIDTH, WIDTH, kernel, fan=WIDTH * kernel)
        with self.layer(name):
            return x.apply("Conv", weight, self.drawn(f"{name}.bias", WIDTH), **attributes)

    def saved(self, folder, y, name="anyone.onnx"):
        self.output("y", y, None)
        folder.mkdir(exist_ok=True)
        self.save(folder / name)
        return folder / name


def two_convs(folder, name="anyone.onnx"):
    net = Net()
    net.metadata["speaker"] = "Ada"
    return net.saved(folder, net.conv("second", net.conv("first", net.features(), strides=[2]).apply("Tanh")), name)


def quantised(source, inputs=FEATURES, **more):
    result = portamento.convert(source, source.parent.with_name("out"), "onnx", quantize="int8", inputs=inputs, **more)
    assert result.passed, result.first_divergence
    assert result.levels.outputs == "passed"
    return result


def shrinks(source, result):
    before = sum(path.stat().st_size for path in source.parent.iterdir())
    return (result.output / "model.onnx").stat().st_size < 0.4 * before


def operators(result):
    return {node.op_type for node in onnx.load(result.output / "model.onnx").graph.node}


@pytest.mark.parametrize("seed", range(12))
def test_every_scheme_of_a_conv_computes_that_conv(tmp_path, seed):
    random = np.random.default_rng(seed)
    kernel, stride, dilation = (int(n) for n in random.integers(1, 5, 3))
    opset = int(random.choice([11, 13, 18, 21]))
    net = Net(opset, seed)
    pads = random.integers(0, 4, 2).tolist()
    source = net.saved(
        tmp_path, net.conv("a", net.features(), kernel, strides=[stride], dilations=[dilation], pads=pads)
    )
    feed = {"features": random.standard_normal((2, WIDTH, int(random.integers(13, 30))), np.float32)}
    (wanted,) = open_session(source).run(None, feed)
    graph = read_graph(read_file(source))
    (weight,) = weights_of(graph)
    rewriter = schemes.Rewriter([weight], opset, 63, {weight.name: random.uniform(0.5, 2, WIDTH * kernel)})
    for scheme in (INT8, INT8_FRAMES, schemes.INT8_WEIGHTS) if opset >= 13 else (INT8, schemes.INT8_WEIGHTS):
        store(graph, *rewriter.rewritten(nodes_of(graph), {weight.name: scheme}), tmp_path / "small.onnx")
        (found,) = open_session(tmp_path / "small.onnx").run(None, feed)
        assert found.shape == wanted.shape
        assert 0 < np.linalg.norm(found - wanted) < 0.03 * np.linalg.norm(wanted), scheme


def test_convs_become_integer_products_and_the_interface_stays(tmp_path):
    source = two_convs(tmp_path / "in")
    result = quantised(source)
    before, after = onnx.load(source), onnx.load(result.output / "model.onnx")
    assert "MatMulInteger" in operators(result)
    assert shrinks(source, result)
    assert (after.graph.input, after.graph.output) == (before.graph.input, before.graph.output)
    assert after.metadata_props == before.metadata_props
    assert [(part.name, part.action) for part in result.parts if part.kind == "metadata"] == [("speaker", "kept")]
    assert [one.layer for one in result.quantisation.layers] == ["first", "second"]
    actions = {entry.sources[0]: entry.action for entry in result.ledger}
    assert actions == {
        "first.weight": "changed",
        "first.bias": "kept",
        "second.weight": "changed",
        "second.bias": "kept",
    }


def test_taps_in_the_wrong_order_fail_whatever_the_budget(tmp_path, monkeypatch):
    matrix = Product.matrix
    monkeypatch.setattr(Product, "matrix", lambda self, weight: matrix(self, weight[..., ::-1]))
    source = two_convs(tmp_path / "in")
    result = portamento.convert(source, tmp_path / "out", "onnx", quantize="int8", inputs=FEATURES, budget=50)
    assert not result.passed
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("opset", [11, 20])
def test_every_kind_of_layer_wherever_its_weight_is(tmp_path, opset):
    net = Net(opset)
    table = net.drawn("table", 50, WIDTH)
    x = net.features() + table.apply("Gather", net.input("ids", [1], np.int64)).reshape(1, -1, 1)
    x = x.apply("Conv", net.drawn("grouped", WIDTH, 8, 5, fan=40), group=WIDTH // 8, pads=[2, 2])
    x = x.apply("ConvTranspose", net.drawn("up", WIDTH, WIDTH, 2), strides=[2])
    direction = net.drawn("v", WIDTH, WIDTH, 1)
    x = x.apply("Conv", direction / direction.apply("ReduceL2", [1, 2]) * net.drawn("g", WIDTH, 1, 1, fan=1))
    recurrent = [net.drawn(name, 1, 3 * WIDTH, WIDTH) for name in ("w", "r")]
    x = net.op("GRU", x.transpose(2, 0, 1), *recurrent, hidden_size=WIDTH).reshape(-1, WIDTH)
    shared = net.drawn("shared", WIDTH, WIDTH)
    x = (x @ shared).apply("Tanh") @ shared @ net.drawn("behind", WIDTH, WIDTH).apply("Identity").transpose(1, 0)
    in_a_node = numpy_helper.from_array(net.random.standard_normal((WIDTH, WIDTH), np.float32))
    x = x.apply("Gemm", net.op("Constant", value=in_a_node), net.drawn("bias", WIDTH), transB=1)
    source = net.saved(tmp_path / "in", x @ table.transpose(1, 0))
    result = quantised(source, FEATURES | {"ids": np.array([7])})
    assert len(result.quantisation.layers) == 9
    assert shrinks(source, result)


def test_weights_inside_branches_and_loops(tmp_path):
    net = Net()
    x, rate = net.features().transpose(0, 2, 1), net.input("wide", [], np.bool_)

    def layer():
        weight = net.random.normal(0, 0.07, (WIDTH, WIDTH)).astype("f")
        return x @ net.op("Constant", value=numpy_helper.from_array(weight))

    y = net.branch(rate, layer, layer)
    scalar = helper.make_tensor_value_info
    body = helper.make_graph(
        [helper.make_node("MatMul", ["h", "step"], ["next"]), helper.make_node("Identity", ["go"], ["again"])],
        "body",
        [scalar("n", 7, []), scalar("go", 9, []), scalar("h", 1, None)],
        [scalar("again", 9, []), scalar("next", 1, None)],
        [numpy_helper.from_array(net.random.normal(0, 0.07, (WIDTH, WIDTH)).astype("f"), "step")],
    )
    source = net.saved(tmp_path / "in", net.op("Loop", 2, np.array(True), y, body=body))
    result = quantised(source, FEATURES | {"wide": np.array(True)})
    assert shrinks(source, result)
    assert any(note.startswith("No input showed") for note in result.notes)


def test_external_data_and_noise(tmp_path):
    net = Net()
    x = net.conv("first", net.features())
    source = net.saved(tmp_path / "in", net.conv("second", x + x.apply("RandomNormalLike")))
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="weights.bin")
    result = quantised(source)
    assert result.quantisation.cost < 0.03
    assert {path.name for path in result.output.iterdir()} == {"model.onnx", "portamento.json"}
    (noise,) = (node for node in onnx.load(result.output / "model.onnx").graph.node if "Random" in node.op_type)
    assert not noise.attribute


def test_layers_that_set_a_length_stay_float_where_lengths_must_match(tmp_path):
    net = Net()
    x = net.features()
    durations = (x.apply("Conv", net.drawn("durations", 1, WIDTH, 1)).apply("Abs") * 9.0).apply("Ceil")
    frames = net.op("Range", 0, durations.apply("ReduceSum", keepdims=0).cast(np.int64), 1).apply("Mod", x.length(2))
    source = net.saved(tmp_path / "in", net.conv("decoder", x.apply("Gather", frames, axis=2)))
    assert quantised(source).quantisation.schemes["durations"] == FLOAT


def test_a_delicate_layer_keeps_more_precision(tmp_path):
    net = Net()
    x = net.conv("plain", net.conv("also_plain", net.features()))
    loud = np.ones((WIDTH, 1))
    loud[0] = 3000
    x = net.conv("delicate", x * net.constant("gain", loud), kernel=1)
    net.constants["delicate.weight"][:, 0] /= 3000
    chosen = quantised(net.saved(tmp_path / "in", x)).quantisation
    assert max(chosen.layers, key=lambda one: one.cost).layer == "delicate"
    assert chosen.schemes["delicate"] != INT8
    assert chosen.schemes["plain"] == INT8


def test_a_budget_that_cannot_be_met_writes_nothing(tmp_path):
    source = two_convs(tmp_path / "in")
    result = portamento.convert(source, tmp_path / "out", "onnx", quantize="int8", inputs=FEATURES, budget=1e-5)
    assert result.first_divergence.cause == "cost over budget"
    assert not (tmp_path / "out").exists()


def test_seven_bits_for_any_cpu(tmp_path):
    result = quantised(two_convs(tmp_path / "in"), options={"cpu": "any"})
    weights = read_file(result.output / "model.onnx")
    assert {int(np.abs(one.read()).max()) for one in weights.values() if one.dtype == np.int8} == {63}


def test_files_go_along_or_are_named(tmp_path):
    source = two_convs(tmp_path / "in", "voice.onnx")
    two_convs(tmp_path / "in", "other.onnx")
    for name in ("voice.onnx.json", "other.onnx.json", "config.json", "tokens.txt", "LICENSE", "train.py"):
        source.with_name(name).write_text("{}")
    result = quantised(source)
    carried = {"model.onnx", "model.onnx.json", "config.json", "tokens.txt", "LICENSE", "portamento.json"}
    assert {path.name for path in result.output.iterdir()} == carried
    left_out = {part.name for part in result.parts if part.action == "dropped"}
    assert left_out == {"other.onnx", "other.onnx.json", "train.py"}


def test_labels_that_are_given_go_along_and_are_the_cost(tmp_path):
    net = Net()
    x = net.input("audio", ["batch", "samples"]).reshape(0, 1, -1)
    x = x.apply("Conv", net.drawn("frames", WIDTH, 1, 400, fan=1), strides=[320]).apply("Tanh")
    net.output("logits", x.transpose(0, 2, 1) @ net.drawn("head", WIDTH, 4, fan=4), ["batch", "frames", 4])
    (tmp_path / "in").mkdir()
    net.save(source := tmp_path / "in" / "anyone.onnx")
    (labels := tmp_path / "labels.json").write_text(json.dumps(["<pad>", "|", "A", "B"]))
    result = quantised(source, None, vocab=labels, vary="none")
    assert result.cost.measure == "labels"
    soundfile.write(tmp_path / "speech.wav", bundled_clip(16_000).samples, 16_000)
    (said,) = transcribe(result.output, [tmp_path / "speech.wav"], LoadOptions()).results
    assert set(said.text) == set("AB ")


def test_refusals(tmp_path):
    def refused(source, match, **more):
        with pytest.raises(PortamentoError, match=match):
            portamento.convert(source, tmp_path / "no", "onnx", inputs=FEATURES, **{"quantize": "int8"} | more)
        assert not (tmp_path / "no").exists()

    source = two_convs(tmp_path / "in")
    refused(source, "nothing to convert", quantize=None)
    refused(source, "can't be cut", take="first")
    refused(quantised(source).output, "int8 already")
    net = Net()
    refused(net.saved(tmp_path / "empty", net.features() + net.drawn("shift", WIDTH, 1)), "nothing to quantise")
    net = Net()
    net.metadata["portamento"] = json.dumps({"version": 1, "files": ["model.onnx"], "family": "other"})
    refused(net.saved(tmp_path / "ours", net.conv("a", net.features())), "family's own builder")
