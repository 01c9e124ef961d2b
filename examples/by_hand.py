"""The wake-word model written a second time, as a port by hand is, and with one slip."""

import torch
from torch import Tensor
from wake_word import WakeWord


class ByHand(WakeWord):
    def forward(self, audio: Tensor) -> dict[str, Tensor]:
        window = torch.hamming_window(128)
        spectrum = torch.stft(audio, 128, hop_length=128, window=window, return_complex=True)
        hidden, _ = self.gru(self.conv(spectrum.abs().log1p()).relu().transpose(1, 2))
        return {"scores": self.keywords(hidden)}
