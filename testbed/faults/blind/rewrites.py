"""Folds, fusions, permutations and tables."""

import copy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from .models import BANDS, Adapter, Tdnn, features, hubert
from .port import Cases, Port, right, seeded, voice, wrong

CASES = Cases()


@CASES.add
def right_layer_norm_gains_folded_forward() -> Port:
    """The porter moved each norm's gain and bias into the linear layer after it."""
    reference = seeded(Adapter)
    port = copy.deepcopy(reference)
    for block in port.blocks:
        block.up.bias.data += block.up.weight.data @ block.norm.bias.data
        block.up.weight.data *= block.norm.weight.data
        block.norm = nn.LayerNorm(64, elementwise_affine=False)
    return right(reference, port.eval(), (features(),))


@CASES.add
def right_channels_sorted_for_pruning() -> Port:
    """The porter sorted the channels of both convolutions by gain, and their neighbours to match."""
    reference = seeded(Tdnn)
    port = copy.deepcopy(reference)
    for conv, norm, after in ((port.conv1, port.norm1, port.conv2), (port.conv2, port.norm2, port.head)):
        order = norm.weight.argsort()
        for tensor in (conv.weight, conv.bias, norm.weight, norm.bias, norm.running_mean, norm.running_var):
            tensor.data = tensor.data[order]
        after.weight.data = after.weight.data[:, order]
    return right(reference, port, (features(),))


@CASES.add
def right_branches_merged_into_one_conv() -> Port:
    """The porter merged a wide branch, a pointwise branch and the identity, as RepVGG does."""

    class Branches(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.wide = nn.Conv1d(36, 36, 3, padding=1)
            self.point = nn.Conv1d(36, 36, 1)

        def forward(self, x):
            return self.wide(x) + self.point(x) + x

    reference = seeded(lambda: nn.Sequential(nn.Conv1d(BANDS, 36, 3), Branches(), nn.ReLU(), nn.Conv1d(36, 6, 1)))
    port = copy.deepcopy(reference)
    merged = port[1].wide
    merged.weight.data[..., 1] += port[1].point.weight.data[..., 0] + torch.eye(36)
    merged.bias.data += port[1].point.bias.data
    port[1] = merged
    return right(reference, port, (features(2, 50).mT.contiguous(),))


@CASES.add
def right_weight_norm_removed() -> Port:
    """The porter baked the weight norm of HuBERT's positional convolution into a plain convolution."""
    reference = hubert()
    port = hubert()
    nn.utils.parametrize.remove_parametrizations(port.hubert.encoder.pos_conv_embed.conv, "weight")
    return right(reference, port, (voice(2, 6400),))


@CASES.add
def right_stft_as_a_float64_table() -> Port:
    """The porter replaced torchaudio's spectrogram with a convolution whose kernels NumPy made in float64."""
    from torchaudio.transforms import Spectrogram

    class ConvSpectrogram(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            basis = np.fft.rfft(np.diag(np.hanning(129)[:-1])).T
            kernels = np.concatenate([basis.real, basis.imag])[:, None]
            self.register_buffer("kernels", torch.from_numpy(kernels).float())

        def forward(self, audio):
            audio = F.pad(audio[:, None], (64, 64), mode="reflect")
            real, imaginary = F.conv1d(audio, self.kernels, stride=64).chunk(2, 1)
            return (real.square() + imaginary.square()).sqrt()

    classifier = seeded(lambda: nn.Sequential(nn.Conv1d(65, 16, 3), nn.ReLU(), nn.Conv1d(16, 4, 1)))
    reference = nn.Sequential(Spectrogram(128, hop_length=64, power=1.0), classifier)
    port = nn.Sequential(ConvSpectrogram(), copy.deepcopy(classifier))
    return right(reference.eval(), port.eval(), (voice(2, 4000),))


@CASES.add
def feature_mean_folded_through_padding() -> Port:
    """The porter folded the global mean into a zero-padded convolution's bias, which is wrong at the edges only."""

    class Centred(Tdnn):
        def __init__(self) -> None:
            super().__init__()
            self.register_buffer("mean", torch.zeros(BANDS))

        def forward(self, x):
            return super().forward(x - self.mean)

    reference = seeded(Centred)
    weights = reference.state_dict()
    mean = weights.pop("mean")
    port = seeded(Tdnn)
    port.load_state_dict(weights)
    port.conv1.bias.data -= port.conv1.weight.data.sum(-1) @ mean
    return wrong(reference, port, (features(2, 200),))
