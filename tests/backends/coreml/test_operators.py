"""coremltools builds one program with every case in it, and says what each should give. torch says where it can't."""

from functools import partial
from itertools import product

import coremltools as ct
import numpy as np
import pytest
import torch
from coremltools.converters.mil import Builder as mb
from coremltools.converters.mil.mil import Function, types
from support import close, refusal
from torch.nn import functional as F

import portamento
from portamento.backends.coreml.mil.machine import OPERATORS

RANDOM = np.random.default_rng(0)
CASES = []


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def whole(most, *shape):
    return RANDOM.integers(most, size=shape, dtype=np.int32)


def case(kind, oracle=None, **arguments):
    CASES.append((kind, arguments, oracle))


def tensors(*arrays):
    return [torch.from_numpy(one) for one in arrays]


X, Y = normal(2, 4, 6), normal(4, 1)
UNARY = (
    "abs atan ceil cos cosh erf exp exp2 floor identity relu relu6 shape sigmoid sign silu sin sinh softplus softsign"
)
for kind in (*UNARY.split(), "square", "tan", "tanh"):
    case(kind, (lambda: F.silu(*tensors(3 * X))) if kind == "silu" else None, x=X * (3 if kind != "tan" else 0.3))
for kind in ("log", "rsqrt", "inverse"):
    case(kind, x=np.abs(X) + 0.1, epsilon=0.25)
case("sqrt", x=np.abs(X))
GRID = {"scale": np.abs(Y[:, 0]) / 50, "zero_point": np.array([0, 3, -9, 100], np.int8), "axis": 1}
case("quantize", input=X, output_dtype="int8", **GRID)
case("dequantize", input=(X * 30).astype(np.int8), **GRID)
for (
    kind
) in "add sub mul real_div floor_div maximum minimum mod equal not_equal greater greater_equal less less_equal".split():  # noqa: SIM905
    case(kind, x=np.round(X * 2), y=np.array([[-2], [1], [2], [3]], np.float32))
case("floor_div", x=whole(20, 5) - 10, y=3)
case("pow", x=np.abs(X), y=Y)
for kind in ("logical_and", "logical_or", "logical_xor"):
    case(kind, x=X > 0, y=Y > 0)
case("logical_not", x=X > 0)
case("round", x=3 * X)
case("einsum", values=(X, normal(6, 4, 3)), equation="chw,whr->chr")
for factors in ((2, 3), (1.0, 2.5), (0.5, 0.7)):
    scales = dict(zip(("scale_factor_height", "scale_factor_width"), factors, strict=True))
    resized = partial(F.interpolate, *tensors(X[None]), scale_factor=factors, recompute_scale_factor=True)
    case("upsample_nearest_neighbor", resized, x=X[None], **scales)
    for corners in (False, True):
        linear = partial(resized, mode="bilinear", align_corners=corners)
        case("upsample_bilinear", linear, x=X[None], align_corners=corners, **scales)
PLACES = np.array([[1, 3], [0, 2], [1, 3]], np.int32)
for mode, how in {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}.items():
    spread = np.broadcast_to(PLACES[None, :, :1], (2, 3, 6)).copy()

    def reduced(how=how, spread=spread):
        return torch.tensor(X).scatter_reduce(1, torch.tensor(spread).long(), torch.tensor(-X[:, :3]), how)

    case("scatter", reduced, data=X, indices=PLACES[:, 0].copy(), updates=-X[:, :3], axis=1, mode=mode)
    case("scatter_along_axis", reduced, data=X, indices=spread, updates=-X[:, :3], axis=1, mode=mode)
case(
    "scatter_nd",
    lambda: torch.tensor(X).index_put(tuple(torch.tensor(PLACES[:2].T).long()), torch.tensor(X[0, :2])),
    data=X,
    indices=PLACES[:2],
    updates=X[0, :2],
    mode="update",
)
case("select", cond=Y > 0, a=X, b=normal(2, 4, 6))
for dtype in ("int32", "fp16", "bool"):
    case("cast", x=np.maximum(X * 9, -4) + 4 * (dtype == "bool"), dtype=dtype)
