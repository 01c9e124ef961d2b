"""A small network in torch and in MLX, whose `.tflite` exports are kept in `litert/exported`."""

from pathlib import Path

import numpy as np
import torch

EXPORTED = Path(__file__).parent / "backends/litert/exported"
CHANNELS, WIDTH, LABELS = 4, 32, 6
FEATURES = np.random.RandomState(0).standard_normal((1, CHANNELS, 12)).astype(np.float32)  # (batch, channels, frames)


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.act = torch.nn.LayerNorm(WIDTH), torch.nn.Linear(WIDTH, WIDTH), torch.nn.GELU()

    def forward(self, x):
        return x + self.act(self.mix(self.norm(x)))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.relu = torch.nn.Conv1d(CHANNELS, WIDTH, 3, padding=1), torch.nn.ReLU()
        self.block, self.head = Block(), torch.nn.Linear(WIDTH, LABELS)

    def forward(self, x):
        return self.head(self.block(self.relu(self.conv(x)).transpose(1, 2)))


def in_torch():
    """RandomState's numbers are the same in every release of NumPy."""
    model, random = Net().eval(), np.random.RandomState(1)
    for name, tensor in model.state_dict().items():
        tensor.copy_(torch.from_numpy(random.normal(name == "block.norm.weight", 0.2, tensor.shape)))
    return model


def in_mlx(source):
    import mlx.core as mx
    import mlx.nn as nn

    class MlxBlock(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mix, self.act = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU()

        def __call__(self, x):
            return x + self.act(self.mix(self.norm(x)))

    class MlxNet(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.relu = nn.Conv1d(CHANNELS, WIDTH, 3, padding=1), nn.ReLU()
            self.block, self.head = MlxBlock(), nn.Linear(WIDTH, LABELS)

        def __call__(self, x):
            return self.head(self.block(self.relu(self.conv(x.swapaxes(1, 2)))))

    weights = {name: tensor.numpy() for name, tensor in source.state_dict().items()}
    weights["conv.weight"] = weights["conv.weight"].swapaxes(1, 2)
    return MlxNet().load_weights([(name, mx.array(values)) for name, values in weights.items()]).eval()
