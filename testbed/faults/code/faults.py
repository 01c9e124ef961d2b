"""The wrong lines of the torch models, by model and name."""

from functools import partial

from . import causes as c
from .planting import Fault

Omission = partial(Fault, left_out=True)
Setting = partial(Fault, in_constructor=True)

_ATTENTION, _BLOCK = "stack.blocks.1.attention", "stack.blocks.1"
_FUSED_OPERATORS = "Add Where Mul Softmax MatMul Trilu Attention"
CAUSAL = {
    "rope_in_pairs": Fault(
        _ATTENTION, "x.chunk(2, -1)\n    return", "x[..., ::2], x[..., 1::2]\n    return", c.ROPE_LAYOUT,
        operators="Slice Mul Gather", runs="return torch.cat([real",
    ),
    "rope_base_larger": Fault(
        _ATTENTION, "10000.0 **", "500000.0 **", c.ROPE_BASE, operators="Mul Pow Cos Sin", runs="return torch.cat([real"
    ),
    "keys_not_rotated": Omission(_ATTENTION, "rotate(q), rotate(k)", "rotate(q), k", c.ROPE_MISSING + "|rope|rotary"),
    "not_causal": Fault(_ATTENTION, "is_causal=True", "is_causal=False", c.CAUSAL, operators=_FUSED_OPERATORS),
    "scaled_by_width": Fault(
        _ATTENTION, "is_causal=True", "is_causal=True, scale=32**-0.5", c.ATTENTION_SCALE, operators=_FUSED_OPERATORS
    ),
    "swiglu_halves": Fault(
        _BLOCK + ".mlp", "F.silu(gate) * value", "F.silu(value) * gate", c.GLU, operators="Sigmoid Mul silu"
    ),
    "post_norm": Fault(
        _BLOCK, "x + self.mlp(self.mlp_norm(x))", "self.mlp_norm(x + self.mlp(x))", c.NORM_ORDER, left_out=True,
        operators="MatMul Gemm Add",
    ),
    "final_norm_left_out": Omission("stack", "return self.norm(x)", "return x", c.LEFT_OUT, "stack stack.norm"),
    "rms_over_frames": Fault(_BLOCK + ".mlp_norm", "mean(-1,", "mean(1,", c.AXIS, operators="ReduceMean"),
    "heads_not_moved_back": Omission(_ATTENTION, "mixed.transpose(1, 2).flatten(2)", "mixed.reshape(x.shape)", c.HEADS),
}  # fmt: skip

_WINDOWED = "layers.1.attn"
_MASKED = {"operators": "Where Add", "runs": "scores.masked_fill"}
LOCAL = {
    "rope_in_halves": Fault(
        _WINDOWED, "torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)",
        "torch.cat((-x[..., 6:], x[..., :6]), -1)", c.ROPE_LAYOUT, operators="Slice Neg Concat Mul",
    ),
    "rope_base_default": Fault(_WINDOWED, "math.log(500.0)", "math.log(10000.0)", c.ROPE_BASE),
    "window_one_short": Fault(_WINDOWED, "lag.abs() > self.window", "lag.abs() >= self.window", c.WINDOW, **_MASKED),
    "window_left_out": Omission(
        _WINDOWED, "scores.masked_fill(hidden, -1e4)", "scores", f"{c.WINDOW}|mask.*(missing|left out)|missing mask"
    ),
    "window_made_causal": Fault(
        _WINDOWED, "lag.abs() > self.window", "(lag > self.window) | (lag < 0)", f"{c.CAUSAL}|{c.WINDOW}", **_MASKED
    ),
    "scale_without_root": Fault(
        _WINDOWED, "/ math.sqrt(self.depth)", "/ self.depth", c.ATTENTION_SCALE, operators="Div Mul"
    ),
    "softmax_over_queries": Fault(_WINDOWED, "scores, dim=-1", "scores, dim=-2", c.AXIS, operators="Softmax"),
    "pre_norm": Omission("layers.1", "self.ln1(x + self.attn(x))", "x + self.attn(self.ln1(x))", c.NORM_ORDER),
    "variance_for_deviation": Omission("pool", "torch.sqrt(variance + 1e-5)", "variance + 1e-5", c.SQUARE_ROOT),
    "statistics_swapped": Fault("pool", "[mean, deviation]", "[deviation, mean]", f"{c.SWAPPED}|permuted|halves"),
}  # fmt: skip

