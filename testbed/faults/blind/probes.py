"""Wrong ports that agree with their reference on the inputs that the porter tried."""

import copy

import torch
from torch import nn

from .models import BANDS, features
from .port import Cases, Port, rewritten, seeded, voice, wrong

CASES = Cases()


class Detector(nn.Module):
    """Voice activity from raw audio. Subclasses prepare the audio first."""

    def __init__(self) -> None:
        super().__init__()
        self.filters = nn.Conv1d(1, 16, 64, stride=32)
        self.head = nn.Linear(16, 2)

    def prepare(self, audio):
        return audio

    def forward(self, audio):
        energy = self.filters(self.prepare(audio)[:, None]).abs()
        return self.head(energy.log1p().mT)


class PeakNormalised(Detector):
    def prepare(self, audio):
        return audio / audio.abs().amax(1, keepdim=True).clamp(min=1e-6)


@CASES.add
def peak_of_the_whole_batch() -> Port:
    """The porter normalises by the peak of the tensor, and tried one clip."""

    class Ported(Detector):
        def prepare(self, audio):
            return audio / audio.abs().max().clamp(min=1e-6)

    reference = seeded(PeakNormalised)
    return wrong(reference, rewritten(reference, Ported), (voice(1, 4000),), (voice(2, 4000),))


@CASES.add
def silence_divided_by_zero() -> Port:
    """The porter left out the floor under the peak, so digital silence gives NaN."""

    class Ported(Detector):
        def prepare(self, audio):
            return audio / audio.abs().amax(1, keepdim=True)

    reference = seeded(PeakNormalised)
    return wrong(reference, rewritten(reference, Ported), (voice(2, 4000),), (torch.zeros(2, 4000),))


@CASES.add
def audio_clipped_at_full_scale() -> Port:
    """The porter clips the input, which the reference doesn't. The clip they tried is quiet."""

    class Ported(Detector):
        def prepare(self, audio):
            return audio.clamp(-1, 1)

    reference = seeded(Detector)
    return wrong(reference, rewritten(reference, Ported), (0.1 * voice(2, 4000),), (4 * voice(2, 4000),))


@CASES.add
def preemphasis_tried_on_zeros() -> Port:
    """The porter used 0.95 for 0.97, and tried the zeros that the export script uses."""

    class Emphasised(Detector):
        coefficient = 0.97

        def prepare(self, audio):
            return audio[:, 1:] - self.coefficient * audio[:, :-1]

    reference = seeded(Emphasised)
    port = copy.deepcopy(reference)
    port.coefficient = 0.95
    return wrong(reference, port, (torch.zeros(1, 4000),), (voice(1, 4000),))


@CASES.add
def long_input_split_without_state() -> Port:
    """To bound memory, the porter runs a GRU on blocks of 128 frames, each from a zero state."""

    class Labeller(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.rnn = nn.GRU(BANDS, 16, batch_first=True)
            self.head = nn.Linear(16, 5)

        def forward(self, x):
            return self.head(self.rnn(x)[0])

    class Ported(Labeller):
        def forward(self, x):
            blocks = [self.rnn(block)[0] for block in x.split(128, 1)]
            return self.head(torch.cat(blocks, 1))

    reference = seeded(Labeller)
    return wrong(reference, rewritten(reference, Ported), (features(2, 50),), (features(2, 200),))


@CASES.add
def one_language_given_anothers_adapter() -> Port:
    """A loading loop put the third language's adapter in the fourth's place too. The porter tried the first."""

    class Multilingual(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.project = nn.Linear(BANDS, 16)
            self.adapters = nn.Parameter(torch.randn(4, 16, 16) / 4)
            self.head = nn.Linear(16, 7)

        def forward(self, x, language):
            hidden = self.project(x)
            return self.head(hidden + (hidden @ self.adapters[language]).relu())

    reference = seeded(Multilingual)
    port = copy.deepcopy(reference)
    port.adapters.data[3] = port.adapters.data[2]
    return wrong(reference, port, (features(1), torch.tensor([0])), (features(1), torch.tensor([3])))
