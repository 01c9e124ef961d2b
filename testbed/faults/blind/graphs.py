"""Float ONNX graphs, optimised by onnxruntime or exported by dynamo."""

import copy

from torch import nn

from .exports import dynamo, optimised
from .models import BANDS, Tdnn, features, hubert, padded
from .port import Cases, Port, right, seeded, voice, wrong

CASES = Cases()


@CASES.add
def right_optimised_hubert() -> Port:
    """The porter let onnxruntime fuse HuBERT's norms, activations and matrix products."""
    reference = hubert()
    inputs = (voice(2, 6400),)
    return right(reference, optimised(reference, inputs), inputs)


@CASES.add
def right_optimised_conformer_with_lengths() -> Port:
    """The porter exported torchaudio's Conformer with its lengths, and let onnxruntime optimise it."""
    from torchaudio.models import Conformer

    reference = seeded(Conformer, BANDS, num_heads=2, ffn_dim=32, num_layers=1, depthwise_conv_kernel_size=7)
    inputs = padded(36, 25)
    return right(reference, optimised(reference, inputs), inputs)


@CASES.add
def right_dynamo_with_folded_norms() -> Port:
    """The porter exported with dynamo, which folds the batch norms and keeps the weights in a second file."""
    reference = seeded(Tdnn)
    inputs = (features(),)
    return right(reference, dynamo(reference, inputs), inputs)


@CASES.add
def dynamo_with_relu6_for_relu() -> Port:
    """The porter used ReLU6, as for a phone. No activation reaches 6 until the audio is loud."""
    reference = seeded(
        lambda: nn.Sequential(
            nn.Unflatten(0, (-1, 1)), nn.Conv1d(1, 12, 40, 20), nn.BatchNorm1d(12), nn.ReLU(), nn.Conv1d(12, 3, 3)
        )
    )
    reference[2].running_var *= 0.02
    port = copy.deepcopy(reference)
    port[3] = nn.ReLU6().eval()
    inputs = (0.5 * voice(2, 4000),)
    return wrong(reference, dynamo(port, inputs), inputs, (3 * voice(2, 4000),))