_RELATIVE, _CONVOLUTION = "encoders.1.self_attn", "encoders.0.conv_module"
_SHIFT = "F.pad(bd, (1, 0)).view(b, self.h, -1, t)[:, :, 1:].reshape(b, self.h, t, -1)[..., :t]"
CONFORMER = {
    "shift_left_out": Omission(_RELATIVE, _SHIFT, "bd[..., :t]", c.RELATIVE_SHIFT, operators="Slice Add"),
    "shift_padded_after": Fault(_RELATIVE, "F.pad(bd, (1, 0))", "F.pad(bd, (0, 1))", f"{c.RELATIVE_SHIFT}|pad.*side"),
    "only_content_scaled": Fault(
        _RELATIVE, "(ac + bd) / math.sqrt(self.d_k)", "ac / math.sqrt(self.d_k) + bd", "(position|relative).*scal"
    ),
    "mask_of_minus_1e9": Fault(
        "encoders.0.self_attn", "padding * -1e4", "padding * torch.tensor(-1e9).to(x.dtype)", c.OVERFLOW
    ),
    "mask_of_least_float32": Fault(
        _RELATIVE, "padding * -1e4", "padding * torch.tensor(torch.finfo().min).to(x.dtype)", c.OVERFLOW,
        operators="Mul Cast",
    ),
    "glu_halves": Fault(
        _CONVOLUTION, "F.glu(x, dim=1)", "x[:, :16].sigmoid() * x[:, 16:]", c.GLU, operators="Sigmoid Mul Slice"
    ),
    "padded_causally": Fault(_CONVOLUTION, "(2, 2)", "(4, 0)", c.PADDING_SIDE, operators="Pad Conv"),
    "padding_not_zeroed": Omission(_CONVOLUTION, "x * valid[:, None].to(x.dtype)", "x", c.PADDING_MASK),
    "activation_before_norm": Omission(
        _CONVOLUTION, "F.silu(self.norm(x))", "self.norm(F.silu(x))", f"{c.NORM_ORDER}|order"
    ),
    "encoder_output_left_out": Omission(
        "", "return self.ctc(x), x", "return (self.ctc(x),)", c.OUTPUT_LEFT_OUT, "output/1"
    ),
}  # fmt: skip

DECODER = {
    "positions_from_zero": Omission(
        "embedding", "tokens.shape[1]) + past", "tokens.shape[1])", c.CACHE_POSITION, operators="Gather Add",
        runs="self.positions(places)",
    ),
    "rotary_one_late": Fault("attn", "start + torch.arange", "start + 1 + torch.arange", c.CACHE_POSITION),
    "mask_ignores_cache": Fault("attn", "triu(past + 1)", "triu(1)", f"{c.CAUSAL}|{c.CACHE_POSITION}"),
    "keys_returned_stale": Omission(
        "attn", "), all_keys, all_values", "), keys, all_values", c.STALE, "attn output/1"
    ),
}  # fmt: skip

_DILATED = "units.1.wide"
_CONV = {"runs": "return self.conv(x)", "operators": "Conv Pad"}
CODEC = {
    "edge_for_reflect": Fault(_DILATED, '"reflect"', '"replicate"', c.PADDING_KIND, operators="Pad"),
    "zeros_for_reflect": Fault("down", ', mode="reflect"', "", c.PADDING_KIND, operators="Pad Conv"),
    "padded_on_the_right": Fault(_DILATED, "(self.context, 0)", "(0, self.context)", c.PADDING_SIDE, operators="Pad"),
    "dilation_not_passed": Setting(
        _DILATED, ", dilation=dilation)", ")", c.DILATION, f"{_DILATED} {_DILATED}.conv", **_CONV
    ),
    "stride_halved": Setting(
        "down", "stride=stride,", "stride=max(stride // 2, 1),", c.STRIDE, "down down.conv", **_CONV
    ),
    "trimmed_evenly": Fault("up", "[..., :-2]", "[..., 1:-1]", f"{c.TRIM}|{c.PADDING_SIDE}", operators="Slice"),
    "nearest_for_linear": Fault("last", '"linear"', '"nearest"', c.INTERPOLATION, operators="Resize"),
    "corners_aligned": Fault("last", 'mode="linear"', 'mode="linear", align_corners=True', c.INTERPOLATION),
    "snake_not_squared": Omission("units.1.snake", " ** 2 /", " /", f"{c.POWER}|{c.ACTIVATION}|snake"),
}  # fmt: skip

