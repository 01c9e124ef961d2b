"""Whisper in PyTorch, under OpenAI's names. It stands in for the runtimes that show no layers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from portamento.families.whisper.config import Config, Stack

Cache = dict[nn.Module, tuple[Tensor, Tensor]]
"""Each attention's keys and values so far, of shape (batch, heads, time, head width)."""

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "gelu": nn.GELU,
    "gelu_new": partial(nn.GELU, "tanh"),
    "gelu_pytorch_tanh": partial(nn.GELU, "tanh"),
    "relu": nn.ReLU,
    "silu": nn.SiLU,
    "swish": nn.SiLU,
}


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, causal: bool = False) -> None:
        super().__init__()
        self.num_heads = heads
        self.is_causal = causal
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)
        self.out = nn.Linear(width, width)

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2)

    def _keys_and_values(self, x: Tensor, audio: Tensor | None, cache: Cache) -> tuple[Tensor, Tensor]:
        if audio is not None and self in cache:
            return cache[self]
        source = x if audio is None else audio
        keys = self._by_head(self.key(source))
        values = self._by_head(self.value(source))
        if self in cache:
            keys = torch.cat([cache[self][0], keys], dim=2)
            values = torch.cat([cache[self][1], values], dim=2)
        cache[self] = keys, values
        return keys, values

    def forward(self, x: Tensor, audio: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        """x and audio are (batch, time, width)."""
        queries = self._by_head(self.query(x))
        keys, values = self._keys_and_values(x, audio, {} if cache is None else cache)
        visible = None
        if self.is_causal:
            new, known = queries.shape[2], keys.shape[2]
            visible = torch.ones(new, known, dtype=torch.bool, device=x.device).tril(known - new)
        heard = functional.scaled_dot_product_attention(queries, keys, values, visible)
        return self.out(heard.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, config: Config, stack: Stack, decodes: bool) -> None:
        super().__init__()
        width = config.width
        self.attn_ln = nn.LayerNorm(width)
        self.attn = Attention(width, stack.heads, causal=decodes)
        if decodes:
            self.cross_attn_ln = nn.LayerNorm(width)
            self.cross_attn = Attention(width, stack.heads)
        self.mlp_ln = nn.LayerNorm(width)
        activation = ACTIVATIONS[config.activation]()
        self.mlp = nn.Sequential(nn.Linear(width, stack.hidden), activation, nn.Linear(stack.hidden, width))

    def forward(self, x: Tensor, audio: Tensor | None = None, cache: Cache | None = None) -> Tensor:
        x = x + self.attn(self.attn_ln(x), None, cache)
        if audio is not None:
            x = x + self.cross_attn(self.cross_attn_ln(x), audio, cache)
        return x + self.mlp(self.mlp_ln(x))


class Encoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(config.features.mels, config.width, 3, padding=1)
        self.conv2 = nn.Conv1d(config.width, config.width, 3, stride=2, padding=1)
        self.positional_embedding = nn.Embedding(config.encoder.positions, config.width)
        self.blocks = nn.ModuleList(Block(config, config.encoder, False) for _ in range(config.encoder.layers))
        self.ln_post = nn.LayerNorm(config.width)

    def forward(self, features: Tensor) -> Tensor:
        """From (batch, mels, frames) to (batch, frames / 2, width)."""
        x = functional.gelu(self.conv1(features))
        x = functional.gelu(self.conv2(x)).transpose(1, 2)
        x = x + self.positional_embedding(torch.arange(x.shape[1], device=x.device))
        for block in self.blocks:
            x = block(x)
        return self.ln_post(x)


class TextDecoder(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.token_embedding = nn.Embedding(config.vocabulary, config.width)
        self.positional_embedding = nn.Embedding(config.decoder.positions, config.width)
        self.blocks = nn.ModuleList(Block(config, config.decoder, True) for _ in range(config.decoder.layers))
        self.ln = nn.LayerNorm(config.width)

    def forward(self, tokens: Tensor, audio: Tensor, cache: Cache | None = None) -> Tensor:
        """From (batch, tokens) to (batch, tokens, width). With a cache, they follow those that it has seen."""
        seen = cache[self.blocks[0].attn][0].shape[2] if cache else 0
        places = torch.arange(seen, seen + tokens.shape[1], device=tokens.device)
        x = self.token_embedding(tokens) + self.positional_embedding(places[None])
        for block in self.blocks:
            x = block(x, audio, cache)
        return self.ln(x)


class Whisper(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.encoder = Encoder(config)
        self.decoder = TextDecoder(config)
        self.proj_out = nn.Linear(config.width, config.vocabulary, bias=False)

    def forward(self, input_features: Tensor, decoder_input_ids: Tensor) -> dict[str, Tensor]:
        return {"logits": self.proj_out(self.decoder(decoder_input_ids, self.encoder(input_features)))}
