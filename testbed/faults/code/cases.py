"""Every case, named `form/model/fault`."""

from dataclasses import replace

import torch

from . import causes as c
from .case import Case
from .faults import FAULTS, Omission, Setting
from .planting import Fault, WrongWeight

_HALF = ("mask_of_minus_1e9", "mask_of_least_float32")
_ZEROED = {"state_not_passed": (1, 2), "cache_zeroed": (1, 2)}
_EXPORTED = {
    "onnx": "causal/rope_in_pairs causal/not_causal causal/post_norm causal/rms_over_frames local/window_one_short "
    "local/scale_without_root conformer/shift_left_out conformer/glu_halves conformer/mask_of_least_float32 "
    "decoder/positions_from_zero codec/zeros_for_reflect codec/dilation_not_passed codec/nearest_for_linear "
    "masker/reset_before detector/cache_zeroed detector/cache_from_the_start",
    "dynamo": "causal/rope_base_larger causal/scaled_by_width causal/final_norm_left_out local/rope_in_halves "
    "local/window_made_causal local/softmax_over_queries conformer/padded_causally codec/stride_halved",
    "coreml": "causal/swiglu_halves masker/reset_before local/scale_without_root",
}
_BACKWARDS = (
    "causal/not_causal local/window_left_out conformer/shift_left_out codec/dilation_not_passed codec/stride_halved "
    "spotter/log2_for_log10 spotter/floor_higher masker/reset_before"
)
# Their torch forms would add little to the cases beside them.
_ONLY_EXPORTED = (
    "causal/rms_over_frames causal/swiglu_halves codec/nearest_for_linear codec/zeros_for_reflect "
    "codec/stride_halved conformer/mask_of_least_float32 conformer/padded_causally local/window_made_causal"
)

_MIXER, _ATTEND, _CONVOLVE = "stack.blocks.1.attention", "encoders.1.self_attn", "encoders.1.conv_module"
_WRITTEN = {
    "flax/causal/rope_base_smaller": Fault(
        _MIXER, "jnp.arange(x.shape[1])[:, None, None] / timescale",
        "jnp.arange(x.shape[1])[:, None, None] / 100.0 ** (jnp.arange(4) / 4)", c.ROPE_BASE,
    ),
    "flax/causal/rope_in_pairs": Fault(_MIXER, "jnp.split(x, 2, axis=-1)", "x[..., ::2], x[..., 1::2]", c.ROPE_LAYOUT),
    "flax/causal/sees_one_frame_ahead": Fault(_MIXER, "bool)), logits", "bool), 1), logits", c.CAUSAL),
    "flax/causal/unscaled": Omission(_MIXER, "logits / 8**0.5", "logits", c.ATTENTION_SCALE, mirror="is_causal"),
    "flax/causal/swiglu_halves": Fault("stack.blocks.2.mlp", "silu(a) * b", "silu(b) * a", c.GLU),
    "flax/causal/post_norm": Omission(
        "stack.blocks.1", "x + self.mixer(self.pre(x))", "self.pre(x + self.mixer(x))", c.NORM_ORDER,
        mirror="self.attention_norm(x)",
    ),
    "flax/codec/symmetric_for_reflect": Fault("units.1.wide", '"reflect"', '"symmetric"', c.PADDING_KIND),
    "flax/codec/dilation_not_passed": Setting(
        "units.1.wide", "kernel_dilation=spacing", "kernel_dilation=1", c.DILATION, "units.1.wide units.1.wide.conv",
        runs="return self.taps(x)",
    ),
    "flax/codec/relu_for_elu": Fault("units.0", "jax.nn.elu", "jax.nn.relu", c.ACTIVATION),
    "paddle/conformer/shift_drops_last_row": Fault(_ATTEND, "[:, :, 1:]", "[:, :, :-1]", c.RELATIVE_SHIFT),
    "paddle/conformer/scaled_by_width": Fault(_ATTEND, "8**-0.5", "16**-0.5", c.ATTENTION_SCALE),
    "paddle/conformer/mask_left_out": Omission(
        _ATTEND, "logits - 1e4 * (1 - keep[:, None, None])", "logits", c.PADDING_MASK, mirror="padding * -1e4"
    ),
    "paddle/conformer/glu_halves": Fault(_CONVOLVE, "signal * F.sigmoid(gate)", "gate * F.sigmoid(signal)", c.GLU),
    "paddle/conformer/reflect_for_zeros": Fault(_CONVOLVE, "[2, 2],", '[2, 2], mode="reflect",', c.PADDING_KIND),
    "paddle/conformer/convolution_left_out": Omission(
        "encoders.1", "x + self.convolve(self.ln_b(x), keep)", "x", c.LEFT_OUT,
        f"encoders.1 encoders.1.norm_conv {_CONVOLVE}", mirror="self.conv_module(self",
    ),
    "paddle/conformer/softmax_over_frames": Fault("ctc", "axis=-1", "axis=1", c.AXIS),
    "paddle/masker/reset_before": Fault("gru", "r * self.w_n(h)", "self.w_n(r * h)", c.GRU_RESET),
}  # fmt: skip


