"""Make two models take the same inputs and stop at the same place, where one leaves more to its caller."""

import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from portamento.errors import PortamentoError
from portamento.model import Arrays, LoadedModel, Overrides, Runner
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
    fed_speech: bool = False
    """It has no front end, and gets the `audio` and `lengths` that the other's makes."""

    def __call__(self, model: LoadedModel) -> LoadedModel:
        runner, front_end = model.runner, model.front_end
        if self.up_to_head and model.up_to_head:
            runner = model.up_to_head
        if self.evaluate and runner.training:
            runner = Altered(runner, Overrides(evaluate=True))
        if self.fed_speech:
            runner = _FedSpeech(runner)
        if self.channels:
            runner = Altered(runner, inputs=partial(channels_moved, *self.channels))
        if front_end and self.normalise_inside is not None:
            runner = Altered(runner, inputs=partial(_normalised, self.normalise_inside))
            front_end = replace(front_end, normalize=False)
        if front_end and self.normalised_for is not None:
            front_end = replace(front_end, normalize=self.normalised_for)
        return streamed(replace(model, runner=runner, front_end=front_end))


class _FedSpeech(Altered):
    """Gets the lengths of a batch as whatever its second input is: lengths, a mask, or nothing."""

    def __init__(self, inner: Runner) -> None:
        super().__init__(inner, inputs=self._in_its_terms)

    def _second_input(self, inputs: Arrays) -> str:
        """Its own name for it. Empty if it has none that could stand for lengths."""
        name = self._inner.input_names(inputs)["lengths"]
        alone = {"audio": inputs["audio"]}
        unplaced = name == "lengths" and self._inner.input_names(alone | {"?": inputs["lengths"]})["?"] == "?"
        return name if re.search("mask|len", name, re.IGNORECASE) and not unplaced else ""

    def _in_its_terms(self, inputs: Arrays) -> Arrays:
        if "audio" not in inputs or set(inputs) - {"audio", "lengths"}:
            return inputs
        audio = inputs["audio"]
        whole = {"audio": audio, "lengths": inputs.get("lengths", np.full(len(audio), audio.shape[-1]))}
        name = self._second_input(whole).lower()
        if not name or ("lengths" not in inputs and not self._inner.declines(inputs)):
            return {"audio": audio}
        if "mask" not in name:
            return whole
        real = np.arange(audio.shape[-1]) < whole["lengths"][:, None]
        return {"audio": audio, "lengths": ~real if "pad" in name else real.astype(np.int64)}

    def declines(self, inputs: Arrays) -> str:
        padded = set(inputs) == {"audio", "lengths"} and inputs["lengths"].min() < inputs["audio"].shape[-1]
        if padded and not self._second_input(inputs):
            return "it takes neither lengths nor a mask"
        return super().declines(inputs)


def channels_moved(source: int, destination: int, inputs: Arrays) -> Arrays:
    return {
        n: np.moveaxis(a, source, destination) if a.ndim > 2 and is_float(a.dtype) else a for n, a in inputs.items()
    }


def _normalised(eps: float, inputs: Arrays) -> Arrays:
    audio = np.zeros_like(inputs["audio"])
    for row, clip, length in zip(audio, inputs["audio"], inputs.get("lengths", [None] * len(audio)), strict=True):
        row[:length] = normalize(clip[:length], eps)
    return inputs | {"audio": audio}


def _for_its_audio(model: LoadedModel, other: LoadedModel) -> Adjustment:
    if model.front_end is None or other.front_end is None:
        return Adjustment(fed_speech=other.front_end is not None and not isinstance(model.runner, Replay))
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
        replace(_for_its_audio(reference, port), evaluate=evaluate, up_to_head=up_to_head),
        replace(_for_its_audio(port, reference), evaluate=evaluate),
    )


def with_channels(adjustment: Adjustment, reference: LoadedModel, port: LoadedModel, inputs: Arrays) -> Adjustment:
    """Frameworks put channels first or last, so a port that refuses the inputs gets them the other way."""
    movable = any(values.ndim > 2 and is_float(values.dtype) for values in inputs.values())
    if not movable or reference.runner.framework == port.runner.framework or accepts(adjustment(port).runner, inputs):
        return adjustment
    moved = (replace(adjustment, channels=channels) for channels in ((1, -1), (-1, 1)))
    return next((one for one in moved if accepts(one(port).runner, inputs)), adjustment)
