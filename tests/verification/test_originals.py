"""Plant an original, do to it what a converter would, round it, and get it back."""

import tracemalloc
from collections import Counter

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from portamento.tensors import Computed, Held, Rounded
from portamento.verification.originals import dithered, find_originals, plain_name, rounds_to

F32 = np.float32


def on_a_grid(values, step, most):
    codes = np.clip(np.rint(values / step), -most, most)
    low = np.where(codes == -most, -np.inf, (codes - 0.5) * step).astype(F32)
    high = np.where(codes == most, np.inf, (codes + 0.5) * step).astype(F32)
    return Rounded(values.shape, np.dtype(F32), lambda: (codes * step).astype(F32), "int", lambda: (low, high))


def integers(values, most=127):
    """A step for each row, which is 1 for a row of zeros, as onnxruntime has it."""
    largest = np.abs(values).max(tuple(range(1, values.ndim)), keepdims=True)
    return on_a_grid(values, np.where(largest == 0, 1, largest / most), most)


def palette(values, entries=4):
    table = np.quantile(values, (np.arange(entries) + 0.5) / entries).astype(F32)
    edges = np.concatenate([[-np.inf], (table[1:] + table[:-1]) / 2, [np.inf]]).astype(F32)
    codes = np.searchsorted(edges, values) - 1
    return Rounded(values.shape, np.dtype(F32), lambda: table[codes], "lut", lambda: (edges[codes], edges[codes + 1]))


def half(values):
    with np.errstate(over="ignore"):
        return Held(np.asarray(values, F32).astype(np.float16))


def matrices(grid):
    return lambda values: grid(values) if values.squeeze().ndim > 1 and len(values) > 2 else half(values)


GRIDS = {
    "float16": half,
    "bfloat16": lambda values: Held(values.astype(ml_dtypes.bfloat16)),
    "int8": matrices(integers),
    "int4": matrices(lambda values: integers(values, 7)),
}
COARSE = {"float8": lambda values: Held(values.astype(ml_dtypes.float8_e4m3fn)), "2 bits": matrices(palette)}


def held(arrays):
    return {name: Held(np.asarray(values, F32)) for name, values in arrays.items()}


def model(seed=0):
    random = np.random.default_rng(seed)
    shapes = {
        "table.weight": (100, 48),
        "up.weight": (24, 12, 4),
        "image.weight": (8, 6, 3, 5),
        "point.weight": (20, 48, 1),
    }
    shapes |= {"conv.weight": (24, 16, 3), "conv.bias": (24,), "bn.bias": (24,), "bn.running_mean": (24,)}
    shapes |= {"up.bias": (12,), "ln.bias": (48,), "wn.weight_v": (10, 6, 7), "depth.weight": (24, 1, 5)}
    shapes |= {"pos.parametrizations.weight.original1": (12, 4, 9), "fused.weight": (120, 40), "fused.bias": (120,)}
    for layer, rows in {"q": 48, "k": 48, "v": 48, "k2": 16, "v2": 16, "fc": 24}.items():
        shapes |= {f"{layer}.weight": (rows, 48), f"{layer}.bias": (rows,)}
    for direction in ("l0", "l0_reverse"):
        shapes |= {f"rnn.weight_ih_{direction}": (48, 20), f"rnn.weight_hh_{direction}": (48, 12)}
        shapes |= {f"rnn.bias_ih_{direction}": (48,), f"rnn.bias_hh_{direction}": (48,)}
    gains = {"bn.weight": 24, "ln.weight": 48, "layer_scale": 48, "wn.weight_g": (10, 1, 1), "bn.running_var": 24}
    gains |= {"pos.parametrizations.weight.original0": (1, 1, 9)}
    weights = {name: random.normal(0, 0.2, shape) for name, shape in shapes.items()}
    weights |= {name: random.uniform(0.5, 1.5, shape) for name, shape in gains.items()}
    weights["bn.running_var"] *= 0.01
    return {name: values.astype(F32) for name, values in weights.items()}


def gates(values, order=(0, 3, 1, 2)):
    return np.concatenate([np.split(values, len(order))[n] for n in order])


