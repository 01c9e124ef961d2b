"""Given the true weights, a lossy graph's twin is the float graph. Given a wrong graph, it stays wrong."""

from functools import partial

import numpy as np
import onnx
import pytest

pytest.importorskip("torch")
pytest.importorskip("onnx_ir")

from backends.onnx_models import (
    FEATURES,
    TOKENS,
    Convs,
    Encoder,
    Reader,
    apart,
    dynamic,
    exported,
    opened,
    optimised,
    static,
    tapped,
    trained,
    with_constant,
    written,
)
from onnxruntime.quantization import QuantFormat, QuantType
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.float16 import convert_float_to_float16

from portamento.backends.onnx.builder import Graph
from portamento.backends.onnx.layers import FLOAT, INT8, INT8_FRAMES, Layers, Precision
from portamento.model import PLAIN, Overrides
from portamento.tensors import Held, Rounded

NOISE = 1e-5


def few_bits(path, **options):
    quantiser = MatMulNBitsQuantizer(onnx.load(path), block_size=16, **options)
    quantiser.process()
    onnx.save(quantiser.model.model, path.with_suffix(".bits.onnx"))
    return path.with_suffix(".bits.onnx")


def halved(path, **options):
    onnx.save(convert_float_to_float16(onnx.load(path), **options), path.with_suffix(".half.onnx"))
    return path.with_suffix(".half.onnx")


OPERATORS = {"quant_format": QuantFormat.QOperator, "activation_type": QuantType.QUInt8}
TABLES = {"op_types_to_quantize": ("MatMul", "Gather")}
LOSSY = {
    "dynamic": (Encoder, partial(dynamic, weight_type=QuantType.QUInt8)),
    "dynamic by channel": (Encoder, partial(dynamic, per_channel=True, op_types_to_quantize=["MatMul"])),
    "dynamic on activations": (Encoder, partial(dynamic, extra_options={"MatMulConstBOnly": False})),
    "dynamic, fused": (Encoder, lambda path: optimised(dynamic(path, op_types_to_quantize=["MatMul"]))),
    "dynamic LSTM": (Reader, dynamic),
    "dynamic LSTM by channel": (Reader, partial(dynamic, per_channel=True)),
    "QDQ": (Encoder, static),
    "QDQ by channel": (Encoder, partial(static, per_channel=True)),
    "QDQ in 7 bits": (Convs, partial(static, reduce_range=True)),
    "QDQ, clipped": (Convs, static),
    "QDQ, symmetric": (Convs, partial(static, extra_options={"ActivationSymmetric": True})),
    "QDQ, float weights": (Convs, partial(static, extra_options={"AddQDQPairToWeight": True})),
    "QDQ, fused": (Convs, lambda path: optimised(static(path, activation_type=QuantType.QUInt8))),
    "QOperator": (Encoder, partial(static, **OPERATORS)),
    "QOperator, clipped": (Convs, partial(static, per_channel=True, **OPERATORS)),
    "4 bits": (Encoder, few_bits),
    "4 bits, symmetric": (Encoder, partial(few_bits, is_symmetric=True)),
    "8 bits": (Encoder, partial(few_bits, bits=8)),
    "4 bits, QDQ": (Encoder, partial(few_bits, quant_format=QuantFormat.QDQ)),
    "4-bit table": (Reader, partial(few_bits, **TABLES)),
    "float16": (Encoder, halved),
    "float16 inside": (Encoder, partial(halved, keep_io_types=True)),
}


def fits(values, stored):
    if not isinstance(stored, Rounded):
        return np.array_equal(values.astype(stored.dtype), stored.read())
    low, high = stored.bounds()
    assert low.shape == high.shape == stored.shape
    return bool(((low <= values) & (values <= high)).all())


def originals(source, inputs, rounding):
    """For each rounded weight, the float graph's that lies within its bounds."""
    known = [tensor.read() for tensor in source.runner().constants(inputs).values()]
    known += [values.T for values in known if values.ndim == 2]
    found = {}
    for name, stored in rounding.tensors.items():
        fitting = [values for values in known if values.shape == stored.shape and fits(values, stored)]
        if fitting:
            found[name] = Held(fitting[0])
    return found


