"""A post-norm encoder with a sliding window, rotary positions in neighbouring pairs and an explicit softmax."""

import math

import torch


class WindowedAttention(torch.nn.Module):
    def __init__(self, size, heads, window):
        super().__init__()
        self.heads, self.depth, self.window = heads, size // heads, window
        self.qkv = torch.nn.Linear(size, 3 * size)
        self.proj = torch.nn.Linear(size, size)

    def turn(self, x, steps):
        frequency = torch.exp(torch.arange(0, self.depth, 2) * (-math.log(500.0) / self.depth))
        phase = steps[:, None] * frequency
        cos = phase.cos().repeat_interleave(2, dim=1).to(x.dtype)
        sin = phase.sin().repeat_interleave(2, dim=1).to(x.dtype)
        return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin

    def forward(self, x):
        batch, frames, _ = x.shape
        query, key, value = self.qkv(x).reshape(batch, frames, 3, self.heads, self.depth).permute(2, 0, 3, 1, 4)
        steps = torch.arange(frames)
        query, key = self.turn(query, steps), self.turn(key, steps)
        scores = query @ key.transpose(-1, -2) / math.sqrt(self.depth)
        lag = steps[:, None] - steps[None, :]
        hidden = lag.abs() > self.window
        scores = scores.masked_fill(hidden, -1e4)
        weights = torch.softmax(scores, dim=-1)
        return self.proj((weights @ value).transpose(1, 2).reshape(batch, frames, -1))


class Layer(torch.nn.Module):
    def __init__(self, size, window):
        super().__init__()
        self.attn = WindowedAttention(size, 2, window)
        self.ln1 = torch.nn.LayerNorm(size)
        self.ff = torch.nn.Sequential(torch.nn.Linear(size, 40), torch.nn.ReLU(), torch.nn.Linear(40, size))
        self.ln2 = torch.nn.LayerNorm(size)

    def forward(self, x):
        x = self.ln1(x + self.attn(x))
        return self.ln2(x + self.ff(x))


class Statistics(torch.nn.Module):
    """Pools frames into their mean and standard deviation, as speaker models do."""

    def forward(self, x):
        mean = x.mean(dim=1)
        variance = (x - mean[:, None]).square().mean(dim=1)
        deviation = torch.sqrt(variance + 1e-5)
        return torch.cat([mean, deviation], dim=-1)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inlet = torch.nn.Linear(12, 24)
        self.layers = torch.nn.Sequential(Layer(24, 4), Layer(24, 6))
        self.labels = torch.nn.Linear(24, 9)
        self.pool = Statistics()
        self.speaker = torch.nn.Linear(48, 7)

    def forward(self, feats):
        x = self.layers(self.inlet(feats))
        return self.labels(x), self.speaker(self.pool(x))