def both_ways(make):
    return np.stack([make("l0"), make("l0_reverse")])


def rope(values):
    return values.reshape(4, 6, 2, -1).swapaxes(1, 2).reshape(values.shape)


def norm(values, axes):
    return np.sqrt(np.square(values).sum(axes, keepdims=True))


def bn_scale(w, epsilon=3e-4):
    return w["bn.weight"] / np.sqrt(w["bn.running_var"] + F32(epsilon))


def bn_bias(w, bias=0, epsilon=3e-4):
    return (bias - w["bn.running_mean"]) * bn_scale(w, epsilon) + w["bn.bias"]


def qkv(w, part, names=("q", "k", "v"), scale=1):
    return np.concatenate([w[f"{name}.{part}"] * F32(scale if name == "q" else 1) for name in names])


MOVED = {
    "as it is": lambda w: [w["q.weight"], w["q.bias"]],
    "transposed": lambda w: [w["q.weight"].T, w["fc.weight"].T, w["point.weight"][..., 0].T],
    "Flax's kernels": lambda w: [
        w["conv.weight"].T,
        w["image.weight"].transpose(2, 3, 1, 0),
        w["q.weight"].T.reshape(48, 4, 12),
    ],
    "mirrored": lambda w: [w["up.weight"][..., ::-1].transpose(2, 0, 1), w["image.weight"][..., ::-1, ::-1]],
    "fused": lambda w: [qkv(w, "weight"), qkv(w, "bias")],
    "fused along columns": lambda w: [qkv(w, "weight").T, np.concatenate([w["q.bias"], np.zeros(48), w["v.bias"]])],
    "fused with fewer keys": lambda w: [qkv(w, part, ("q", "k2", "v2")) for part in ("weight", "bias")],
    "split": lambda w: [*np.split(w["fused.weight"], 3), *np.split(w["fused.bias"], 3), w["fused.weight"][40:].T],
    "sliced": lambda w: [w["table.weight"][2:39], w["table.weight"][:, :40], w["fused.bias"][7:90]],
    "padded": lambda w: [np.pad(w["table.weight"], ((0, 28), (0, 0)))],
    "RoPE": lambda w: [rope(w["q.weight"]), rope(w["q.bias"]), rope(w["k.weight"]).T],
    "fused by head": lambda w: [
        qkv(w, p).reshape(3, 4, 12, -1).swapaxes(0, 1).reshape(144, -1) for p in ("weight", "bias")
    ],
    "ONNX's LSTM": lambda w: [
        both_ways(lambda d: gates(w[f"rnn.weight_ih_{d}"])),
        both_ways(lambda d: gates(w[f"rnn.weight_ih_{d}"]).T),
        both_ways(lambda d: np.concatenate([gates(w[f"rnn.bias_ih_{d}"]), gates(w[f"rnn.bias_hh_{d}"])])),
    ],
    "summed biases": lambda w: [gates(w["rnn.bias_ih_l0"] + w["rnn.bias_hh_l0"]), w["q.bias"] + w["ln.bias"]],
    "weight norm folded": lambda w: [
        w["wn.weight_g"] * w["wn.weight_v"] / norm(w["wn.weight_v"], (1, 2)),
        (
            w["pos.parametrizations.weight.original0"]
            * (v := w["pos.parametrizations.weight.original1"])
            / norm(v, (0, 1))
        ).T,
    ],
    "weight norm unfolded": lambda w: [w["conv.weight"], norm(w["conv.weight"], (1, 2))],
    "batch norm in a conv": lambda w: [w["conv.weight"] * bn_scale(w)[:, None, None], bn_bias(w, w["conv.bias"])],
    "batch norm in a depthwise conv": lambda w: [w["depth.weight"] * bn_scale(w)[:, None, None], bn_bias(w)],
    "batch norm in a linear": lambda w: [w["fc.weight"].T * bn_scale(w), bn_bias(w, w["fc.bias"])],
    "batch norm in a transposed conv": lambda w: [w["conv.weight"].swapaxes(0, 1) * bn_scale(w)[:, None], bn_bias(w)],
    "batch norm apart": lambda w: [bn_scale(w), bn_bias(w), 1 / np.sqrt(w["bn.running_var"] + F32(3e-4))],
    "attention scale": lambda w: [w["q.weight"].T * F32(12**-0.5), w["q.bias"] * F32(12**-0.5)],
    "fused and scaled": lambda w: [qkv(w, "weight", scale=12**-0.5).T, qkv(w, "bias", scale=12**-0.5)],
    "split and scaled": lambda w: [w["fused.weight"][:40] * F32(10**-0.5), w["fused.bias"][:40] * F32(10**-0.5)],
    "layer scale": lambda w: [w["v.weight"] * w["layer_scale"][:, None], w["v.bias"] * w["layer_scale"]],
    "a norm's gain": lambda w: [w["fc.weight"] * w["ln.weight"], w["fc.bias"] + w["fc.weight"] @ w["ln.bias"]],
    "a norm's gain, fused": lambda w: [
        qkv(w, "weight") * w["ln.weight"],
        qkv(w, "bias") + qkv(w, "weight") @ w["ln.bias"],
    ],
    "a gain less one": lambda w: [1 + w["ln.bias"], w["q.weight"] * (1 + w["ln.bias"])],
}


