"""A causal convolutional codec in SEANet's manner. Every tensor is (batch, channels, samples)."""

import torch
from torch import nn
from torch.nn import functional as F


class CausalConv(nn.Module):
    def __init__(self, inputs, outputs, kernel, stride=1, dilation=1):
        super().__init__()
        self.conv = nn.Conv1d(inputs, outputs, kernel, stride=stride, dilation=dilation)
        self.context = (kernel - 1) * self.conv.dilation[0] + 1 - self.conv.stride[0]

    def forward(self, x):
        x = F.pad(x, (self.context, 0), mode="reflect")
        return self.conv(x)


class Snake(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.alpha = nn.Parameter(torch.ones(channels, 1))

    def forward(self, x):
        return x + torch.sin(self.alpha * x) ** 2 / self.alpha


class Unit(nn.Module):
    def __init__(self, channels, dilation):
        super().__init__()
        self.snake = Snake(channels)
        self.wide = CausalConv(channels, channels, 3, dilation=dilation)
        self.narrow = nn.Conv1d(channels, channels, 1)

    def forward(self, x):
        return x + self.narrow(F.elu(self.wide(self.snake(x))))


class Upsample(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.transposed = nn.ConvTranspose1d(inputs, outputs, 4, stride=2)

    def forward(self, x):
        return self.transposed(x)[..., :-2]


class Stretch(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.smooth = nn.Conv1d(channels, 1, 3, padding=1)

    def forward(self, x):
        x = F.interpolate(x, scale_factor=2.0, mode="linear")
        return torch.tanh(self.smooth(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = CausalConv(1, 6, 5)
        self.units = nn.Sequential(Unit(6, 1), Unit(6, 3))
        self.down = CausalConv(6, 10, 8, stride=4)
        self.up = Upsample(10, 6)
        self.last = Stretch(6)

    def forward(self, audio):
        return self.last(self.up(self.down(self.units(self.stem(audio)))))
