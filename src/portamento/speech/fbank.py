"""Kaldi filter banks as WeNet computes them, without dither."""

from collections.abc import Iterable, Iterator

import numpy as np

from portamento.model import FrontEnd
from portamento.speech.narrow_fbank import narrow_fbank_blocks
from portamento.tensors import Array


def fbank_blocks(front_end: FrontEnd, blocks: Iterable[Array]) -> Iterator[Array]:
    """(frames, mels) for each block of samples. The frames don't depend on where the blocks are cut."""
    import kaldi_native_fbank as kaldi

    settings, options = front_end.fbank, kaldi.FbankOptions()
    assert settings is not None
    options.frame_opts.samp_freq, options.frame_opts.dither = front_end.sample_rate, 0
    options.frame_opts.frame_length_ms, options.frame_opts.frame_shift_ms = (
        settings["frame_length"],
        settings["frame_shift"],
    )
    options.mel_opts.num_bins = mels = int(settings["num_mel_bins"])
    try:
        bank = kaldi.OnlineFbank(options)
    except ValueError:  # a filter is empty
        yield from narrow_fbank_blocks(front_end, blocks)
        return
    done = 0
    for block in blocks:
        bank.accept_waveform(front_end.sample_rate, (block * 32_768).tolist())  # Kaldi works on 16-bit values
        ready = bank.num_frames_ready
        yield np.array([bank.get_frame(index) for index in range(done, ready)], np.float32).reshape(-1, mels)
        bank.pop(ready - done)
        done = ready
