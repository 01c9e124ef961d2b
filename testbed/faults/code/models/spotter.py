"""A keyword spotter that starts from the waveform, with its log-mel front end in the model."""

import torch


def triangles(bins, mels):
    edges = 700 * (torch.linspace(0, 2.5, mels + 2).exp() - 1) / 8000 * (bins - 1)
    lower, centre, upper = edges[:-2, None], edges[1:-1, None], edges[2:, None]
    at = torch.arange(bins)
    return torch.minimum((at - lower) / (centre - lower), (upper - at) / (upper - centre)).clamp(min=0)


class LogMel(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("filters", triangles(65, 10))

    def forward(self, audio):
        audio = torch.cat([audio[:, :1], audio[:, 1:] - 0.97 * audio[:, :-1]], 1)
        window = torch.hann_window(128, dtype=audio.dtype)
        spectrum = torch.stft(audio, 128, 64, window=window, center=True, return_complex=True)
        power = spectrum.abs() ** 2
        mels = self.filters @ power
        return torch.log10(mels.clamp(min=1e-6))


class Normalise(torch.nn.Module):
    def forward(self, mels):
        """mels is (batch, mels, frames)."""
        centred = mels - mels.mean(2, keepdim=True)
        return centred / (centred.square().mean(2, keepdim=True) + 1e-2).sqrt()


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.features = LogMel()
        self.first = torch.nn.Conv1d(10, 14, 3)
        self.normalise = Normalise()
        self.words = torch.nn.Conv1d(14, 5, 3)

    def forward(self, audio):
        return self.words(self.normalise(self.first(self.features(audio))).relu())