def search(made, weights, grid=half, **options):
    made = {f"constant_{n}": np.array(values, F32, order="C") for n, values in enumerate(made)}
    rounded = {name: grid(values) for name, values in made.items()}
    found = find_originals(rounded, held(weights), epsilons=lambda: {"bn": 3e-4}, **options)
    for name, tensor in found.exact.items():
        assert (tensor.shape, tensor.read().dtype) == (made[name].shape, F32)
        assert rounds_to(tensor.read(), rounded[name], 1e-4)
    return found, made


def assert_restored(found, made):
    assert found.lost == ()
    for name, values in made.items():
        np.testing.assert_allclose(found.exact[name].read(), values, rtol=2e-6, atol=1e-6, err_msg=name)


@pytest.mark.parametrize("grid", GRIDS)
@pytest.mark.parametrize("kind", MOVED)
def test_what_converters_do_is_found(kind, grid):
    for seed in range(3):
        weights = model(seed)
        assert_restored(*search(MOVED[kind](weights), weights, GRIDS[grid]))


@pytest.mark.parametrize("grid", COARSE)
@pytest.mark.parametrize("kind", ["transposed", "Flax's kernels", "fused", "RoPE", "batch norm in a conv"])
def test_it_is_found_on_the_coarsest_grids(kind, grid):
    weights = model()
    assert_restored(*search(MOVED[kind](weights), weights, COARSE[grid]))


@given(st.lists(st.integers(1, 6), min_size=1, max_size=4), st.randoms(), st.sampled_from(list(GRIDS)))
def test_any_order_of_axes_is_found_among_others_of_its_shape(shape, random, grid):
    numbers = np.random.default_rng(random.getrandbits(32))
    weights = {f"w{n}": numbers.normal(size=(*shape, 7)).astype(F32) for n in range(5)}
    axes = random.sample(range(len(shape) + 1), len(shape) + 1)
    found, made = search([weights["w3"].transpose(axes)], weights, GRIDS[grid])
    assert_restored(found, made)
    assert found.sources == {"constant_0": ("w3",)}


@given(st.integers(0, 2**32), st.sampled_from([*GRIDS.values(), *COARSE.values()]))
def test_unrelated_weights_are_lost(seed, grid):
    others = model(seed + 1)
    found, made = search(
        [others[name] for name in ("q.weight", "q.bias", "conv.weight", "bn.weight")], model(seed), grid
    )
    assert found.lost == tuple(made)


def test_sources_name_all_that_went_in():
    w = model()
    found, _ = search([qkv(w, "weight"), bn_bias(w, w["conv.bias"])], w)
    assert set(found.sources["constant_0"]) == {"q.weight", "k.weight", "v.weight"}
    assert set(found.sources["constant_1"]) == {"conv.bias", *(name for name in w if name.startswith("bn."))}


