"""A WeNet model small enough to train in a test."""

import numpy as np
import soundfile
import torch

import portamento
from portamento.model import FrontEnd
from portamento.speech.audio import bundled_clip
from portamento.speech.features import network_inputs
from testbed.conformer import experiment, u2pp

FRONT_END = FrontEnd(fbank={"num_mel_bins": 80, "frame_length": 25, "frame_shift": 10})
UNITS = ["<blank>", "<unk>", "▁THE", "▁SING", "ER", "▁NOTE", "好", "<sos/eos>"]
SAID = {"THE SINGER": [2, 3, 4], "NOTE NOTE": [5, 5], "好 THE": [6, 2]}


def train(folder):
    """A tiny model that has learned to say three clips, in both layouts."""
    source = experiment(folder / "wenet", u2pp(width=32, layers=1, units=8, hidden=64, heads=2), UNITS)
    clips = np.split(bundled_clip(16_000).samples[2000:50_000], 3)
    for number, clip in enumerate(clips):
        soundfile.write(folder / f"{number}.wav", clip, 16_000)
    batch = {name: torch.from_numpy(values) for name, values in network_inputs(FRONT_END, clips).items()}
    batch |= {
        "targets": torch.tensor([[*ids, -1][:3] for ids in SAID.values()]),
        "target_lengths": torch.tensor([3, 2, 2]),
    }
    model = portamento.load_model(source).train()
    optimiser = torch.optim.Adam(model.parameters(), 5e-3)
    np.random.seed(0)
    for _ in range(200):
        optimiser.zero_grad()
        model(**batch)["loss"].backward()
        optimiser.step()
    assert model.eval()(**batch)["accuracy"] == 1
    torch.save(model.state_dict(), source / "final.pt")
    assert portamento.convert(source, folder / "paddle", "paddle", audio=folder / "0.wav", text="the singer")
    return folder, batch
