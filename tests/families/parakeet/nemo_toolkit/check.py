"""Restore our archives in NeMo itself, and hold it to what we computed. Run by `make nemo`."""

import sys
from pathlib import Path

import numpy as np
import torch
from nemo.collections.asr.models import ASRModel
from nemo.utils import logging


def check(path):
    model, wanted = ASRModel.restore_from(str(path), map_location="cpu").eval(), np.load(path.with_suffix(".npz"))
    audio = torch.from_numpy(wanted["audio"])[None]
    with torch.no_grad():
        feats, lengths = model.preprocessor(input_signal=audio, length=torch.tensor([audio.shape[1]]))
        encoded, frames = model.encoder(audio_signal=feats, length=lengths)
    found = {"feats": feats.mT[:, : lengths[0]], "encoder_out": encoded.mT[:, : frames[0]]}
    for name, values in found.items():
        print(f"{path.name:<22}{name:<14}{np.abs(values.numpy() - wanted[name]).max():.1e}")
        np.testing.assert_allclose(values, wanted[name], atol=1e-4, rtol=0)
    (heard,) = model.transcribe([str(path.with_name("clip.wav"))], verbose=False)
    text = " ".join(heard.text.replace(" ⁇ ", "").split())  # NeMo's spelling of <unk>, which we leave out
    assert text == wanted["text"] != "", (text, wanted["text"])


if __name__ == "__main__":
    logging.setLevel(logging.ERROR)
    archives = sorted(Path(sys.argv[1]).glob("*.nemo"))
    assert archives
    for archive in archives:
        check(archive)
