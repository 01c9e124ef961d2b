import itertools

import numpy as np
import paddle
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pupil import FRONT_END, SAID, UNITS
from support import cli_json, close, refusal
from torchaudio.compliance import kaldi

import portamento
from portamento.model import FrontEnd
from portamento.speech.audio import bundled_clip
from portamento.speech.beam import prefix_beam_search
from portamento.speech.ctc import log_softmax, runs
from portamento.speech.fbank import fbank_blocks
from testbed.conformer import experiment, u2pp


def test_filter_banks_are_those_of_wenet_wherever_the_audio_is_cut():
    samples = bundled_clip(16_000).samples
    expected = kaldi.fbank(torch.from_numpy(samples)[None] * 32_768, num_mel_bins=80, dither=0, energy_floor=0)
    found = np.concatenate(list(fbank_blocks(FRONT_END, np.split(samples, [7, 500, 33_333]))))
    close(found, expected, 5e-3)  # two float32 FFTs differ by this much in the quietest bins
    assert np.abs(found - expected.numpy()).mean() < 2e-5


@pytest.mark.parametrize(("rate", "mels", "length", "shift"), [(16_000, 128, 25, 10), (22_050, 256, 8, 12.5)])
def test_a_bank_with_an_empty_filter_is_that_of_wenet_too(rate, mels, length, shift):
    samples = bundled_clip(rate).samples
    settings = {"num_mel_bins": mels, "frame_length": length, "frame_shift": shift}
    wide = torch.from_numpy(samples).double()[None] * 32_768
    expected = kaldi.fbank(wide, **settings, sample_frequency=rate, dither=0, energy_floor=0)
    cuts = np.sort(np.random.default_rng(0).integers(len(samples), size=200))
    found = np.concatenate(list(fbank_blocks(FrontEnd(rate, fbank=settings), np.split(samples, cuts))))
    close(found, expected, 5e-3)  # its filters are in float32
    assert np.abs(found - expected.numpy()).mean() < 2e-5 and (found.std(axis=0) < 1e-3).any()


@given(seed=st.integers(0, 9999), frames=st.integers(1, 5), blank=st.integers(0, 2))
def test_prefix_beam_search_agrees_with_exhaustive_search(seed, frames, blank):
    log_probs, totals = log_softmax(np.random.default_rng(seed).normal(0, 2, (frames, 3))), {}
    for path in itertools.product(range(3), repeat=frames):
        labels = tuple(run.token for run in runs(np.array(path), blank))
        totals[labels] = np.logaddexp(totals.get(labels, -np.inf), log_probs[range(frames), path].sum())
    found = prefix_beam_search(log_probs, blank, beam=100)
    assert dict(found) == pytest.approx(totals) and found[0][0] == max(totals, key=totals.get)


@pytest.mark.parametrize("streamed", [(), ("--chunk-size", 4, "--left-chunks", 4)])
@pytest.mark.parametrize("search", ["greedy", "beam", "rescore"])
@pytest.mark.parametrize("layout", ["wenet", "paddle"])
def test_a_trained_model_says_its_clips(learned, layout, search, streamed):
    clips = [learned[0] / f"{number}.wav" for number in range(3)]
    result = cli_json("transcribe", learned[0] / layout, *clips, "--search", search, *streamed)
    assert [said["text"] for said in result["results"]] == list(SAID)


def test_the_paddle_model_trains(tmp_path, learned):
    portamento.convert(
        experiment(tmp_path / "fresh", u2pp(32, 1, 8, 64, 2), UNITS), tmp_path / "paddle", "paddle", verify=False
    )
    model, batch = (
        portamento.load_model(tmp_path / "paddle"),
        {n: paddle.to_tensor(t.numpy()) for n, t in learned[1].items()},
    )
    before, optimiser = float(model(**batch)["loss"]), paddle.optimizer.Adam(5e-3, parameters=model.parameters())
    model.train()
    for _ in range(20):
        model(**batch)["loss"].backward()
        optimiser.step(), optimiser.clear_grad()
    model.eval()
    assert float(model(**batch)["loss"]) < before / 2


def test_streaming_that_can_not_work_is_refused(shared, short_speech):
    assert "not causal" in refusal("transcribe", shared / "wenet/aishell_2021", short_speech, "--chunk-size", 4)
    assert "positive" in refusal("transcribe", shared / "wenet/u2pp", short_speech, "--chunk-size", 0)