@pytest.mark.parametrize("case", LOSSY)
def test_a_twin_with_the_true_weights_is_the_float_graph(case, tmp_path):
    kind, convert = LOSSY[case]
    inputs = {"x": TOKENS if kind is Reader else FEATURES}
    path = exported(trained(kind), tmp_path / "model.onnx", inputs["x"])
    source, port = opened(path), opened(convert(path))
    rounding = port.rounding()
    assert source.rounding() is None
    assert rounding.obstacle == ""
    assert rounding.calibrated == case.startswith("Q")
    assert (rounding.in_float16 == PLAIN) == case.startswith("float16")
    assert not [name for name in port.weights() if "scale" in name or "zero_point" in name]
    exact = originals(source, inputs, rounding)
    assert set(exact) == set(rounding.tensors)

    twin = rounding.without(exact)
    assert twin.rounding() is None
    assert set(twin.weights()) == set(port.weights())
    wanted_layers, wanted = tapped(source.runner(), inputs)
    layers, outputs = tapped(twin.runner(), inputs)
    lossy = tapped(port.runner(), inputs)[1]
    whole = dict(zip(outputs, twin.native().run(None, inputs), strict=True))
    assert list(outputs) == list(wanted)
    for name, values in wanted.items():
        assert outputs[name].dtype == np.float32
        assert apart(values, outputs[name]) < NOISE < apart(values, lossy[name])
        assert apart(values, whole[name]) < NOISE
    if case not in ("QDQ, fused", "QOperator", "QOperator, clipped"):
        named = [name for name, _ in trained(kind).named_modules() if name in wanted_layers]
        assert [name for name in named if name not in layers or apart(wanted_layers[name], layers[name]) > NOISE] == []


@pytest.fixture
def encoder(tmp_path):
    return exported(trained(Encoder), tmp_path / "model.onnx")


@pytest.mark.parametrize("convert", [dynamic, static, partial(static, **OPERATORS)])
@pytest.mark.parametrize(("part", "change"), [("scale", lambda x: x * 1.03), ("zero_point", lambda x: x + 1)])
def test_a_wrong_scale_or_zero_point_makes_the_weight_wrong(encoder, convert, part, change):
    port = opened(with_constant(convert(encoder), f"conv.weight_{part}", change))
    assert not fits(trained(Encoder).conv.weight.detach().numpy(), port.weights()["conv.weight"])


def test_a_weight_of_zeros_stands_for_nothing_else(tmp_path):
    model = trained(Encoder)
    true = model.conv.weight.detach().numpy().copy()
    model.conv.weight.data[3] = 0
    stored = opened(static(exported(model, tmp_path / "model.onnx"), per_channel=True)).weights()["conv.weight"]
    assert fits(model.conv.weight.detach().numpy(), stored)
    assert not fits(true, stored)


def test_a_scalar_at_the_end_of_its_grid_stands_for_no_larger_one(tmp_path):
    text = "g (float[2,9,16] x) => (float[2,9,16] y) { f = DequantizeLinear(gain_quantized, s)  y = Mul(x, f) }"
    path = written(tmp_path / "g.onnx", text, gain_quantized=np.uint8(255), s=np.float32(0.125 / 255))
    stored = opened(path).weights()["gain"]
    assert fits(np.float32(0.125), stored)
    assert not fits(np.float32(0.126), stored)


@pytest.mark.parametrize(("scale", "zero"), [(0.05, 128), (0.06, 128), (0.05, 120)])
def test_integers_mean_what_their_reader_takes_them_for(tmp_path, scale, zero):
    text = """g (float[2,9,16] x) => (float[2,16,9] y) {
        q = QuantizeLinear(x, s, z)  t = Transpose<perm=[0,2,1]>(q)  y = DequantizeLinear(t, s2, z2) }"""
    grids = {"s": np.float32(0.05), "z": np.uint8(128), "s2": np.float32(scale), "z2": np.uint8(zero)}
    twin = opened(written(tmp_path / "g.onnx", text, **grids)).rounding().without({})
    wanted = (FEATURES.transpose(0, 2, 1) / 0.05 + 128 - zero) * scale
    assert apart(wanted, twin.runner().run({"x": FEATURES})["y"]) < NOISE


def test_a_product_with_another_inputs_scale_stays_wrong(tmp_path):
    text = """g (float[2,9,16] x) => (float[2,9,4] y) {
        twice = Add(x, x)  q, s, z = DynamicQuantizeLinear(x)  q2, s2, z2 = DynamicQuantizeLinear(twice)
        p = MatMulInteger(q, w, z)  f = Cast<to=1>(p)  both = Mul(step, s2)  y = Mul(f, both) }"""
    codes = np.arange(-32, 32, dtype=np.int8).reshape(16, 4)
    twin = opened(written(tmp_path / "g.onnx", text, w=codes, step=np.float32(0.1))).rounding().without({})
    assert apart(2 * FEATURES @ (codes * 0.1), twin.runner().run({"x": FEATURES})["y"]) < NOISE


def test_a_weight_that_is_cast_and_scaled(tmp_path):
    text = "g (float[2,9,16] x) => (float[2,9,4] y) { f = Cast<to=1>(w_quantized)  m = Mul(f, s)  y = MatMul(x, m) }"
    true = FEATURES[0, :4].T
    step = np.abs(true).max(0) / 127
    rounding = opened(
        written(tmp_path / "g.onnx", text, w_quantized=np.rint(true / step).astype("int8"), s=step)
    ).rounding()
    assert fits(true, rounding.tensors["w"])
    assert apart(FEATURES @ true, rounding.without({"w": Held(true)}).runner().run({"x": FEATURES})["y"]) < NOISE


