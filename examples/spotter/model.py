"""A keyword spotter in PyTorch: from a waveform to ten scores for each frame."""

import torch
from torch import nn
from torch.nn import functional as F


class Spotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Conv1d(1, 32, 400, stride=160, bias=False)
        self.conv = nn.Conv1d(32, 48, 5)
        self.mix = nn.Linear(48, 48)
        self.head = nn.Linear(48, 10)

    def forward(self, audio):  # (batch, samples)
        power = self.filters(audio[:, None]) ** 2
        x = torch.log10(power + 1e-4)
        x = F.pad(x, (2, 2), mode="reflect")
        x = F.relu(self.conv(x)).transpose(1, 2)
        return self.head(F.relu(self.mix(x)))
