"""What every entry has: a seeded model, and seeded inputs of any length."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

MakeInputs = Callable[[np.random.Generator, float], dict[str, np.ndarray]]
"""From a generator and a scale for the length, to inputs by `forward`'s names."""


@dataclass(frozen=True)
class Architecture:
    kind: str
    construct: Callable[[], torch.nn.Module]
    make_inputs: MakeInputs
    processor: Callable[[Path], Any] | None = None
    """For a transformers model: makes its processor, and may write a vocabulary in the folder that it is given."""
    from_transformers: bool = False
    free_length: bool = True
    """False if the model itself takes only one length."""

    def build(self) -> torch.nn.Module:
        with torch.random.fork_rng(), torch.no_grad():
            torch.manual_seed(0)
            model = self.construct().eval()
            _move_off_defaults(model)
        return model

    def inputs(self, seed: int, scale: float = 1.0) -> dict[str, np.ndarray]:
        return self.make_inputs(np.random.default_rng(seed), scale if self.free_length else 1.0)

    def save(self, folder: str | Path) -> Path:
        """Write a transformers model and its processor, as a user's folder has them."""
        folder = Path(folder)
        self.build().save_pretrained(folder)
        if self.processor is not None:
            self.processor(folder).save_pretrained(folder)
        return folder


def _move_off_defaults(model: torch.nn.Module) -> None:
    """Default weights hide faults: a bias of 0 can be dropped unseen, and tiny matrices ignore their input."""
    for path, weight in model.named_parameters():
        if path.endswith(("weight_g", "original0")):
            weight.uniform_(0.6, 1.1)
        elif weight.squeeze().ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.add_(0.1 * torch.randn_like(weight))
    for path, buffer in model.named_buffers():
        if path.endswith("running_var"):
            buffer.uniform_(0.6, 1.6)
        elif path.endswith(("running_mean", "codebook.embed", "codebook.embed_sum")):
            buffer.normal_(std=0.2)


def waveform(name: str, samples: int, channel: bool = False) -> MakeInputs:
    """Noise that swells and fades, as (batch, samples) or (batch, channel, samples)."""

    def make(rng: np.random.Generator, scale: float) -> dict[str, np.ndarray]:
        length = round(samples * scale)
        loudness = np.interp(np.linspace(0, 7, length), np.arange(8), rng.uniform(0.05, 0.4, 8))
        values = (loudness * rng.standard_normal(length)).astype(np.float32)
        return {name: values[None, None] if channel else values[None]}

    return make


def features(name: str, frames: int, bins: int, time_last: bool = False) -> MakeInputs:
    """As (batch, frames, bins) or (batch, bins, frames)."""

    def make(rng: np.random.Generator, scale: float) -> dict[str, np.ndarray]:
        length = round(frames * scale)
        shape = (1, bins, length) if time_last else (1, length, bins)
        return {name: rng.standard_normal(shape, dtype=np.float32)}

    return make
