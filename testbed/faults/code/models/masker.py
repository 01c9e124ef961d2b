"""A denoiser that masks a spectrogram, with a GRU written out by hand."""

import torch
from torch import nn


class Gru(nn.Module):
    def __init__(self, inputs, size):
        super().__init__()
        self.size = size
        self.from_input = nn.Linear(inputs, 3 * size)
        self.gates = nn.Linear(size, 2 * size)
        self.candidate = nn.Linear(size, size)

    def forward(self, x):
        h = x.new_zeros(x.shape[0], self.size)
        states = []
        for frame in self.from_input(x).unbind(1):
            for_gates, for_new = frame.split([2 * self.size, self.size], -1)
            reset, update = torch.sigmoid(for_gates + self.gates(h)).chunk(2, -1)
            new = torch.tanh(for_new + reset * self.candidate(h))
            h = update * h + (1 - update) * new
            states.append(h)
        return torch.stack(states, 1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = Gru(12, 10)
        self.mask = nn.Linear(10, 12)

    def forward(self, spectrogram):
        return spectrogram * self.mask(self.gru(spectrogram)).sigmoid()
