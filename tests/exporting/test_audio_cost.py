"""The cost of generated audio: what it hears, what it doesn't, and which models get it."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import portamento
from portamento.measure.outputs import RUIN, damage_of_outputs
from portamento.speech.audio import bundled_clip
from portamento.speech.warping import warping_path
from portamento.tasks import SIGNAL
from portamento.tasks.audio import GeneratedAudio
from portamento.verification.generated import generated_audio

RATE = 22_050
SPEECH = bundled_clip(RATE).samples
WORD = slice(RATE, RATE + RATE // 4)


def filtered(response):
    hertz = np.fft.rfftfreq(SPEECH.size, 1 / RATE)
    return np.fft.irfft(np.fft.rfft(SPEECH) * response(hertz), SPEECH.size)


def with_word(samples):
    return np.concatenate([SPEECH[: WORD.start], samples, SPEECH[WORD.stop :]])


def held_longer():
    """Three frames of 256 samples are each said twice."""
    return np.concatenate([part for third in np.array_split(SPEECH, 3) for part in (third, third[-256:])])


SAME = {
    "inverted": lambda: -SPEECH,
    "a quarter turn": lambda: filtered(lambda hertz: 1j),
    "all-pass": lambda: filtered(lambda hertz: np.exp(3j * np.sin(hertz / 100))),
    "late": lambda: np.pad(SPEECH, (700, 0)),
    "held longer": held_longer,
}
OTHER = {
    "noise": lambda: SPEECH + np.random.default_rng(0).normal(0, SPEECH.std() / 10, SPEECH.size),
    "muffled": lambda: filtered(lambda hertz: hertz < 3000),
    "quieter": lambda: SPEECH * 0.7,
    "louder": lambda: SPEECH * 1.4,
    "silence": lambda: SPEECH * 0,
    "a word muted": lambda: with_word(SPEECH[WORD] * 0),
    "a word dropped": lambda: with_word([]),
    "another word": lambda: with_word(SPEECH[2 * RATE :][: RATE // 4]),
    "cut short": lambda: SPEECH[: SPEECH.size // 2],
    "empty": lambda: SPEECH[:0],
    "nan": lambda: with_word(SPEECH[WORD] * np.nan),
}


@pytest.mark.parametrize("change", SAME)
def test_phase_and_small_timing_cost_little(change):
    cost = GeneratedAudio().cost([SPEECH[None]], [SAME[change]()[None]], None)
    assert cost.passed
    assert cost.measure == "spectra"


@pytest.mark.parametrize("change", OTHER)
def test_what_is_heard_is_over_budget(change):
    assert not GeneratedAudio().cost([SPEECH[None]], [OTHER[change]()[None]], None).passed


def test_a_dropped_word_is_not_lost_in_a_long_clip():
    rest = np.tile(SPEECH, 5)
    assert not GeneratedAudio().cost([np.r_[SPEECH, rest]], [np.r_[with_word([]), rest]], None).passed


def test_one_bad_channel_or_noise_in_a_silent_item_fails():
    stereo = np.stack([SPEECH, SPEECH], axis=-1)[None]
    assert not GeneratedAudio().cost([stereo], [stereo * [1, 0.5]], None).passed
    hiss = np.random.default_rng(0).normal(0, SPEECH.std(), SPEECH.size)
    assert not GeneratedAudio().cost([SPEECH, SPEECH * 0], [SPEECH, hiss / 10], None).passed
    assert GeneratedAudio().cost([SPEECH, SPEECH * 0], [SPEECH, hiss / 10_000], None).passed


@pytest.mark.parametrize("seed", range(20))
def test_the_warping_path_is_the_cheapest(seed):
    random = np.random.default_rng(seed)
    first, second = (random.normal(size=(random.integers(1, 12), 2)) for _ in range(2))
    distances, penalty = np.square(first[:, None] - second).sum(axis=-1), random.random()
    least = np.full((len(first) + 1, len(second) + 1), np.inf)
    least[0, 0] = 0
    for row, column in np.ndindex(distances.shape):
        before = least[row, column], least[row, column + 1] + penalty, least[row + 1, column] + penalty
        least[row + 1, column + 1] = distances[row, column] + min(before)
    rows, columns = warping_path(first, second, penalty)
    found = distances[rows, columns].sum() + penalty * (np.diff(rows) != np.diff(columns)).sum()
    assert found == pytest.approx(least[-1, -1])


def noise(*shape):
    return np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32)


def codes(*shape):
    return np.random.default_rng(0).integers(50, size=shape)


KINDS = {
    "vocoder": (lambda n: (noise(1, 80, n), [noise(1, 1, 16 * n)]), (0,)),
    "stereo decoder": (lambda n: (codes(1, 4, n), [noise(1, 2, 320 * n)]), (0,)),
    "voice": (lambda n: (codes(1, n), [codes(1, n), noise(1, 1, 1, 100 * n + 7)]), (1,)),
    "codec": (lambda n: (noise(1, 64 * n), [codes(1, 2, n), noise(1, 64 * n)]), (1,)),
    "fixed vocoder": (lambda n: (noise(1, 80, 32), [SPEECH[None, :8192]]), (0,)),
    "enhancer": (lambda n: (noise(1, 64 * n), [noise(1, 64 * n), np.array([64 * n])]), None),
    "embedder": (lambda n: (noise(1, n, 80), [SPEECH[None, :8192]]), None),
    "fixed embedder": (lambda n: (noise(1, 32, 80), [noise(1, 2048)]), None),
    "detector": (lambda n: (noise(1, 10 * n, 40), [noise(1, 10 * n)]), None),
    "acoustic model": (lambda n: (codes(1, n), [noise(1, 80, 10 * n)]), None),
}


@pytest.mark.parametrize("kind", KINDS)
def test_generated_audio_is_known_by_inputs_and_outputs(kind):
    make, waveforms = KINDS[kind]
    calls = [({"x": x}, {str(n): y for n, y in enumerate(outputs)}) for x, outputs in map(make, (50, 31))]
    task = generated_audio(calls, {}, list(calls[0][1]))
    assert (task and task.waveforms) == waveforms


def test_the_search_counts_every_output():
    scores, state = noise(1, 20, 8), noise(1, 16)
    measure, budget = damage_of_outputs([[scores, state]], SIGNAL, None)
    assert measure([[scores, state * 1.5]]).cost == pytest.approx(0.5)
    assert measure([[scores[:, 1:], state]]).cost == RUIN

    measure, budget = damage_of_outputs([[codes(1, 9), SPEECH]], GeneratedAudio((1,), discrete=True), None)
    assert measure([[codes(1, 9) + 1, held_longer()]]).cost < budget < measure([[codes(1, 9), SPEECH / 2]]).cost

    measure, budget = damage_of_outputs([[SPEECH, state]], GeneratedAudio(), None)
    assert measure([[-SPEECH, state]]).cost < budget < measure([[SPEECH, -state]]).cost


class Voice(nn.Module):
    """A tone for each token, whose length is rounded. float16 rounds every 8.001 frames down to 8."""

    def __init__(self):
        super().__init__()
        self.frames = nn.Parameter(torch.tensor([8.001] + [7.5] * 11))
        self.table = nn.Embedding(12, 16)
        self.up = nn.ConvTranspose1d(16, 1, 64, 64)

    def forward(self, tokens):
        durations = self.frames[tokens[0]].ceil().long()
        frames = self.table(tokens).repeat_interleave(durations, dim=1).transpose(1, 2)
        return self.up(frames + torch.randn_like(frames)), durations


def test_a_voice_whose_durations_move_passes_on_its_spectra():
    torch.manual_seed(0)
    voice = Voice().eval()
    tokens = torch.arange(24)[None] % 12
    verdict = portamento.verify(voice, copy.deepcopy(voice).half(), inputs=(tokens,), vary="length")
    assert verdict.passed
    assert verdict.levels.outputs == "passed"
    assert verdict.cost.measure == "spectra"
    assert verdict.cost.fraction > 0.01
    assert any("noise at zero" in note for note in verdict.notes)
    assert any("on the way to the audio" in note for note in verdict.notes)

    strict = portamento.verify(voice, copy.deepcopy(voice).half(), inputs=(tokens,), vary="length", budget=0.001)
    assert strict.first_divergence.cause == "cost over budget"


def test_a_wrong_sign_is_not_heard_and_still_fails():
    torch.manual_seed(0)
    vocoder = nn.Sequential(nn.Conv1d(20, 16, 3), nn.Tanh(), nn.ConvTranspose1d(16, 1, 32, 32)).eval()
    mels, port = torch.randn(1, 20, 40), copy.deepcopy(vocoder).half()
    assert portamento.verify(vocoder, port, inputs=(mels,), vary="length").cost.measure == "spectra"
    for parameter in port[2].parameters():
        parameter.data.neg_()
    assert portamento.verify(vocoder, port, inputs=(mels,), vary="length").levels.outputs == "failed"
