"""A Conformer in ESPnet's manner, with the relative shift and a GLU in its convolution module."""

import math

import torch
import torch.nn.functional as F
from torch import nn


def sinusoids(frames, size):
    """For the lags from frames - 1 down to 1 - frames."""
    lags = (frames - 1 - torch.arange(2 * frames - 1))[:, None]
    angles = lags * 10000.0 ** (-torch.arange(0, size, 2) / size)
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1)


class RelativeAttention(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.h, self.d_k = 2, size // 2
        self.linear_q, self.linear_k, self.linear_v = (nn.Linear(size, size) for _ in range(3))
        self.linear_pos = nn.Linear(size, size, bias=False)
        self.linear_out = nn.Linear(size, size)
        self.bias_u = nn.Parameter(torch.randn(self.h, 1, self.d_k) / 2)
        self.bias_v = nn.Parameter(torch.randn(self.h, 1, self.d_k) / 2)

    def split(self, x):
        return x.view(x.size(0), -1, self.h, self.d_k).transpose(1, 2)

    def forward(self, x, table, valid):
        b, t, _ = x.size()
        q, k, v = self.split(self.linear_q(x)), self.split(self.linear_k(x)), self.split(self.linear_v(x))
        p = self.split(self.linear_pos(table))
        ac = torch.matmul(q + self.bias_u, k.transpose(-2, -1))
        bd = torch.matmul(q + self.bias_v, p.transpose(-2, -1))
        bd = F.pad(bd, (1, 0)).view(b, self.h, -1, t)[:, :, 1:].reshape(b, self.h, t, -1)[..., :t]
        scores = (ac + bd) / math.sqrt(self.d_k)
        padding = 1 - valid[:, None, None].to(x.dtype)
        scores = scores + padding * -1e4
        x = torch.matmul(scores.softmax(-1), v)
        return self.linear_out(x.transpose(1, 2).reshape(b, t, -1))


class Convolution(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.pointwise1 = nn.Conv1d(size, 2 * size, 1)
        self.depthwise = nn.Conv1d(size, size, 5, groups=size)
        self.norm = nn.BatchNorm1d(size)
        self.pointwise2 = nn.Conv1d(size, size, 1)

    def forward(self, x, valid):
        x = self.pointwise1(x.transpose(1, 2))
        x = F.glu(x, dim=1)
        x = x * valid[:, None].to(x.dtype)
        x = F.pad(x, (2, 2))
        x = self.depthwise(x)
        x = F.silu(self.norm(x))
        return self.pointwise2(x).transpose(1, 2)


class EncoderLayer(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.norm_mha, self.norm_conv, self.norm_ff, self.norm_final = (nn.LayerNorm(size) for _ in range(4))
        self.self_attn = RelativeAttention(size)
        self.conv_module = Convolution(size)
        self.feed_forward = nn.Sequential(nn.Linear(size, 36), nn.SiLU(), nn.Linear(36, size))

    def forward(self, x, table, valid):
        x = x + self.self_attn(self.norm_mha(x), table, valid)
        x = x + self.conv_module(self.norm_conv(x), valid)
        x = x + 0.5 * self.feed_forward(self.norm_ff(x))
        return self.norm_final(x)


class Ctc(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.ctc_lo = nn.Linear(size, 11)

    def forward(self, x):
        return F.log_softmax(self.ctc_lo(x), dim=2)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(12, 16)
        self.encoders = nn.ModuleList([EncoderLayer(16), EncoderLayer(16)])
        self.ctc = Ctc(16)

    def forward(self, feats, lengths):
        valid = torch.arange(feats.size(1)) < lengths[:, None]
        x = self.embed(feats)
        table = sinusoids(x.size(1), 16)[None].to(x.dtype)
        for layer in self.encoders:
            x = layer(x, table, valid)
        return self.ctc(x), x
