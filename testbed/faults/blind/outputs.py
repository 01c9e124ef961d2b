"""Ports whose network is sound, and whose outputs may not be."""

import torch

from .models import Tdnn, features, padded
from .port import Cases, Port, error, rewritten, right, run, seeded, wrong

CASES = Cases()


class Tagger(Tdnn):
    def forward(self, x):
        hidden = self.encode(x)
        scores = self.head(hidden)
        return {
            "onsets": scores[..., :4].sigmoid(),
            "offsets": scores[..., 4:8].sigmoid(),
            "embedding": hidden.mean(1),
        }


@CASES.add
def embedding_left_out_of_the_dict() -> Port:
    """The porter returned only the outputs that their own application reads."""

    class Ported(Tagger):
        def forward(self, x):
            result = super().forward(x)
            return {"onsets": result["onsets"], "offsets": result["offsets"]}

    reference = seeded(Tagger)
    return wrong(reference, rewritten(reference, Ported), (features(),))


@CASES.add
def onsets_and_offsets_exchanged() -> Port:
    """The porter took the halves of the head in the other order."""

    class Ported(Tagger):
        def forward(self, x):
            result = super().forward(x)
            return result | {"onsets": result["offsets"], "offsets": result["onsets"]}

    reference = seeded(Tagger)
    return wrong(reference, rewritten(reference, Ported), (features(),))


@CASES.add
def seconds_without_the_last_window() -> Port:
    """The duration, a Python float, counts hops and forgets that the last window is longer than a hop."""

    class Timed(Tdnn):
        def forward(self, x):
            return super().forward(x), (x.shape[1] - 1) * 0.010 + 0.025

    class Ported(Tdnn):
        def forward(self, x):
            return super().forward(x), x.shape[1] * 0.010

    reference = seeded(Timed)
    return wrong(reference, rewritten(reference, Ported), (features(2, 300),))


class Recogniser(Tdnn):
    """Log-probabilities at half the frame rate, and how many of them each item has."""

    def forward(self, x, lengths):
        scores = self.head(self.encode(x)[:, ::2])
        return {"log_probs": scores.log_softmax(-1), "lengths": (lengths + 1) // 2}


@CASES.add
def renamed_lengths_rounded_down() -> Port:
    """The lengths have another name and are int32, and an item of odd length loses its last frame."""

    class Ported(Recogniser):
        def forward(self, x, lengths):
            log_probs = super().forward(x, lengths)["log_probs"]
            return {"log_probs": log_probs, "encoded_lengths": (lengths // 2).int()}

    reference = seeded(Recogniser)
    return wrong(reference, rewritten(reference, Ported), padded(240, 212, 175))


@CASES.add
def right_time_major_log_probs() -> Port:
    """The porter returns time first, as CTC losses take it."""

    class Ported(Recogniser):
        def forward(self, x, lengths):
            result = super().forward(x, lengths)
            return result | {"log_probs": result["log_probs"].transpose(0, 1).contiguous()}

    reference = seeded(Recogniser)
    port = rewritten(reference, Ported)
    inputs = padded(36, 29, 20)

    def apart() -> float:
        log_probs, lengths = run(port, inputs)
        return error(run(reference, inputs), [log_probs.swapaxes(0, 1), lengths])

    return Port(reference, port, inputs, True, apart)


@CASES.add
def right_frame_count_as_a_tensor() -> Port:
    """To make the model exportable, the porter returns a scalar tensor where it had a Python int."""

    class Counted(Tdnn):
        def forward(self, x):
            return super().forward(x), x.shape[1]

    class Ported(Tdnn):
        def forward(self, x):
            return super().forward(x), torch.tensor(x.shape[1], dtype=torch.int32)

    reference = seeded(Counted)
    return right(reference, rewritten(reference, Ported), (features(),))