case("clip", x=X, alpha=-0.5, beta=0.25)
case("sigmoid_hard", x=X, alpha=0.4, beta=0.3)
case("prelu", lambda: F.prelu(*tensors(X[..., None], Y[:, 0])), x=X[..., None], alpha=Y[:, 0])
for kind in ("elu", "leaky_relu", "threshold"):
    case(kind, x=X, alpha=0.3)
for mode in ("EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION"):
    case("gelu", x=X * 4, mode=mode)
for axis in (0, 1, -1):
    case("softmax", x=X * 20, axis=axis)
    case("concat", values=(X, -X), axis=axis)
    case("stack", values=(X, -X), axis=axis)
    case("gather", x=X, indices=whole(2, 3, 2), axis=axis)
    case("gather_along_axis", x=X, indices=whole(2, 2, 4, 6), axis=axis)
    case("split", x=X, num_splits=2, axis=axis)
    for flag in (False, True):
        case("topk", x=X, k=2, axis=axis, ascending=flag)
        case("reduce_argmax", x=X, axis=axis, keep_dims=flag)
        case("reduce_argmin", x=X, axis=axis, keep_dims=flag)
        case("cumsum", x=X, axis=axis, reverse=flag)
for kind, axes, keep in product(
    ["mean", "sum", "max", "min", "prod", "l2_norm", "sum_square", "log_sum_exp"], ([1], [0, -1]), (False, True)
):
    case(f"reduce_{kind}", x=X, axes=axes, keep_dims=keep)
case("cumsum", lambda: F.pad(torch.from_numpy(X), (1, -1)).cumsum(2), x=X, axis=2, exclusive=True)
case("concat", lambda: F.channel_shuffle(torch.cat(tensors(X, -X), 1), 2), values=(X, -X), axis=1, interleave=True)
case("split", x=X, split_sizes=[1, 3, 2], axis=2)
case("gather", x=X, indices=whole(6, 2, 3), axis=2, batch_dims=1)
ROWS = whole(2, 5, 2)
case("gather_nd", lambda: torch.from_numpy(X)[ROWS[:, 0], ROWS[:, 1]], x=X, indices=ROWS)
case("expand_dims", x=X, axes=[1, -1])
case("squeeze", x=normal(1, 3, 1), axes=[-1])
case("squeeze", x=normal(1, 3, 1, 2))
for shape in ([4, -1], [0, 2, 12], [3, 16]):
    case("reshape", x=X, shape=shape)
for perm in ([2, 0, 1], [0, -1, -2]):
    case("transpose", x=X, perm=perm)
case("tile", x=X, reps=[2, 1, 3])
case("reverse", x=X, axes=[0, 2])
case("fill", shape=np.array([2, 3], np.int32), value=1.5)
case("fill_like", ref_tensor=X, value=2.5)
case("range_1d", end=np.array(11, np.int32), start=2, step=3)
case("slice_by_size", x=X, begin=[0, 1, 2], size=[-1, 2, 3])
case("slice_by_index", x=X, begin=[0, 1, -4], end=[2, 3, -1])
case("slice_by_index", x=X, begin=[1, 1, 5], end=[0, 0, 0], stride=[1, 2, -2], end_mask=[True, True, False])
case(
    "slice_by_index",
    x=X,
    begin=[1, 3, 2],
    end=[2, 2, 5],
    begin_mask=[False, True, False],
    squeeze_mask=[True, False, False],
)
for mode in ("constant", "reflect", "replicate"):
    case("pad", x=X, pad=[1, 0, 2, 3], mode=mode, constant_val=0.5)
case("linear", x=X, weight=normal(5, 6), bias=normal(5))
for left, right in product((False, True), repeat=2):
    case("matmul", x=normal(2, 1, 4, 4), y=normal(3, 4, 4), transpose_x=left, transpose_y=right)
