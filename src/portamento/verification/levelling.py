"""Make two models take the same inputs and stop at the same place, where one leaves more to its caller."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from portamento.errors import PortamentoError
from portamento.model import Arrays, LoadedModel, Overrides
from portamento.model.altered import Altered
from portamento.speech.features import normalize
from portamento.tensors.dtypes import is_float
from portamento.verification.probe import accepts
from portamento.verification.runs import Replay
from portamento.verification.streams import streamed


@dataclass(frozen=True)
class Adjustment:
    """What is done to one of the two, and so to every copy of it."""

    evaluate: bool = False
    up_to_head: bool = False
    normalise_inside: float | None = None
    """The epsilon with which it is to normalise its own audio, as the other does."""
    normalised_for: bool | None = None
    """Whether its audio is normalised for it, where it doesn't say and the other does."""
    channels: tuple[int, int] | None = None
    """The axis of its inputs that is moved, and where to."""

    def __call__(self, model: LoadedModel) -> LoadedModel:
        runner, front_end = model.runner, model.front_end
        if self.up_to_head and model.up_to_head:
            runner = model.up_to_head
        if self.evaluate and runner.training:
            runner = Altered(runner, Overrides(evaluate=True))
        if self.channels:
            runner = Altered(runner, inputs=partial(_channels_moved, *self.channels))
        if front_end and self.normalise_inside is not None:
            runner = Altered(runner, inputs=partial(_normalised, self.normalise_inside))
            front_end = replace(front_end, normalize=False)
        if front_end and self.normalised_for is not None:
            front_end = replace(front_end, normalize=self.normalised_for)
        return streamed(replace(model, runner=runner, front_end=front_end))


def _channels_moved(source: int, destination: int, inputs: Arrays) -> Arrays:
    return {
        n: np.moveaxis(a, source, destination) if a.ndim > 2 and is_float(a.dtype) else a for n, a in inputs.items()
    }


def _normalised(eps: float, inputs: Arrays) -> Arrays:
    audio = np.zeros_like(inputs["audio"])
    for row, clip, length in zip(audio, inputs["audio"], inputs.get("lengths", [None] * len(audio)), strict=True):
        row[:length] = normalize(clip[:length], eps)
    return inputs | {"audio": audio}


def _normalisation(model: LoadedModel, other: LoadedModel) -> Adjustment:
    if model.front_end is None or other.front_end is None:
        return Adjustment()
    if other.normalises is not None and model.front_end.normalize:
        if isinstance(model.runner, Replay):
            raise PortamentoError(
                "one model normalises its own audio, and the trace holds audio that is normalised already",
                "Verify it against the model itself.",
            )
        return Adjustment(normalise_inside=other.normalises)
    # A program that doesn't say leaves the normalising to its caller.
    unstated = model.lengths and any(assumption.key == "normalize" for assumption in model.assumptions)
    return Adjustment(normalised_for=other.front_end.normalize if unstated and model.normalises is None else None)


def level(reference: LoadedModel, port: LoadedModel, evaluate: bool) -> tuple[Adjustment, Adjustment]:
    # A port that is in training mode beside a reference that isn't is a fault, and is left to show.
    evaluate = reference.runner.training or (evaluate and port.runner.training)
    # What a graph goes on to do with its scores can be asked only of another such graph.
    up_to_head = reference.runner.framework != port.runner.framework
    return (
        replace(_normalisation(reference, port), evaluate=evaluate, up_to_head=up_to_head),
        replace(_normalisation(port, reference), evaluate=evaluate),
    )


def with_channels(adjustment: Adjustment, reference: LoadedModel, port: LoadedModel, inputs: Arrays) -> Adjustment:
    """Frameworks put channels first or last, so a port that refuses the inputs gets them the other way."""
    movable = any(values.ndim > 2 and is_float(values.dtype) for values in inputs.values())
    if not movable or reference.runner.framework == port.runner.framework or accepts(adjustment(port).runner, inputs):
        return adjustment
    moved = (replace(adjustment, channels=channels) for channels in ((1, -1), (-1, 1)))
    return next((one for one in moved if accepts(one(port).runner, inputs)), adjustment)
