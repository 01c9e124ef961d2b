"""One step of a text decoder, with a cache of keys and values that the caller carries."""

import torch
from torch import Tensor, nn


class Embedding(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(20, 16)
        self.positions = nn.Embedding(64, 16)

    def forward(self, tokens: Tensor, past: int) -> Tensor:
        places = torch.arange(tokens.shape[1]) + past
        return self.tokens(tokens) + self.positions(places)


class CachedAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))

    def rotary(self, x: Tensor, start: int) -> Tensor:
        places = start + torch.arange(x.shape[1])
        angles = (places[:, None] / 100.0 ** (torch.arange(16) % 8 / 8)).to(x.dtype)
        return x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()

    def forward(self, x: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        past = keys.shape[1]
        q, k = self.rotary(self.query(x), past), self.rotary(self.key(x), past)
        all_keys = torch.cat([keys, k], 1)
        all_values = torch.cat([values, self.value(x)], 1)
        scores = torch.einsum("bqc,bkc->bqk", q, all_keys) * 0.25
        future = torch.ones_like(scores).triu(past + 1) > 0
        weights = scores.masked_fill(future, float("-inf")).softmax(-1)
        return self.out(weights @ all_values), all_keys, all_values


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = Embedding()
        self.ln = nn.LayerNorm(16)
        self.attn = CachedAttention()
        self.logits = nn.Linear(16, 20)

    def forward(self, tokens: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x = self.embedding(tokens, keys.shape[1])
        attended, keys, values = self.attn(self.ln(x), keys, values)
        return self.logits(x + attended), keys, values
