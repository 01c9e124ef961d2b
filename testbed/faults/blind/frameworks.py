"""Ports written by hand in Flax NNX and Paddle."""

from typing import Any

import torch
from torch import nn

from .models import BANDS, Tdnn, features
from .port import Cases, Port, right, seeded, wrong

CASES = Cases()


class Subsampler(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(BANDS, 24, 3, stride=2, padding=1)
        self.norm = nn.GroupNorm(4, 24)
        self.head = nn.Linear(24, 8)

    def forward(self, x):
        return self.head(nn.functional.silu(self.norm(self.conv(x.mT))).mT)


def in_flax(source: Subsampler, padding: Any) -> Any:
    import jax.numpy as jnp
    from flax import nnx

    class FlaxSubsampler(nnx.Module):
        def __init__(self, rngs: nnx.Rngs) -> None:
            self.conv = nnx.Conv(BANDS, 24, (3,), strides=2, padding=padding, rngs=rngs)
            self.norm = nnx.GroupNorm(24, num_groups=4, epsilon=1e-5, rngs=rngs)
            self.head = nnx.Linear(24, 8, rngs=rngs)

        def __call__(self, x):
            return self.head(nnx.silu(self.norm(self.conv(x))))

    port = FlaxSubsampler(nnx.Rngs(0))
    weights = {name: jnp.asarray(tensor.numpy()) for name, tensor in source.state_dict().items()}
    port.conv.kernel[...] = weights["conv.weight"].T
    port.conv.bias[...] = weights["conv.bias"]
    port.norm.scale[...] = weights["norm.weight"]
    port.norm.bias[...] = weights["norm.bias"]
    port.head.kernel[...] = weights["head.weight"].T
    port.head.bias[...] = weights["head.bias"]
    return port


@CASES.add
def right_flax_subsampler() -> Port:
    """The porter kept channels last, and gave Flax torch's padding and epsilon."""
    reference = seeded(Subsampler)
    return right(reference, in_flax(reference, [(1, 1)]), (features(2, 48),))


@CASES.add
def flax_same_padding_with_a_stride() -> Port:
    """The porter kept Flax's default padding, which with a stride puts all of it on the right."""
    reference = seeded(Subsampler)
    return wrong(reference, in_flax(reference, "SAME"), (features(2, 48),))


def in_paddle(source: Tdnn, epsilon: float) -> Any:
    import paddle

    class PaddleTdnn(paddle.nn.Layer):
        def __init__(self) -> None:
            super().__init__()
            self.conv1 = paddle.nn.Conv1D(BANDS, 48, 5, padding=2)
            self.norm1 = paddle.nn.BatchNorm1D(48, epsilon=epsilon)
            self.conv2 = paddle.nn.Conv1D(48, 48, 3, padding=2, dilation=2)
            self.norm2 = paddle.nn.BatchNorm1D(48, epsilon=epsilon)
            self.head = paddle.nn.Linear(48, 9)

        def forward(self, x):
            x = paddle.nn.functional.relu(self.norm1(self.conv1(x.transpose([0, 2, 1]))))
            x = paddle.nn.functional.relu(self.norm2(self.conv2(x)))
            return self.head(x.transpose([0, 2, 1]))

    port = PaddleTdnn()
    weights: dict[str, torch.Tensor] = source.state_dict()
    weights["head.weight"] = weights["head.weight"].T.contiguous()
    for name, parameter in port.state_dict().items():
        torch_name = name.replace("_mean", "running_mean").replace("_variance", "running_var")
        parameter.set_value(weights[torch_name].numpy())
    port.eval()
    return port


@CASES.add
def right_paddle_tdnn() -> Port:
    """The porter renamed the running statistics, transposed the head and used functional activations."""
    reference = seeded(Tdnn)
    return right(reference, in_paddle(reference, 1e-5), (features(),))


@CASES.add
def paddle_default_batch_norm_epsilon() -> Port:
    """The reference's norms have NeMo's epsilon of 1e-3, and the porter kept Paddle's default."""
    reference = seeded(Tdnn)
    for norm in (reference.norm1, reference.norm2):
        norm.eps = 1e-3
    return wrong(reference, in_paddle(reference, 1e-5), (features(),))
