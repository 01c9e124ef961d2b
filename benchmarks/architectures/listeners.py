"""Models that turn audio into labels or embeddings, written as people write them, with no thought for exporters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class WakeWord(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(16, 16, 5, padding="same")
        self.norm = nn.BatchNorm1d(16)
        self.gru = nn.GRU(16, 24, num_layers=2, batch_first=True, dropout=0.1)
        self.out = nn.Linear(24, 3)

    def forward(self, features: Tensor) -> Tensor:
        x = F.relu(self.norm(self.conv(features.transpose(1, 2)))).transpose(1, 2)
        _, hidden = self.gru(x)
        return self.out(hidden[-1]).softmax(-1)


class BiLstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.InstanceNorm1d(16, affine=True)
        self.lstm = nn.LSTM(16, 16, bidirectional=True)
        self.out = nn.Sequential(nn.Linear(32, 16), nn.Hardtanh(0, 20), nn.Dropout(0.2), nn.Linear(16, 12))

    def forward(self, features: Tensor) -> Tensor:
        x = self.norm(features.permute(0, 2, 1)).permute(2, 0, 1)
        self.lstm.flatten_parameters()
        x, _ = self.lstm(x)
        return F.log_softmax(self.out(x), dim=-1).transpose(0, 1)


class LogMelCnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        centres = torch.linspace(2, 62, 16)[:, None]
        self.register_buffer("filters", (1 - (torch.arange(65) - centres).abs() / 4).clamp(min=0))
        self.conv1 = nn.Conv2d(1, 8, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(8)
        self.conv2 = nn.Conv2d(8, 16, 3, padding=1)
        self.out = nn.Linear(16, 6)

    def forward(self, audio: Tensor) -> Tensor:
        window = torch.hann_window(100, device=audio.device)
        power = torch.stft(audio, 128, 40, 100, window, return_complex=True).abs() ** 2
        x = torch.log10(torch.clamp(self.filters @ power, min=1e-6)).unsqueeze(1)
        x = F.max_pool2d(F.relu_(self.norm1(self.conv1(x))), 2)
        x = F.avg_pool2d(F.relu(self.conv2(x)), kernel_size=(2, 2))
        x = x.mean(dim=2)
        return torch.sigmoid(self.out(x.max(dim=2)[0] + x.mean(dim=2)))


class Ecapa(nn.Module):
    """A Res2Net block with squeeze and excitation, then attentive statistics pooling."""

    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.Conv1d(16, 24, 5, padding=2, padding_mode="reflect"), nn.ReLU())
        self.scales = nn.ModuleList(nn.Conv1d(8, 8, 3, dilation=2, padding=2) for _ in range(2))
        self.excite = nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Conv1d(24, 8, 1), nn.ReLU(), nn.Conv1d(8, 24, 1))
        self.attention = nn.Sequential(nn.Conv1d(72, 16, 1), nn.Tanh(), nn.Conv1d(16, 24, 1), nn.Softmax(dim=2))
        self.norm = nn.BatchNorm1d(48)
        self.out = nn.Linear(48, 16)

    def forward(self, features: Tensor) -> Tensor:
        x = self.first((features - features.mean(1, keepdim=True)).transpose(1, 2))
        parts = list(torch.chunk(x, 3, dim=1))
        for index, conv in enumerate(self.scales, 1):
            parts[index] = F.relu(conv(parts[index] + parts[index - 1]))
        y = torch.cat(parts, dim=1)
        x = x + y * self.excite(y).sigmoid()
        frames = x.size(-1)
        spread = torch.sqrt(torch.var(x, dim=2, keepdim=True).clamp(min=1e-4))
        context = torch.cat((x, x.mean(2, keepdim=True).repeat(1, 1, frames), spread.repeat(1, 1, frames)), dim=1)
        weights = self.attention(context)
        mean = torch.sum(x * weights, dim=2)
        deviation = torch.sqrt((torch.sum(x**2 * weights, dim=2) - mean**2).clamp(min=1e-4))
        return F.normalize(self.out(self.norm(torch.cat((mean, deviation), 1))), dim=-1)


class TopKTagger(nn.Module):
    """Each frame goes to its two best experts, and each tag is scored by its three best frames."""

    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(16, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.SiLU()) for _ in range(4))
        self.out = nn.Linear(16, 10)

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        scores, chosen = self.router(features).topk(2, dim=-1)
        opinions = torch.stack([expert(features) for expert in self.experts], dim=2)
        picked = opinions.gather(2, chosen[..., None].expand(-1, -1, -1, opinions.shape[-1]))
        mixed = torch.einsum("btk,btkd->btd", scores.softmax(-1), picked)
        logits = self.out(mixed).topk(3, dim=1).values.mean(1)
        return {"logits": logits, "tags": logits.topk(3).indices}


class MaskedTransformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.subsample = nn.Conv1d(16, 16, 3, stride=2, padding=1)
        angles = torch.arange(5000)[:, None] * 10000 ** (-torch.arange(0, 16, 2) / 16)
        self.register_buffer("positions", torch.cat([angles.sin(), angles.cos()], -1), persistent=False)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
        self.out = nn.Linear(16, 12)

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        x = F.gelu(self.subsample(features.transpose(1, 2))).transpose(1, 2)
        lengths = (lengths + 1) // 2
        padding = torch.arange(x.size(1), device=x.device)[None] >= lengths[:, None]
        x = self.encoder(x + self.positions[: x.size(1)], src_key_padding_mask=padding)
        return self.out(x).masked_fill(padding.unsqueeze(-1), 0.0), lengths
