"""Models that give audio, written as people write them, with no thought for exporters."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm


class MaskEnhancer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(64))
        self.net = nn.Sequential(nn.Conv1d(33, 24, 3, padding=1), nn.PReLU(24), nn.Conv1d(24, 66, 3, padding=1))

    def forward(self, noisy: Tensor) -> Tensor:
        spectrum = torch.stft(noisy, 64, 16, window=self.window, return_complex=True)
        real, imaginary = self.net(torch.log1p(spectrum.abs())).tanh().chunk(2, dim=1)
        spectrum = spectrum * torch.complex(real, imaginary)
        compressed = torch.polar(spectrum.abs() ** 1.2, spectrum.angle())
        return torch.istft(compressed, 64, 16, window=self.window, length=noisy.shape[-1])


class ConvTasNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Conv1d(1, 16, 32, stride=16, bias=False)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(16, 32, 1),
                nn.PReLU(),
                nn.GroupNorm(1, 32, eps=1e-8),
                nn.Conv1d(32, 32, 3, padding=dilation, dilation=dilation, groups=32),
                nn.Conv1d(32, 16, 1),
            )
            for dilation in (1, 2)
        )
        self.masks = nn.Conv1d(16, 32, 1)
        self.decoder = nn.ConvTranspose1d(32, 2, 32, stride=16, groups=2, bias=False)

    def forward(self, mixture: Tensor) -> Tensor:
        batch, samples = mixture.shape
        encoded = F.relu(self.encoder(F.pad(mixture, (0, -samples % 16)).unsqueeze(1)))
        x = encoded
        for block in self.blocks:
            x = x + block(x)
        masks = self.masks(x).view(batch, 2, 16, -1).softmax(dim=1)
        return self.decoder((masks * encoded.unsqueeze(1)).flatten(1, 2))[..., :samples]


class MelGan(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Sequential(nn.ReflectionPad1d(3), weight_norm(nn.Conv1d(16, 32, 7)))
        self.ups = nn.ModuleList(
            [
                weight_norm(nn.ConvTranspose1d(32, 16, 10, 5, padding=3, output_padding=1)),
                weight_norm(nn.ConvTranspose1d(16, 8, 4, 2, padding=1)),
            ]
        )
        self.blocks = nn.ModuleList(weight_norm(nn.Conv1d(width, width, 3, dilation=3, padding=3)) for width in (16, 8))
        self.last = weight_norm(nn.Conv1d(8, 1, 7, padding=3))

    def forward(self, mel: Tensor) -> Tensor:
        if self.training:
            mel = mel + 0.1 * torch.randn_like(mel)
        x = self.first(mel)
        for up, block in zip(self.ups, self.blocks, strict=True):
            x = up(F.leaky_relu(x, 0.2))
            x += block(F.leaky_relu(x, 0.2))
        return torch.tanh(self.last(x)).squeeze(1)


class Vocos(nn.Module):
    """A ConvNeXt block that predicts a magnitude and a phase."""

    def __init__(self) -> None:
        super().__init__()
        self.depthwise = nn.Conv1d(16, 16, 7, padding=3, groups=16)
        self.mlp = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))
        self.gain = nn.Parameter(torch.full((16,), 0.5))
        self.head = nn.Linear(16, 34)

    def forward(self, mel: Tensor) -> Tensor:
        x = mel.transpose(1, 2) + self.gain * self.mlp(self.depthwise(mel).transpose(1, 2))
        magnitude, phase = self.head(x).transpose(1, 2).chunk(2, dim=1)
        spectrum = torch.exp(magnitude).clip(max=100) * torch.exp(1j * phase)
        return torch.istft(spectrum, 32, 8, window=torch.hann_window(32))


class WaveUNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([nn.Conv1d(1, 16, 5), nn.Conv1d(8, 32, 5)])
        self.middle = nn.Conv1d(16, 16, 3, padding=1)
        self.up = nn.ModuleList([nn.Conv1d(32, 8, 3, padding=1), nn.Conv1d(16, 1, 3, padding=1)])

    def forward(self, audio: Tensor) -> Tensor:
        deviation = audio.std(dim=-1, keepdim=True) + 1e-3
        x = audio / deviation
        skips = []
        for conv in self.down:
            x = F.glu(conv(F.pad(x, (2, 2), mode="reflect")), dim=1)
            skips.append(x)
            x = x[:, :, ::2]
        x = self.middle(x)
        for conv in self.up:
            skip = skips.pop()
            x = F.interpolate(F.elu(x), size=skip.shape[-1], mode="linear", align_corners=True)
            x = conv(torch.cat([x, skip], dim=1))
        return audio - x * deviation


class VqCodec(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Conv1d(1, 16, 8, 4, 2), nn.ELU(), nn.Conv1d(16, 8, 8, 4, 2))
        self.codebooks = nn.ModuleList(nn.Embedding(16, 8) for _ in range(2))
        self.decoder = nn.Sequential(
            nn.Upsample(scale_factor=4), nn.Conv1d(8, 16, 3, padding=1), nn.ELU(), nn.ConvTranspose1d(16, 1, 8, 4, 2)
        )

    def forward(self, audio: Tensor) -> tuple[Tensor, Tensor]:
        latent = self.encoder(4 * audio).transpose(1, 2)
        quantised = torch.zeros_like(latent)
        codes = []
        for codebook in self.codebooks:
            codes.append(torch.cdist(latent - quantised, codebook.weight[None]).argmin(-1))
            quantised = quantised + codebook(codes[-1])
        quantised = latent + (quantised - latent).detach()
        return self.decoder(quantised.transpose(1, 2)), torch.stack(codes, dim=1)