def test_equal_weights_are_each_a_source():
    found, _ = search([np.ones(8)] * 3, dict.fromkeys("abc", np.ones(8)))
    assert sorted(found.sources.values()) == [("a",), ("b",), ("c",)]


def test_a_namesake_comes_first_and_then_the_nearest():
    weights = held({"a.bias": [1.0004, 2.0007], "b.bias": [1.0002, 2.0001], "c.bias": [1.0003, 2.0005]})
    found = find_originals({"model_a_bias_to_fp16": half([1, 2]), "var_7": half([1, 2])}, weights)
    assert found.sources == {"model_a_bias_to_fp16": ("a.bias",), "var_7": ("b.bias",)}
    assert plain_name("model.a.bias_to_fp16_quantized") == "model_a_bias"


def test_what_a_family_wants_comes_first_if_it_fits():
    w = model()
    rounded = {"x": half(np.tanh(w["q.weight"])), "y": half(w["k.weight"].T)}
    found = find_originals(rounded, held(w), wanted=held({"x": np.tanh(w["q.weight"]), "y": w["k.weight"]}))
    assert_restored(found, {"x": np.tanh(w["q.weight"]), "y": w["k.weight"].T})


@pytest.mark.parametrize(
    "names",
    [
        ("bn.weight", "bn.bias", "bn._mean", "bn._variance"),
        ("params/bn/scale", "params/bn/bias", "batch_stats/bn/mean", "batch_stats/bn/var"),
        ("bn_weight_to_fp16", "bn_bias_to_fp16", "bn_running_mean_to_fp16", "bn_running_var_to_fp16"),
    ],
)
def test_a_batch_norm_is_known_in_any_framework(names):
    w = model()
    renamed = dict(zip(("bn.weight", "bn.bias", "bn.running_mean", "bn.running_var"), names, strict=True))
    assert_restored(*search(MOVED["batch norm in a conv"](w), {renamed.get(name, name): w[name] for name in w}))


def test_the_references_own_epsilon_is_taken_where_others_fit_too():
    w = model()
    w["bn.running_var"] += 30
    assert_restored(*search(MOVED["batch norm in a conv"](w), w, GRIDS["int4"]))


def test_a_reference_in_half_precision_serves_a_coarser_port():
    values = model()["table.weight"]
    found = find_originals({"w": integers(values)}, {"table": half(values)})
    assert_restored(found, {"w": half(values).read()})


FAULTS = {
    "lost bias in a folded norm": lambda w: [w["conv.weight"] * bn_scale(w)[:, None, None], bn_bias(w)],
    "another epsilon": lambda w: [
        w["conv.weight"] * bn_scale(w, 1e-3)[:, None, None],
        bn_bias(w, w["conv.bias"], 1e-3),
    ],
    "a stray factor": lambda w: [w["q.weight"] * F32(1.01)],
    "zeroed weight": lambda w: [w["q.weight"] * 0, w["q.bias"] * 0],
    "zeroed rows": lambda w: [w["table.weight"] * (np.arange(100) % 3 > 0)[:, None]],
}


@pytest.mark.parametrize("grid", ["float16", "int8"])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_restored_with_the_weight_and_leaves_no_excuse(fault, grid):
    weights = model()
    assert_restored(*search(FAULTS[fault](weights), weights, GRIDS[grid]))


def test_a_zeroed_weight_is_not_mended_by_its_namesake():
    values = model()["q.weight"].clip(-0.4, 0.4)
    rows_lost = values * (np.arange(48) > 3)[:, None]
    for faulty in (values * 0, rows_lost, np.where(values == values.max(), 3, rows_lost)):
        assert not rounds_to(np.where(faulty == 0, values, faulty), integers(faulty))


def test_a_gain_that_is_only_fitted_is_lost():
    w = model()
    found, made = search([w["q.weight"] * np.linspace(1, 1.01, 48)[:, None]], w, integers)
    assert found.lost == tuple(made)
    assert not np.allclose(found.exact["constant_0"].read(), w["q.weight"], rtol=5e-3)


