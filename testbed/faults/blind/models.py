"""The small models and inputs that several subjects share."""

from typing import Any

import torch
from torch import nn

from .port import normal, seeded

BANDS = 20


def features(items: int = 2, frames: int = 36) -> torch.Tensor:
    return normal(items, frames, BANDS)


def padded(*lengths: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Features, and how many frames of each item are real."""
    counts = torch.tensor(lengths)
    batch = features(len(lengths), max(lengths))
    return batch * real_frames(batch, counts)[..., None], counts


def real_frames(batch: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
    return torch.arange(batch.shape[1]) < lengths[:, None]


class Tdnn(nn.Module):
    """Two convolutions with batch norms, and a head that scores every frame."""

    def __init__(self, classes: int = 9) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(BANDS, 48, 5, padding=2)
        self.norm1 = nn.BatchNorm1d(48)
        self.act1 = nn.ReLU()
        self.conv2 = nn.Conv1d(48, 48, 3, padding=2, dilation=2)
        self.norm2 = nn.BatchNorm1d(48)
        self.act2 = nn.ReLU()
        self.head = nn.Linear(48, classes)

    def encode(self, x):
        x = self.act1(self.norm1(self.conv1(x.transpose(1, 2))))
        return self.act2(self.norm2(self.conv2(x))).transpose(1, 2)

    def forward(self, x):
        return self.head(self.encode(x))


class FeedForward(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.act = nn.SiLU()
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x))))


class Adapter(nn.Module):
    """Residual feed-forward blocks, as between a speech encoder and a language model."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(BANDS, 64)
        self.blocks = nn.Sequential(FeedForward(64), FeedForward(64))
        self.head = nn.Linear(64, 32)

    def forward(self, x):
        return self.head(self.blocks(self.project(x)))


class Suppressor(nn.Module):
    """A streaming noise suppressor: features and state in, band gains and state out."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Linear(BANDS, 32)
        self.rnn = nn.LSTM(32, 32, batch_first=True)
        self.gains = nn.Linear(32, BANDS)

    def forward(self, x, hidden, cell):
        y, (hidden, cell) = self.rnn(self.project(x).tanh(), (hidden, cell))
        return self.gains(y).sigmoid(), hidden, cell


def first_chunk() -> tuple[torch.Tensor, ...]:
    return features(1, 16), torch.zeros(1, 1, 32), torch.zeros(1, 1, 32)


def wav2vec2_sizes() -> dict[str, Any]:
    """Settings that the configs of wav2vec2 and its relatives share."""
    return {
        "vocab_size": 30,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "conv_dim": [12] * 7,
        "num_conv_pos_embeddings": 8,
        "num_conv_pos_embedding_groups": 2,
        "initializer_range": 0.15,
    }


def hubert() -> Any:
    from transformers import HubertConfig, HubertForCTC

    return seeded(HubertForCTC, HubertConfig(**wav2vec2_sizes()))


def spectrogram_transformer(**changes: Any) -> Any:
    from transformers import ASTConfig, ASTForAudioClassification

    config = ASTConfig(
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        patch_size=8,
        frequency_stride=6,
        time_stride=7,
        max_length=36,
        num_mel_bins=BANDS,
        num_labels=10,
        initializer_range=0.1,
        **changes,
    )
    return seeded(ASTForAudioClassification, config)
