"""Quantised and half-precision ports. One is wrong if the float model that it was made from is."""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from . import exports
from .models import Adapter, FeedForward, Suppressor, Tdnn, features, first_chunk, hubert, spectrogram_transformer
from .port import Cases, Inputs, Port, normal, rewritten, right, seeded, voice, wrong

CASES = Cases()
Converter = Callable[[nn.Module, Inputs], Any]


def converted(case: Port, convert: Converter) -> Port:
    return replace(case, port=convert(case.port, case.inputs))


def faithful(reference: nn.Module, inputs: Inputs, convert: Converter) -> Port:
    return converted(right(reference, copy.deepcopy(reference), inputs), convert)


@CASES.add
def right_dynamic_int8_lstm() -> Port:
    """The porter quantised a streaming model with onnxruntime, its LSTM included."""
    return faithful(seeded(Suppressor), first_chunk(), exports.onnx_dynamic_int8)


@CASES.add
def right_qdq_with_folded_norms() -> Port:
    """The porter quantised weights and activations, after the exporter folded the batch norms."""
    return faithful(seeded(Tdnn), (features(),), exports.onnx_static_int8)


@CASES.add
def right_four_bit_adapter() -> Port:
    """The porter stored the matrices in blocks of four bits with zero points."""
    return faithful(seeded(Adapter), (features(),), exports.onnx_four_bits)


@CASES.add
def right_float16_spectrogram_transformer() -> Port:
    """The porter converted the graph to float16, and kept its inputs and outputs in float32."""
    return faithful(spectrogram_transformer(), (features(),), exports.onnx_float16)


@CASES.add
def right_bfloat16_hubert() -> Port:
    """The porter cast the whole model to bfloat16."""
    return faithful(hubert(), (voice(2, 6400),), exports.torch_bfloat16)


@CASES.add
def right_torch_dynamic_int8_lstm() -> Port:
    """The porter quantised the linear layers and the LSTM with torch."""
    return faithful(seeded(Suppressor), first_chunk(), exports.torch_dynamic_int8)


@CASES.add
def right_core_ml_float16_adapter() -> Port:
    """The porter converted with coremltools' default precision."""
    return faithful(seeded(Adapter), (features(),), exports.core_ml_float16)


@CASES.add
def right_core_ml_int8_with_folded_norms() -> Port:
    """The porter quantised the weights after coremltools folded the batch norms into them."""
    return faithful(seeded(Tdnn), (features(),), exports.core_ml_int8)


@CASES.add
def right_core_ml_palette_with_folded_norms() -> Port:
    """The porter gave each folded weight a palette of 64 values."""
    return faithful(seeded(Tdnn), (features(),), exports.core_ml_palette)


@CASES.add
def dynamic_int8_hidden_state_for_cell() -> Port:
    """The export wrapper hands the LSTM its hidden state twice, which the first chunk's zeros hide."""

    class Ported(Suppressor):
        def forward(self, x, hidden, cell):
            # Without a use, the exporter would drop the cell state from the inputs.
            return super().forward(x, hidden, hidden + 0 * cell)

    reference = seeded(Suppressor)
    later_chunk = (features(1, 16), 0.3 * normal(1, 1, 32, seed=5), normal(1, 1, 32, seed=6))
    case = wrong(reference, rewritten(reference, Ported), first_chunk(), later_chunk)
    return converted(case, exports.onnx_dynamic_int8)


@CASES.add
def qdq_replicated_padding() -> Port:
    """The porter's second convolution repeats the edge frames, where the reference pads with zeros."""
    reference = seeded(Tdnn)
    port = copy.deepcopy(reference)
    port.conv2.padding_mode = "replicate"
    return converted(wrong(reference, port, (features(2, 200),)), exports.onnx_static_int8)


@CASES.add
def four_bit_quick_gelu_for_silu() -> Port:
    """One block has the sigmoid form of GELU, which is SiLU with another slope."""

    class QuickGelu(nn.Module):
        def forward(self, x):
            return x * torch.sigmoid(1.702 * x)

    reference = seeded(Adapter)
    port = copy.deepcopy(reference)
    port.blocks[1].act = QuickGelu().eval()
    return converted(wrong(reference, port, (features(),)), exports.onnx_four_bits)


@CASES.add
def float16_epsilon_raised() -> Port:
    """Fearing underflow, the porter raised the layer norms' epsilon from 1e-12 to 1e-3 before converting."""
    case = wrong(spectrogram_transformer(), spectrogram_transformer(layer_norm_eps=1e-3), (features(),))
    return converted(case, exports.onnx_float16)


@CASES.add
def bfloat16_value_bias_unloaded() -> Port:
    """One attention layer's value bias was not loaded before the cast."""
    port = hubert()
    port.hubert.encoder.layers[1].attention.v_proj.bias.data.zero_()
    return converted(wrong(hubert(), port, (voice(2, 6400),)), exports.torch_bfloat16)


@CASES.add
def torch_dynamic_int8_recurrent_bias_dropped() -> Port:
    """The porter kept one of the LSTM's two biases, where they should have been summed."""
    reference = seeded(Suppressor)
    reference.rnn.bias_hh_l0.data *= 0.1
    port = copy.deepcopy(reference)
    port.rnn.bias_hh_l0.data.zero_()
    return converted(wrong(reference, port, first_chunk()), exports.torch_dynamic_int8)


@CASES.add
def half_rms_norm_for_layer_norm() -> Port:
    """The porter's last norm doesn't subtract the mean."""

    class Ported(FeedForward):
        def forward(self, x):
            normed = nn.functional.rms_norm(x, (64,), self.norm.weight, self.norm.eps) + self.norm.bias
            return x + self.down(self.act(self.up(normed)))

    reference = seeded(Adapter)
    port = copy.deepcopy(reference)
    port.blocks[1] = rewritten(port.blocks[1], Ported)
    return converted(wrong(reference, port, (features(),)), exports.torch_half)


@CASES.add
def core_ml_int8_stale_running_variance() -> Port:
    """One norm's variances come from an earlier checkpoint, and are folded into int8 weights."""
    reference = seeded(Tdnn)
    port = copy.deepcopy(reference)
    port.norm2.running_var *= 1 + 0.05 * normal(48)
    return converted(wrong(reference, port, (features(),)), exports.core_ml_int8)


@CASES.add
def core_ml_palette_leaky_relu() -> Port:
    """The porter's first activation leaks, by less than the palette's own error."""
    reference = seeded(Tdnn)
    port = copy.deepcopy(reference)
    port.act1 = nn.LeakyReLU().eval()
    return converted(wrong(reference, port, (features(),)), exports.core_ml_palette)