SPOTTER = {
    "log2_for_log10": Fault("features", "torch.log10(", "torch.log2(", c.LOG_BASE),
    "floor_higher": Fault("features", "min=1e-6", "min=1e-3", c.LOG_FLOOR),
    "floor_added": Fault("features", "mels.clamp(min=1e-6)", "mels + 1e-6", c.LOG_FLOOR),
    "magnitude_for_power": Omission("features", "spectrum.abs() ** 2", "spectrum.abs()", c.POWER),
    "hamming_for_hann": Fault("features", "torch.hann_window", "torch.hamming_window", c.WINDOW_KIND),
    "symmetric_window": Fault("features", "hann_window(128,", "hann_window(128, periodic=False,", c.WINDOW_KIND),
    "not_centred": Fault("features", "center=True", "center=False", c.CENTRE),
    "emphasis_added": Fault("features", "- 0.97 *", "+ 0.97 *", f"{c.EMPHASIS}|sign"),
    # On one input these two look like a constant offset and a scale for each channel.
    "mean_over_channels": Fault("normalise", "mels.mean(2,", "mels.mean(1,", c.AXIS),
    "divided_by_variance": Omission("normalise", "1e-2).sqrt()", "1e-2)", c.SQUARE_ROOT),
}

_RESET = "reset * self.candidate(h)"
MASKER = {
    "reset_before": Fault("gru", _RESET, "self.candidate(reset * h)", c.GRU_RESET, operators="Mul Gemm MatMul"),
    "reset_spares_bias": Fault(
        "gru", _RESET, "reset * (h @ self.candidate.weight.T) + self.candidate.bias", c.GRU_RESET
    ),
    "update_inverted": Fault(
        "gru", "update * h + (1 - update) * new", "update * new + (1 - update) * h", f"update|{c.SWAPPED}"
    ),
}

DETECTOR = {
    "state_not_passed": Fault("memory", "self.gru(x, state[None])", "self.gru(x)", c.IGNORED, "memory memory.gru"),
    "cache_zeroed": Fault("front", "[cache, chunk]", "[cache * 0, chunk]", c.IGNORED, operators="Mul Concat"),
    "state_returned_stale": Omission("memory", "y, following[0]", "y, state", c.STALE, "memory output/2"),
    "cache_from_the_start": Fault(
        "front", "joined[:, :, -3:]", "joined[:, :, :3]", f"{c.STALE}|slice", "front output/1", operators="Slice"
    ),
    "state_left_out": Omission("", "(x), cache, state", "(x), cache", c.OUTPUT_LEFT_OUT, "output/2"),
}

_SECOND = "encoder.layers.1"
LIBRARY = {
    "wav2vec2_conformer": {
        "rotated_the_other_way": Fault(
            _SECOND + ".self_attn", "(-rotated_states_end, rotated_states_begin)",
            "(rotated_states_end, -rotated_states_begin)", f"{c.ROPE_LAYOUT}|sign",
        ),
        "batch_norm_left_out": Omission(
            _SECOND + ".conv_module", "self.batch_norm(hidden_states)", "hidden_states", c.LEFT_OUT,
            f"{_SECOND}.conv_module {_SECOND}.conv_module.batch_norm",
        ),
    },
    "w2v_bert": {
        "padded_evenly": Fault(
            _SECOND + ".conv_module", "(self.depthwise_conv.kernel_size[0] - 1, 0)", "(2, 2)", c.PADDING_SIDE
        ),
        "distance_negated": Fault(
            _SECOND + ".self_attn", "position_ids_r - position_ids_l", "position_ids_l - position_ids_r",
            f"{c.RELATIVE_SHIFT}|{c.SWAPPED}|sign",
        ),
    },
    "whisper": {
        "norm_left_out": Omission(
            "layers.1", "self.final_layer_norm(hidden_states)", "hidden_states", c.LEFT_OUT,
            "layers.1 layers.1.final_layer_norm",
        ),
    },
    "moonshine": {
        "gelu_for_tanh": Fault(
            "", "nn.functional.tanh(self.conv1", "nn.functional.gelu(self.conv1", c.ACTIVATION, "groupnorm"
        ),
    },
    "speecht5": {
        "residual_left_out": Omission(
            "layers.1", "hidden_states + self.feed_forward(", "self.feed_forward(", c.RESIDUAL
        ),
    },
    "mimi": {
        "reflect_for_zeros": Fault(
            "layers.3", "extra_padding), mode=self.pad_mode)", 'extra_padding), mode="reflect")', c.PADDING_KIND,
        ),
    },
}  # fmt: skip

FAULTS = {
    "causal": CAUSAL,
    "local": LOCAL,
    "conformer": CONFORMER,
    "decoder": DECODER,
    "codec": CODEC,
    "spotter": SPOTTER,
    "masker": MASKER,
    "detector": DETECTOR,
} | LIBRARY