def _single(name: str, form: str = "torch", backwards: bool = False) -> Case:
    model, fault = name.split("/")
    return Case(model, (FAULTS[model][fault],), form, backwards, fault in _HALF, _ZEROED.get(fault, ()))


def _moved(name: str, *layers: str) -> Fault:
    model, fault = name.split("/")
    return replace(FAULTS[model][fault], at=" ".join(layers))


def _transposed(at: str) -> WrongWeight:
    return WrongWeight(at, lambda layer: layer.weight.copy_(layer.weight.T.clone()), "transposed")


def _flipped(at: str) -> WrongWeight:
    return WrongWeight(at, lambda layer: layer.weight.copy_(layer.weight.flip(-1)), "flipped|reversed")


def _without_bias(at: str) -> WrongWeight:
    return WrongWeight(at, lambda layer: torch.nn.init.zeros_(layer.bias), "bias|left zero|constant offset")


_FIVE = (
    _without_bias("embed"),
    _moved("causal/rope_base_larger", "stack.blocks.0.attention"),
    _transposed("stack.blocks.1.attention.wv"),
    _moved("causal/swiglu_halves", "stack.blocks.1.mlp"),
    _moved("causal/not_causal", "stack.blocks.2.attention"),
)
_SEVERAL = {
    "torch/causal/five_faults": Case("causal", _FIVE),
    "onnx/causal/five_faults": Case("causal", _FIVE, "onnx"),
    "torch/conformer/two_faults_in_a_block": Case(
        "conformer", (_moved("conformer/shift_left_out", _ATTEND), _moved("conformer/glu_halves", _CONVOLVE))
    ),
    "torch/local/three_faults": Case(
        "local",
        (
            _moved("local/window_one_short", "layers.0.attn"),
            _without_bias("layers.1.ff.0"),
            FAULTS["local"]["variance_for_deviation"],
        ),
    ),
    "onnx/codec/four_faults": Case(
        "codec",
        (
            _flipped("stem.conv"),
            FAULTS["codec"]["edge_for_reflect"],
            _without_bias("down.conv"),
            FAULTS["codec"]["trimmed_evenly"],
        ),
        "onnx",
    ),
    "paddle/conformer/two_faults_in_a_block": Case(
        "conformer", (_WRITTEN["paddle/conformer/scaled_by_width"], _WRITTEN["paddle/conformer/glu_halves"]), "paddle"
    ),
}
_EVERY_LAYER = {
    "torch/causal/every_layer_rope_in_pairs": Case(
        "causal", (_moved("causal/rope_in_pairs", *(f"stack.blocks.{n}.attention" for n in range(3))),)
    ),
    "torch/conformer/every_layer_glu_halves": Case(
        "conformer", (_moved("conformer/glu_halves", "encoders.0.conv_module", _CONVOLVE),)
    ),
    "onnx/codec/every_layer_edge_for_reflect": Case(
        "codec", (_moved("codec/edge_for_reflect", "stem", "units.0.wide", "units.1.wide", "down"),), "onnx"
    ),
}

_IN_TORCH = [f"{model}/{fault}" for model, faults in FAULTS.items() for fault in faults]
CASES: dict[str, Case] = {
    **{f"torch/{name}": _single(name) for name in _IN_TORCH if name not in _ONLY_EXPORTED.split()},
    **{f"torch/{name}_backwards": _single(name, backwards=True) for name in _BACKWARDS.split()},
    **{f"{form}/{name}": _single(name, form) for form, names in _EXPORTED.items() for name in names.split()},
    **{name: Case(name.split("/")[1], (fault,), name.split("/")[0]) for name, fault in _WRITTEN.items()},
    **_SEVERAL,
    **_EVERY_LAYER,
}