@pytest.mark.parametrize("grid", ["float16", "int8"])
def test_the_rows_that_match_are_restored(grid):
    w, other = model(), model(1)
    table = np.concatenate([w["table.weight"][:10], other["table.weight"][10:]])
    found, made = search([table, qkv(w | {"k.weight": other["k.weight"]}, "weight")], w, GRIDS[grid])
    assert found.lost == tuple(made)
    for name, right in (("constant_0", np.arange(100) < 10), ("constant_1", np.arange(144) // 48 != 1)):
        np.testing.assert_array_equal(found.exact[name].read()[right], made[name][right])
        np.testing.assert_array_equal(found.exact[name].read()[~right], GRIDS[grid](made[name]).read()[~right])


def test_one_wrong_element_is_enough():
    w = model()
    faulty = w["q.weight"].copy()
    faulty[17, 5] += 0.01
    found = search([faulty], w)[0]
    assert not found.sources["constant_0"]
    assert np.argwhere(found.exact["constant_0"].read() != w["q.weight"]).tolist() == [[17, 5]]


def test_values_past_the_end_of_a_grid_are_reported():
    w = model()
    rounded = {"clipped": on_a_grid(w["q.weight"], 0.001, 127), "whole": integers(w["k.weight"])}
    found = find_originals(rounded, held(w))
    assert (found.lost, found.clipped) == ((), ("clipped",))


@pytest.mark.parametrize(
    "number",
    [
        0.5**0.5,
        (2 / np.pi) ** 0.5,
        0.044715,
        1e-5,
        0.1,
        -0.2,
        1 / 3,
        12**-0.5,
        48**-0.25,
        48**0.5,
        0.37,
        16_000,
        0.5,
        3,
        0,
    ],
)
def test_a_scalar_is_the_number_that_was_meant(number):
    found, _ = search([number], model())
    assert found.lost == ()
    assert found.exact["constant_0"].read() == F32(number)


def test_a_scalar_that_the_reference_used_comes_before_a_rounder_one():
    assert_restored(*search([0.10001, 0.61234], model(), constants=lambda: held({"a": 0.10001, "b": 0.61234})))
    assert search([0.61234], model())[0].lost == ("constant_0",)


@pytest.mark.parametrize("mask", [-1e9, -np.inf, np.finfo(F32).min])
@pytest.mark.parametrize("saturated", [-65504, -1e4, -np.inf])
def test_a_saturated_mask_is_the_references(mask, saturated):
    future = np.triu(np.ones((6, 6), bool), 1)
    rounded = {"fill": half(saturated), "table": half(np.where(future, saturated, 0))}
    found = find_originals(rounded, {}, constants=lambda: held({"fill": mask}))
    assert_restored(found, {"fill": F32(mask), "table": np.where(future, F32(mask), 0)})


@pytest.mark.parametrize("least", [5.96e-8, 1e-7])
def test_tiny_values_may_have_been_raised(least):
    values = np.array([1e-12, -1e-9, 0, 0.3, 1e5], F32)
    assert rounds_to(values, half([least, -least, 0, 0.3, 65504]))
    assert not rounds_to(values * [-1, 1, 1, 1, 1], half([least, -least, 0, 0.3, 65504]))


def test_the_model_is_run_only_for_what_its_weights_do_not_explain():
    w, calls = model(), []
    table = np.sin(np.arange(50)[:, None] * 0.9 ** np.arange(16)).astype(F32)

    def constants():
        calls.append(1)
        return held({"sin": table})

    search([qkv(w, "weight"), *MOVED["batch norm in a conv"](w), 0.5, 1, np.zeros(5)], w, constants=constants)
    assert not calls
    found, made = search([table.T, table[:20], 0.1], w, constants=constants)
    assert_restored(found, made)
    assert len(calls) == 1
    assert not any(found.sources.values())


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2])
def test_bounds_agree_with_the_cast(dtype):
    random = np.random.default_rng(0)
    values = (random.normal(size=500) * 10 ** random.uniform(-4, 1.5, 500)).astype(F32)
    stored = Held(values.astype(dtype))
    assert rounds_to(values, stored)
    for n in np.flatnonzero(np.abs(values) > 1e-6)[:50]:
        neighbour = np.nextafter(stored.read()[n : n + 1], np.array([400], dtype))
        assert not rounds_to(values[n : n + 1], Held(neighbour))
    drawn = dithered(stored, 1).read()
    assert (drawn.astype(dtype) == stored.read()).mean() > 0.99
    assert (drawn != dithered(stored, 2).read()).mean() > 0.99
    np.testing.assert_array_equal(drawn, dithered(stored, 1).read())


