"""A small denoiser, whole and as a step. Running this file writes denoiser.pt, chunk.pt and two graphs."""

import torch
from torch import Tensor, nn

BINS, WIDTH, KERNEL = 16, 24, 3


class Offline(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(BINS, WIDTH, KERNEL)
        self.gru = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.mask = nn.Linear(WIDTH, BINS)

    def forward(self, spectrum: Tensor) -> Tensor:
        """(batch, bins, frames) in and out."""
        x = self.conv(nn.functional.pad(spectrum, (KERNEL - 1, 0))).relu()
        x, _ = self.gru(x.transpose(1, 2))
        return spectrum * self.mask(x).sigmoid().transpose(1, 2)


class Step(Offline):
    stale = False

    def forward(self, spectrum: Tensor, cache: Tensor, h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        frames = torch.cat([cache, spectrum], dim=2)
        x, new_h = self.gru(self.conv(frames).relu().transpose(1, 2), h)
        clean = spectrum * self.mask(x).sigmoid().transpose(1, 2)
        return clean, frames[..., 1 - KERNEL :], h.clone() if self.stale else new_h


if __name__ == "__main__":
    torch.manual_seed(0)
    step = Step().eval()
    torch.save(step.state_dict(), "denoiser.pt")
    example = torch.randn(1, BINS, 4), torch.zeros(1, BINS, KERNEL - 1), torch.zeros(1, 1, WIDTH)
    names = {"input_names": ["spectrum", "cache", "h"], "output_names": ["clean", "cache_out", "h_out"]}
    torch.save(dict(zip(names["input_names"], example, strict=True)), "chunk.pt")
    for path, step.stale in (("step.onnx", False), ("stale.onnx", True)):
        torch.onnx.export(step, example, path, dynamo=False, **names)