def test_integer_arithmetic_is_an_obstacle(tmp_path):
    text = """g (float[2,9,16] x) => (float[2,9,16] y) {
        q = QuantizeLinear(x, s, z)  t = Add(q, z)  y = DequantizeLinear(t, s, z) }"""
    rounding = opened(written(tmp_path / "g.onnx", text, s=np.float32(0.1), z=np.uint8(3))).rounding()
    assert rounding.without is None
    assert "Add" in rounding.obstacle


def test_float16_is_taken_out_of_nodes_and_subgraphs(tmp_path):
    text = """g (float[2,9,16] x, bool c) => (float[2,9,16] y) {
        shape = Shape(x)  fill = ConstantOfShape<value=float[1]{0.1}>(shape)
        y = If(c) <then_branch = a () => (float[2,9,16] r) {
                       k = Constant<value=float{0.3}>()  m = Mul(x, k)  r = Add(m, fill) },
                   else_branch = b () => (float[2,9,16] r) { k = Constant<value=float{0.7}>()  r = Mul(x, k) }> }"""
    source = opened(written(tmp_path / "g.onnx", text))
    port = opened(halved(tmp_path / "g.onnx"))
    exact = originals(source, {"x": FEATURES, "c": np.array(True)}, port.rounding())
    assert len(exact) == 3
    for condition in (True, False):
        inputs = {"x": FEATURES, "c": np.array(condition)}
        wanted = source.runner().run(inputs)["y"]
        assert apart(wanted, port.rounding().without(exact).runner().run(inputs)["y"]) < 1e-6
        assert port.runner().run(inputs)["y"].dtype == np.float16
        assert port.runner().run(inputs, None, Overrides(dtype=np.dtype("float32")))["y"].dtype == np.float32


def test_a_model_that_was_halved_before_its_export(tmp_path):
    source = opened(exported(trained(Encoder), tmp_path / "model.onnx"))
    rounding = opened(exported(trained(Encoder).half(), tmp_path / "half.onnx", FEATURES.astype("float16"))).rounding()
    twin = rounding.without(originals(source, {"x": FEATURES}, rounding))
    for wanted, found in zip(*(one.runner().run({"x": FEATURES}).values() for one in (source, twin)), strict=True):
        assert apart(wanted, found) < NOISE


@pytest.mark.parametrize("scheme", [INT8, INT8_FRAMES])
def test_our_own_products(tmp_path, scheme):
    random = np.random.default_rng(0)
    tensors = {"fc.weight": Held(random.standard_normal((8, 16), np.float32)), "fc.bias": Held(FEATURES[0, 0, :8])}

    def built(scheme):
        graph = Graph()
        layers = Layers(graph, tensors, Precision({"fc": scheme}, {"fc": random.random(16) ** 4}))
        graph.output("y", layers.linear("fc", graph.input("x", [2, 9, 16])), [2, 9, 8])
        graph.save(tmp_path / f"{len(scheme)}.onnx")
        return tmp_path / f"{len(scheme)}.onnx"

    source, path = opened(built(FLOAT)), built(scheme)
    port, matrix = opened(path), source.weights()["fc.matrix"]
    assert {name for name in port.weights() if name.startswith("fc.")} == {"fc.matrix", "fc.bias"}
    assert fits(matrix.read(), port.weights()["fc.matrix"])
    runner = port.rounding().without({"fc.matrix": matrix}).runner(by_role=True)
    assert {"fc.bias", "fc.matrix"} <= set(runner.weights_of("fc"))
    for x in (FEATURES, FEATURES * 0):
        assert apart(source.runner().run({"x": x})["y"], tapped(runner, {"x": x})[0]["fc"]) < NOISE
    if scheme == INT8_FRAMES:
        assert not fits(matrix.read(), opened(with_constant(path, "fc.smoothed.by", np.flip)).weights()["fc.matrix"])


def test_a_zero_whose_step_happens_to_be_one_still_stands_for_its_original():
    from portamento.backends.onnx.grids import Codes, rounded, rows_scaled
    from portamento.verification.originals import rounds_to

    codes = Codes(np.array([[0], [100], [-30]], np.int8), np.array([0.125], np.float32), np.zeros(1, np.int8))
    weight = rows_scaled(rounded((3, 1), 8, True, lambda: codes), np.array([8, 1, 1]))
    assert rounds_to(np.array([[0.3], [12.5], [-3.75]], np.float32), weight)
    assert not rounds_to(np.array([[0.6], [12.5], [-3.75]], np.float32), weight)