def test_float32_has_to_be_equal_to_a_few_ulps():
    values = model()["q.weight"]
    assert rounds_to(np.nextafter(values, 1), Held(values))
    assert not rounds_to(values * F32(1.00001), Held(values))
    assert rounds_to(values * F32(1.00001), Held(values), leeway=2e-5)
    assert not rounds_to(values[:5], Held(values))
    odd = np.array([np.nan, np.inf, -np.inf], F32)
    assert rounds_to(odd, Held(odd)) and rounds_to(odd, half(odd))
    assert not any(rounds_to(np.roll(odd, 1)[n], Held(odd[n : n + 1])) for n in range(3))


def test_dithering_fills_each_step_and_closes_the_ends():
    stored = on_a_grid(np.random.default_rng(0).normal(size=(100, 100)), 0.5, 3)
    moved = dithered(stored, 0).read() - stored.read()
    assert np.abs(moved).max() <= 0.25
    assert moved.std() == pytest.approx(0.5 / 12**0.5, rel=0.03)
    masks = [-np.inf, -65504, -1e4]
    np.testing.assert_array_equal(dithered(half(masks), 0).read(), masks)


@pytest.mark.parametrize("related", [True, False])
def test_a_large_model_takes_a_few_passes_and_is_never_held(related):
    reads = Counter()

    def weight(n):
        return np.random.default_rng(n).standard_normal((96, 256), F32)

    def counted(n):
        reads[n] += 1
        return weight(n)

    count = 80
    reference = {f"w{n}": Computed((96, 256), np.dtype(F32), lambda n=n: counted(n)) for n in range(count)}
    rounded = {f"t{n}": half(weight(n if related else count + n).T) for n in range(0, count, 2)}
    rounded |= {f"f{n}": half(np.concatenate([weight(n), weight(n + 2)])) for n in range(1, count - 2, 4)}
    rounds_to(np.ones(1), half([1]))  # the table of bounds is made once, whatever the size
    tracemalloc.start()
    found = find_originals(rounded, reference)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(found.lost) == (0 if related else count // 2)
    assert max(reads.values()) <= 6
    assert peak < 0.6 * count * 96 * 256 * 4


def test_a_batch_norm_in_a_grouped_transposed_conv():
    w = model() | {"grouped.weight": np.random.default_rng(0).normal(size=(8, 12, 4)).astype(F32)}
    folded = w["grouped.weight"].reshape(2, 4, 12, 4) * bn_scale(w).reshape(2, 1, 12, 1)
    assert_restored(*search([folded.reshape(8, 12, 4)], w))


def test_a_quantised_scalar_is_not_taken_for_a_larger_one():
    slope = on_a_grid(np.array([0.3], F32), F32(0.3 / 127), 127)
    found = find_originals({"slope": slope}, held({"slope": [0.5]}), constants=lambda: held({"a": 0.5}))
    assert_restored(found, {"slope": [0.3]})


def test_ten_thousand_is_not_taken_for_another_large_number():
    assert_restored(*search([1e4], {}, constants=lambda: held({"theta": 5e5})))


def test_a_windowed_fourier_table_is_found_and_another_window_is_not():
    angles = np.outer(np.arange(33), np.arange(64)).astype(F32) * F32(2 * np.pi / 64)
    window = np.hanning(65)[:-1].astype(F32)
    tables = [np.cos(angles) * window, -np.sin(angles) * window, np.cos(angles) * np.hanning(64)]
    found, made = search(tables, {"window": window})
    assert found.lost == ("constant_2",)
    np.testing.assert_allclose(found.exact["constant_1"].read(), made["constant_1"], atol=5e-5)
