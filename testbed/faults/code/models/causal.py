"""A causal pre-norm stack in Llama's manner: rotary positions in halves, fused attention and SwiGLU."""

import torch
from torch import nn
from torch.nn import functional as F


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        power = x.pow(2).mean(-1, keepdim=True)
        return x * torch.rsqrt(power + 1e-6) * self.weight


def rotate(x):
    """x is (batch, heads, frames, channels)."""
    frames, channels = x.shape[2], x.shape[3]
    rates = 10000.0 ** (-torch.arange(0, channels, 2) / channels)
    angles = torch.arange(frames)[:, None] * rates
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    real, imaginary = x.chunk(2, -1)
    return torch.cat([real * cos - imaginary * sin, imaginary * cos + real * sin], -1)


class Attention(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.wq = nn.Linear(width, width, bias=False)
        self.wk = nn.Linear(width, width, bias=False)
        self.wv = nn.Linear(width, width, bias=False)
        self.wo = nn.Linear(width, width, bias=False)

    def forward(self, x):
        heads = (x.shape[0], x.shape[1], 4, 8)
        q = self.wq(x).view(heads).transpose(1, 2)
        k = self.wk(x).view(heads).transpose(1, 2)
        v = self.wv(x).view(heads).transpose(1, 2)
        q, k = rotate(q), rotate(k)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.wo(mixed.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up = nn.Linear(width, 80)
        self.down = nn.Linear(40, width)

    def forward(self, x):
        gate, value = self.up(x).chunk(2, -1)
        hidden = F.silu(gate) * value
        return self.down(hidden)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attention_norm = RMSNorm(width)
        self.attention = Attention(width)
        self.mlp_norm = RMSNorm(width)
        self.mlp = SwiGLU(width)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.mlp(self.mlp_norm(x))


class Stack(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(3))
        self.norm = nn.LayerNorm(width)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(12, 32)
        self.stack = Stack(32)
        self.head = nn.Linear(32, 11)

    def forward(self, feats):
        return self.head(self.stack(self.embed(feats)))