for mask in (normal(4, 4), np.tri(4, dtype=bool)):
    case("scaled_dot_product_attention", query=X, key=-X, value=X * 2, attn_mask=mask)
case("layer_norm", x=X, axes=[-1], gamma=normal(6), beta=normal(6), epsilon=0.1)
case("layer_norm", x=X, axes=[1, 2], gamma=normal(4, 6), beta=normal(4, 6))
case("layer_norm", x=X, axes=[1])
A, B, C = normal(3, 4)
case(
    "instance_norm",
    lambda: F.instance_norm(*tensors(X), None, None, *tensors(A, B), eps=0.1),
    x=X,
    gamma=A,
    beta=B,
    epsilon=0.1,
)
case(
    "batch_norm",
    lambda: F.batch_norm(*tensors(X, C, C * C, A, B), eps=0.1),
    x=X,
    mean=C,
    variance=C * C,
    gamma=A,
    beta=B,
    epsilon=0.1,
)


def conv_cases(space, stride, dilation, groups):
    x, weight, bias = normal(2, 4, *space), normal(6, 4 // groups, *[4, 3][: len(space)]), normal(6)
    conv, turned = ((F.conv1d, F.conv_transpose1d), (F.conv2d, F.conv_transpose2d))[len(space) - 1]
    how = {"strides": [stride] * len(space), "dilations": [dilation] * len(space), "groups": groups}
    short = [
        max((-(-n // stride) - 1) * stride + (k - 1) * dilation + 1 - n, 0)
        for n, k in zip(space, weight.shape[2:], strict=True)
    ]
    for kind, pad in {
        "valid": [(0, 0)] * len(space),
        "custom": [(2, 1), (0, 3)][: len(space)],
        "same": [(n // 2, n - n // 2) for n in short],
        "same_lower": [(n - n // 2, n // 2) for n in short],
    }.items():
        padded = np.pad(x, [(0, 0), (0, 0), *pad])
        given = how | {"pad_type": kind} | ({"pad": np.ravel(pad).tolist()} if kind == "custom" else {})
        case(
            "conv",
            lambda p=padded: conv(*tensors(p, weight, bias), stride, 0, dilation, groups),
            x=x,
            weight=weight,
            bias=bias,
            **given,
        )
    y = normal(2, 6, *space)
    given = how | {"pad_type": "custom", "pad": [1] * 2 * len(space)}
    case(
        "conv_transpose",
        lambda: turned(*tensors(y, weight, A), stride, 1, 0, groups, dilation),
        x=y,
        weight=weight,
        bias=A,
        **given,
    )


for space, (stride, dilation, groups) in product(((13,), (10, 9)), ((1, 1, 1), (2, 1, 2), (1, 2, 2), (3, 1, 1))):
    conv_cases(space, stride, dilation, groups)
for pad, ceil, length in product((0, 1), (False, True), (7, 8)):
    x = normal(1, 2, length)
    how = {"x": x, "kernel_sizes": [3], "strides": [2], "pad_type": "custom", "pad": [pad, pad], "ceil_mode": ceil}
    case("max_pool", lambda x=x, p=pad, c=ceil: F.max_pool1d(*tensors(x), 3, 2, p, ceil_mode=c), **how)
    case(
        "avg_pool",
        lambda x=x, p=pad, c=ceil: F.avg_pool1d(*tensors(x), 3, 2, p, c, False),
        exclude_padding_from_average=True,
        **how,
    )


def lstm_case(direction, sequence):
    torch.manual_seed(0)
    sides = 1 + (direction == "bidirectional")
    layer, x, (h, c) = torch.nn.LSTM(3, 5, bidirectional=sides == 2), normal(4, 2, 3), normal(2, sides, 2, 5)
    own = {
        name: values.numpy().reshape(4, 5, -1)[[0, 1, 3, 2]].reshape(20, -1)
        for name, values in layer.state_dict().items()
    }
    given = {}
    for theirs, ours in (("", ""), ("_reverse", "_back"))[:sides]:
        given |= {f"weight_{part}{ours}": own[f"weight_{part}_l0{theirs}"] for part in ("ih", "hh")}
        given[f"bias{ours}"] = (own[f"bias_ih_l0{theirs}"] + own[f"bias_hh_l0{theirs}"])[:, 0]

    def oracle():
        seen, states = layer(*tensors(x[::-1].copy() if direction == "reverse" else x), tensors(h, c))
        last = [torch.cat(list(state), -1) for state in states]
        return [seen if sequence else last[0][None], *last]

    start = {"initial_h": np.concatenate(h, -1), "initial_c": np.concatenate(c, -1)}
    case("lstm", oracle, x=x, direction=direction, output_sequence=sequence, **start, **given)


for direction, sequence in product(("forward", "reverse", "bidirectional"), (False, True)):
    lstm_case(direction, sequence)


def recurrent_cases(direction, sequence):
    x, h, bias, input_bias = normal(4, 2, 3), normal(2, 5), normal(15), normal(15)
    into, across = normal(15, 3), normal(15, 5)
    steps = tensors(x[::-1].copy() if direction == "reverse" else x)[0]
    how = {"x": x, "initial_h": h, "direction": direction, "output_sequence": sequence}

    def swept(cell):
        state, seen = torch.tensor(h), []
        for step in steps:
            seen.append(state := cell(step, state))
        return [torch.stack(seen if sequence else seen[-1:]), state]

    def reset_first(step, state):
        """As coremltools' own test of Apple's runtime has it."""
        w, r, b = (one.chunk(3) for one in tensors(into, across, bias))
        reset, update = (torch.sigmoid(step @ w[n].T + state @ r[n].T + b[n]) for n in (0, 2))
        return torch.lerp(torch.tanh(step @ w[1].T + (state * reset) @ r[1].T + b[1]), state, update)

    packed = [torch.cat([one.chunk(3)[n] for n in (0, 2, 1)]) for one in tensors(into, across, input_bias, bias)]
    gates = how | {"weight_ih": into, "weight_hh": across, "bias": bias}
    case("gru", partial(swept, reset_first), **gates)
    as_torch = partial(swept, lambda step, state: torch.gru_cell(step, state, *packed))
    case("gru", as_torch, reset_after=True, input_bias=input_bias, **gates)
    plain = partial(
        swept, lambda step, state: torch.rnn_tanh_cell(step, state, *tensors(into[:5], across[:5], bias[:5]))
    )
    case("rnn", plain, weight_ih=into[:5], weight_hh=across[:5], bias=bias[:5], **how)


for direction, sequence in (("forward", True), ("reverse", False)):
    recurrent_cases(direction, sequence)

IMAGE = normal(2, 4, 4, 6)
for kind in ("acos", "asin", "atanh"):
    case(kind, x=np.tanh(X) * 0.9)
for kind in ("clamped_relu", "linear_activation", "scaled_tanh"):
    case(kind, x=X, alpha=0.3, beta=0.7)
case("thresholded_relu", lambda: F.threshold(*tensors(X), 0.3, 0), x=X.copy(), alpha=0.3)  # coremltools edits it
case("softplus_parametric", x=IMAGE, alpha=A, beta=B)
case("l2_norm", x=IMAGE, epsilon=0.5)
for width in (2, 3):
    near = partial(F.local_response_norm, *tensors(IMAGE), width, 0.5, 0.6, 2)
    case("local_response_norm", near, x=IMAGE, size=width, alpha=0.5, beta=0.6, k=2.0)
case("l2_pool", lambda: F.lp_pool1d(*tensors(X), 2, 3, 2), x=X, kernel_sizes=[3], strides=[2], pad_type="valid")
case("sliding_windows", lambda: torch.tensor(IMAGE).unfold(1, 3, 1).movedim(-1, 2), x=IMAGE, axis=1, size=3)
case("sliding_windows", lambda: torch.tensor(X).unfold(2, 3, 2), x=X, axis=-1, size=3, stride=2)
case("pixel_shuffle", lambda: F.pixel_shuffle(*tensors(IMAGE), 2), x=IMAGE, upscale_factor=2)
case("pixel_unshuffle", lambda: F.pixel_unshuffle(*tensors(IMAGE), 2), x=IMAGE, downscale_factor=np.uint32(2))
case("crop", lambda: IMAGE[..., 1:, 2:-1], x=IMAGE, crop_height=[1, 0], crop_width=[2, 1])
nearest = partial(F.interpolate, *tensors(IMAGE), (3, 13))
case("resize_nearest_neighbor", nearest, x=IMAGE, target_size_height=3, target_size_width=13)
for mode, grid in {  # the examples in MIL's reference
    "UNALIGN_CORNERS": [0, 0.1, 0.5, 0.9, 1],
    "STRICT_ALIGN_CORNERS": [0, 0.25, 0.5, 0.75, 1],
    "ALIGN_CORNERS": [0, 0.25, 0.5, 0.75, 1],
    "DEFAULT": [0, 0.4, 0.8, 1, 1],
    "OFFSET_CORNERS": [0.1, 0.3, 0.5, 0.7, 0.9],
}.items():
    ramp = np.array([[[0, 1]]], np.float32)
    case("resize_bilinear", partial(np.array, [[grid]]), x=ramp, target_size_width=5, sampling_mode=mode)
case("reduce_l1_norm", x=X, axes=[1])
case("reduce_log_sum", x=np.abs(X), axes=[0, -1], keep_dims=True)
case("flatten2d", x=X, axis=-1)
for flag in (False, True):
    case("argsort", x=X, axis=1, ascending=flag)
case("band_part", lambda: torch.tensor(X).triu(-1).tril(2), x=X, lower=1, upper=2)
case("band_part", lambda: torch.tensor(X).tril(), x=X, upper=0)
case("non_zero", x=np.round(X))
hot = partial(F.one_hot, torch.tensor(PLACES).long(), 5)
case(
    "one_hot",
    lambda: hot().movedim(-1, 1) * 3 - 1,
    indices=PLACES,
    one_hot_vector_size=5,
    axis=1,
    on_value=2,
    off_value=-1,
)
turned_round = np.stack([X[0, [2, 1, 0, 3]], X[1, [1, 0, 2, 3]]])
case("reverse_sequence", lambda: turned_round, x=X, lengths=[3, 2], seq_axis=1, batch_axis=0)
updated = partial(torch.slice_scatter, *tensors(X, -X[..., :2]), 2, 1, 5, 2)
case("slice_update", updated, x=X, update=-X[..., :2], begin=[0, 0, 1], end=[2, 4, 5], stride=[1, 1, 2])

CODES, SCALES = RANDOM.integers(-127, 128, (4, 6), np.int8), np.abs(normal(4, 6))
MASK = whole(2, 4, 6).astype(types.np_uint1_dtype)
case("constexpr_blockwise_shift_scale", data=CODES, scale=SCALES[:, :1].copy())
case("constexpr_blockwise_shift_scale", data=CODES, scale=SCALES[:2, :3].copy(), offset=CODES[:2, :3] // 2)
case("constexpr_blockwise_shift_scale", data=(CODES // 16).astype(types.np_int4_dtype), scale=SCALES[:1, :2].copy())
case("constexpr_lut_to_dense", indices=whole(4, 4, 6).astype(types.np_uint2_dtype), lut=normal(2, 1, 4, 1))
case(
    "constexpr_lut_to_dense", indices=whole(8, 4, 6).astype(types.np_uint3_dtype), lut=normal(1, 3, 8, 2), vector_axis=1
)
case("constexpr_sparse_to_dense", nonzero_data=normal(int(MASK.sum())), mask=MASK)
NEWER = len(CASES)
case("constexpr_affine_dequantize", quantized_data=CODES, zero_point=CODES[0] // 2, scale=SCALES[0], axis=1)
case(
    "constexpr_affine_dequantize",
    quantized_data=CODES.view(np.uint8),
    zero_point=np.uint8(100),
    scale=np.float32(0.1),
    axis=0,
)
case(
    "constexpr_lut_to_dense", indices=whole(256, 12).astype(np.uint8), lut=normal(16), shape=np.array([4, 6], np.uint32)
)
case(
    "constexpr_sparse_to_dense",
    nonzero_data=normal(int(MASK.sum())),
    mask=np.packbits(MASK, bitorder="little"),
    shape=np.array([4, 6], np.uint32),
)
case("constexpr_cast", source_val=X.astype(np.float16), output_dtype="fp32")


def target_of(number):
    return ct.target.iOS18 if number < NEWER else ct.target.iOS16


def listed(results):
    return list(results) if isinstance(results, (list, tuple)) else [results]


def saved(program, path, target=ct.target.iOS18):
    how = {"compute_precision": ct.precision.FLOAT32, "pass_pipeline": ct.PassPipeline.EMPTY, "skip_model_load": True}
    ct.convert(program, minimum_deployment_target=target, **how).save(str(path))
    return path


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    def build(target):
        @mb.program(input_specs=[mb.TensorSpec((1,))], opset_version=target)
        def program(x):
            outputs = [mb.add(x=x, y=normal(12))]
            for number, (kind, arguments, _) in enumerate(CASES):
                if arguments.get("exclusive"):  # coremltools fails to work it out for a constant
                    arguments = arguments | {"x": mb.add(x=x, y=X)}
                for index, result in enumerate(
                    listed(getattr(mb, kind)(**arguments)) if target_of(number) == target else ()
                ):
                    outputs.append(mb.cast(x=result, dtype="fp32", name=f"case_{number}_{index}"))
            return outputs

        path = saved(program, tmp_path_factory.mktemp("operators") / "all.mlpackage", target)
        return portamento.load_model(path).predict({"x": np.zeros(1, np.float32)})

    return build(ct.target.iOS18) | build(ct.target.iOS16)


@pytest.mark.parametrize("number", range(len(CASES)), ids=[kind for kind, _, _ in CASES])
def test_an_operator_gives_what_its_oracle_gives(found, number):
    kind, arguments, oracle = CASES[number]
    if oracle:
        with torch.no_grad():
            wanted = listed(oracle())
    else:
        with Function({}, target_of(number)):
            results = listed(getattr(mb, kind)(**arguments))
        lazy = kind.startswith(("constexpr", "dequantize"))
        wanted = [one.op.materialized_val_inference() if lazy else one.val for one in results]
    for index, values in enumerate(wanted):
        assert values is not None
        values, ours = np.asarray(values, np.float32), found[f"case_{number}_{index}"]
        close(ours, values, 2e-6 * max(np.abs(values).max(), 1))


def test_every_operator_has_a_case():
    lists = {kind for kind in OPERATORS if "list" in kind}  # in test_loops.py
    assert set(OPERATORS) - lists <= {kind for kind, _, _ in CASES}


def test_a_float16_result_is_rounded_before_the_next_operator_reads_it(tmp_path):
    @mb.program(input_specs=[mb.TensorSpec((3,), types.fp16)], opset_version=ct.target.iOS18)
    def program(x):
        return mb.sub(x=mb.add(x=x, y=np.full(3, 2048, np.float16)), y=np.float16(2048), name="y")

    x = np.array([0.75, 1.5, 65000], np.float16)
    found = portamento.load_model(saved(program, tmp_path / "half.mlpackage")).predict({"x": x})["y"]
    assert found.dtype == np.float16 and found.tolist() == [0, 2, np.inf]


def test_an_unknown_operator_is_refused_by_name(tmp_path):
    @mb.program(input_specs=[mb.TensorSpec((1, 4, 3, 3))], opset_version=ct.target.iOS18)
    def program(x):
        return mb.depth_to_space(x=mb.add(x=x, y=normal(3, 3)), block_size=2)

    path = saved(program, tmp_path / "space.mlpackage")
    assert "operator depth_to_space" in refusal("trace", path, "-o", tmp_path / "trace.safetensors")
    assert len(portamento.open(path)) == 1
