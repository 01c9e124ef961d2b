"""A small wake-word model, and a variant that branches on its length. Running this file writes wake.pt."""

import torch
from torch import Tensor, nn

BINS, WIDTH, KEYWORDS = 65, 16, 4


class WakeWord(nn.Module):
    sample_rate = 16_000

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.utils.parametrizations.weight_norm(nn.Conv1d(BINS, WIDTH, 3, stride=2))
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.keywords = nn.Linear(WIDTH, KEYWORDS)

    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        """From (batch, samples) to scores of (batch, frames, keywords)."""
        spectrum = torch.stft(audio, 128, hop_length=128, window=torch.hann_window(128), return_complex=True)
        hidden, _ = self.gru(self.conv(spectrum.abs().log1p()).relu().transpose(1, 2))
        return {"scores": self.keywords(hidden)}


class Thinning(WakeWord):
    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        if audio.shape[-1] > 160_000:
            audio = audio[:, ::2]
        return super().forward(audio)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.save(WakeWord().state_dict(), "wake.pt")
