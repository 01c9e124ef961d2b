"""One step of a voice activity detector. The caller carries a convolution's cache and a GRU's state."""

import torch
from torch import nn


class CachedConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(12, 14, 4)

    def forward(self, chunk, cache):
        joined = torch.cat([cache, chunk], dim=2)
        kept = joined[:, :, -3:]
        return self.conv(joined).relu(), kept


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(14, 10, batch_first=True)

    def forward(self, x, state):
        y, following = self.gru(x, state[None])
        return y, following[0]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = CachedConv()
        self.memory = Memory()
        self.voiced = nn.Linear(10, 2)

    def forward(self, chunk, cache, state):
        x, cache = self.front(chunk.transpose(1, 2), cache)
        x, state = self.memory(x.transpose(1, 2), state)
        return self.voiced(x), cache, state
